"""Derivatives of a user's kernel where two particles meet.

A distance is the root of a square. At 0 autodiff multiplies the root's infinite slope by the
square's slope of 0, and the NaN spoils every other term too, so no mask on the result can save
them. Here the function's program is rewritten, so that each root has no slope at 0.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn
from jaxtyping import Array


def with_flat_roots(function: Callable[..., Array]) -> Callable[..., Array]:
    """``function``, in which roots and fractional powers of 0 have derivatives of 0."""

    def rewritten(*arguments: Any) -> Array:
        closed = jax.make_jaxpr(lambda *some: function(*some))(*arguments)  # new, so never cached
        leaves = jax.tree.leaves(arguments)
        return jax.core.eval_jaxpr(_rewritten(closed.jaxpr), closed.consts, *leaves)[0]

    return rewritten


def _flat(root: Callable[..., Array]) -> Callable[..., Array]:
    @jax.jit
    def flat_root(base: Array, *power: Array) -> Array:
        at_zero = (base == 0) & ((power[0] > 0) & (power[0] % 1 != 0) if power else True)
        return jnp.where(at_zero, 0, root(jnp.where(at_zero, 1, base), *power))

    return flat_root


_ROOTS = {name: _flat(getattr(jax.lax, name)) for name in ("sqrt", "cbrt", "pow")}


def _rewritten(value: Any) -> Any:
    """A program, or a parameter of one of its operations, which may hold further programs."""
    if isinstance(value, Jaxpr):
        return value.replace(eqns=list(map(_rewritten_operation, value.eqns)))
    if isinstance(value, ClosedJaxpr):
        return value.replace(jaxpr=_rewritten(value.jaxpr))
    return tuple(map(_rewritten, value)) if type(value) is tuple else value


def _rewritten_operation(operation: JaxprEqn) -> JaxprEqn:
    root = _ROOTS.get(operation.primitive.name)
    types: list[Any] = [atom.aval for atom in operation.invars]
    if root is None or not jnp.issubdtype(types[0].dtype, jnp.floating):
        return operation.replace(params={k: _rewritten(v) for k, v in operation.params.items()})
    (call,) = jax.make_jaxpr(root)(*types).eqns
    return operation.replace(primitive=call.primitive, params=call.params)
