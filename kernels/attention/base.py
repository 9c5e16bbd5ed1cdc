"""What every attention kernel is told about a step, and the index arithmetic that they share."""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Int

MASKED = -1e30  # Finite, so that a row with nothing to see gives no NaN.


@dataclass(frozen=True)
class Geometry:
    """What decides the kernel, and so the cache's layout."""

    heads: int
    kv_heads: int
    head_dim: int
    block_size: int
    sinks: bool = False
    window: int | None = None
    chunked: bool = False
    latent: int | None = None

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads

    @property
    def planes(self) -> int:
        """How many vectors of `head_dim` the cache holds for a token."""
        return self.kv_heads if self.latent else 2 * self.kv_heads


@dataclass(frozen=True)
class Scoring:
    """How a layer turns query-key products into scores. A window counts the token itself."""

    scale: float
    window: int | None = None
    soft_cap: float | None = None
    chunked: bool = False  # The window does not slide: a token sees its own chunk of that size.
    latent: int | None = None  # Only keys are cached, and this many of their first channels are the values.

    def oldest(self, position: Array) -> Array:
        """The oldest key that a token sees. The table's entries for blocks before it may be stale."""
        if not self.window:
            return jnp.zeros_like(position)
        return jnp.maximum(position - (lax.rem(position, self.window) if self.chunked else self.window - 1), 0)

    def reach(self, row: Array, group: int) -> Array | int:
        """The window in rows, of which a token has `group`: a row sees a key if 0 <= row - key * group < this."""
        assert self.window
        return lax.rem(row, self.window * group) + 1 if self.chunked else self.window * group

    def scores(self, products: Array) -> Array:
        scores = products * self.scale
        return self.soft_cap * jnp.tanh(scores / self.soft_cap) if self.soft_cap else scores


class Spans(NamedTuple):
    """A ragged batch: one run of consecutive tokens for each sequence, packed end to end.

    Unused spans come last and have a length of 0. Tokens after the last span are padding.
    """

    slot: Int[Array, " spans"]  # the sequence's row in the block table
    start: Int[Array, " spans"]  # the position of the span's first token in its sequence
    length: Int[Array, " spans"]

    @property
    def offset(self) -> Int[Array, " spans"]:
        """Where each span begins in the packed batch."""
        return starts(self.length)


class Tokens(NamedTuple):
    """The same batch, seen from each token."""

    span: Int[Array, " tokens"]
    position: Int[Array, " tokens"]
    real: Array


def saturated(x: Array, dtype: DTypeLike) -> Array:
    """`x` in a type of less range, where a plain cast would give NaN or infinity."""
    most = float(jnp.finfo(dtype).max)
    return x.astype(jnp.float32).clip(-most, most).astype(dtype)


def stored(k: Array, v: Array | None, dtype: jnp.dtype) -> list[Array]:
    """Keys and values as a cache holds them."""
    return [x.astype(dtype) if dtype.itemsize > 1 else saturated(x, dtype) for x in (k, v) if x is not None]


def starts(sizes: Int[Array, " runs"]) -> Int[Array, " runs"]:
    return jnp.cumsum(sizes) - sizes


def unpack(sizes: Int[Array, " runs"], length: int) -> tuple[Array, Array, Array]:
    """For each of `length` items in runs laid end to end: its run, its index there, and whether it exists."""
    item = jnp.arange(length)
    run = (item[:, None] >= jnp.cumsum(sizes)).sum(axis=1)
    exists = run < len(sizes)
    run = jnp.minimum(run, len(sizes) - 1)
    return run, jnp.where(exists, item - starts(sizes)[run], 0), exists


def locate(spans: Spans, tokens: int) -> Tokens:
    span, index, real = unpack(spans.length, tokens)
    return Tokens(span, spans.start[span] + index, real)


def addresses(
    spans: Spans, tokens: Tokens, table: Int[Array, "slots blocks"], blocks: int, block_size: int
) -> tuple[Array, Array]:
    """Each token's block and its place there. Padding gets a block past the end, so its write is dropped."""
    block = table[spans.slot[tokens.span], tokens.position // block_size]
    return jnp.where(tokens.real, block, blocks), tokens.position % block_size
