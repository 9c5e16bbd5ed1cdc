"""Ragged paged attention for NVIDIA Hopper, in Pallas Mosaic GPU.

A thread block takes one tile of queries and one KV head. It keeps the queries in shared memory, and streams 64 keys
and then their 64 values through a ring of buffers.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Bool, Float

from podserve.kernels.attention import hopper_metadata, xla
from podserve.kernels.attention.base import AttentionShape, Scoring, cast_for_cache
from podserve.kernels.attention.hopper_metadata import HopperMetadata
from podserve.kernels.attention.hopper_tiles import (
    FP8,
    KEYS,
    Tile,
    attend_tiles,
    cast_queries,
    matmul,
    unsupported_cache_reason,
    widen,
)
from podserve.kernels.device import Device
from podserve.kernels.hopper import Ref, launch, swizzled_smem, unsupported_device_reason

RING_SIZE = 4
THREAD_BLOCKS_TO_FILL_CHIP = 512

# The KV cache has the layout of the reference.
cache_shape = xla.cache_shape
to_canonical = xla.to_canonical
from_canonical = xla.from_canonical
write_cache = xla.write_cache
build_metadata = hopper_metadata.build_metadata


def unsupported_reason(device: Device, shape: AttentionShape, dtype: jnp.dtype) -> str | None:
    if reason := unsupported_device_reason(device):
        return reason
    if shape.latent:
        return "it has no latent attention"
    if shape.head_dim not in (64, 128, 256):
        return f"it needs a head_dim of 64, 128 or 256, not {shape.head_dim}"
    if shape.key_group_size:
        return "it cannot attend to selected keys"
    return unsupported_cache_reason(shape, dtype)


class KeysAndValues:
    """A stream of items: item 2n is round n's keys, and item 2n + 1 its values."""

    def __init__(
        self, tile: Tile, height: int, q: list[Ref], segments: Ref, queries: Ref, ring: Ref, arrived: Ref
    ) -> None:
        self._tile, self._segments, self._ring, self._arrived = tile, segments, ring, arrived
        self._cached_heads = 2 * q[0].shape[0]
        self.output_buffer = queries.at[:height]
        for item in range(RING_SIZE):
            self._fetch(item)
        tile.load_queries(q[0], tile.head, self.output_buffer)
        plgpu.commit_smem()

    def _fetch(self, item: Array | int) -> None:
        tile, length = self._tile, self._segments.shape[1]

        @pl.when(item < 2 * tile.rounds)
        def _() -> None:
            buffer, cached_head = lax.rem(item, RING_SIZE), 2 * tile.head + lax.rem(item, 2)
            for part in range(0, KEYS, length):
                key = tile.first_key + lax.div(item, 2) * KEYS + part
                source = self._segments.at[tile.segment(key, self._cached_heads, cached_head)]
                plgpu.copy_gmem_to_smem(source, self._ring.at[buffer, pl.ds(part, length)], self._arrived.at[buffer])

    def _wait(self, item: Array) -> Ref:
        plgpu.barrier_wait(self._arrived.at[lax.rem(item, RING_SIZE)])
        return self._ring.at[lax.rem(item, RING_SIZE)]

    def products(self, index: Array) -> Array:
        products = matmul(self.output_buffer, self._wait(2 * index).transpose((1, 0)))
        self._fetch(2 * index + RING_SIZE)
        return products

    def values(self, index: Array) -> Ref:
        return self._wait(2 * index + 1)

    def release(self, index: Array) -> None:
        self._fetch(2 * index + 1 + RING_SIZE)


class WidenedKeysAndValues(KeysAndValues):
    """The same from an FP8 KV cache. An item leaves the ring as soon as it has been widened."""

    def __init__(self, *arguments: Ref) -> None:
        *common, self._float16 = arguments
        super().__init__(*common)

    def _widened(self, item: Array) -> Ref:
        widen(self._wait(item), self._float16)
        self._fetch(item + RING_SIZE)
        return self._float16

    def products(self, index: Array) -> Array:
        return matmul(self.output_buffer, self._widened(2 * index).transpose((1, 0)))

    def values(self, index: Array) -> Ref:
        return self._widened(2 * index + 1)

    def release(self, index: Array) -> None:
        pass


