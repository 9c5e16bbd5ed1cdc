"""JAX's own ragged paged attention for TPUs, whose block sizes were tuned on hardware."""

import functools
import re
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu.ragged_paged_attention import kernel as stock
from jax.experimental.pallas.ops.tpu.ragged_paged_attention.tuned_block_sizes import TUNED_BLOCK_SIZES, simplify_key
from jaxtyping import Array, Float, Int

from podserve.kernels.attention.base import Geometry, Scoring, Spans, Tokens, addresses, stored

UNTUNED = 512, 32  # keys and queries at a time
LARGEST_BLOCK = 512


class Plan(NamedTuple):
    block: Int[Array, " tokens"]
    place: Int[Array, " tokens"]
    real: Array
    # As the kernel takes them:
    contexts: Int[Array, " spans"]
    table: Int[Array, "spans blocks"]
    ends: Int[Array, " spans+1"]
    used: Int[Array, " 1"]


def obstacle(geometry: Geometry, dtype: jnp.dtype) -> str | None:
    if geometry.sinks:
        return "it has no sinks"
    if geometry.chunked:
        return "it has no chunked attention"
    if geometry.latent:
        return "it has no latent attention"
    if dtype == jnp.float32:
        return "it is not tuned for float32"
    if geometry.head_dim != 128:
        return f"it needs a head_dim of 128, not {geometry.head_dim}"
    if (words := geometry.kv_heads * dtype.itemsize / 2) not in (1, 2, 4) and words % 8:
        return f"it cannot tile {geometry.kv_heads} KV heads in {dtype}"
    if geometry.block_size.bit_count() > 1 or not 16 <= geometry.block_size <= LARGEST_BLOCK:
        return f"it needs a --block-size that is a power of two from 16 to {LARGEST_BLOCK}, not {geometry.block_size}"
    return None


def cache_shape(blocks: int, geometry: Geometry) -> tuple[int, ...]:
    return (blocks, geometry.block_size, 2 * geometry.kv_heads, geometry.head_dim)


def to_canonical(blocks: Array, geometry: Geometry) -> Array:
    return blocks.swapaxes(1, 2).reshape(len(blocks), geometry.kv_heads, 2, geometry.block_size, geometry.head_dim)


def from_canonical(blocks: Array, geometry: Geometry) -> Array:
    return blocks.reshape(len(blocks), geometry.planes, geometry.block_size, geometry.head_dim).swapaxes(1, 2)


def plan(spans: Spans, tokens: Tokens, table: Array, blocks: int, geometry: Geometry) -> Plan:
    # The kernel always starts a copy for the first span, so a rank with nothing to do gets one of one token.
    lengths = spans.length.at[0].max(1)
    contexts, rows, size = spans.start + lengths, table[spans.slot], geometry.block_size
    if geometry.window:
        # The kernel reads a context from its beginning, where the blocks are stale. Its mask needs only distances.
        passed = jnp.maximum(spans.start - geometry.window + 1, 0) // size
        width = min(table.shape[1], (geometry.window + len(tokens.span)) // size + 2)
        contexts -= passed * size
        rows = jnp.take_along_axis(rows, passed[:, None] + jnp.arange(width), axis=1, mode="clip")
    return Plan(
        *addresses(spans, tokens, table, blocks, geometry.block_size),
        tokens.real,
        contexts=contexts,
        table=rows,
        ends=jnp.cumulative_sum(lengths, include_initial=True),
        used=(lengths > 0).sum(keepdims=True),
    )


def write(cache: Array, k: Array, v: Array, block: Array, place: Array) -> Array:
    fresh = jnp.stack(stored(k, v, cache.dtype), axis=2).reshape(len(k), *cache.shape[2:])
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
    plan: Plan,
    scoring: Scoring,
    sinks: None = None,
) -> tuple[Float[Array, "tokens heads head_dim"], Array]:
    cache = write(cache, k, v, plan.block, plan.place)
    blocks, queries = _block_sizes(q, cache, plan.table)
    unit = None if cache.dtype == q.dtype else 1.0  # The kernel widens only what has a scale.
    out = stock.ragged_paged_attention(
        q,
        cache,
        plan.contexts,
        plan.table,
        plan.ends,
        plan.used,
        sm_scale=scoring.scale,
        sliding_window=scoring.window,
        soft_cap=scoring.soft_cap,
        k_scale=unit,
        v_scale=unit,
        num_kv_pages_per_block=blocks,
        num_queries_per_block=queries,
        vmem_limit_bytes=48 * 2**20,
    )
    return jnp.where(plan.real[:, None, None], out, 0), cache  # Padding was never written.
