"""Ragged paged attention for NVIDIA Hopper, in Pallas Mosaic GPU.

A thread block takes one tile of queries and one KV head. It keeps the queries in shared memory, and streams 64 keys
and then their 64 values through a ring of buffers. With a head_dim of 512, the keys come in two bands, and only the
thread block's own band of the values follows.
"""

import functools
import math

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
    channels_smem,
    split_channels,
    unsupported_cache_reason,
    widen,
)
from podserve.kernels.device import Device
from podserve.kernels.hopper import WARPGROUP_THREADS, Ref, launch, matmul, unsupported_device_reason

HEAD_DIMS = 64, 80, 96, 112, 128, 192, 256, 512
RING_SIZE = 4
THREAD_BLOCKS_TO_FILL_CHIP = 512

# The KV cache has the layout of the reference.
cache_shape = xla.cache_shape
to_canonical = xla.to_canonical
from_canonical = xla.from_canonical
write_cache = xla.write_cache
build_metadata = hopper_metadata.build_metadata
see_ahead = hopper_metadata.see_ahead


def unsupported_reason(device: Device, shape: AttentionShape, dtype: jnp.dtype) -> str | None:
    if reason := unsupported_device_reason(device):
        return reason
    if shape.latent:
        return "it has no latent attention"
    if shape.head_dim not in HEAD_DIMS:
        return f"it needs a head_dim of {', '.join(map(str, HEAD_DIMS[:-1]))} or {HEAD_DIMS[-1]}, not {shape.head_dim}"
    if dtype == FP8 and shape.head_dim % 32:  # The narrowest tile of shared memory has 32 bytes in a row.
        return f"it needs a head_dim that is a multiple of 32 for an FP8 cache, not {shape.head_dim}"
    return unsupported_cache_reason(shape, dtype)


class KeysAndValues:
    """A stream of items. A round has one for each band of its keys, and then one for its values."""

    def __init__(
        self, tile: Tile, height: int, q: Ref, segments: Ref, queries: list[Ref], ring: Ref, arrived: Ref
    ) -> None:
        self._tile, self._segments, self._ring, self._arrived = tile, segments, ring, arrived
        self._cached_heads, self._items_per_round = 2 * q.shape[0], tile.bands + 1
        self._queries = [band.at[:height] for band in queries]
        self.output_buffer = self._queries[0]
        for item in range(RING_SIZE):
            self._fetch(item)
        for later, band in enumerate(self._queries):
            tile.load_queries(q, tile.channels(later), band)
        plgpu.commit_smem()

    def _fetch(self, item: Array | int) -> None:
        tile, length = self._tile, self._segments.shape[1]

        @pl.when(item < self._items_per_round * tile.rounds)
        def _() -> None:
            index, in_round = lax.div(item, self._items_per_round), lax.rem(item, self._items_per_round)
            buffer, cached_head = lax.rem(item, RING_SIZE), 2 * tile.head + lax.div(in_round, tile.bands)
            for part in range(0, KEYS, length):
                number = tile.segment(tile.first_key + index * KEYS + part, self._cached_heads, cached_head)
                source = self._segments.at[number, :, tile.channels(in_round)]
                plgpu.copy_gmem_to_smem(source, self._ring.at[buffer, pl.ds(part, length)], self._arrived.at[buffer])

    def _acquire(self, item: Array) -> Ref:
        plgpu.barrier_wait(self._arrived.at[lax.rem(item, RING_SIZE)])
        return self._ring.at[lax.rem(item, RING_SIZE)]

    def _release(self, item: Array) -> None:
        self._fetch(item + RING_SIZE)

    def products(self, index: Array) -> Array:
        by_band = []
        for later, queries in enumerate(self._queries):
            item = index * self._items_per_round + later
            by_band.append(matmul(queries, self._acquire(item).transpose((1, 0))))
            self._release(item)
        return functools.reduce(jnp.add, by_band)

    def values(self, index: Array) -> Ref:
        return self._acquire(index * self._items_per_round + self._tile.bands)

    def release(self, index: Array) -> None:
        self._release(index * self._items_per_round + self._tile.bands)


class WidenedKeysAndValues(KeysAndValues):
    """The same from an FP8 KV cache. An item leaves the ring as soon as it has been widened."""

    def __init__(self, *arguments: Ref) -> None:
        *common, self._float16 = arguments
        super().__init__(*common)

    def _acquire(self, item: Array) -> Ref:
        widen(super()._acquire(item), self._float16)
        super()._release(item)
        return self._float16

    def _release(self, item: Array) -> None:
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
        block, offset, source = blocks[token], offsets[token], rows.at[:, pl.ds(first + 2 * token, 2)]
        # Left to itself, the compiler may give a thread three neighbours, which it then cannot convert to FP8.
        neighbours = math.gcd(math.prod(source.shape) // WARPGROUP_THREADS, 4)
        key_and_value = plgpu.load(source, layout=plgpu.Layout.WG_STRIDED(source.shape, neighbours), optimized=False)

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
    selected: Bool[Array, "tokens key_groups"] | None,
    interpret: bool,
) -> Float[Array, "tokens kv_heads group head_dim"]:
    bands, width = split_channels(rows.shape[2])
    scratch = [
        [channels_smem((metadata.height, width), rows.dtype) for _ in range(bands)],
        channels_smem((RING_SIZE, KEYS, width), cache.dtype),
        plgpu.Barrier(num_arrivals=pl.cdiv(KEYS, cache.shape[2]), num_barriers=RING_SIZE),
    ]
    if cache.dtype == FP8:
        scratch.append(channels_smem((KEYS, width), rows.dtype))
    stream = WidenedKeysAndValues if cache.dtype == FP8 else KeysAndValues
    return attend_tiles(
        stream, scratch, rows, cache, metadata, scoring, sinks, selected, THREAD_BLOCKS_TO_FILL_CHIP, interpret
    )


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
    if 2 * kv_heads * head_dim % WARPGROUP_THREADS:  # `_write_rows` gives each thread an equal share of a token.
        cache = write_cache(cache, k, v, metadata.block, metadata.offset)
        return attend_cached(q, cache, metadata, scoring, sinks, selected, interpret), cache

    # Queries, keys and values in one array, so that XLA makes them in one kernel.
    query_rows = _by_head(cast_queries(q, cache), kv_heads)
    kv_rows = _by_head(jnp.stack(cast_for_cache(k, v, cache.dtype), axis=2), kv_heads).astype(query_rows.dtype)
    padding = jnp.zeros((kv_heads, max(metadata.height - 2 * tokens, 0), head_dim), query_rows.dtype)
    rows = jnp.concatenate([query_rows, kv_rows, padding], axis=1)
    cache = _write_rows(cache, rows, query_rows.shape[1], metadata, interpret)
    output = _attend_rows(rows, cache, metadata, scoring, sinks, selected, interpret)
    return output.reshape(q.shape).astype(q.dtype), cache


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
    return _attend_rows(rows, cache, metadata, scoring, sinks, selected, interpret).reshape(q.shape).astype(q.dtype)