def _write_rows(
    cache: Array, rows: Float[Array, "kv_heads rows head_dim"], first: int, metadata: HopperMetadata, interpret: bool
) -> Array:
    """As `write_cache`, where from `first` on the rows hold each token's key and then its value.

    With the rotation fused into it, XLA's scatter takes seven times as long over a prompt.
    """
    target = jax.new_ref(cache.reshape(len(cache), len(rows), 2, *cache.shape[2:]))

    def run(rows: Ref, blocks: Ref, offsets: Ref) -> None:
        token = lax.axis_index("token")
        block, offset, key_and_value = blocks[token], offsets[token], rows[:, pl.ds(first + 2 * token, 2)]

        @pl.when(block < len(cache))
        def _() -> None:
            target[block, :, :, offset] = key_and_value.astype(cache.dtype)

    launch(run, "write_cache", {"token": len(metadata.block)}, [], interpret)(rows, metadata.block, metadata.offset)
    return jax.freeze(target).reshape(cache.shape)


def _by_head(x: Float[Array, "tokens ... head_dim"], kv_heads: int) -> Float[Array, "kv_heads rows head_dim"]:
    head_dim = x.shape[-1]
    return x.reshape(len(x), kv_heads, -1, head_dim).swapaxes(0, 1).reshape(kv_heads, -1, head_dim)


def _attend_rows(
    rows: Float[Array, "kv_heads rows head_dim"],
    cache: Array,
    metadata: HopperMetadata,
    scoring: Scoring,
    sinks: Float[Array, " heads"] | None,
    interpret: bool,
) -> Float[Array, "tokens kv_heads group head_dim"]:
    kv_heads, _, head_dim = rows.shape
    scratch = [
        swizzled_smem((metadata.height, head_dim), rows.dtype),
        swizzled_smem((RING_SIZE, KEYS, head_dim), cache.dtype),
        plgpu.Barrier(num_arrivals=pl.cdiv(KEYS, cache.shape[2]), num_barriers=RING_SIZE),
    ]
    if cache.dtype == FP8:
        scratch.append(swizzled_smem((KEYS, head_dim), rows.dtype))
    stream = WidenedKeysAndValues if cache.dtype == FP8 else KeysAndValues
    if sinks is not None:
        sinks = sinks.reshape(kv_heads, -1)
    return attend_tiles(stream, scratch, [rows], cache, metadata, scoring, sinks, THREAD_BLOCKS_TO_FILL_CHIP, interpret)


@functools.partial(jax.jit, static_argnames=("scoring", "interpret"))
def attend(
    q: Float[Array, "tokens heads head_dim"],
    k: Float[Array, "tokens kv_heads head_dim"],
    v: Float[Array, "tokens kv_heads head_dim"],
    cache: Array,
    metadata: HopperMetadata,
    scoring: Scoring,
    sinks: Float[Array, " heads"] | None = None,
    selected: Bool[Array, "tokens key_groups"] | None = None,
    interpret: bool = False,
) -> tuple[Float[Array, "tokens heads head_dim"], Array]:
    tokens, kv_heads, head_dim = k.shape
    # Queries, keys and values in one array, so that XLA makes them in one kernel.
    query_rows = _by_head(cast_queries(q, cache), kv_heads)
    kv_rows = _by_head(jnp.stack(cast_for_cache(k, v, cache.dtype), axis=2), kv_heads).astype(query_rows.dtype)
    padding = jnp.zeros((kv_heads, max(metadata.height - 2 * tokens, 0), head_dim), query_rows.dtype)
    rows = jnp.concatenate([query_rows, kv_rows, padding], axis=1)
    cache = _write_rows(cache, rows, query_rows.shape[1], metadata, interpret)
    return _attend_rows(rows, cache, metadata, scoring, sinks, interpret).reshape(q.shape).astype(q.dtype), cache


@functools.partial(jax.jit, static_argnames=("scoring", "interpret"))
def attend_cached(
    q: Float[Array, "tokens heads head_dim"],
    cache: Array,
    metadata: HopperMetadata,
    scoring: Scoring,
    sinks: Float[Array, " heads"] | None = None,
    selected: Bool[Array, "tokens key_groups"] | None = None,
    interpret: bool = False,
) -> Float[Array, "tokens heads head_dim"]:
    query_rows = _by_head(cast_queries(q, cache), kv_heads=cache.shape[1] // 2)
    rows = jnp.pad(query_rows, ((0, 0), (0, metadata.height), (0, 0)))
    return _attend_rows(rows, cache, metadata, scoring, sinks, interpret).reshape(q.shape).astype(q.dtype)
