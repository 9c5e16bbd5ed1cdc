"""Ragged paged attention in plain XLA: the reference for the other kernels, and what a CPU runs.

The loops' trip counts come from the batch, so the cost follows the real context and not the longest
one allowed.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from podserve.kernels.attention.base import MASKED, AttentionShape, Scoring, cache_addresses, cast_for_cache
from podserve.kernels.device import Device
from podserve.kernels.ragged import Spans, Tokens, expand_runs

KEYS_PER_PASS = 64
TOKENS_PER_TILE = 64
DECODES_PER_TILE = 4
FEW_QUERIES = 8  # of one key


class Tiles(NamedTuple):
    """Work of one shape: each tile has some lanes, and a lane is a run of one sequence's tokens."""

    slot: Int[Array, "tiles lanes"]
    position: Int[Array, "tiles lanes width"]  # -1 where the lane has no token
    token: Int[Array, "tiles lanes width"]  # index in the batch; past its end where there is none
    used: Int[Array, ""]


class XlaMetadata(NamedTuple):
    table: Int[Array, "slots blocks"]
    block: Int[Array, " tokens"]
    offset: Int[Array, " tokens"]
    decodes: Tiles
    prefills: Tiles


def unsupported_reason(device: Device, shape: AttentionShape, dtype: jnp.dtype) -> None:
    """The reference serves every shape."""


def cache_shape(blocks: int, shape: AttentionShape) -> tuple[int, ...]:
    return (blocks, shape.combined_kv_heads, shape.block_size, shape.head_dim)


def to_canonical(blocks: Array, shape: AttentionShape) -> Array:
    return blocks.reshape(len(blocks), shape.kv_heads, -1, *blocks.shape[2:])


def from_canonical(blocks: Array, shape: AttentionShape) -> Array:
    return blocks.reshape(cache_shape(len(blocks), shape))


