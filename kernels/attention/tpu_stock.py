"""JAX's own ragged paged attention for TPUs, whose block sizes were tuned on hardware."""

import functools
import re
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu.ragged_paged_attention import kernel as stock
from jax.experimental.pallas.ops.tpu.ragged_paged_attention.tuned_block_sizes import TUNED_BLOCK_SIZES, simplify_key
from jaxtyping import Array, Bool, Float, Int

from podserve.kernels.attention.base import AttentionShape, Scoring, cache_addresses, cast_for_cache
from podserve.kernels.device import Device
from podserve.kernels.ragged import Spans, Tokens
from podserve.kernels.tpu import traced_device_kind, traced_generation, vmem_limit

UNTUNED_KEYS, UNTUNED_QUERIES = 512, 32  # at a time
MAX_BLOCK_SIZE = 512


class StockMetadata(NamedTuple):
    block: Int[Array, " tokens"]
    offset: Int[Array, " tokens"]
    real: Bool[Array, " tokens"]
    # Under the kernel's own names:
    kv_lens: Int[Array, " spans"]
    page_indices: Int[Array, "spans blocks"]
    cu_q_lens: Int[Array, " spans+1"]
    num_seqs: Int[Array, " 1"]


def unsupported_reason(device: Device, shape: AttentionShape, dtype: jnp.dtype) -> str | None:
    if shape.sinks:
        return "it has no sinks"
    if shape.chunked:
        return "it has no chunked attention"
    if shape.latent:
        return "it has no latent attention"
    if shape.key_group_size:
        return "it cannot attend to selected keys"
    if dtype == jnp.float32:
        return "it is not tuned for float32"
    if shape.head_dim != 128:
        return f"it needs a head_dim of 128, not {shape.head_dim}"
    sublanes = shape.combined_kv_heads * dtype.itemsize / 4  # that one token's heads fill
    if sublanes not in (1, 2, 4) and sublanes % 8:
        return f"it cannot tile {shape.kv_heads} KV heads in {dtype}"
    if shape.block_size.bit_count() > 1 or not 16 <= shape.block_size <= MAX_BLOCK_SIZE:
        return f"it needs a --block-size that is a power of two from 16 to {MAX_BLOCK_SIZE}, not {shape.block_size}"
    return None


def cache_shape(blocks: int, shape: AttentionShape) -> tuple[int, ...]:
    return (blocks, shape.block_size, shape.combined_kv_heads, shape.head_dim)


def to_canonical(blocks: Array, shape: AttentionShape) -> Array:
    return blocks.swapaxes(1, 2).reshape(len(blocks), shape.kv_heads, 2, shape.block_size, shape.head_dim)


def from_canonical(blocks: Array, shape: AttentionShape) -> Array:
    return blocks.reshape(len(blocks), shape.combined_kv_heads, shape.block_size, shape.head_dim).swapaxes(1, 2)


def build_metadata(spans: Spans, tokens: Tokens, table: Array, blocks: int, shape: AttentionShape) -> StockMetadata:
    # The kernel always starts a copy for the first span, so a DP rank with nothing to do gets one of one token.
    lengths = spans.length.at[0].max(1)
    kv_lens, rows = spans.start + lengths, table[spans.slot]
    if shape.window:
        # The kernel reads a context from its beginning, where the blocks are stale. Its mask needs only distances.
        stale_blocks = jnp.maximum(spans.start - shape.window + 1, 0) // shape.block_size
        width = min(table.shape[1], (shape.window + len(tokens.span)) // shape.block_size + 2)
        kv_lens -= stale_blocks * shape.block_size
        rows = jnp.take_along_axis(rows, stale_blocks[:, None] + jnp.arange(width), axis=1, mode="clip")
    return StockMetadata(
        *cache_addresses(spans, tokens, table, blocks, shape.block_size),
        tokens.real,
        kv_lens=kv_lens,
        page_indices=rows,
        cu_q_lens=jnp.cumulative_sum(lengths, include_initial=True),
        num_seqs=(lengths > 0).sum(keepdims=True),
    )


def write_cache(cache: Array, k: Array, v: Array, block: Array, offset: Array) -> Array:
    fresh = jnp.stack(cast_for_cache(k, v, cache.dtype), axis=2).reshape(len(k), *cache.shape[2:])
    return cache.at[block, offset].set(fresh, mode="drop")


def _block_sizes(q: Array, cache: Array, table_width: int) -> tuple[int, int]:
    """The cache blocks and the queries to take at a time: the nearest that JAX has tuned.

    Beyond its table, its own choice would not fit in vector memory.
    """
    tokens, heads, head_dim = q.shape
    _, block_size, combined_kv_heads, _ = cache.shape
    heads, combined_kv_heads = stock.get_min_heads_per_blk(heads, combined_kv_heads, q.dtype, cache.dtype)
    nearest_tokens = min(max(tokens, 512), 4096)
    nearest_width = min(table_width, max(2048 // block_size, 16))
    case = q.dtype, cache.dtype, heads, combined_kv_heads // 2, head_dim, block_size, nearest_tokens, nearest_width
    version = re.match(r"TPU v\d", traced_device_kind())
    tuned = TUNED_BLOCK_SIZES.get(version[0], {}) if version else {}
    blocks, queries = tuned.get(simplify_key(case), (UNTUNED_KEYS // block_size, UNTUNED_QUERIES))
    return min(blocks, table_width), min(queries, tokens)


@functools.partial(jax.jit, static_argnames="scoring")
def attend(
    q: Float[Array, "tokens heads head_dim"],
    k: Float[Array, "tokens kv_heads head_dim"],
    v: Float[Array, "tokens kv_heads head_dim"],
    cache: Array,
    metadata: StockMetadata,
    scoring: Scoring,
    sinks: None = None,
    selected: None = None,
) -> tuple[Float[Array, "tokens heads head_dim"], Array]:
    cache = write_cache(cache, k, v, metadata.block, metadata.offset)
    return attend_cached(q, cache, metadata, scoring, sinks, selected), cache


@functools.partial(jax.jit, static_argnames="scoring")
def attend_cached(
    q: Float[Array, "tokens heads head_dim"],
    cache: Array,
    metadata: StockMetadata,
    scoring: Scoring,
    sinks: None = None,
    selected: None = None,
) -> Float[Array, "tokens heads head_dim"]:
    blocks, queries = _block_sizes(q, cache, metadata.page_indices.shape[1])
    cache_scale = None if cache.dtype == q.dtype else 1.0  # The kernel widens only what has a scale.
    out = stock.ragged_paged_attention(
        q,
        cache,
        metadata.kv_lens,
        metadata.page_indices,
        metadata.cu_q_lens,
        metadata.num_seqs,
        sm_scale=scoring.scale,
        sliding_window=scoring.window,
        soft_cap=scoring.soft_cap,
        k_scale=cache_scale,
        v_scale=cache_scale,
        num_kv_pages_per_block=blocks,
        num_queries_per_block=queries,
        vmem_limit_bytes=vmem_limit(traced_generation()),
    )
    # The rows of padding were never written.
    return jnp.where(metadata.real[:, None, None], out, 0)
