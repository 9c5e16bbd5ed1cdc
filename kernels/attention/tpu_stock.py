"""JAX's own ragged paged attention for TPUs, whose block sizes were tuned on hardware."""

import functools
import re
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu.ragged_paged_attention import kernel as stock
from jax.experimental.pallas.ops.tpu.ragged_paged_attention.tuned_block_sizes import TUNED_BLOCK_SIZES, simplify_key
from jaxtyping import Array, Float, Int

from podserve.kernels.attention.base import AttentionShape, Scoring, cache_addresses, cast_for_cache
from podserve.kernels.device import Device
from podserve.kernels.ragged import Spans, Tokens

UNTUNED = 512, 32  # keys and queries at a time
LARGEST_BLOCK = 512


class StockMetadata(NamedTuple):
    block: Int[Array, " tokens"]
    offset: Int[Array, " tokens"]
    real: Array
    # As the kernel takes them:
    contexts: Int[Array, " spans"]
    table: Int[Array, "spans blocks"]
    ends: Int[Array, " spans+1"]
    used: Int[Array, " 1"]


def unsupported_reason(device: Device, shape: AttentionShape, dtype: jnp.dtype) -> str | None:
    if shape.sinks:
        return "it has no sinks"
    if shape.chunked:
        return "it has no chunked attention"
    if shape.latent:
        return "it has no latent attention"
    if dtype == jnp.float32:
        return "it is not tuned for float32"
    if shape.head_dim != 128:
        return f"it needs a head_dim of 128, not {shape.head_dim}"
    if (words := shape.kv_heads * dtype.itemsize / 2) not in (1, 2, 4) and words % 8:
        return f"it cannot tile {shape.kv_heads} KV heads in {dtype}"
    if shape.block_size.bit_count() > 1 or not 16 <= shape.block_size <= LARGEST_BLOCK:
        return f"it needs a --block-size that is a power of two from 16 to {LARGEST_BLOCK}, not {shape.block_size}"
    return None


def cache_shape(blocks: int, shape: AttentionShape) -> tuple[int, ...]:
    return (blocks, shape.block_size, 2 * shape.kv_heads, shape.head_dim)


def to_canonical(blocks: Array, shape: AttentionShape) -> Array:
    return blocks.swapaxes(1, 2).reshape(len(blocks), shape.kv_heads, 2, shape.block_size, shape.head_dim)


def from_canonical(blocks: Array, shape: AttentionShape) -> Array:
    return blocks.reshape(len(blocks), shape.combined_kv_heads, shape.block_size, shape.head_dim).swapaxes(1, 2)


def build_metadata(spans: Spans, tokens: Tokens, table: Array, blocks: int, shape: AttentionShape) -> StockMetadata:
    # The kernel always starts a copy for the first span, so a rank with nothing to do gets one of one token.
    lengths = spans.length.at[0].max(1)
    contexts, rows, size = spans.start + lengths, table[spans.slot], shape.block_size
    if shape.window:
        # The kernel reads a context from its beginning, where the blocks are stale. Its mask needs only distances.
        passed = jnp.maximum(spans.start - shape.window + 1, 0) // size
        width = min(table.shape[1], (shape.window + len(tokens.span)) // size + 2)
        contexts -= passed * size
        rows = jnp.take_along_axis(rows, passed[:, None] + jnp.arange(width), axis=1, mode="clip")
    return StockMetadata(
        *cache_addresses(spans, tokens, table, blocks, shape.block_size),
        tokens.real,
        contexts=contexts,
        table=rows,
        ends=jnp.cumulative_sum(lengths, include_initial=True),
        used=(lengths > 0).sum(keepdims=True),
    )


def write_cache(cache: Array, k: Array, v: Array, block: Array, place: Array) -> Array:
    fresh = jnp.stack(cast_for_cache(k, v, cache.dtype), axis=2).reshape(len(k), *cache.shape[2:])
    return cache.at[block, place].set(fresh, mode="drop")


def _block_sizes(q: Array, cache: Array, table: Array) -> tuple[int, int]:
    """The nearest that JAX has tuned. Beyond its table, its own choice would not fit in vector memory."""
    (tokens, heads, head_dim), (_, block_size, planes, _) = q.shape, cache.shape
    heads, planes = stock.get_min_heads_per_blk(heads, planes, q.dtype, cache.dtype)
    nearest = min(max(tokens, 512), 4096), min(table.shape[1], max(2048 // block_size, 16))
    key = simplify_key((q.dtype, cache.dtype, heads, planes // 2, head_dim, block_size, *nearest))
    device = jax.sharding.get_abstract_mesh().abstract_device
    generation = re.match(r"TPU v\d", device.device_kind if device else "")
    tuned = TUNED_BLOCK_SIZES.get(generation[0] if generation else "", {})
    blocks, queries = tuned.get(key, (UNTUNED[0] // block_size, UNTUNED[1]))
    return min(blocks, table.shape[1]), min(queries, tokens)


@functools.partial(jax.jit, static_argnames="scoring")
def attend(
    q: Float[Array, "tokens heads head_dim"],
    k: Float[Array, "tokens kv_heads head_dim"],
    v: Float[Array, "tokens kv_heads head_dim"],
    cache: Array,
    metadata: StockMetadata,
    scoring: Scoring,
    sinks: None = None,
) -> tuple[Float[Array, "tokens heads head_dim"], Array]:
    cache = write_cache(cache, k, v, metadata.block, metadata.offset)
    blocks, queries = _block_sizes(q, cache, metadata.table)
    unit = None if cache.dtype == q.dtype else 1.0  # The kernel widens only what has a scale.
    out = stock.ragged_paged_attention(
        q,
        cache,
        metadata.contexts,
        metadata.table,
        metadata.ends,
        metadata.used,
        sm_scale=scoring.scale,
        sliding_window=scoring.window,
        soft_cap=scoring.soft_cap,
        k_scale=unit,
        v_scale=unit,
        num_kv_pages_per_block=blocks,
        num_queries_per_block=queries,
        vmem_limit_bytes=48 * 2**20,
    )
    return jnp.where(metadata.real[:, None, None], out, 0), cache  # Padding was never written.