def build_metadata(spans: Spans, tokens: Tokens, table: Array, blocks: int, shape: AttentionShape) -> XlaMetadata:
    total = len(tokens.span)
    single = spans.length == 1
    width = min(TOKENS_PER_TILE, total)

    def tiles(chosen: Array, lanes: int, width: int, most_lanes: int) -> Tiles:
        per_span = jnp.where(chosen, -(-spans.length // width), 0)
        span, index, exists = expand_runs(per_span, -(-most_lanes // lanes) * lanes)
        index = index[:, None] * width + jnp.arange(width)
        real = exists[:, None] & (index < spans.length[span, None])
        return Tiles(
            spans.slot[span].reshape(-1, lanes),
            jnp.where(real, spans.start[span, None] + index, -1).reshape(-1, lanes, width),
            jnp.where(real, spans.offset[span, None] + index, total).reshape(-1, lanes, width),
            -(-per_span.sum() // lanes),
        )

    return XlaMetadata(
        table,
        *cache_addresses(spans, tokens, table, blocks, shape.block_size),
        decodes=tiles(single, min(DECODES_PER_TILE, -(-len(single) // 4)), 1, len(single)),
        prefills=tiles(~single, 1, width, total // width + len(single)),
    )


def _held(cache: Array) -> jnp.dtype:
    """FP8 may come as bytes, since XLA on a CPU would widen all of the cache to touch a part."""
    return jnp.dtype(jnp.float8_e4m3fn) if cache.dtype == jnp.uint8 else cache.dtype


def write_cache(cache: Array, k: Array, v: Array | None, block: Array, place: Array) -> Array:
    """Store each token's keys and values in a `[blocks, planes, block_size, head_dim]` cache."""
    _, planes, block_size, head_dim = cache.shape
    rows = (block[:, None] * planes + jnp.arange(planes)) * block_size + place[:, None]
    fresh = jnp.stack(cast_for_cache(k, v, _held(cache)), axis=2).reshape(-1, head_dim).view(cache.dtype)
    # Seen as rows, the scatter runs in place. With its four axes XLA would transpose the whole cache.
    return cache.reshape(-1, head_dim).at[rows.reshape(-1)].set(fresh, mode="drop").reshape(cache.shape)


def _products(
    q: Float[Array, "lanes kv_heads width group head_dim"], k: Float[Array, "lanes kv_heads keys head_dim"]
) -> Float[Array, "lanes kv_heads width group keys"]:
    def plain(q: Array, k: Array) -> Array:
        return jnp.einsum("lhwgd,lhkd->lhwgk", q, k, preferred_element_type=jnp.float32)

    def summed(q: Array, k: Array) -> Array:
        """A CPU would take longer to transpose the keys than to multiply them."""
        return (q[..., None, :].astype(jnp.float32) * k[:, :, None, None]).sum(axis=-1)

    return lax.platform_dependent(q, k, cpu=summed if q.shape[2] * q.shape[3] <= FEW_QUERIES else plain, default=plain)


def attend_tile(
    q: Float[Array, "lanes kv_heads width group head_dim"],
    position: Int[Array, "lanes width"],
    table: Int[Array, "lanes blocks"],
    gather: Callable[[Int[Array, "lanes blocks"], int], Float[Array, "lanes kv_heads keys head_dim"]],
    block_size: int,
    scoring: Scoring,
    sinks: Float[Array, " heads"] | None,
    bidirectional: bool = False,
    keys_per_pass: int = KEYS_PER_PASS,
) -> Array:
    """`gather` gives the keys (0) or the values (1) of some blocks."""
    kv_heads = q.shape[1]
    blocks_per_pass = max(1, keys_per_pass // block_size)
    keys = blocks_per_pass * block_size
    newest = position.max(axis=1)
    oldest = scoring.oldest(position[:, 0])
    at = position[:, None, :, None, None]
    last = newest[:, None, None, None, None] if bidirectional else at

    def fold(index: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        summed, peak, total = carry
        first = (oldest // keys + index)[:, None]
        blocks = jnp.take_along_axis(table, first * blocks_per_pass + jnp.arange(blocks_per_pass), 1, mode="clip")
        key_at = first * keys + jnp.arange(keys)
        # Unwritten and stale places may hold NaN, which a weight of zero would not remove.
        live = (key_at <= newest[:, None]) & (key_at >= oldest[:, None])
        k = gather(blocks, 0)
        v = jnp.where(live[:, None, :, None], k[..., : scoring.latent] if scoring.latent else gather(blocks, 1), 0)

        scores = scoring.scores(_products(q, k))
        across = key_at[:, None, None, None, :]
        scores = jnp.where((across <= last) & (across >= scoring.oldest(at)), scores, MASKED)

        new_peak = jnp.maximum(peak, scores.max(axis=-1, keepdims=True))
        weights, decay = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
        mixed = jnp.einsum("lhwgk,lhkd->lhwgd", weights.astype(v.dtype), v, preferred_element_type=jnp.float32)
        return summed * decay + mixed, new_peak, total * decay + weights.sum(axis=-1, keepdims=True)

    column = jnp.zeros((*q.shape[:-1], 1), jnp.float32)
    passes = (newest // keys - oldest // keys).max() + 1
    # A sink is a key that every query sees, with a score of its own and no value.
    first = (column + MASKED, column) if sinks is None else (column + sinks.reshape(kv_heads, 1, -1, 1), column + 1)
    summed, _, total = lax.fori_loop(0, passes, fold, (jnp.zeros_like(q[..., : scoring.latent], jnp.float32), *first))
    return (summed / total).astype(q.dtype)


@functools.partial(jax.jit, static_argnames="scoring")
def attend(
    q: Float[Array, "tokens heads head_dim"],
    k: Float[Array, "tokens kv_heads head_dim"],
    v: Float[Array, "tokens kv_heads head_dim"] | None,
    cache: Array,
    metadata: XlaMetadata,
    scoring: Scoring,
    sinks: Float[Array, " heads"] | None = None,
) -> tuple[Float[Array, "tokens heads value_dim"], Array]:
    cache = write_cache(cache, k, v, metadata.block, metadata.offset)
    grouped = q.reshape(*k.shape[:2], -1, q.shape[-1])
    (_, planes, block_size, head_dim), kv_heads = cache.shape, k.shape[1]

    def gather(blocks: Int[Array, "lanes blocks"], half: int) -> Float[Array, "lanes kv_heads keys head_dim"]:
        plane = blocks[:, None] * planes + jnp.arange(half, planes, planes // kv_heads)[:, None]
        pieces = cache.reshape(-1, block_size, head_dim).at[plane].get(mode="clip")
        return pieces.reshape(len(blocks), kv_heads, -1, head_dim).view(_held(cache)).astype(q.dtype)

    def fill(tiles: Tiles, index: Array, out: Array) -> Array:
        token = tiles.token[index]
        queries = grouped.at[token].get(mode="clip").swapaxes(1, 2)
        position, table = tiles.position[index], metadata.table[tiles.slot[index]]
        run = functools.partial(attend_tile, queries, position, table, gather, block_size, scoring, sinks)
        if token.size == 1:  # On a CPU, so little work would cost less than the passes themselves.
            attended = lax.platform_dependent(cpu=lambda: run(keys_per_pass=4 * KEYS_PER_PASS), default=run)
        else:
            attended = run()
        return out.at[token].set(attended.swapaxes(1, 2), mode="drop")

    out = jnp.zeros_like(grouped[..., : scoring.latent])
    for tiles in (metadata.decodes, metadata.prefills) if len(q) > 1 else (metadata.decodes,):
        out = lax.fori_loop(0, tiles.used, functools.partial(fill, tiles), out)
    return out.reshape(*q.shape[:2], -1), cache
