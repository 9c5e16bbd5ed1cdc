"""The grouped matmul for TPUs, in Pallas. `lax.ragged_dot_general` would transpose the weights in every call.

A step of the grid multiplies a tile of rows by a strip of one expert's matrix: some of its outputs, over all the inputs
at once. Tiles are the inner axis, so a strip is read once, and a tile that several experts share stays in place while
each fills its rows.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float, Int

from podserve.config.chips import LANES, MIB, SUBLANES, generation_of
from podserve.kernels.device import Device
from podserve.kernels.moe.base import RowTiles, tile_rows
from podserve.kernels.tpu import Ref, power_of_2_at_most, traced_generation, vmem_limit

MAX_STRIP_BYTES = 8 * MIB
MAX_STRIP_WIDTH = 2048


def _strip_bytes(vmem_bytes: int) -> int:
    return min(MAX_STRIP_BYTES, vmem_bytes // 4)


def unsupported_reason(device: Device, outputs: int, inputs: int, dtype: jnp.dtype) -> str | None:
    if dtype not in (jnp.bfloat16, jnp.float32):
        return f"it needs bfloat16 or float32, not {dtype}"
    max_inputs = _strip_bytes(vmem_limit(generation_of(device.device_kind))) // (LANES * dtype.itemsize)
    if inputs > max_inputs:
        return f"it takes at most {max_inputs} inputs, not {inputs}"
    return None


def _block_sizes(rows: int, experts: int, outputs: int, row_bytes: int, vmem_bytes: int) -> tuple[int, int]:
    """A tile's height and a strip's width."""
    strip_bytes = _strip_bytes(vmem_bytes)
    strips = pl.cdiv(outputs, min(MAX_STRIP_WIDTH, strip_bytes // row_bytes // LANES * LANES))
    width = outputs if strips == 1 else pl.cdiv(outputs, strips * LANES) * LANES

    is_tall = rows >= 256 * experts and 256 * row_bytes <= strip_bytes // 2
    # A strip and a tile have two buffers each, and a quarter of the memory is left for the results.
    tile_bytes = vmem_bytes * 3 // 8 - strip_bytes
    return min(rows, 256 if is_tall else 128, power_of_2_at_most(tile_bytes // row_bytes)), width


def _lies_transposed(outputs: int, inputs: int) -> bool:
    """XLA lays an array out in whichever order needs less padding, and would copy it for a kernel that took the other.

    If neither size is a multiple of 128 and the number of experts is, it puts the experts last, and does copy.
    """

    def memory_tiles(rows: int, columns: int) -> int:
        return pl.cdiv(rows, SUBLANES) * pl.cdiv(columns, LANES)

    return memory_tiles(inputs, outputs) < memory_tiles(outputs, inputs)


def store_rows(tiles: RowTiles, y: Array, out: Ref) -> None:
    """Keep the rows of earlier experts. Those after the expert's own are written again by a later one."""
    tile = pl.program_id(1)
    row = tiles.first[tile] + lax.broadcasted_iota(jnp.int32, y.shape, 0)
    out[...] = jnp.where(row >= tiles.start[tile], y, out[...].astype(y.dtype)).astype(out.dtype)


def grid_of(tiles: RowTiles, strips: int) -> tuple[int, Array]:
    """A device with no rows takes one tile, so that the grid is never empty."""
    return strips, jnp.maximum((tiles.end > 0).sum(), 1)


def strip_to_read(strip: Array, tile: Array, tiles: RowTiles) -> Array:
    """A device with no rows stays on the first, so that it reads only that one."""
    return jnp.where(tiles.end[tile] > 0, strip, 0)


def rows_block(height: int, width: int) -> pl.BlockSpec:
    """A tile's rows of an input, whole."""
    return pl.BlockSpec((height, width), lambda strip, tile, tiles: (tiles.first[tile] // height, 0))


def result_block(height: int, width: int) -> pl.BlockSpec:
    return pl.BlockSpec((height, width), lambda strip, tile, tiles: (tiles.first[tile] // height, strip))


def keep_in_hbm(weights: Array) -> Array:
    """XLA would move an array that fits into vector memory, and so read the experts that have no rows too."""
    return pltpu.with_memory_space_constraint(weights, pltpu.HBM)


def _multiply_tile(tiles: RowTiles, x: Ref, strip: Ref, out: Ref, *, inputs_axis: int) -> None:
    y = lax.dot_general(x[...], strip[...], (((1,), (inputs_axis,)), ((), ())), preferred_element_type=jnp.float32)
    store_rows(tiles, y, out)


@jax.jit
def grouped_matmul(
    x: Float[Array, "rows inputs"], weights: Float[Array, "experts outputs inputs"], sizes: Int[Array, " experts"]
) -> Float[Array, "rows outputs"]:
    rows, (experts, outputs, inputs) = len(x), weights.shape
    vmem_bytes = vmem_limit(traced_generation())
    height, width = _block_sizes(rows, experts, outputs, inputs * x.dtype.itemsize, vmem_bytes)
    tiles = tile_rows(sizes, rows, height, alignment=height)
    transposed = _lies_transposed(outputs, inputs)
    weights = keep_in_hbm(weights.mT if transposed else weights)

    def strip_index(strip: Array, tile: Array, tiles: RowTiles) -> tuple:
        strip = strip_to_read(strip, tile, tiles)
        return (tiles.expert[tile], 0, strip) if transposed else (tiles.expert[tile], strip, 0)

    strip_shape = (None, inputs, width) if transposed else (None, width, inputs)
    return pl.pallas_call(
        functools.partial(_multiply_tile, inputs_axis=0 if transposed else 1),
        out_shape=jax.ShapeDtypeStruct((rows, outputs), x.dtype),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=grid_of(tiles, pl.cdiv(outputs, width)),
            in_specs=[rows_block(height, inputs), pl.BlockSpec(strip_shape, strip_index)],
            out_specs=result_block(height, width),
        ),
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "arbitrary"), vmem_limit_bytes=vmem_bytes
        ),
        name="grouped_matmul",
    )(tiles, x, weights)
