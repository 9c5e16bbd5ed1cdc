"""Each token's product with its adapter's A, on NVIDIA Hopper.

A cluster of thread blocks takes a visit, and splits the inputs, since few multiprocessors would be slow to read A. The
blocks then sum their results from each other's shared memory, and keep the rows of the tokens that have this adapter.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from podserve.kernels.hopper import WARP_THREADS, WARPGROUP_THREADS, WGMMA, Ref, interpreter, swizzled_smem
from podserve.kernels.hopper_gather import Rows, row_major_layout
from podserve.kernels.lora.hopper_metadata import TILE_TOKENS, Metadata

MOST_CHUNK = 64
BANDS = range(128, 0, -16)
SHARED_BYTES = 110 * 1024  # Two thread blocks fit in a multiprocessor.
THREAD_BLOCKS = 256
MOST_SPLITS = 16  # the largest cluster
SHRINK_PDL = 1


class ShrinkBlocks(NamedTuple):
    height: int  # the tokens of a tile
    band: int  # the rows of A that a cluster takes
    chunk: int  # the inputs of one copy
    chunks: int
    splits: int  # the thread blocks of a cluster
    ring: int  # the chunks that a thread block has in flight


class ShrinkScratch(NamedTuple):
    x_rows: Ref  # the memory of `x_ring` without its tiles of 8 rows, so that a copy may have any number
    x_ring: Ref
    a_ring: Ref
    arrived: Ref


def shrink(
    x: Float[Array, "tokens inputs"],
    lora_a: Float[Array, "slots matrices ranks inputs"],
    index: Int[Array, " 1"],
    metadata: Metadata,
    interpret: bool,
    after: Any = None,
) -> Float[Array, "tokens ranks"]:
    """`ranks` are those of all parts. The rows of tokens without an adapter are not written."""
    (num_slots, _, ranks, inputs), tokens, most_visits = lora_a.shape, len(x), len(metadata.visits)
    blocks = _choose_blocks(tokens, ranks, inputs)
    bands = ranks // blocks.band
    clusters = min(most_visits, max(THREAD_BLOCKS // (blocks.splits * bands), 1))
    global_sums = None
    if interpret:
        global_sums = jax.new_ref(jnp.zeros((most_visits, bands, blocks.splits, TILE_TOKENS, blocks.band)))

    def run(x: Ref, lora_a: Ref, index: Ref, metadata: Metadata, after: Any, out: Ref, *scratch: Ref) -> None:
        x_views, a_ring, arrived, *for_cluster = scratch
        x_rows, x_ring = (x_views, x_views) if interpret else x_views
        rings = ShrinkScratch(x_rows, x_ring, a_ring, arrived)
        cluster, band, split = (lax.axis_index(name) for name in ("cluster", "band", "split"))
        if SHRINK_PDL == 1 and not interpret:
            plgpu.griddepcontrol_wait()
            plgpu.griddepcontrol_launch_dependents()
        # Each visit is read before it is needed, so that no copy waits for two reads in a row.
        matrix, num_visits, first_visit = index[0], metadata.num_visits[0], metadata.visits[cluster]

        def run_visit(round_: Array, tile_and_slot: Array) -> Array:
            number = cluster + round_ * clusters
            following = metadata.visits[jnp.minimum(number + clusters, most_visits - 1)]
            tile, slot = lax.div(tile_and_slot, num_slots), lax.rem(tile_and_slot, num_slots)
            visit = Visit(blocks, tile, slot, band, metadata.slot_of_token, out, interpret)
            product = visit.multiply(x, lora_a.at[slot, matrix], split, rings)
            if global_sums is None:
                visit.sum_in_cluster(product, split, *for_cluster)
            else:
                visit.sum_in_interpreter(product, split, global_sums.at[number, band])
            return following

        lax.fori_loop(0, lax.div(num_visits - cluster + clusters - 1, clusters), run_visit, first_visit)

    x_shape = blocks.ring, TILE_TOKENS, blocks.chunk
    scratch = [
        swizzled_smem(x_shape, x.dtype, blocks.chunk),
        swizzled_smem((blocks.ring, blocks.band, blocks.chunk), x.dtype, blocks.chunk),
        plgpu.Barrier(num_arrivals=2, num_barriers=blocks.ring),
    ]
    grid, cluster = {"cluster": clusters, "band": bands}, {}
    if interpret:
        grid["split"] = blocks.splits
    else:
        cluster["split"] = blocks.splits
        swizzle = plgpu.SwizzleTransform(blocks.chunk * x.dtype.itemsize)  # type: ignore[abstract]
        scratch[0] = plgpu.RefUnion(plgpu.SMEM(x_shape, x.dtype, transforms=(swizzle,)), scratch[0])
        scratch.append(plgpu.SMEM((TILE_TOKENS, blocks.band), jnp.float32))
        scratch.append(plgpu.ClusterBarrier(collective_axes=("split",), num_barriers=2))
    shrunk = plgpu.kernel(
        run,
        out_type=jax.ShapeDtypeStruct((tokens, bands, blocks.band), x.dtype),
        scratch_types=scratch,
        grid=tuple(grid.values()),
        grid_names=tuple(grid),
        cluster=tuple(cluster.values()),
        cluster_names=tuple(cluster),
        compiler_params=plgpu.CompilerParams(reduction_scratch_bytes=0),
        interpret=interpreter(interpret),
        kernel_name="lora_shrink",
    )(x, lora_a, index, metadata, after)
    return shrunk.reshape(tokens, ranks)


def _choose_blocks(tokens: int, ranks: int, inputs: int) -> ShrinkBlocks:
    band, chunk = next(size for size in BANDS if ranks % size == 0), math.gcd(inputs, MOST_CHUNK)
    tiles, chunks = pl.cdiv(tokens, TILE_TOKENS), inputs // chunk
    # Many tiles fill the chip with smaller clusters.
    splits = MOST_SPLITS if tiles <= 2 else 8 if tiles <= 16 else 4
    splits = min(splits, 2 ** int(math.log2(chunks)))
    sums_bytes = TILE_TOKENS * band * jnp.dtype(jnp.float32).itemsize
    stage_bytes = (TILE_TOKENS + band) * MOST_CHUNK * jnp.dtype(jnp.bfloat16).itemsize
    ring = min(pl.cdiv(chunks, splits), (SHARED_BYTES - sums_bytes) // stage_bytes)
    return ShrinkBlocks(min(tokens, TILE_TOKENS), band, chunk, chunks, splits, ring)


@dataclass(frozen=True)
class Visit:
    blocks: ShrinkBlocks
    tile: Array
    slot: Array
    band: Array
    slot_of_token: Ref
    out: Ref
    interpret: bool

    def multiply(self, x: Ref, lora_a: Ref, split: Array, rings: ShrinkScratch) -> Float[Array, "tile band"]:
        """All of the tile's tokens, over this split of the inputs."""
        height, band, chunk, chunks, splits, ring = self.blocks
        first = lax.div(split * chunks, splits)
        count = lax.div((split + 1) * chunks, splits) - first

        def columns(number: Array) -> pl.Slice:
            return pl.ds(pl.multiple_of((first + number) * chunk, chunk), chunk)

        def fetch_a(number: Array) -> None:
            stage, rows = lax.rem(number, ring), pl.ds(pl.multiple_of(self.band * band, band), band)
            plgpu.copy_gmem_to_smem(lora_a.at[rows, columns(number)], rings.a_ring.at[stage], rings.arrived.at[stage])

        def fetch_x(number: Array) -> None:
            stage, source = lax.rem(number, ring), x.at[pl.ds(self.tile * TILE_TOKENS, height), columns(number)]
            plgpu.copy_gmem_to_smem(source, rings.x_rows.at[stage, :height], rings.arrived.at[stage])

        def accumulate(accumulator: Ref) -> Array:
            @pl.loop(0, count)
            def _(number: Array) -> None:
                stage = lax.rem(number, ring)
                plgpu.barrier_wait(rings.arrived.at[stage])
                plgpu.wgmma(accumulator, rings.x_ring.at[stage], rings.a_ring.at[stage].transpose((1, 0)))

                @pl.when(number + ring < count)
                def _() -> None:
                    plgpu.wgmma_wait(0)
                    fetch_a(number + ring)
                    fetch_x(number + ring)

            return accumulator[...]

        pl.loop(0, jnp.minimum(count, ring))(fetch_a)
        if SHRINK_PDL == 2 and not self.interpret:
            plgpu.griddepcontrol_wait()
            plgpu.griddepcontrol_launch_dependents()
        pl.loop(0, jnp.minimum(count, ring))(fetch_x)
        return pl.run_scoped(accumulate, plgpu.ACC((TILE_TOKENS, band), jnp.float32))

    def sum_in_cluster(self, product: Array, split: Array, sums: Ref, barriers: Ref) -> None:
        def meet(barrier: Ref) -> None:
            plgpu.commit_smem()
            plgpu.barrier_arrive(barrier)
            plgpu.barrier_wait(barrier)

        rows = Rows(TILE_TOKENS, WGMMA, self.interpret)
        rows.scatter(sums, [rows.numbers()], product, rows.numbers() < self.blocks.height)
        meet(barriers.at[0])
        self._store_sums(lambda rows, row: rows.gather_from_cluster(sums, row, self.blocks.splits), split)
        meet(barriers.at[1])  # A thread block's shared memory must outlast the others' reads.

    def sum_in_interpreter(self, product: Array, split: Array, sums: Ref) -> None:
        """It cannot share memory in a cluster. So the splits run in order, and the last one takes every turn."""
        splits = self.blocks.splits

        def from_each_split(rows: Rows, row: Array) -> list[Array]:
            return [rows.gather(sums.at[other], row) for other in range(splits)]

        sums[split] = product
        pl.loop(0, jnp.where(split == splits - 1, splits, 0))(functools.partial(self._store_sums, from_each_split))

    def _store_sums(self, from_each_split: Callable[[Rows, Array], list[Array]], turn: Array) -> None:
        """The thread blocks take the rows in turn."""
        lanes = math.gcd(self.blocks.band // 2, WARP_THREADS)
        rows = Rows(WARPGROUP_THREADS // lanes, row_major_layout(lanes, self.blocks.band), self.interpret)

        @pl.loop(turn, pl.cdiv(self.blocks.height, rows.count), step=self.blocks.splits)
        def _(group: Array) -> None:
            row = group * rows.count + rows.numbers()
            token = self.tile * TILE_TOKENS + row
            is_own = rows.gather(self.slot_of_token, token) == self.slot
            total = functools.reduce(jnp.add, from_each_split(rows, row))
            rows.scatter(self.out, [token, self.band], total.astype(self.out.dtype), is_own)
