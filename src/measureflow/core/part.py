"""What every piece of a model has in common: it declares its own shortcuts."""

from typing import Any, ClassVar

import equinox as eqx
import jax


class Part(eqx.Module):
    """A module whose closed forms hold only for the methods that they were written for.

    A subclass that overrides a method gets back the default of each member that describes it, such
    as None for "no closed form". To keep one that is still true, state it again in the class's
    body: ``is_squared = True``, or ``population = Parent.population``.
    """

    shortcuts: ClassVar[dict[str, tuple[str, ...]]] = {}
    """For each method, the members that describe it. A subclass's table adds to its parents'."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for base in cls.__mro__:
            for method, members in vars(base).get("shortcuts", {}).items():
                for member in members:
                    owners = [owner for owner in cls.__mro__ if member in vars(owner)]
                    first = [owner for owner in owners if issubclass(owner, Part)][-1]
                    if owners[0] is not first and is_overridden(cls, method, since=owners[0]):
                        setattr(cls, member, vars(first)[member])

    def __hash__(self) -> int:
        """``jax.jit`` hashes its function, and Equinox's hash fails on arrays."""
        leaves = jax.tree.leaves(self)
        return hash(tuple(id(leaf) if eqx.is_array(leaf) else leaf for leaf in leaves))


def is_overridden(cls: type, method: str, *, since: type) -> bool:
    """Whether ``cls`` has another ``method`` than the one that its ancestor ``since`` knew.

    A mixin knows the next one in the ancestry, and an abstract class the first that is written.
    """

    def written(classes: tuple[type, ...]) -> list[Any]:
        found = [vars(base)[method] for base in classes if method in vars(base)]
        return [each for each in found if not getattr(each, "__isabstractmethod__", False)]

    ancestry = cls.__mro__
    everywhere = written(ancestry)
    known = written(since.__mro__) or written(ancestry[ancestry.index(since) :]) or everywhere[-1:]
    return known[:1] != everywhere[:1]
