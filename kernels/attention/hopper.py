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
from jaxtyping import Array, Float

from podserve.kernels.attention import hopper_metadata, xla
from podserve.kernels.attention.base import AttentionShape, Scoring, cast_for_cache
from podserve.kernels.attention.hopper_metadata import HopperMetadata
from podserve.kernels.attention.hopper_tiles import (
    FP8,
    KEYS,
    Tile,
    attend_tiles,
    operand,
    product,
    shared,
    unsupported_cache_reason,
    widen,
)
from podserve.kernels.attention.hopper_write import write_rows
from podserve.kernels.device import Device
from podserve.kernels.hopper import Ref, unsupported_device_reason

RING = 4
BLOCKS_TO_FILL_CHIP = 512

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
    return unsupported_cache_reason(shape, dtype)


class KeysAndValues:
    """A stream of items: item 2n is round n's keys, and item 2n + 1 its values."""

    def __init__(
        self, tile: Tile, height: int, q: list[Ref], pieces: Ref, queries: Ref, ring: Ref, arrived: Ref
    ) -> None:
        self._tile, self._pieces, self._ring, self._arrived = tile, pieces, ring, arrived
        self._planes, self.outlet = 2 * q[0].shape[0], queries.at[:height]
        for item in range(RING):
            self._fetch(item)
        tile.load_queries(q[0], tile.head, self.outlet)
        plgpu.commit_smem()

    def _fetch(self, item: Array | int) -> None:
        tile, piece = self._tile, self._pieces.shape[1]

        @pl.when(item < 2 * tile.rounds)
        def _() -> None:
            buffer, plane = lax.rem(item, RING), 2 * tile.head + lax.rem(item, 2)
            for part in range(0, KEYS, piece):
                key = tile.first_key + lax.div(item, 2) * KEYS + part
                source = self._pieces.at[tile.piece(key, self._planes, plane)]
                plgpu.copy_gmem_to_smem(source, self._ring.at[buffer, pl.ds(part, piece)], self._arrived.at[buffer])

    def _wait(self, item: Array) -> Ref:
        plgpu.barrier_wait(self._arrived.at[lax.rem(item, RING)])
        return self._ring.at[lax.rem(item, RING)]

    def products(self, index: Array) -> Array:
        products = product(self.outlet, self._wait(2 * index).transpose((1, 0)))
        self._fetch(2 * index + RING)
        return products

    def values(self, index: Array) -> Ref:
        return self._wait(2 * index + 1)

    def release(self, index: Array) -> None:
        self._fetch(2 * index + 1 + RING)


class WidenedKeysAndValues(KeysAndValues):
    """The same from an FP8 cache. An item leaves the ring as soon as it has been widened."""

    def __init__(self, *arguments: Ref) -> None:
        *common, self._wide = arguments
        super().__init__(*common)

    def _widened(self, item: Array) -> Ref:
        widen(self._wait(item), self._wide)
        self._fetch(item + RING)
        return self._wide

    def products(self, index: Array) -> Array:
        return product(self.outlet, self._widened(2 * index).transpose((1, 0)))

    def values(self, index: Array) -> Ref:
        return self._widened(2 * index + 1)

    def release(self, index: Array) -> None:
        pass


@functools.partial(jax.jit, static_argnames=("scoring", "interpret"))
def attend(
    q: Float[Array, "tokens heads head_dim"],
    k: Float[Array, "tokens kv_heads head_dim"],
    v: Float[Array, "tokens kv_heads head_dim"],
    cache: Array,
    metadata: HopperMetadata,
    scoring: Scoring,
    sinks: Float[Array, " heads"] | None = None,
    interpret: bool = False,
) -> tuple[Float[Array, "tokens heads head_dim"], Array]:
    (tokens, kv_heads, head_dim), queries = k.shape, operand(q, cache)

    def by_head(x: Array) -> Array:
        return x.reshape(tokens, kv_heads, -1, head_dim).swapaxes(0, 1).reshape(kv_heads, -1, head_dim)

    # Queries, keys and values in one array, so that XLA makes them in one kernel.
    first, pairs = by_head(queries), by_head(jnp.stack(cast_for_cache(k, v, cache.dtype), axis=2)).astype(queries.dtype)
    spare = jnp.zeros((kv_heads, max(metadata.height - 2 * tokens, 0), head_dim), queries.dtype)
    rows = jnp.concatenate([first, pairs, spare], axis=1)
    cache = write_rows(cache, rows, first.shape[1], metadata.block, metadata.offset, interpret)
    stream = WidenedKeysAndValues if cache.dtype == FP8 else KeysAndValues
    scratch = [
        shared((metadata.height, head_dim), rows.dtype),
        shared((RING, KEYS, head_dim), cache.dtype),
        plgpu.Barrier(num_arrivals=pl.cdiv(KEYS, cache.shape[2]), num_barriers=RING),
        *([shared((KEYS, head_dim), rows.dtype)] if cache.dtype == FP8 else []),
    ]
    sinks = None if sinks is None else sinks.reshape(kv_heads, -1)
    out = attend_tiles(stream, scratch, [rows], cache, metadata, scoring, sinks, BLOCKS_TO_FILL_CHIP, interpret)
    return out.reshape(q.shape).astype(q.dtype), cache
