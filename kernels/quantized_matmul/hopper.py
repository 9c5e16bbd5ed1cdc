"""Products with quantized matrices for NVIDIA Hopper, in Pallas Mosaic GPU.

Weights are the left operand of a wgmma and rows of activations its columns, so that a few tokens waste little. A thread
block takes a tile of rows and some strips of 64 outputs. One warpgroup, the producer, streams both through a ring of
buffers, and a consumer warpgroup multiplies each strip. If that leaves multiprocessors idle, several thread blocks
split the inputs, and XLA adds their sums within whatever reads the result. A dense matrix is one expert, and needs no
table of tiles.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, Shaped

from podserve.kernels.device import Device
from podserve.kernels.hopper import WGMMA, Ref, swizzled_smem
from podserve.kernels.moe import hopper as moe
from podserve.kernels.moe.base import tile_rows
from podserve.kernels.quantized_matmul.base import QuantizedMatrix, QuantizedShape
from podserve.kernels.quantized_matmul.hopper_block_sizes import (
    STEP_BYTES,
    BlockSizes,
    block_sizes,
    inputs_per_step,
    multiplies_in_8_bits,
)
from podserve.kernels.quantized_matmul.hopper_operands import (
    ALIGNMENT,
    COMPILER_PARAMS,
    LINE,
    PIECE,
    SHRINK,
    in_whole_pieces,
    inputs_per_part,
    lines_per_piece,
    offsets_of,
    pack,
    quantize,
    widen,
    widen_fp8_scales,
)
from podserve.kernels.ragged import round_up

PRODUCER_REGISTERS = 32  # for each thread
CONSUMER_REGISTERS = {2: 232, 3: 160, 4: 112}  # what that leaves, by the number of consumers


class Operands(NamedTuple):
    """The operands, in global or in shared memory. What applies to a whole sum is not copied there."""

    x: Ref
    values: Ref
    scales: Ref = None
    zero_points: Ref = None
    global_scales: Ref = None
    x_scales: Ref = None


def unsupported_reason(device: Device, qshape: QuantizedShape, dtype: jnp.dtype) -> str | None:
    padded, smallest = in_whole_pieces(qshape), inputs_per_part(qshape)
    if reason := moe.unsupported_reason(device, padded.outputs, padded.inputs, dtype):
        return reason
    if padded.group_size not in (smallest, 32) and padded.group_size % PIECE:
        sizes = "16, 32" if smallest == 16 else "32"
        return f"it needs groups of {sizes} or a multiple of {PIECE}, not of {qshape.group_size}"
    return None


def _pad(array: Array, rows: int, columns: int) -> Array:
    leading = [(0, 0)] * (array.ndim - 2)
    return jnp.pad(array, [*leading, (0, rows - array.shape[-2]), (0, columns - array.shape[-1])])


def repack_values(codes: Shaped[Array, "*experts outputs inputs"], qshape: QuantizedShape) -> Array:
    qshape = in_whole_pieces(qshape)
    codes = _pad(codes, qshape.outputs, qshape.inputs)
    return codes.reshape(-1, qshape.inputs) if multiplies_in_8_bits(qshape) else pack(codes, qshape)


def repack_scales(scales: Shaped[Array, "*experts outputs groups"], qshape: QuantizedShape) -> Array:
    qshape = in_whole_pieces(qshape)
    if scales.dtype == jnp.float8_e4m3fn:
        scales = scales.view(jnp.uint8)
    elif scales.dtype == jnp.float16 and qshape.groups > 1:
        scales = scales.astype(jnp.bfloat16)  # They multiply pairs of values in that type, which rounds as much again.
    groups = qshape.groups if scales.shape[-1] > 1 else 1
    return _pad(scales, qshape.outputs, groups).mT.reshape(-1, groups, qshape.outputs)


def _tiled_smem(shape: tuple[int, ...], dtype: DTypeLike) -> Any:
    return swizzled_smem(shape, dtype, columns=STEP_BYTES // jnp.dtype(dtype).itemsize)


def _rings(operands: Operands, qshape: QuantizedShape, blocks: BlockSizes) -> Operands:
    height, consumers, steps, ring, _ = blocks
    step = inputs_per_step(qshape)
    swizzle = plgpu.SwizzleTransform(STEP_BYTES)  # type: ignore[abstract]
    x = plgpu.SMEM((ring, steps, height, step), operands.x.dtype, transforms=(swizzle,))
    if multiplies_in_8_bits(qshape):
        values = _tiled_smem((ring, consumers * PIECE, steps * step), operands.values.dtype)
    else:
        values = plgpu.SMEM((ring, consumers, steps * lines_per_piece(qshape), LINE), jnp.uint32)
    if qshape.groups == 1:
        return Operands(x, values)
    groups = pl.cdiv(steps * step, qshape.group_size)

    def by_group(array: Array | None, columns: int) -> Any:
        if array is None:
            return None
        columns = round_up(columns, 128 // array.dtype.itemsize)  # A copy takes multiples of 128 bytes.
        return plgpu.SMEM((ring, groups, columns), array.dtype)

    scales, zero_points = (by_group(array, consumers * PIECE) for array in (operands.scales, operands.zero_points))
    return Operands(x, values, scales, zero_points, x_scales=by_group(operands.x_scales, height))


def _zeros(height: int, is_integer: bool) -> Array:
    return plgpu.layout_cast(jnp.zeros((PIECE, height), jnp.int32 if is_integer else jnp.float32), WGMMA)


def _broadcast(vector: Ref, axis: int, columns: int, convert: Callable[[Array], Array] = lambda same: same) -> Array:
    loaded = convert(plgpu.load(vector, layout=WGMMA.reduce(1 - axis), optimized=False))
    return plgpu.layout_cast(lax.broadcast_in_dim(loaded, (PIECE, columns), [axis]), WGMMA)


def _load_scales(scales: Ref, columns: int) -> Array:
    if scales.dtype == jnp.uint8:
        return _broadcast(scales, 0, columns, widen_fp8_scales)
    return _broadcast(scales, 0, columns)


def _load_offsets(zero_points: Ref, qshape: QuantizedShape) -> Array:
    return _broadcast(zero_points, 0, inputs_per_part(qshape), lambda loaded: offsets_of(loaded, qshape))


def _add_buffer(
    total: Array, buffer: Operands, consumer: Array, qshape: QuantizedShape, row_offsets: Array | None
) -> Array:
    """`total[outputs, rows]` plus the products of one consumer's strip. `row_offsets` are those of a single group."""
    steps, height, depth = buffer.x.shape
    outputs = pl.ds(consumer * PIECE, PIECE)

    def scales(first_input: int, columns: int) -> Array:
        return _load_scales(buffer.scales.at[first_input // qshape.group_size, outputs], columns)

    def offsets(first_input: int) -> Array:
        if row_offsets is not None:
            return row_offsets
        return _load_offsets(buffer.zero_points.at[first_input // qshape.group_size, outputs], qshape)

    def weights(step: int) -> Ref:
        if multiplies_in_8_bits(qshape):
            return buffer.values.at[outputs, pl.ds(step * depth, depth)]
        lines = lines_per_piece(qshape)
        words = buffer.values.at[consumer, pl.ds(step * lines, lines)]
        words = plgpu.load(words, layout=plgpu.Layout.WG_STRIDED(words.shape, vec_size=4))
        firsts = range(step * depth, (step + 1) * depth, inputs_per_part(qshape))
        parts = widen(words, qshape, [offsets(first) for first in firsts] if qshape.asymmetric else [])
        if qshape.groups > 1:
            parts = [part * scales(first, part.shape[1]) for first, part in zip(firsts, parts, strict=True)]
        return jnp.concatenate(parts, axis=1).astype(jnp.bfloat16)

    def add(onto: Array, *steps: int) -> Array:
        def run(accumulator: Ref) -> None:
            for step in steps:
                plgpu.wgmma(accumulator, weights(step), buffer.x.at[step].transpose((1, 0)))

        return pl.run_state(run)(plgpu.ACC.init(onto))

    if buffer.x_scales is None:
        return add(total, *range(steps))
    for step in range(steps):
        products = add(_zeros(height, qshape.weights == "int8"), step).astype(jnp.float32)
        x_scales = _broadcast(buffer.x_scales.at[step * depth // qshape.group_size, :height], 1, height)
        total += products * x_scales * scales(step * depth, height)
    return total


def _multiply_tile(
    qshape: QuantizedShape,
    blocks: BlockSizes,
    operands: Operands,
    tiles: tuple[Ref, ...],
    out: Ref,
    smem: Any,
    arrived: Ref,
    consumed: Ref,
    finished: Ref,
) -> None:
    tile, split = lax.axis_index("tile"), lax.axis_index("split")
    block, warpgroup = lax.axis_index("block"), lax.axis_index("warpgroup")
    height, consumers, steps, ring, splits = blocks
    rings, [tiled_x], staged = smem
    if tiles:
        expert, first, end = (column[tile] for column in tiles)
    else:
        expert, first, end = 0, tile * height, 1
    step_size, width = inputs_per_step(qshape), consumers * PIECE
    depth = steps * step_size
    rounds = qshape.inputs // depth // splits
    block_in_all_experts = expert * (qshape.outputs // width) + block
    # With registers divided evenly, tall tiles are much slower.
    registers = CONSUMER_REGISTERS.get(consumers) if height > 64 else None

    def fetch(index: Array) -> None:
        buffer, chunk = lax.rem(index, ring), split * rounds + index
        pl.when(index >= ring)(lambda: plgpu.barrier_wait(consumed.at[buffer]))
        copy = functools.partial(plgpu.copy_gmem_to_smem, barrier=arrived.at[buffer])
        count, length = rings.values.shape[1:3]  # of outputs and inputs, or of strips and lines
        values = operands.values.at[pl.ds(block_in_all_experts * count, count), pl.ds(chunk * length, length)]
        copy(values, rings.values.at[buffer])
        for step in range(steps):  # Rows past the end arrive as zeros.
            inputs = pl.ds((chunk * steps + step) * step_size, step_size)
            copy(operands.x.at[pl.ds(first, height), inputs], rings.x.at[buffer, step])
        groups = pl.ds(lax.div(chunk * depth, qshape.group_size), pl.cdiv(depth, qshape.group_size))
        for source, target in (operands.scales, rings.scales), (operands.zero_points, rings.zero_points):
            if target is not None:
                copy(source.at[expert, groups, pl.ds(block * width, target.shape[2])], target.at[buffer])
        if rings.x_scales is not None:
            copy(operands.x_scales.at[groups, pl.ds(first, rings.x_scales.shape[2])], rings.x_scales.at[buffer])

    def multiply(row_offsets: Array | None, index: Array, total: Array) -> Array:
        buffer = lax.rem(index, ring)
        plgpu.barrier_wait(arrived.at[buffer])
        parts = [None if part is None else part.at[buffer] for part in rings._replace(x=tiled_x)]
        total = _add_buffer(total, Operands(*parts), warpgroup, qshape, row_offsets)
        plgpu.barrier_arrive(consumed.at[buffer])
        return total

    @pl.when((end > 0) & (warpgroup == consumers))
    def _produce() -> None:
        if registers:
            plgpu.set_max_registers(PRODUCER_REGISTERS, action="decrease")
        pl.loop(0, rounds)(fetch)

    @pl.when((end > 0) & (warpgroup < consumers))
    def _consume() -> None:
        if registers:
            plgpu.set_max_registers(registers, action="increase")
        outputs = pl.ds(block * width + warpgroup * PIECE, PIECE)
        total = _zeros(height, tiled_x.dtype == jnp.int8 and qshape.groups == 1)
        scales = _load_scales(operands.scales.at[expert, 0, outputs], height) if qshape.groups == 1 else 1
        if operands.global_scales is not None:
            scales *= _load_scales(operands.global_scales.at[expert, 0, outputs], height)
        row_offsets = None
        if qshape.asymmetric and qshape.groups == 1:
            row_offsets = _load_offsets(operands.zero_points.at[expert, 0, outputs], qshape)
        total = lax.fori_loop(0, rounds, functools.partial(multiply, row_offsets), total).astype(jnp.float32) * scales
        if not multiplies_in_8_bits(qshape):
            total = total * SHRINK
        total = total.astype(out.dtype)
        plgpu.barrier_arrive(finished)  # The result leaves through the memory of the rings.
        plgpu.barrier_wait(finished)
        staged.at[warpgroup].transpose((1, 0))[...] = plgpu.layout_cast(total, plgpu.Layout.WGMMA_TRANSPOSED)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(staged.at[warpgroup], out.at[split, pl.ds(tile * height, height), outputs])
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def _operands(x: Array, matrix: QuantizedMatrix) -> tuple[Operands, Float[Array, "rows 1"] | int]:
    """Also the scales that are left to be applied to each row of the result."""
    qshape = in_whole_pieces(matrix.qshape)
    x = _pad(x, len(x), qshape.inputs)
    operands = Operands(x, matrix.values, matrix.scales, matrix.zero_points, matrix.global_scales)
    if not qshape.activations:
        return operands, 1
    values, scales = quantize(x, qshape)
    if not multiplies_in_8_bits(qshape):
        dequantized = values.astype(jnp.float32).reshape(len(x), qshape.groups, -1) * scales.T[: len(x), :, None]
        return operands._replace(x=dequantized.reshape(x.shape).astype(x.dtype)), 1
    if qshape.groups > 1:
        return operands._replace(x=values, x_scales=scales), 1
    return operands._replace(x=values), scales.T[: len(x)]


def _products(
    operands: Operands, qshape: QuantizedShape, tiles: tuple[Array, ...], blocks: BlockSizes, dtype: DTypeLike
) -> Float[Array, "splits rows_of_tiles outputs"]:
    """`tiles` has each tile's expert, first row and end, or for a dense matrix nothing."""
    # Neighbours in the grid run together, so they should share what is too large to stay in the L2 cache.
    grid = {"block": qshape.outputs // PIECE // blocks.consumers, "split": blocks.splits}
    if tiles:
        grid = {"tile": len(tiles[0]), **grid}
    else:
        grid["tile"] = pl.cdiv(len(operands.x), blocks.height)
    rings = _rings(operands, qshape, blocks)
    # A wgmma wants rows in tiles of 8, and a copy into those wants whole tiles. The bytes lie alike with and without.
    tiled_x = _tiled_smem(rings.x.shape, operands.x.dtype)
    staged = _tiled_smem((blocks.consumers, blocks.height, PIECE), dtype)
    copies_per_buffer = blocks.steps + len(jax.tree.leaves(rings[1:]))
    return plgpu.kernel(
        functools.partial(_multiply_tile, qshape, blocks),
        out_type=jax.ShapeDtypeStruct((blocks.splits, grid["tile"] * blocks.height, qshape.outputs), dtype),
        scratch_types=[
            plgpu.RefUnion(rings, [tiled_x], staged),
            plgpu.Barrier(num_arrivals=copies_per_buffer, num_barriers=blocks.ring),  # arrived
            plgpu.Barrier(num_arrivals=blocks.consumers, num_barriers=blocks.ring),  # consumed
            plgpu.Barrier(num_arrivals=blocks.consumers),  # finished
        ],
        grid=tuple(grid.values()),
        grid_names=tuple(grid),
        num_threads=blocks.consumers + 1,
        thread_name="warpgroup",
        compiler_params=COMPILER_PARAMS,
        kernel_name="quantized_matmul",
    )(operands, tiles)


@functools.partial(jax.jit, static_argnames=("dtype", "blocks"))
def linear(
    x: Float[Array, "tokens inputs"], matrix: QuantizedMatrix, dtype: DTypeLike, blocks: BlockSizes | None = None
) -> Array:
    qshape = in_whole_pieces(matrix.qshape)
    blocks = blocks or block_sizes(len(x), qshape)
    operands, row_scales = _operands(x, matrix)
    parts = _products(operands, qshape, (), blocks, jnp.float32 if blocks.splits > 1 else dtype)
    # A reduction would be a kernel of its own.
    return (functools.reduce(jnp.add, parts[:, : len(x), : matrix.qshape.outputs]) * row_scales).astype(dtype)


@functools.partial(jax.jit, static_argnames="blocks")
def grouped_matmul(
    x: Float[Array, "rows inputs"],
    matrix: QuantizedMatrix,
    sizes: Int[Array, " experts"],
    blocks: BlockSizes | None = None,
) -> Array:
    qshape = in_whole_pieces(matrix.qshape)
    blocks = blocks or block_sizes(len(x), qshape)
    tiles = tile_rows(sizes, len(x), blocks.height, ALIGNMENT)
    operands, row_scales = _operands(x, matrix)
    [products] = _products(operands, qshape, (tiles.expert, tiles.first, tiles.end), blocks, x.dtype)
    y = moe.gather_rows(products, tiles, len(x), blocks.height)[:, : matrix.qshape.outputs]
    return (y * row_scales).astype(x.dtype)
