"""Products with quantized matrices for NVIDIA Hopper, in Pallas Mosaic GPU.

Weights are the left operand of a wgmma and rows of activations its columns, so that a few tokens waste little. A thread
block takes a tile of rows and some strips of 64 outputs. One warpgroup streams both through a ring of buffers, and a
team, which is another warpgroup, multiplies each strip. If that leaves cores idle, several thread blocks split the
inputs, and XLA adds their sums within whatever reads the result. A dense matrix is one expert, with no table of tiles.
"""

import functools
import itertools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from podserve.kernels.device import Device
from podserve.kernels.hopper import WGMMA, Ref
from podserve.kernels.moe import hopper as grouped_hopper
from podserve.kernels.moe.base import tile_rows
from podserve.kernels.quantized_matmul.base import QuantFormat, QuantizedMatrix
from podserve.kernels.quantized_matmul.hopper_operands import (
    ALIGNMENT,
    COMPILER,
    LINE,
    PIECE,
    SHRINK,
    divisor,
    lines,
    pack,
    quantize,
    widen,
)

CORES, SHARED_BYTES = 132, 220 * 1024
REGISTERS = {2: 232, 3: 160, 4: 112}  # for a thread of so many teams, if the copying warpgroup keeps only 32
SWIZZLE = plgpu.SwizzleTransform(128)  # type: ignore[abstract]


class Blocks(NamedTuple):
    height: int  # rows of a tile
    teams: int
    steps: int  # of a buffer
    ring: int
    splits: int


class Operands(NamedTuple):
    """In the device's memory, or in shared memory. Scales that apply to a whole sum are not copied there."""

    x: Ref
    values: Ref
    scales: Ref = None
    x_scales: Ref = None


def unsupported_reason(device: Device, format: QuantFormat, dtype: jnp.dtype) -> str | None:
    if reason := grouped_hopper.unsupported_reason(device, format.outputs, format.inputs, dtype):
        return reason
    if format.group_size != 32 and format.group_size % PIECE:
        return f"it needs groups of 32 or of a multiple of {PIECE}, not of {format.group_size}"
    return None


def _narrow(format: QuantFormat) -> bool:
    """Whether the tensor cores take both operands in eight bits. If not, they take both in bfloat16."""
    return format.weights == format.activations and format.group_size % 128 == 0


def _step(format: QuantFormat) -> int:
    """The inputs in 128 bytes of a row of activations, which is the width of swizzled shared memory."""
    return 128 if _narrow(format) else PIECE


def repack(codes: Array, scales: Float[Array, "*experts outputs groups"], format: QuantFormat) -> tuple[Array, Array]:
    values = codes.reshape(-1, format.inputs) if _narrow(format) else pack(codes, format)
    return values, scales.mT.reshape(-1, format.groups, format.outputs)


