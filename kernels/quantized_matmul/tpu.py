"""Products with quantized matrices on TPUs, in Pallas, on the grid of `grouped_tpu`. A dense matrix is one expert.

Values are `[*experts, inputs, outputs]`, with four bits two inputs to a byte, and scales `[*experts, groups, outputs]`.
A step widens its strip in vector memory, a chunk of the inputs at a time.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from podserve.kernels.device import Device
from podserve.kernels.moe.base import RowTiles, tile_rows
from podserve.kernels.moe.tpu import LANES, MOST_COLUMNS, SUBLANES, VMEM_BYTES, Ref, grid_of, store, strip_to_read
from podserve.kernels.quantized_matmul import xla as quantized_xla
from podserve.kernels.quantized_matmul.base import (
    QuantFormat,
    QuantizedMatrix,
    fake_quantize_activations,
    quantize_activations,
)

CHUNK = 512
GROUPS = (16, 32, 64, 128, 256, 512)
FITTING = {"int8": ("int8", "int4"), "float8_e4m3fn": ("float8_e4m3fn", "float4_e2m1fn", "int4")}  # without rounding
BYTE_SUBLANES = 4 * SUBLANES
MOST_INPUTS = 32768  # The narrowest strip of so many fits the vector memory of v4.
STRIP_BYTES = 4 * 2**20  # Nothing hides the wait for the first strip.


def _suits_xla(format: QuantFormat) -> bool:
    """XLA widens such a matrix within the product."""
    return not format.experts and format.groups == 1 and format.bits == 8


def unsupported_reason(device: Device, format: QuantFormat, dtype: jnp.dtype) -> str | None:
    if _suits_xla(format):
        return None
    if dtype not in (jnp.bfloat16, jnp.float32):
        return f"it needs bfloat16 or float32, not {dtype}"
    if format.groups > 1 and format.group_size not in GROUPS:
        return f"a group must be a power of two from {GROUPS[0]} to {GROUPS[-1]}, not {format.group_size}"
    if format.inputs > MOST_INPUTS:
        return f"it takes at most {MOST_INPUTS} inputs, not {format.inputs}"
    return None


def _padded(array: Array, rows: int, columns: int) -> Array:
    return jnp.pad(array, [(0, 0)] * (array.ndim - 2) + [(0, -array.shape[-2] % rows), (0, -array.shape[-1] % columns)])


def repack(codes: Array, scales: Float[Array, "*experts outputs groups"], format: QuantFormat) -> tuple[Array, Array]:
    """Both arrays fill whole tiles, or XLA would reorder their axes to save padding, and copy them for each call."""
    if _suits_xla(format):
        return quantized_xla.repack(codes, scales, format)
    values = _padded(codes.mT, BYTE_SUBLANES * 8 // format.bits, LANES)
    if format.bits == 4:
        values = values[..., ::2, :] | values[..., 1::2, :] << 4
    return values, _padded(scales.mT, min(SUBLANES, max(2, pl.next_power_of_2(format.groups))), LANES)


def _is_narrow(format: QuantFormat) -> bool:
    """Whether the matrix unit takes the quantized activations as they are, in groups long enough to be worth it."""
    if not format.activations or (format.groups > 1 and format.group_size < LANES):
        return False
    exact = format.weights in FITTING[format.activations]
    return exact and pltpu.get_tpu_info().is_matmul_supported(format.activations, format.activations)


def _quantize_block(x: Ref, out: Ref, scales: Ref, *, format: QuantFormat) -> None:
    """The arithmetic of `quantize_activations`. With a wide `out`, that of `fake_quantize_activations`."""
    qtype, column = jnp.dtype(format.activations), lax.broadcasted_iota(jnp.int32, scales.shape, 1)
    for i, start in enumerate(range(0, x.shape[1], format.group_size)):
        run = x[:, start : start + format.group_size].astype(jnp.float32)
        scale = jnp.abs(run).max(axis=1, keepdims=True) / (127.5 if qtype == jnp.int8 else 448)
        scale = jnp.where(scale < jnp.finfo(jnp.float32).tiny ** 0.5, 1, scale)
        run = jnp.round(run / scale).clip(-128, 127) if qtype == jnp.int8 else (run / scale).clip(-448, 448)
        run = run.astype(qtype) if out.dtype == qtype else run.astype(qtype).astype(jnp.float32) * scale
        out[:, start : start + format.group_size] = run.astype(out.dtype)
        scales[...] = jnp.where(column == pl.program_id(1) * (CHUNK // format.group_size) + i, scale, scales[...])


def _activations(x: Array, format: QuantFormat, real_rows: Array) -> tuple[Array, Array | None]:
    """As the matrix unit will take them, and their scales if it takes them narrow."""
    narrow = _is_narrow(format)
    if narrow and format.groups == 1:
        quantized = quantize_activations(x, format)
        return quantized.qvalue, quantized.scale
    if not format.activations or format.groups == 1 or format.group_size < LANES:
        return fake_quantize_activations(x, format), None
    # For groups, XLA would write the rows several times in float32, and the spare ones too.
    height, width = min(len(x), 256), min(format.inputs, CHUNK)
    block = pl.BlockSpec((height, width), lambda tile, chunk: (tile, chunk))
    x, scales = pl.pallas_call(
        functools.partial(_quantize_block, format=format),
        out_shape=[
            jax.ShapeDtypeStruct(x.shape, format.activations if narrow else x.dtype),
            jax.ShapeDtypeStruct((len(x), format.groups), jnp.float32),
        ],
        grid=(jnp.maximum(pl.cdiv(real_rows, height), 1), pl.cdiv(format.inputs, width)),
        in_specs=[block],
        out_specs=[block, pl.BlockSpec((height, format.groups), lambda tile, chunk: (tile, 0))],
        name="quantize_activations",
    )(x)
    return x, scales if narrow else None


def _widened(values: Array, format: QuantFormat, dtype: DTypeLike) -> Array:
    if format.bits == 8:
        return values.astype(dtype)
    if format.weights == "int4" or pltpu.get_tpu_info().generation >= 7:
        return pltpu.bitcast(values, jnp.dtype(format.weights)).astype(dtype)
    # Earlier chips cannot convert FP4. Its magnitudes rise in four steps of 0.5, two of 1 and one of 2.
    code = pltpu.bitcast(values, jnp.int4).astype(dtype)
    steps = jnp.where(code < 0, -8 - code, code)
    return 2 * steps - jnp.clip(steps, -6, 6) - 0.5 * jnp.clip(steps, -4, 4)


def _multiply_tile(
    tiles: RowTiles,
    x: Ref,
    x_scales: Ref | None,
    values: Ref,
    stored: Ref,
    out: Ref,
    scales: Ref,
    sums: Ref,
    *,
    format: QuantFormat,
) -> None:
    scales[...] = stored[...].astype(jnp.float32)  # Only rows of 32 bits can be read at any index.
    sums[...] = jnp.zeros_like(sums)

    def scaled(y: Array, group: Array | int) -> Array:
        if x_scales is not None:
            column = lax.broadcasted_iota(jnp.int32, x_scales.shape, 1)
            y *= jnp.where(column == group, x_scales[...], 0).sum(axis=1, keepdims=True)
        return y * scales[pl.ds(group, 1)]

    def dot(x: Array, weights: Array) -> Array:
        summed = jnp.int32 if x.dtype == jnp.int8 else jnp.float32
        precision = None if x.dtype == jnp.float32 else lax.Precision.DEFAULT  # Mosaic has no other for narrower types.
        return jnp.dot(x, weights, precision=precision, preferred_element_type=summed).astype(jnp.float32)

    def add(chunk: Array | int, size: int) -> None:
        def span(stride: int, length: int) -> pl.Slice:
            return pl.ds(chunk * stride if isinstance(chunk, int) else pl.multiple_of(chunk * stride, stride), length)

        rows = pl.cdiv(size * format.bits, 8 * BYTE_SUBLANES) * BYTE_SUBLANES
        weights = _widened(values[span(CHUNK * format.bits // 8, rows)], format, x.dtype)[:size]
        inputs, first = x[:, span(CHUNK, size)], chunk * (CHUNK // format.group_size)
        runs = [slice(start, start + format.group_size) for start in range(0, size, format.group_size)]
        if format.groups == 1:
            sums[...] += dot(inputs, weights)
        elif x_scales is not None:
            sums[...] += sum(scaled(dot(inputs[:, run], weights[run]), first + i) for i, run in enumerate(runs))
        else:
            # Scaling the weights, and not the products, lets one contraction span many groups.
            wide = jnp.promote_types(stored.dtype, x.dtype)
            parts = [weights[run].astype(wide) * scales[pl.ds(first + i, 1)].astype(wide) for i, run in enumerate(runs)]
            sums[...] += dot(inputs, jnp.concatenate(parts).astype(x.dtype))

    chunks, rest = divmod(format.inputs, CHUNK)
    if chunks:
        pl.loop(0, chunks)(lambda chunk: add(chunk, CHUNK))
    if rest:
        add(chunks, rest)
    store(tiles, scaled(sums[...], 0) if format.groups == 1 else sums[...], out)


def _block_sizes(x: Array, matrix: QuantizedMatrix, vmem_bytes: int) -> tuple[int, int]:
    """A tile's height and a strip's width. Each tile widens the strip anew, but costs as much if it is nearly empty."""
    format, row_bytes = matrix.format, 2 * x.shape[1] * x.dtype.itemsize  # Blocks have two buffers.
    wanted = min(max(len(x) // format.experts, BYTE_SUBLANES), 256) if format.experts else 512
    (depth, outputs), groups = matrix.values.shape[-2:], matrix.scales.shape[-2]
    room = min(vmem_bytes // 3, vmem_bytes - 3 * LANES * depth)  # The narrowest strip must fit too.
    height = min(len(x), pl.next_power_of_2(min(wanted, room // row_bytes) + 1) // 2)
    # For the values, the scales and their copy, the result and two sums, and a widened chunk twice.
    column_bytes = 2 * depth + 12 * groups + 16 * height + 8 * CHUNK
    most = min(MOST_COLUMNS, max(STRIP_BYTES // depth, 512), (vmem_bytes - height * row_bytes) // column_bytes)
    unit = 2 * LANES if most >= 2 * LANES else LANES  # The matrix unit is 256 wide from v6e on.
    strips = pl.cdiv(outputs, max(most // unit, 1) * unit)
    return height, min(outputs, pl.cdiv(outputs, strips * unit) * unit)


@functools.partial(jax.jit, static_argnames="dtype")
def _multiply(x: Array, matrix: QuantizedMatrix, sizes: Array | None, dtype: jnp.dtype) -> Array:
    format, rows = matrix.format, len(x)
    sizes = jnp.array([rows]) if sizes is None else sizes
    x, x_scales = _activations(x, format, sizes.sum())
    vmem_bytes = min(VMEM_BYTES, pltpu.get_tpu_info().vmem_capacity_bytes * 7 // 8)
    height, width = _block_sizes(x, matrix, vmem_bytes)
    tiles = tile_rows(sizes, rows, height, alignment=height)

    def of_rows(array: Array) -> pl.BlockSpec:
        return pl.BlockSpec((height, array.shape[1]), lambda strip, tile, tiles: (tiles.first[tile] // height, 0))

    def of_strip(array: Array) -> pl.BlockSpec:
        return pl.BlockSpec(
            (None, array.shape[1], width),
            lambda strip, tile, tiles: (tiles.expert[tile], 0, strip_to_read(strip, tile, tiles)),
        )

    # XLA would move an array that fits into vector memory, and so read the experts that have no rows too.
    values, scales = (
        pltpu.with_memory_space_constraint(array if format.experts else array[None], pltpu.HBM)
        for array in (matrix.values, matrix.scales)
    )
    return pl.pallas_call(
        functools.partial(_multiply_tile, format=format),
        out_shape=jax.ShapeDtypeStruct((rows, format.outputs), dtype),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=grid_of(tiles, pl.cdiv(format.outputs, width)),
            in_specs=[of_rows(x), jax.tree.map(of_rows, x_scales), of_strip(values), of_strip(scales)],
            out_specs=pl.BlockSpec((height, width), lambda strip, tile, tiles: (tiles.first[tile] // height, strip)),
            scratch_shapes=[pltpu.VMEM((size, width), jnp.float32) for size in (scales.shape[1], height)],
        ),
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "arbitrary"), vmem_limit_bytes=vmem_bytes
        ),
        name="quantized_matmul",
    )(tiles, x, x_scales, values, scales)


def linear(
    x: Float[Array, "tokens inputs"], matrix: QuantizedMatrix, dtype: DTypeLike
) -> Float[Array, "tokens outputs"]:
    if _suits_xla(matrix.format):
        return quantized_xla.linear(x, matrix, dtype)
    return _multiply(x, matrix, None, jnp.dtype(dtype))


def grouped_matmul(x: Float[Array, "rows inputs"], matrix: QuantizedMatrix, sizes: Int[Array, " experts"]) -> Array:
    return _multiply(x, matrix, sizes, x.dtype)
