"""Each token's product with its adapter's A, on NVIDIA Hopper.

A cluster of thread blocks takes a visit, and splits the inputs, since few multiprocessors would be slow to read A. The
blocks then sum their results from each other's shared memory, and keep the rows of the tokens that have this adapter.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from podserve.kernels.hopper import WARPGROUP_THREADS, WGMMA, Ref, interpreter, swizzled_smem
from podserve.kernels.hopper_gather import Rows, row_major_layout
from podserve.kernels.lora.hopper_metadata import TILE_TOKENS, Metadata

CHUNK = 64  # inputs in one copy
MOST_BAND = 128  # rows of A for one cluster
SHARED_BYTES = 110 * 1024  # Two thread blocks fit in a multiprocessor.
THREAD_BLOCKS = 256
MOST_SPLITS = 16  # the largest cluster
SHRINK_PDL = 1


def shrink(
    x: Float[Array, "tokens inputs"],
    lora_a: Float[Array, "slots matrices ranks inputs"],
    index: Int[Array, " 1"],
    metadata: Metadata,
    interpret: bool,
    after: Any = None,
) -> Float[Array, "tokens ranks"]:
    """`ranks` are those of all parts. The rows of tokens without an adapter are not written."""
    (num_slots, _, ranks, inputs), tokens = lora_a.shape, len(x)
    band = max(size for size in range(16, MOST_BAND + 1, 16) if ranks % size == 0)
    bands, chunks = ranks // band, inputs // CHUNK
    splits = _count_splits(len(metadata.slots), chunks)
    clusters = min(len(metadata.visits), max(THREAD_BLOCKS // (splits * bands), 1))
    room = SHARED_BYTES - TILE_TOKENS * band * jnp.dtype(jnp.float32).itemsize
    ring = min(pl.cdiv(chunks, splits), room // ((TILE_TOKENS + band) * CHUNK * x.dtype.itemsize))
    height = min(len(x), TILE_TOKENS)
    # The interpreter cannot share memory in a cluster. So its splits run in order, and the last one takes every turn.
    sums_in_interpreter = (
        jax.new_ref(jnp.zeros((len(metadata.visits), bands, splits, TILE_TOKENS, band))) if interpret else None
    )

    def run(x: Ref, lora_a: Ref, index: Ref, metadata: Metadata, after: Any, out: Ref, *scratch: Ref) -> None:
        x_ring, a_ring, arrived, sums, *met = scratch
        x_rows, x_ring = (x_ring, x_ring) if interpret else x_ring
        cluster, own_band, split = (lax.axis_index(name) for name in ("cluster", "band", "split"))
        first_chunk = lax.div(split * chunks, splits)
        count = lax.div((split + 1) * chunks, splits) - first_chunk
        if SHRINK_PDL == 1 and not interpret:
            plgpu.griddepcontrol_wait()
            plgpu.griddepcontrol_launch_dependents()
        matrix, num_visits, first_visit = index[0], metadata.num_visits[0], metadata.visits[cluster]

        def visit(round_: Array, pair: Array) -> Array:
            number = cluster + round_ * clusters
            tile, slot = lax.div(pair, num_slots), lax.rem(pair, num_slots)
            first_token = pl.multiple_of(tile * TILE_TOKENS, TILE_TOKENS)

            def columns(chunk: Array) -> pl.Slice:
                return pl.ds(pl.multiple_of((first_chunk + chunk) * CHUNK, CHUNK), CHUNK)

            def fetch_a(chunk: Array) -> None:
                stage, rows = lax.rem(chunk, ring), pl.ds(pl.multiple_of(own_band * band, band), band)
                plgpu.copy_gmem_to_smem(
                    lora_a.at[slot, matrix, rows, columns(chunk)], a_ring.at[stage], arrived.at[stage]
                )

            def fetch_x(chunk: Array) -> None:
                stage, rows = lax.rem(chunk, ring), pl.ds(first_token, height)
                plgpu.copy_gmem_to_smem(x.at[rows, columns(chunk)], x_rows.at[stage, :height], arrived.at[stage])

            def multiply(accumulator: Ref) -> Array:
                @pl.loop(0, count)
                def _(chunk: Array) -> None:
                    stage = lax.rem(chunk, ring)
                    plgpu.barrier_wait(arrived.at[stage])
                    plgpu.wgmma(accumulator, x_ring.at[stage], a_ring.at[stage].transpose((1, 0)))

                    @pl.when(chunk + ring < count)
                    def _() -> None:
                        plgpu.wgmma_wait(0)
                        fetch_a(chunk + ring)
                        fetch_x(chunk + ring)

                return accumulator[...]

            pl.loop(0, jnp.minimum(count, ring))(fetch_a)
            if SHRINK_PDL == 2 and not interpret:
                plgpu.griddepcontrol_wait()
                plgpu.griddepcontrol_launch_dependents()
            pl.loop(0, jnp.minimum(count, ring))(fetch_x)
            following = metadata.visits[jnp.minimum(number + clusters, metadata.visits.shape[0] - 1)]
            product = pl.run_scoped(multiply, plgpu.ACC((TILE_TOKENS, band), jnp.float32))

            lanes = math.gcd(band // 2, 32)
            rows = Rows(WARPGROUP_THREADS // lanes, row_major_layout(lanes, band), interpret)

            def join(turn: Array) -> None:
                @pl.loop(turn, pl.cdiv(height, rows.count), step=splits)
                def _(group: Array) -> None:
                    row = group * rows.count + rows.numbers()
                    token = first_token + row
                    is_own = rows.gather(metadata.slot_of_token, token) == slot
                    if interpret:
                        terms = [
                            rows.gather(sums_in_interpreter.at[number, own_band, other], row) for other in range(splits)
                        ]
                    else:
                        terms = rows.gather_from_cluster(sums, row, splits)
                    rows.scatter(out, [token, own_band], functools.reduce(jnp.add, terms).astype(out.dtype), is_own)

            if interpret:
                sums_in_interpreter[number, own_band, split] = product
                pl.loop(0, jnp.where(split == splits - 1, splits, 0))(join)
            else:
                all_rows = Rows(TILE_TOKENS, WGMMA, interpret)
                all_rows.scatter(sums, [all_rows.numbers()], product, all_rows.numbers() < height)
                _meet(met[0].at[0])
                join(split)
                _meet(met[0].at[1])  # A thread block's shared memory must outlast the others' reads.
            return following

        lax.fori_loop(0, lax.div(num_visits - cluster + clusters - 1, clusters), visit, first_visit)
        if SHRINK_PDL == 2 and not interpret:
            pl.when(num_visits == 0)(plgpu.griddepcontrol_wait)

    scratch = [
        swizzled_smem((ring, TILE_TOKENS, CHUNK), x.dtype),
        swizzled_smem((ring, band, CHUNK), x.dtype),
        plgpu.Barrier(num_arrivals=2, num_barriers=ring),
        plgpu.SMEM((TILE_TOKENS, band), jnp.float32),
    ]
    grid, cluster = {"cluster": clusters, "band": bands}, {}
    if interpret:
        grid["split"] = splits
    else:
        cluster["split"] = splits
        untiled = plgpu.SMEM((ring, TILE_TOKENS, CHUNK), x.dtype, transforms=(plgpu.SwizzleTransform(CHUNK * 2),))
        scratch[0] = plgpu.RefUnion(untiled, scratch[0])
        scratch.append(plgpu.ClusterBarrier(collective_axes=("split",), num_barriers=2))
    shrunk = plgpu.kernel(
        run,
        out_type=jax.ShapeDtypeStruct((tokens, bands, band), x.dtype),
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


def _count_splits(tiles: int, chunks: int) -> int:
    """Many tiles fill the chip with smaller clusters."""
    wanted = MOST_SPLITS if tiles <= 2 else 8 if tiles <= 16 else 4
    return min(wanted, 2 ** int(math.log2(chunks)))


def _meet(barrier: Ref) -> None:
    plgpu.commit_smem()
    plgpu.barrier_arrive(barrier)
    plgpu.barrier_wait(barrier)
