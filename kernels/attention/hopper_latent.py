"""Latent attention for NVIDIA Hopper, in Pallas Mosaic GPU.

A key arrives in parts: the thread block's own band, which is also its value, any other band, and the rotary channels.

The queries stay in shared memory. With a latent of 512, they and two rounds of keys take 3 * 72 KiB, of the 227 that a
block may have. Two rounds in FP8 and one widened take as much.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Bool, Float

from podserve.kernels.attention import hopper_metadata, xla
from podserve.kernels.attention.base import AttentionShape, Scoring
from podserve.kernels.attention.hopper_metadata import HopperMetadata
from podserve.kernels.attention.hopper_tiles import (
    FP8,
    KEYS,
    Tile,
    attend_tiles,
    cast_queries,
    split_channels,
    unsupported_cache_reason,
    widen,
)
from podserve.kernels.device import Device
from podserve.kernels.hopper import MULTIPROCESSORS, WGMMA_ROWS, Ref, swizzled_smem, unsupported_device_reason

LATENTS, ROTARY = (256, 512), 64
RING_SIZE = 2
THREAD_BLOCKS_TO_FILL_CHIP = 2 * MULTIPROCESSORS  # Only one fits on each at a time.

# The KV cache has the layout of the reference.
cache_shape = xla.cache_shape
to_canonical = xla.to_canonical
from_canonical = xla.from_canonical
write_cache = xla.write_cache
build_metadata = hopper_metadata.build_metadata


def unsupported_reason(device: Device, shape: AttentionShape, dtype: jnp.dtype) -> str | None:
    if reason := unsupported_device_reason(device):
        return reason
    if shape.latent not in LATENTS or shape.head_dim != shape.latent + ROTARY:
        return f"it needs a latent of {' or '.join(map(str, LATENTS))}, and {ROTARY} rotary channels"
    return unsupported_cache_reason(shape, dtype)


class Latents:
    """A stream of keys in parts, the first of which is the values."""

    def __init__(
        self, tile: Tile, height: int, q: Ref, segments: Ref, rings: list[Ref], queries: list[Ref], arrived: Ref
    ) -> None:
        self._tile, self._segments, self._rings, self._queries, self._arrived = tile, segments, rings, queries, arrived
        self._channels = [*map(tile.channels, range(tile.bands)), pl.Slice(q.shape[2] - ROTARY, ROTARY)]
        self.output_buffer = queries[0]
        for index in range(RING_SIZE):
            self._fetch(index)
        for channels, part in zip(self._channels, queries, strict=True):
            tile.load_queries(q, channels, part)
        plgpu.commit_smem()

    def _fetch(self, index: Array | int) -> None:
        tile, length = self._tile, self._segments.shape[1]

        @pl.when(index < tile.rounds)
        def _() -> None:
            buffer = lax.rem(index, RING_SIZE)
            for part in range(0, KEYS, length):
                number = tile.segment(tile.first_key + index * KEYS + part, cached_heads=1, cached_head=0)
                for ring, columns in zip(self._rings, self._channels, strict=True):
                    source = self._segments.at[number, :, columns]
                    plgpu.copy_gmem_to_smem(source, ring.at[buffer, pl.ds(part, length)], self._arrived.at[buffer])

    def _keys(self, index: Array) -> list[Ref]:
        buffer = lax.rem(index, RING_SIZE)
        plgpu.barrier_wait(self._arrived.at[buffer])
        return [ring.at[buffer] for ring in self._rings]

    def products(self, index: Array) -> Array:
        parts = self._keys(index)

        def run(accumulator: Ref) -> Array:
            for queries, keys in zip(self._queries, parts, strict=True):
                plgpu.wgmma(accumulator, queries, keys.transpose((1, 0)))
            return accumulator[...]

        return pl.run_scoped(run, plgpu.ACC((WGMMA_ROWS, KEYS), jnp.float32))

    def values(self, index: Array) -> Ref:
        return self._rings[0].at[lax.rem(index, RING_SIZE)]

    def release(self, index: Array) -> None:
        self._fetch(index + RING_SIZE)


class WidenedLatents(Latents):
    """The same from an FP8 KV cache. A round leaves the rings as soon as it has been widened."""

    def __init__(self, *arguments: Ref) -> None:
        *common, self._float16 = arguments
        super().__init__(*common)

    def _keys(self, index: Array) -> list[Ref]:
        for fp8, float16 in zip(super()._keys(index), self._float16, strict=True):
            widen(fp8, float16)
        self._fetch(index + RING_SIZE)
        return self._float16

    def values(self, index: Array) -> Ref:
        return self._float16[0]

    def release(self, index: Array) -> None:
        pass


@functools.partial(jax.jit, static_argnames=("scoring", "interpret"))
def attend(
    q: Float[Array, "tokens heads head_dim"],
    k: Float[Array, "tokens 1 head_dim"],
    v: None,
    cache: Array,
    metadata: HopperMetadata,
    scoring: Scoring,
    sinks: Float[Array, " heads"] | None = None,
    selected: Bool[Array, "tokens key_groups"] | None = None,
    interpret: bool = False,
) -> tuple[Float[Array, "tokens heads latent"], Array]:
    cache = write_cache(cache, k, v, metadata.block, metadata.offset)
    return attend_cached(q, cache, metadata, scoring, sinks, selected, interpret), cache


@functools.partial(jax.jit, static_argnames=("scoring", "interpret"))
def attend_cached(
    q: Float[Array, "tokens heads head_dim"],
    cache: Array,
    metadata: HopperMetadata,
    scoring: Scoring,
    sinks: Float[Array, " heads"] | None = None,
    selected: Bool[Array, "tokens key_groups"] | None = None,
    interpret: bool = False,
) -> Float[Array, "tokens heads latent"]:
    rows = jnp.pad(cast_queries(q, cache).reshape(1, -1, q.shape[2]), ((0, 0), (0, WGMMA_ROWS), (0, 0)))
    bands, band_width = split_channels(q.shape[2] - ROTARY)
    widths = [band_width] * bands + [ROTARY]
    scratch = [
        [swizzled_smem((RING_SIZE, KEYS, width), cache.dtype) for width in widths],
        [swizzled_smem((WGMMA_ROWS, width), rows.dtype) for width in widths],
        plgpu.Barrier(num_arrivals=len(widths) * pl.cdiv(KEYS, cache.shape[2]), num_barriers=RING_SIZE),
    ]
    if cache.dtype == FP8:
        scratch.append([swizzled_smem((KEYS, width), rows.dtype) for width in widths])
    stream = WidenedLatents if cache.dtype == FP8 else Latents
    out = attend_tiles(
        stream, scratch, rows, cache, metadata, scoring, sinks, selected, THREAD_BLOCKS_TO_FILL_CHIP, interpret
    )
    return out[:, 0].astype(q.dtype)
