"""A standard Transformer as a readout: its scores and its MLPs read the labels too."""

import math
from collections.abc import Callable
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from measureflow.core.arguments import whole_number
from measureflow.core.objective import Head
from measureflow.errors import InputError
from measureflow.icl.readout import (
    Answers,
    Context,
    Labels,
    Queries,
    Readout,
    Survey,
    through,
)
from measureflow.networks.noise import kernel_normal

Tokens = Float[Array, "tokens width"]


class FullAttention(Readout):
    """Pre-norm blocks of softmax self-attention and an MLP, on tokens of ``width`` numbers.

    A token embeds one row's features and label. Every token attends to the context alone, so the
    queries do not see each other. Tasks are sampled, as the answers are not linear in the labels.
    If ``causal``, a row sees no later one, and training is on every prefix of a prompt at once.
    """

    whitens: ClassVar[bool] = True
    layers: int
    heads: int
    width: int
    causal: bool

    def __init__(
        self, layers: int = 1, heads: int = 1, *, width: int = 32, causal: bool = False
    ) -> None:
        self.layers, self.heads = whole_number("layers", layers), whole_number("heads", heads)
        self.width, self.causal = whole_number("width", width, at_least=2), bool(causal)
        if width % heads:
            raise InputError(f"The tokens' width, {width}, must be a multiple of heads, {heads}.")

    @property
    def is_causal(self) -> bool:  # type: ignore[override]
        return self.causal

    def init(self, key: PRNGKeyArray, num_features: int, length: int) -> Head:
        # Entries are of order 1, and `_linear` divides by the root of the fan-in.
        width, rows = self.width, num_features + 4
        draws = kernel_normal(key, (rows + 8 * self.layers * width, width))
        embedding, sizes = draws[:rows], np.full((self.layers, 8, width, width), 0.5)
        if rows <= width:
            # Each input starts in a channel of its own, and each hidden unit on one feature and the
            # label. From a start that mixes them all, training stalls near least squares.
            embedding = embedding / 10 + math.sqrt(width) * np.eye(rows, width)
            channel, unit = np.arange(width)[:, None], np.arange(2 * width).reshape(2, 1, width)
            is_read = (channel == unit % num_features) | (channel == num_features)
            sizes[:, 4:6] = np.where(is_read, math.sqrt(width / 8), 0.25)
            sizes[0, 4:6] *= is_read
            sizes[:, :2] /= 20  # attention starts as a plain mean
            sizes[:, [3, 6, 7]] = np.arange(width) >= rows  # and no block overwrites an input
        return {
            "embedding": embedding,
            "blocks": draws[rows:].reshape(self.layers, 8, width, width) * sizes,
            "answer": jnp.zeros(width),
        } | ({"scale": jnp.ones(())} if self.causal else {})

    def adapted(self, head: Head, length: int, survey: Callable[[], Survey]) -> Head:
        # A prompt's own size would tell an early row of later ones, so all prompts share one.
        return head | {"scale": _size(survey().labels)} if self.causal else head

    def __call__(self, head: Head, context: Context, labels: Labels, queries: Queries) -> Answers:
        return self._answers(head, context, labels, queries, np.full(len(queries), len(context)))

    def on_prefixes(
        self, head: Head, context: Context, labels: Labels, queries: Queries
    ) -> Answers:
        if not self.causal:
            return super().on_prefixes(head, context, labels, queries)
        return self._answers(head, context, labels, queries, np.arange(len(queries)) + 1)

    def _answers(
        self, head: Head, context: Context, labels: Labels, queries: Queries, known: np.ndarray
    ) -> Answers:
        """Each query sees as many rows as ``known`` says."""
        length = len(context)
        known = np.concatenate([np.arange(length) + 1, known])[:, None]
        if self.causal:  # a mean hides how many rows it is of, so each token is told
            size, told = jax.lax.stop_gradient(head["scale"]), known**-0.5
        else:  # the size is taken out of the labels, and told apart
            size = _size(labels)
            told = jnp.full(known.shape, jnp.log(size) / 2)
        marks = jnp.stack([labels / size, jnp.ones_like(labels)], 1)
        columns = jnp.concatenate([context, queries]), jnp.pad(marks, ((0, len(queries)), (0, 0)))
        rows = jnp.concatenate(
            [*columns, told, np.ones(known.shape)], 1, dtype=jnp.result_type(*columns)
        )

        def block(tokens: Tokens, weights: Array, first: int = 0) -> Tokens:
            query, key, value, out, *mlp = weights
            seen, tokens = _normalised(tokens[:length]), tokens[first:]
            parts = _linear(_normalised(tokens), query), _linear(seen, key), _linear(seen, value)
            visible = jnp.arange(length) < known[first:] if self.causal else None
            tokens = tokens + _linear(self._attended(*parts, visible=visible), out)
            hidden = jax.nn.gelu(_linear(_normalised(tokens), jnp.concatenate(mlp[:2], 1)))
            return tokens + _linear(hidden, jnp.concatenate(mlp[2:]))

        tokens = through(block, _linear(rows, head["embedding"]), head["blocks"][:-1])
        # Only the queries' tokens are read after the last block.
        return size * _linear(block(tokens, head["blocks"][-1], length), head["answer"])

    def working_size(self, length: int, queries: int, num_features: int) -> int:
        tokens = (length + queries) * (self.heads * length + 12 * self.width)
        return self.layers * (tokens + 8 * self.width**2)

    def _attended(self, *parts: Tokens, visible: Bool[Array, "tokens length"] | None) -> Tokens:
        queries, keys, values = (part.reshape(len(part), self.heads, -1) for part in parts)
        scores = jnp.einsum("qhd,nhd->hqn", queries, keys) / math.sqrt(keys.shape[-1])
        scores = scores if visible is None else jnp.where(visible, scores, -jnp.inf)
        return jnp.einsum("hqn,nhd->qhd", jax.nn.softmax(scores), values).reshape(len(queries), -1)


def _size(labels: Array) -> Float[Array, ""]:
    return jnp.sqrt(jnp.mean(labels**2) + 1e-30)


def _linear(rows: Tokens, matrix: Array) -> Array:
    return rows @ matrix / math.sqrt(len(matrix))


def _normalised(tokens: Tokens) -> Tokens:
    return tokens * jax.lax.rsqrt(jnp.mean(tokens**2, 1, keepdims=True) + 1e-6)
