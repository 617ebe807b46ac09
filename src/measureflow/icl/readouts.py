"""The built-in readouts.

They see whitened features, and hold each parameter in units in which its best value is of order 1.
So one step size suits any size, variances and noise, and a head need not chase growing features.
"""

import functools
import math
from collections.abc import Callable
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from measureflow.core.arguments import Hyperparameter, hyperparameter, unless_zero, whole_number
from measureflow.core.objective import Head, Scalar
from measureflow.errors import InputError
from measureflow.icl.moments import Matrix, steadied
from measureflow.icl.readout import (
    Answers,
    Context,
    GramReadout,
    Labels,
    Queries,
    Readout,
    Survey,
    through,
)
from measureflow.icl.summary import Stacked, Summary, product
from measureflow.networks.noise import kernel_normal

Layers = Float[Array, "layers heads features features"]


class LinearAttention(GramReadout):
    """Layers of linear attention, each taking its answers off the labels that the next one reads.

    That is gradient descent with a trained preconditioner for each step (Ahn et al., 2023). The
    heads of a layer add up to one matrix. ``solved`` solves one layer's matrix at every step.
    """

    reads_only_grams: ClassVar[bool] = True
    layers: int
    heads: int
    solved: bool

    def __init__(self, layers: int = 1, heads: int = 1, *, solved: bool = False) -> None:
        self.layers, self.heads = whole_number("layers", layers), whole_number("heads", heads)
        self.solved = solved
        if solved and not (heads == 1 and self.reads_only_moments):
            raise InputError(
                "W can be solved only for one layer of LinearAttention, with one head."
            )

    @property
    def whitens(self) -> bool:  # type: ignore[override]
        return not self.solved

    @property
    def is_solved(self) -> bool:  # type: ignore[override]
        return self.solved

    @property
    def reads_only_moments(self) -> bool:  # type: ignore[override]
        return self.layers == 1

    @property
    def has_heavy_tails(self) -> bool:  # type: ignore[override]
        return self.layers > 1

    def init(self, key: PRNGKeyArray, num_features: int, length: int) -> Head:
        # Steps below 1 / the Gram matrix's top eigenvalue are stable; equal ones are a saddle.
        top = (1 + math.sqrt(num_features / length)) ** 2
        steps = np.linspace(1, 0.5, self.layers)[:, None] / top * np.ones(self.heads)
        return _start(key, steps, num_features)

    def solve(self, head: Head, grams: Stacked, length: int) -> Stacked:
        def layer(total: Stacked, matrix: Stacked) -> Stacked:
            return total + matrix - product(product(total, grams), matrix)

        matrices = self._layers(head)[..., None]
        if self.layers == 1:
            return matrices[0]
        return through(layer, layer(matrices[0], matrices[1]), matrices[2:])

    def expected_loss(self, head: Head, summary: Summary) -> Scalar:
        if self.layers == 1 and (summary.rows is None or not summary.is_reported):
            return summary.one_layer_risk(None if head is None else self._layers(head)[0])[0]
        return summary.gram_risk(functools.partial(self.solve, head), degree=self.layers - 1)

    def matrices(self, head: Head) -> dict[str, Matrix]:
        return _named(self._layers(head)[:, None])

    def working_size(self, length: int, queries: int, num_features: int) -> int:
        return (self.layers + self.heads) * num_features**2

    def _layers(self, head: Head) -> Float[Array, "layers features features"]:
        return _stack(head).mean(1) if isinstance(head, dict) else head[None]  # solved: W itself


class SoftmaxAttention(Readout):
    """Layers of softmax attention, stacked as in :class:`LinearAttention`.

    A layer answers ``sum_head value * softmax_i(row_i @ W @ query) @ labels``.
    """

    linear_in_labels: ClassVar[bool] = True
    whitens: ClassVar[bool] = True
    layers: int
    heads: int

    def __init__(self, layers: int = 1, heads: int = 1) -> None:
        self.layers, self.heads = whole_number("layers", layers), whole_number("heads", heads)

    def init(self, key: PRNGKeyArray, num_features: int, length: int) -> Head:
        # Heads of opposite sign differ by nearly linear attention. Heads of one sign act as one
        # head, and training is slow to part them.
        signs = np.ones((self.layers, 1)) * (-1.0) ** np.arange(self.heads)
        values = signs - signs.mean(1, keepdims=True) if self.heads > 1 else signs / 3
        shares = np.linspace(0.3, 0.15, self.layers)[:, None] / self.heads
        return _start(key, signs, num_features) | {"values": jnp.asarray(shares * values)}

    def __call__(self, head: Head, context: Context, labels: Labels, queries: Queries) -> Answers:
        def layer(
            state: tuple[Answers, Labels], own: tuple[Array, Array]
        ) -> tuple[Answers, Labels]:
            answers, labels = state
            asked, seen = (_mixed_softmax(*own, context, rows) for rows in (queries, context))
            return answers + asked @ labels, labels - seen @ labels

        temperature = _temperature(context.shape[1])
        values, matrices = head["values"] * temperature, _stack(head) / temperature
        start = jnp.zeros(len(queries), labels.dtype), labels
        answers, labels = through(layer, start, (values[:-1], matrices[:-1]))
        return answers + _mixed_softmax(values[-1], matrices[-1], context, queries) @ labels

    def expected_loss(self, head: Head, summary: Summary) -> Scalar | None:
        if self.layers > 1:
            return None
        temperature = _temperature(head["matrices"].shape[-1])
        own = head["values"][0] * temperature, _stack(head)[0] / temperature
        return summary.weighted_risk(functools.partial(_mixed_softmax, *own))

    def matrices(self, head: Head) -> dict[str, Matrix]:
        stack = _stack(head)
        return _named(stack / _temperature(stack.shape[-1]))

    def working_size(self, length: int, queries: int, num_features: int) -> int:
        scores = length * (self.layers * (queries + num_features) + (self.layers - 1) * length)
        return self.heads * scores


