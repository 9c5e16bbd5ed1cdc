"""The grouped matmul for TPUs, in Pallas. `lax.ragged_dot_general` would transpose the weights in every call.

A step of the grid multiplies a tile of rows by a strip of one expert's matrix, over all the inputs at once. Tiles are
the inner axis, so a strip is read once, and a tile that several experts share stays in place while each fills its rows.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float, Int

from podserve.kernels.device import Device
from podserve.kernels.moe.base import RowTiles, tile_rows

LANES, SUBLANES = 128, 8
STRIP_BYTES = 8 * 2**20
MOST_COLUMNS = 2048  # of a strip
VMEM_BYTES = 48 * 2**20

Ref = Any


def unsupported_reason(device: Device, outputs: int, inputs: int, dtype: jnp.dtype) -> str | None:
    """Why this kernel cannot serve a shape, if it cannot."""
    if dtype not in (jnp.bfloat16, jnp.float32):
        return f"it needs bfloat16 or float32, not {dtype}"
    if inputs > (most := STRIP_BYTES // (LANES * dtype.itemsize)):
        return f"it takes at most {most} inputs, not {inputs}"
    return None


def _block_sizes(rows: int, experts: int, outputs: int, row_bytes: int) -> tuple[int, int]:
    """A tile's height and a strip's width."""
    tall = rows >= 256 * experts and 256 * row_bytes <= STRIP_BYTES // 2
    strips = pl.cdiv(outputs, min(MOST_COLUMNS, STRIP_BYTES // row_bytes // LANES * LANES))
    width = outputs if strips == 1 else pl.cdiv(outputs, strips * LANES) * LANES
    return min(rows, 256 if tall else 128), width


def _lies_transposed(outputs: int, inputs: int) -> bool:
    """XLA lays an array out in whichever order needs less padding, and would copy it for a kernel that took the other.

    If neither size is a multiple of 128 and the number of experts is, it puts the experts last, and does copy.
    """

    def padded(rows: int, columns: int) -> int:
        return pl.cdiv(rows, SUBLANES) * pl.cdiv(columns, LANES)

    return padded(inputs, outputs) < padded(outputs, inputs)


def store(tiles: RowTiles, y: Array, out: Ref) -> None:
    """Keep the rows of earlier experts. Those after the expert's own are written again by a later one."""
    tile = pl.program_id(1)
    row = tiles.first[tile] + lax.broadcasted_iota(jnp.int32, y.shape, 0)
    out[...] = jnp.where(row >= tiles.start[tile], y, out[...].astype(y.dtype)).astype(out.dtype)


def grid_of(tiles: RowTiles, strips: int) -> tuple[int, Array]:
    """An idle rank takes one tile, so that the grid is never empty."""
    return strips, jnp.maximum((tiles.end > 0).sum(), 1)


def strip_to_read(strip: Array, tile: Array, tiles: RowTiles) -> Array:
    """An idle rank stays on one."""
    return jnp.where(tiles.end[tile] > 0, strip, 0)


def _multiply_tile(tiles: RowTiles, x: Ref, strip: Ref, out: Ref, *, inputs_axis: int) -> None:
    y = lax.dot_general(x[...], strip[...], (((1,), (inputs_axis,)), ((), ())), preferred_element_type=jnp.float32)
    store(tiles, y, out)


@jax.jit
def grouped_matmul(
    x: Float[Array, "rows inputs"], weights: Float[Array, "experts outputs inputs"], sizes: Int[Array, " experts"]
) -> Float[Array, "rows outputs"]:
    rows, (experts, outputs, inputs) = len(x), weights.shape
    height, width = _block_sizes(rows, experts, outputs, inputs * x.dtype.itemsize)
    tiles = tile_rows(sizes, rows, height, alignment=height)
    transposed = _lies_transposed(outputs, inputs)
    # XLA would move a matrix that fits into vector memory, and so read the experts that have no rows too.
    weights = pltpu.with_memory_space_constraint(weights.mT if transposed else weights, pltpu.HBM)

    def of_weights(strip: Array, tile: Array, tiles: RowTiles) -> tuple:
        strip = strip_to_read(strip, tile, tiles)
        return (tiles.expert[tile], 0, strip) if transposed else (tiles.expert[tile], strip, 0)

    return pl.pallas_call(
        functools.partial(_multiply_tile, inputs_axis=0 if transposed else 1),
        out_shape=jax.ShapeDtypeStruct((rows, outputs), x.dtype),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=grid_of(tiles, pl.cdiv(outputs, width)),
            in_specs=[
                pl.BlockSpec((height, inputs), lambda strip, tile, tiles: (tiles.first[tile] // height, 0)),
                pl.BlockSpec((None, inputs, width) if transposed else (None, width, inputs), of_weights),
            ],
            out_specs=pl.BlockSpec((height, width), lambda strip, tile, tiles: (tiles.first[tile] // height, strip)),
        ),
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "arbitrary"), vmem_limit_bytes=VMEM_BYTES
        ),
        name="grouped_matmul",
    )(tiles, x, weights)