def block_sizes(rows: int, format: QuantFormat) -> Blocks:
    """A tile is tall enough for all the rows of most experts, since a second would read the matrix again."""
    narrow, step, strips = _narrow(format), _step(format), format.outputs // PIECE
    experts, mean = min(rows, format.experts) or 1, rows / (format.experts or 1)
    busy = min(rows, math.ceil(mean + 2 * mean**0.5) + ALIGNMENT - 1) if format.experts else rows

    def shaped(tiles: int, teams: int, most_splits: int, deepest: int) -> Blocks:
        height = pl.cdiv(busy, tiles)
        height += -height % (8 if height <= 24 else 16)  # These are the widths of a wgmma of integers.
        size = height * 128 + teams * PIECE * (step * format.bits // 8 + 16 * (format.groups > 1))  # of a step
        fitting = (n for n in (2, 3) if format.inputs % (n * step) == 0 and 3 * n * size <= SHARED_BYTES)
        whole = (n for n in fitting if math.lcm(n * step, format.group_size) in (n * step, format.group_size))
        steps = next(whole, 1)
        splits = divisor(format.inputs // step // steps, 1 if format.experts else min(most_splits, 8))
        return Blocks(height, teams, steps, min(deepest, SHARED_BYTES // (steps * size)), splits)

    if busy <= (32 if format.experts else 16):  # Small thread blocks share a core, and hide each other's waits.
        scarce = format.bits == 8 and not format.experts and strips <= 2 * CORES
        teams = 1 if scarce else 2 if strips % 2 == 0 else divisor(strips, 3)
        return shaped(1, teams, (3 if narrow else 4) * CORES // strips, 3)

    def fits(blocks: Blocks) -> bool:
        """In registers. With scales for groups, 8-bit products need a second sum."""
        columns = blocks.height * (2.5 if narrow and format.groups > 1 else 1)
        return columns <= 320 and blocks.teams * (columns + 64) <= 768

    def cycles(blocks: Blocks) -> float:
        """A rough fit to an H200. An input costs its products or its bytes, and split sums are written and read."""
        height, teams, *_, splits = blocks
        waves = pl.cdiv(experts * pl.cdiv(busy, height) * strips // teams * splits, CORES)
        products = (teams * height + 64) * 2 / step
        loads = (teams * PIECE * format.bits / 8 + height * 128 / step) / 40
        sums = splits * rows * format.outputs / 500 if splits > 1 else 0
        return waves * (format.inputs / splits * max(products, loads) + 4000) + sums

    tiles = {pl.cdiv(busy, tallest) for tallest in (64, 128, 192, 256)}
    choices = itertools.product(sorted(tiles), (n for n in (1, 2, 3, 4) if strips % n == 0), (1, 2, 4, 8))
    return min(filter(fits, (shaped(*choice, 5) for choice in choices)), key=cycles)


def _swizzled(shape: tuple[int, ...], dtype: DTypeLike) -> Any:
    tiling = plgpu.TilingTransform((8, 128 // jnp.dtype(dtype).itemsize))  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=(tiling, SWIZZLE))


def _rings(operands: Operands, format: QuantFormat, blocks: Blocks) -> Operands:
    height, teams, steps, ring, *_ = blocks
    step, groups = _step(format), pl.cdiv(steps * _step(format), format.group_size)
    x = plgpu.SMEM((ring, steps, height, step), operands.x.dtype, transforms=(SWIZZLE,))
    if _narrow(format):
        values = _swizzled((ring, teams * PIECE, steps * step), operands.values.dtype)
    else:
        values = plgpu.SMEM((ring, teams, steps * lines(format), LINE), jnp.uint32)
    if format.groups == 1:
        return Operands(x, values)
    scales = plgpu.SMEM((ring, groups, teams * PIECE), operands.scales.dtype)
    x_scales = plgpu.SMEM((ring, groups, height + -height % 32), jnp.float32)  # A copy takes multiples of 128 bytes.
    return Operands(x, values, scales, x_scales if _narrow(format) else None)


def _zeros(height: int, whole: bool) -> Array:
    return plgpu.layout_cast(jnp.zeros((PIECE, height), jnp.int32 if whole else jnp.float32), WGMMA)


def _spread(scales: Ref, axis: int, like: Array) -> Array:
    loaded = plgpu.load(scales, layout=WGMMA.reduce(1 - axis), optimized=False)
    return plgpu.layout_cast(lax.broadcast_in_dim(loaded, like.shape, [axis]), WGMMA)


def _add_buffer(total: Array, buffer: Operands, team: Array, format: QuantFormat) -> Array:
    """`total[outputs, rows]` and the products of one team's strip."""
    (steps, height, depth), outputs = buffer.x.shape, pl.ds(team * PIECE, PIECE)

    def scales(start: int, like: Array) -> Array:
        return _spread(buffer.scales.at[start // format.group_size, outputs], 0, like)

    def weights(step: int) -> Ref:
        if _narrow(format):
            return buffer.values.at[outputs, pl.ds(step * depth, depth)]
        words = buffer.values.at[team, pl.ds(step * lines(format), lines(format))]
        parts = widen(plgpu.load(words, layout=plgpu.Layout.WG_STRIDED(words.shape, vec_size=4)), format)
        if format.groups > 1:
            parts = [part * scales(step * depth + i * part.shape[1], part) for i, part in enumerate(parts)]
        return jnp.concatenate(parts, axis=1).astype(jnp.bfloat16)

    def add(onto: Array, *steps: int) -> Array:
        def run(sum_: Ref) -> None:
            for step in steps:
                plgpu.wgmma(sum_, weights(step), buffer.x.at[step].transpose((1, 0)))

        return pl.run_state(run)(plgpu.ACC.init(onto))

    if buffer.x_scales is None:
        return add(total, *range(steps))
    for step in range(steps):
        products = add(_zeros(height, format.weights == "int8"), step).astype(jnp.float32)
        x_scales = _spread(buffer.x_scales.at[step * depth // format.group_size, :height], 1, total)
        total += products * x_scales * scales(step * depth, total)
    return total


def _multiply_tile(
    format: QuantFormat, blocks: Blocks, operands: Operands, tiles: Ref, out: Ref, memory: Any, *barriers: Ref
) -> None:
    tile, split, block, team = (lax.axis_index(name) for name in ("tile", "split", "block", "team"))
    (height, teams, steps, ring, splits), (arrived, consumed, finished) = blocks, barriers
    rings, [tiled_x], staged = memory
    expert, first, end = (column[tile] for column in tiles) if tiles else (0, tile * height, 1)
    depth, width = steps * _step(format), teams * PIECE
    rounds, band = format.inputs // depth // splits, expert * (format.outputs // width) + block
    registers = REGISTERS.get(teams) if height > 64 else None  # With an even share, tall tiles are much slower.

    def fetch(index: Array) -> None:
        buffer, place = lax.rem(index, ring), split * rounds + index
        pl.when(index >= ring)(lambda: plgpu.barrier_wait(consumed.at[buffer]))
        copy = functools.partial(plgpu.copy_gmem_to_smem, barrier=arrived.at[buffer])
        count, length = rings.values.shape[1:3]  # of outputs and inputs, or of strips and lines
        copy(operands.values.at[pl.ds(band * count, count), pl.ds(place * length, length)], rings.values.at[buffer])
        for step in range(steps):  # Rows past the end arrive as zeros.
            inputs = pl.ds((place * steps + step) * _step(format), _step(format))
            copy(operands.x.at[pl.ds(first, height), inputs], rings.x.at[buffer, step])
        if rings.scales is not None:
            groups = pl.ds(lax.div(place * depth, format.group_size), rings.scales.shape[1])
            copy(operands.scales.at[expert, groups, pl.ds(block * width, width)], rings.scales.at[buffer])
        if rings.x_scales is not None:
            copy(operands.x_scales.at[groups, pl.ds(first, rings.x_scales.shape[2])], rings.x_scales.at[buffer])

    def multiply(index: Array, total: Array) -> Array:
        buffer = lax.rem(index, ring)
        plgpu.barrier_wait(arrived.at[buffer])
        parts = (None if part is None else part.at[buffer] for part in rings._replace(x=tiled_x))
        total = _add_buffer(total, Operands(*parts), team, format)
        plgpu.barrier_arrive(consumed.at[buffer])
        return total

    @pl.when((end > 0) & (team == teams))
    def _() -> None:
        if registers:
            plgpu.set_max_registers(32, action="decrease")
        pl.loop(0, rounds)(fetch)

    @pl.when((end > 0) & (team < teams))
    def _() -> None:
        if registers:
            plgpu.set_max_registers(registers, action="increase")
        outputs = pl.ds(block * width + team * PIECE, PIECE)
        total = _zeros(height, tiled_x.dtype == jnp.int8 and format.groups == 1)
        scales = _spread(operands.scales.at[expert, 0, outputs], 0, total) if format.groups == 1 else 1
        total = lax.fori_loop(0, rounds, multiply, total).astype(jnp.float32) * scales
        total = (total if _narrow(format) else total * SHRINK).astype(out.dtype)
        plgpu.barrier_arrive(finished)  # The result leaves through the memory of the rings.
        plgpu.barrier_wait(finished)
        staged.at[team].transpose((1, 0))[...] = plgpu.layout_cast(total, plgpu.Layout.WGMMA_TRANSPOSED)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(staged.at[team], out.at[split, pl.ds(tile * height, height), outputs])
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def _products(
    x: Array, matrix: QuantizedMatrix, tiles: tuple[Array, ...], blocks: Blocks, dtype: DTypeLike
) -> tuple[Float[Array, "splits rows_of_tiles outputs"], Float[Array, "rows 1"] | int]:
    """With the scales that the caller must yet apply to each row."""
    format, operands = matrix.format, Operands(x, matrix.values, matrix.scales)
    remaining: Array | int = 1
    if format.activations:
        values, scales = quantize(x, format)
        if not _narrow(format):
            values = values.astype(jnp.float32).reshape(len(x), format.groups, -1) * scales.T[: len(x), :, None]
            operands = operands._replace(x=values.reshape(x.shape).astype(x.dtype))
        elif format.groups > 1:
            operands = operands._replace(x=values, x_scales=scales)
        else:
            operands, remaining = operands._replace(x=values), scales.T[: len(x)]
    rings, count = _rings(operands, format, blocks), len(tiles[0]) if tiles else pl.cdiv(len(x), blocks.height)
    # Neighbours in the grid run together, so they should share what is too large to stay in the cache.
    grid = {"block": format.outputs // PIECE // blocks.teams, "split": blocks.splits}
    grid = {"tile": count, **grid} if tiles else {**grid, "tile": count}
    # A wgmma wants rows in tiles of 8, and a copy into those wants whole tiles. The bytes lie alike with and without.
    tiled_x, staged = _swizzled(rings.x.shape, operands.x.dtype), _swizzled((blocks.teams, blocks.height, PIECE), dtype)
    return plgpu.kernel(
        functools.partial(_multiply_tile, format, blocks),
        out_type=jax.ShapeDtypeStruct((blocks.splits, count * blocks.height, format.outputs), dtype),
        scratch_types=[
            plgpu.RefUnion(rings, [tiled_x], staged),
            plgpu.Barrier(num_arrivals=blocks.steps + len(jax.tree.leaves(rings[1:])), num_barriers=blocks.ring),
            plgpu.Barrier(num_arrivals=blocks.teams, num_barriers=blocks.ring),
            plgpu.Barrier(num_arrivals=blocks.teams),
        ],
        grid=tuple(grid.values()),
        grid_names=tuple(grid),
        num_threads=blocks.teams + 1,
        thread_name="team",
        compiler_params=COMPILER,
        kernel_name="quantized_matmul",
    )(operands, tiles), remaining


@functools.partial(jax.jit, static_argnames=("dtype", "blocks"))
def linear(
    x: Float[Array, "tokens inputs"], matrix: QuantizedMatrix, dtype: DTypeLike, blocks: Blocks | None = None
) -> Array:
    blocks = blocks or block_sizes(len(x), matrix.format)
    parts, scales = _products(x, matrix, (), blocks, jnp.float32 if blocks.splits > 1 else dtype)
    # A reduction would be a kernel of its own.
    return (functools.reduce(jnp.add, parts[:, : len(x)]) * scales).astype(dtype)


@functools.partial(jax.jit, static_argnames="blocks")
def grouped_matmul(
    x: Float[Array, "rows inputs"], matrix: QuantizedMatrix, sizes: Int[Array, " experts"], blocks: Blocks | None = None
) -> Array:
    blocks = blocks or block_sizes(len(x), matrix.format)
    tiles = tile_rows(sizes, len(x), blocks.height, ALIGNMENT)
    [products], scales = _products(x, matrix, (tiles.expert, tiles.first, tiles.end), blocks, x.dtype)
    row = jnp.arange(len(x))[:, None]
    place = jnp.arange(len(tiles.first)) * blocks.height + row - tiles.first
    place = jnp.where((row >= tiles.start) & (row < tiles.end), place, 0).sum(axis=1)
    return (products.at[place].get(mode="clip") * scales).astype(x.dtype)