class Ridge(GramReadout):
    """Ridge regression on the features. On the true ones, it is the Bayes answer.

    The penalty is a trained matrix, or ``penalty`` times I. ``penalty=0`` is least squares.
    """

    reads_only_grams: ClassVar[bool] = True
    penalty: Hyperparameter | None
    least_squares: bool

    def __init__(self, penalty: float | None = None) -> None:
        self.penalty = None if penalty is None else hyperparameter("penalty", penalty, at_least=0)
        self.least_squares = self.penalty is not None and unless_zero(self.penalty) is None

    @property
    def whitens(self) -> bool:  # type: ignore[override]
        return self.penalty is None

    def init(self, key: PRNGKeyArray, num_features: int, length: int) -> Head:
        if self.penalty is not None:
            return None
        return {"log_scales": jnp.zeros(num_features), "mixing": jnp.zeros((num_features,) * 2)}

    def adapted(self, head: Head, length: int, survey: Callable[[], Survey]) -> Head:
        # Each feature's penalty starts at the noise over its share of the signal. From one common
        # start Adam would have to cross as many decades as the units span, and it slows at each.
        if self.penalty is not None:
            return head
        h, labels, whitening, trained = survey()
        if trained or whitening is None:
            return head
        fits = jnp.linalg.solve(steadied(h.T @ h), h.T @ labels)
        units = jnp.diag(whitening)
        signal = jnp.mean((whitening @ fits) ** 2, 1) / units**2 + 1e-30
        noise = jnp.mean((labels - h @ fits) ** 2)
        if length < len(units):  # the Gram matrix is singular, so the penalty must outweigh jitter
            noise += signal.min() / 100
        root = whitening.T / units * jnp.sqrt(jnp.clip(noise / signal, 1e-12, len(h)))
        scales = jnp.diag(root)
        return head | {
            "log_scales": jnp.log(scales),
            "mixing": jnp.tril(root / scales[:, None], -1),
        }

    def solve(self, head: Head, grams: Stacked, length: int) -> Stacked:
        identity = jnp.eye(len(grams), dtype=grams.dtype)
        if self.penalty is None:
            root = jnp.exp(head["log_scales"])[:, None] * (identity + jnp.tril(head["mixing"], -1))
            penalty = root @ root.T
        else:
            penalty = jnp.asarray(self.penalty, grams.dtype) * identity
        return jax.vmap(lambda gram: jnp.linalg.inv(steadied(gram + penalty / length)), 2, 2)(grams)

    def expected_loss(self, head: Head, summary: Summary) -> Scalar:
        return summary.gram_risk(functools.partial(self.solve, head))

    def shortest_prompt(self, num_features: int) -> int:
        return num_features + 2 if self.least_squares else 1  # or its risk has no mean


def _start(key: PRNGKeyArray, gains: Float[np.ndarray, "layers heads"], num_features: int) -> Head:
    shape = (*gains.shape, num_features, num_features)
    return {"gains": jnp.asarray(gains), "matrices": 0.02 * kernel_normal(key, shape)}


def _stack(head: Head) -> Layers:
    # Adam moves every entry equally far, so a full matrix must move more slowly than its gain.
    size = head["matrices"].shape[-1]
    identity = jnp.eye(size, dtype=head["gains"].dtype)
    return head["gains"][..., None, None] * identity + head["matrices"] / math.sqrt(size)


def _temperature(num_features: int) -> float:
    return 3 * math.sqrt(num_features)


def _mixed_softmax(
    values: Float[Array, " heads"],
    matrices: Float[Array, "heads features features"],
    context: Context,
    queries: Queries,
) -> Float[Array, "queries length"]:
    # A row for each query and head: in this order XLA transposes nothing, and is a third faster.
    # Merged into the product, the context's transpose would slow its gradient.
    size, columns = context.shape[1], jax.lax.optimization_barrier(context.T)
    scores = (queries @ matrices.reshape(-1, size).T).reshape(-1, size) @ columns
    weights = jnp.exp(scores - jax.lax.stop_gradient(scores.max(1, keepdims=True)))
    weights *= jnp.tile(values, len(queries))[:, None] / weights.sum(1, keepdims=True)
    return weights.reshape(len(queries), len(values), len(context)).sum(1)


def _named(stack: Layers) -> dict[str, Matrix]:
    return {
        f"layer {layer}" + f", head {head}" * (len(matrices) > 1): matrix
        for layer, matrices in enumerate(stack, 1)
        for head, matrix in enumerate(matrices, 1)
    }
