"""Recurrent layers on a ragged batch for TPUs, in Pallas: one launch a layer. `base.py` defines the rules.

A step of the grid takes a tile of the batch's tokens, and runs the part of each span that lies in it. A part of a few
tokens, such as a decode or a span of drafts, goes token by token. A longer one is a chunk, which is made of matmuls.
Tiles are cut without regard to spans, so nothing is ever sliced at an unaligned token.

A span's state comes into vector memory before its first token, stays there from tile to tile, and leaves after the
last token that is committed. So it is read once and written once, and no other block of the pool is touched.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float, Int

from podserve.config.chips import LANES, MIB, generation_of
from podserve.kernels.device import Device
from podserve.kernels.ragged import Spans, Tokens, round_up
from podserve.kernels.recurrent.base import MAX_DRAFT_SPAN, Cache, RecurrentShape, RecurrentWeights, state_blocks
from podserve.kernels.recurrent.tpu_layout import ROW_ALIGNMENT, Bands
from podserve.kernels.recurrent.tpu_rules import FIRST_TAP, TILE_TOKENS, Tile, band_rows
from podserve.kernels.recurrent.tpu_states import SpanTable, StateRing, ring_slots
from podserve.kernels.tpu import Ref, traced_generation, vmem_limit

SPILL_BYTES = 4 * MIB  # for the compiler, since a chunk's values do not fit in registers


class TpuMetadata(NamedTuple):
    spans: SpanTable
    first_span: Int[Array, " tiles"]  # of those that have tokens in each tile
    end_span: Int[Array, " tiles"]
    token_count: Int[Array, " 1"]  # without padding


class Scratch(NamedTuple):
    history_slots: Any
    matrix_slots: Any
    tokens: Any
    history: Any
    prepared: Any


def _scratch(bands: Bands, dtype: jnp.dtype, limit: int) -> Scratch:
    slots = ring_slots(4 * math.prod(bands.matrices_shape), limit)
    return Scratch(
        history_slots=pltpu.VMEM((slots, *bands.history_shape), dtype),
        matrix_slots=pltpu.VMEM((slots, *bands.matrices_shape), jnp.float32),
        tokens=pltpu.VMEM((bands.rows * TILE_TOKENS, LANES), jnp.float32),
        history=pltpu.VMEM(bands.history_shape, jnp.float32),
        prepared=pltpu.VMEM((3, bands.rows, LANES), jnp.float32),
    )


def _vmem_bytes(bands: Bands, dtype: jnp.dtype, limit: int) -> int:
    unused_gate = bands.values if bands.shape.rule == "mamba2" else 0
    inputs_and_outputs = TILE_TOKENS * (unused_gate + bands.count + bands.values) * LANES * dtype.itemsize
    gates_and_weights = (2 * TILE_TOKENS + (FIRST_TAP + bands.shape.conv_kernel) * bands.rows) * LANES * 4
    scratch = sum(math.prod(part.shape) * jnp.dtype(part.dtype).itemsize for part in _scratch(bands, dtype, limit))
    return 2 * (inputs_and_outputs + gates_and_weights) + scratch + SPILL_BYTES


def unsupported_reason(device: Device, shape: RecurrentShape, dtype: jnp.dtype) -> str | None:
    if dtype not in (jnp.bfloat16, jnp.float32):
        return f"it needs bfloat16 or float32, not {dtype}"
    if shape.key_dim != LANES:
        return f"it needs a key head_dim or state size of {LANES}, not {shape.key_dim}"
    value_dims = (32, 64, LANES) if shape.rule == "mamba2" else (LANES,)
    if shape.value_dim not in value_dims:
        return f"it needs a value head_dim of {' or '.join(map(str, value_dims))}, not {shape.value_dim}"
    group_channels = shape.value_channels // shape.key_heads
    if shape.key_heads > 1 and group_channels % LANES:
        return f"it needs a multiple of {LANES} channels in each group of heads, not {group_channels}"
    if shape.heads > LANES:
        return f"it takes up to {LANES} heads a device, not {shape.heads}"
    limit = vmem_limit(generation_of(device.device_kind))
    needed = _vmem_bytes(Bands(shape), dtype, limit)
    if needed > limit:
        return f"{shape.heads} heads a device need {needed / MIB:.1f} MiB of vector memory, and it has {limit // MIB}"
    return None


def cache_shapes(blocks: int, shape: RecurrentShape) -> tuple[tuple[int, ...], tuple[int, ...]]:
    bands = Bands(shape)
    return (blocks, *bands.history_shape), (blocks, *bands.matrices_shape)


def to_canonical(cache: Cache, shape: RecurrentShape) -> tuple[Array, Array]:
    history, matrices = cache
    return Bands(shape).from_rows(history), Bands(shape).from_matrices(matrices)


def from_canonical(canonical: tuple[Array, Array], shape: RecurrentShape) -> Cache:
    history, matrices = canonical
    return Bands(shape).to_rows(history), Bands(shape).to_matrices(matrices)


def build_metadata(
    spans: Spans,
    tokens: Tokens,
    table: Int[Array, "slots width"],
    blocks: int,
    block_size: int,
    committed: Array | None = None,
) -> TpuMetadata:
    offset, used = spans.offset, spans.length > 0
    top = jnp.arange(0, len(tokens.span), TILE_TOKENS)[:, None]
    return TpuMetadata(
        SpanTable(offset, spans.length, *state_blocks(spans, table, blocks, block_size, committed)),
        first_span=(used & (offset + spans.length <= top)).sum(axis=1),
        end_span=(used & (offset < top + TILE_TOKENS)).sum(axis=1),
        token_count=spans.length.sum(keepdims=True),
    )


def _band_lanes(band: Array) -> pl.Slice:
    return pl.ds(pl.multiple_of(band * LANES, LANES), LANES)


def _run_tile(
    metadata: TpuMetadata,
    x: Ref,
    gates: Ref,
    weights: Ref,
    _aliased_pools: tuple[Ref, Ref],
    out: Ref,
    pools: tuple[Ref, Ref],
    scratch: Scratch,
    semaphores: Ref,
    *,
    bands: Bands,
) -> None:
    """The convolution's channels are the last of `x`."""
    index, last_index, height = pl.program_id(0), pl.num_programs(0) - 1, x.shape[0]
    spans, top = metadata.spans, index * TILE_TOKENS
    slots = scratch.history_slots, scratch.matrix_slots
    ring = StateRing(spans, metadata.end_span[last_index], pools, slots, semaphores, scratch.history)
    tile = Tile(bands, x.dtype, scratch.tokens, gates, weights, scratch.history, scratch.prepared)

    @pl.loop(0, bands.count)
    def _(band: Array) -> None:
        channels = _band_lanes(x.shape[1] // LANES - bands.count + band)
        tile.tokens[band_rows(band, height), :] = x[:, channels].astype(jnp.float32)

    @pl.loop(metadata.first_span[index], metadata.end_span[index])
    def _(span: Array) -> None:
        offset, matrices = spans.offset[span] - top, ring.matrices(span)
        first, end = jnp.maximum(offset, 0), jnp.minimum(offset + spans.length[span], TILE_TOKENS)
        committed_end = offset + spans.committed[span]
        pl.when(offset >= 0)(lambda: ring.load(span))

        @pl.when(end - first <= MAX_DRAFT_SPAN)
        def _() -> None:
            @pl.loop(first, end)
            def _(token: Array) -> None:
                tile.run_token(token, matrices)
                pl.when(token + 1 == committed_end)(lambda: ring.save(span))

        if height > MAX_DRAFT_SPAN:

            @pl.when(end - first > MAX_DRAFT_SPAN)
            def _() -> None:
                tile.run_chunk(first, end, matrices)
                pl.when(end == committed_end)(lambda: ring.save(span))

    is_real = top + lax.broadcasted_iota(jnp.int32, (height, LANES), 0) < metadata.token_count[0]

    @pl.loop(0, bands.values)
    def _(band: Array) -> None:
        y = tile.tokens[band_rows(bands.first[2] + band, height), :]
        out[:, _band_lanes(band)] = jnp.where(is_real, y, 0).astype(out.dtype)

    pl.when(index == last_index)(ring.drain)


def _weights_by_band(weights: RecurrentWeights, shape: RecurrentShape) -> Float[Array, "2+conv_kernel rows 128"]:
    bias = skip = jnp.zeros(shape.conv_channels, jnp.float32)
    if weights.conv_bias is not None:
        bias = weights.conv_bias
    if weights.skip is not None:  # Mamba-2's values come first.
        skip = jnp.pad(jnp.repeat(weights.skip, shape.value_dim), (0, 2 * shape.key_channels))
    return Bands(shape).to_rows(jnp.vstack([bias, skip, weights.conv_weight.T], dtype=jnp.float32))


def _run(
    x: Float[Array, "tokens width"],
    first_channel: int,
    dt: Float[Array, "tokens heads"],
    gain: Float[Array, "tokens heads"],
    weights: RecurrentWeights,
    cache: Cache,
    metadata: TpuMetadata,
    shape: RecurrentShape,
) -> tuple[Array, Cache]:
    """The gates come ready, since XLA must pad them to whole lanes in any case, and computes them in the same pass."""
    bands, tokens, limit = Bands(shape), len(x), vmem_limit(traced_generation())
    if shape.value_channels % LANES:
        x, first_channel = bands.align(x[:, first_channel : first_channel + shape.conv_channels]), 0
    height, tiles = min(round_up(tokens, ROW_ALIGNMENT), TILE_TOKENS), pl.cdiv(tokens, TILE_TOKENS)
    x = jnp.pad(x, ((0, max(height - tokens, 0)), (0, 0)))
    gates = jnp.stack([-jnp.exp(weights.a_log) * dt, gain])
    gates = jnp.pad(gates, ((0, 0), (0, round_up(tokens, TILE_TOKENS) - tokens), (0, LANES - shape.heads)))
    by_band, scratch = _weights_by_band(weights, shape), _scratch(bands, x.dtype, limit)

    def tile_of(width: int) -> pl.BlockSpec:
        return pl.BlockSpec((height, width), lambda index, _: (index, 0))

    in_hbm = (pl.BlockSpec(memory_space=pl.ANY),) * len(cache)
    first_pool = len(jax.tree.leaves((metadata, x, gates, by_band)))
    y, cache = pl.pallas_call(
        functools.partial(_run_tile, bands=bands),
        out_shape=(
            jax.ShapeDtypeStruct((len(x), bands.values * LANES), x.dtype),
            tuple(jax.ShapeDtypeStruct(pool.shape, pool.dtype) for pool in cache),
        ),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(tiles,),
            in_specs=[
                tile_of(first_channel + bands.count * LANES),
                pl.BlockSpec((len(gates), TILE_TOKENS, LANES), lambda index, _: (0, index, 0)),
                pl.BlockSpec(by_band.shape, lambda *_: (0, 0, 0)),
                in_hbm,
            ],
            out_specs=(tile_of(bands.values * LANES), in_hbm),
            scratch_shapes=[scratch, pltpu.SemaphoreType.DMA((len(cache), scratch.matrix_slots.shape[0]))],
        ),
        input_output_aliases={first_pool: 1, first_pool + 1: 2},
        compiler_params=pltpu.CompilerParams(dimension_semantics=("arbitrary",), vmem_limit_bytes=limit),
        name=shape.rule,
    )(metadata, x, gates, by_band, tuple(cache))
    return y[:tokens, : shape.value_channels], cache


@functools.partial(jax.jit, static_argnames=("shape", "dt_limit"))
def mamba2(
    zxbcdt: Array,
    weights: RecurrentWeights,
    cache: Cache,
    metadata: TpuMetadata,
    shape: RecurrentShape,
    dt_limit: tuple[float, float],
) -> tuple[Array, Cache]:
    dt = jax.nn.softplus(zxbcdt[:, -shape.heads :].astype(jnp.float32) + weights.dt_bias).clip(*dt_limit)
    return _run(zxbcdt, shape.value_channels, dt, dt, weights, cache, metadata, shape)


@functools.partial(jax.jit, static_argnames="shape")
def gated_delta(
    qkv: Array, ba: Array, weights: RecurrentWeights, cache: Cache, metadata: TpuMetadata, shape: RecurrentShape
) -> tuple[Array, Cache]:
    b, a = jnp.split(ba.astype(jnp.float32), 2, axis=1)
    return _run(qkv, 0, jax.nn.softplus(a + weights.dt_bias), jax.nn.sigmoid(b), weights, cache, metadata, shape)
