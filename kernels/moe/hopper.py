"""The grouped matmul for NVIDIA Hopper, in Pallas Mosaic GPU.

One thread block takes a tile of one expert's rows and a strip of its matrix, and streams both through a ring of
buffers. It writes the whole tile to a place of its own, from which XLA gathers the rows that were the expert's.
JAX's own `ragged_dot_mgpu` is slower, and reads experts that have no rows.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from podserve.kernels.device import Device
from podserve.kernels.hopper import WGMMA_ROWS, Ref, interpreter, swizzled_smem, unsupported_device_reason
from podserve.kernels.moe.base import RowTiles, tile_rows

ALIGNMENT, COLUMNS = 8, 64  # of a swizzled piece of shared memory, which the copy engine moves whole


class BlockSizes(NamedTuple):
    height: int  # rows of a tile: a multiple of 8 up to 64, or of 64
    width: int  # outputs of a strip
    depth: int  # inputs of a buffer
    ring: int  # buffers


def unsupported_reason(device: Device, outputs: int, inputs: int, dtype: jnp.dtype) -> str | None:
    if reason := unsupported_device_reason(device):
        return reason
    if dtype != jnp.bfloat16:
        return f"it needs bfloat16, not {dtype}"
    if outputs % COLUMNS or inputs % COLUMNS:
        return f"it needs sizes that are multiples of {COLUMNS}, not {outputs} by {inputs}"
    return None


def block_sizes(rows: int, experts: int, outputs: int, inputs: int) -> BlockSizes:
    """Rings take 96 KiB at most, so two thread blocks run together: one copies while the other starts or ends."""
    width = COLUMNS if outputs % 128 else 128
    if rows <= 16 * experts:  # Rows are read again for every strip, and a full tile would add half to the traffic.
        return BlockSizes(32, width, COLUMNS, 4)
    if rows <= 48 * experts:
        return BlockSizes(64, width, COLUMNS, 4)
    return BlockSizes(128, width, COLUMNS, 3)


def _multiply_tile(x: Ref, weights: Ref, experts: Ref, firsts: Ref, ends: Ref, out: Ref, *, blocks: BlockSizes) -> None:
    tile, strip = lax.axis_index("tile"), lax.axis_index("strip")
    expert, first, end = experts[tile], firsts[tile], ends[tile]
    height, width, depth, ring = blocks
    rounds, wgmma_rows = x.shape[1] // depth, max(height, WGMMA_ROWS)
    rows, outputs = pl.ds(lax.div(first, ALIGNMENT) * ALIGNMENT, height), pl.ds(strip * width, width)

    def stream(x_ring: Ref, weight_ring: Ref, arrived: Ref) -> Array:
        def fetch(index: Array | int) -> None:
            buffer, inputs = lax.rem(index, ring), pl.ds(index * depth, depth)
            plgpu.copy_gmem_to_smem(weights.at[expert, outputs, inputs], weight_ring.at[buffer], arrived.at[buffer])
            # The rest of a short tile's buffer holds anything, and reaches only rows that are not written.
            plgpu.copy_gmem_to_smem(x.at[rows, inputs], x_ring.at[buffer, pl.ds(0, height)], arrived.at[buffer])

        def multiply(accumulator: Ref) -> Array:
            @pl.loop(0, rounds)
            def _(index: Array) -> None:
                buffer = lax.rem(index, ring)
                plgpu.barrier_wait(arrived.at[buffer])
                plgpu.wgmma(accumulator, x_ring.at[buffer], weight_ring.at[buffer].transpose((1, 0)))
                plgpu.wgmma_wait(0)
                pl.when(index + ring < rounds)(lambda: fetch(index + ring))

            return accumulator[...]

        for index in range(min(ring, rounds)):
            fetch(index)
        return pl.run_scoped(multiply, plgpu.ACC((wgmma_rows, width), jnp.float32))

    def store(y: Array, staged: Ref) -> None:
        staged[...] = y.astype(staged.dtype)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(staged.at[pl.ds(0, height)], out.at[tile, :, outputs])
        plgpu.wait_smem_to_gmem(0)

    @pl.when(end > 0)
    def _() -> None:
        y = pl.run_scoped(
            stream,
            swizzled_smem((ring, wgmma_rows, depth), x.dtype),
            swizzled_smem((ring, width, depth), x.dtype),
            plgpu.Barrier(num_arrivals=2, num_barriers=ring),
        )
        pl.run_scoped(functools.partial(store, y), swizzled_smem((wgmma_rows, width), x.dtype))


@functools.partial(jax.jit, static_argnames=("blocks", "interpret"))
def grouped_matmul(
    x: Float[Array, "rows inputs"],
    weights: Float[Array, "experts outputs inputs"],
    sizes: Int[Array, " experts"],
    blocks: BlockSizes | None = None,
    interpret: bool = False,
) -> Float[Array, "rows outputs"]:
    rows, outputs = len(x), weights.shape[1]
    blocks = blocks or block_sizes(rows, *weights.shape)
    x = jnp.pad(x, ((0, max(blocks.height - rows, -rows % ALIGNMENT)), (0, 0)))
    tiles = tile_rows(sizes, rows, blocks.height, ALIGNMENT)
    first = jnp.minimum(tiles.first, len(x) - blocks.height)
    products = plgpu.kernel(
        functools.partial(_multiply_tile, blocks=blocks),
        out_type=jax.ShapeDtypeStruct((len(first), blocks.height, outputs), x.dtype),
        grid=(len(first), outputs // blocks.width),
        grid_names=("tile", "strip"),
        interpret=interpreter(interpret),
        kernel_name="grouped_matmul",
    )(x, weights, tiles.expert, first, tiles.end)

    return gather_rows(products, tiles._replace(first=first), rows, blocks.height)


def gather_rows(products: Float[Array, "... outputs"], tiles: RowTiles, rows: int, height: int) -> Array:
    """Each row's product, from the place of the tile in which its expert computed it."""
    row = jnp.arange(rows)[:, None]
    place = jnp.arange(len(tiles.first)) * height + row - tiles.first
    place = jnp.where((row >= tiles.start) & (row < tiles.end), place, 0).sum(axis=1)
    return products.reshape(-1, products.shape[-1]).at[place].get(mode="clip")
