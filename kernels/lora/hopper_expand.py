"""Adds the shrunk tokens' products with their adapters' B to a matrix's own, on NVIDIA Hopper.

A thread block has a tile of tokens and some outputs. It multiplies by each slot that the tile uses, with the other
tokens' rows at zero. It can also apply an MLP's gate, which then needs no launch of its own.
"""

import itertools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from podserve.kernels.hopper import WARPGROUP_THREADS, WGMMA, Ref, launch, per_row, swizzled_smem
from podserve.kernels.hopper_gather import MOST_NEIGHBOURS, Rows, row_major_layout
from podserve.kernels.lora.base import LoraShape
from podserve.kernels.lora.hopper_metadata import TILE_TOKENS, Metadata
from podserve.kernels.ragged import round_up

MOST_COLUMNS = 64
EXPAND_RING_BYTES = 64 * 1024
FEW_TILES = 4
EXPAND_PDL = 1


def expand(
    y: Float[Array, "tokens outputs"],
    shrunk: Float[Array, "tokens ranks"],
    lora_b: Float[Array, "slots matrices rank outputs"],
    index: Int[Array, " 1"],
    metadata: Metadata,
    shape: LoraShape,
    act_fn: Callable[[Array], Array] | None,
    interpret: bool,
) -> Array:
    """With `act_fn`, the two halves of the sum become `act_fn(gate) * up`."""
    tokens, rank, (tiles, most_slots) = len(y), shape.rank, metadata.slots.shape
    halves = 2 if act_fn else 1
    outputs = y.shape[1] // halves
    width = math.gcd(MOST_COLUMNS, outputs, *shape.outputs)  # No strip then lies in two parts.
    strips = outputs // width
    # Many tiles keep reads in flight by having many thread blocks in a multiprocessor, and few by a long ring.
    room = EXPAND_RING_BYTES // (halves * rank * width * lora_b.dtype.itemsize)
    ring = max(min(most_slots, room if tiles <= FEW_TILES else 2), 1)
    lanes = width // MOST_NEIGHBOURS
    height = round_up(min(tokens, TILE_TOKENS), WARPGROUP_THREADS // lanes)

    wgmma = _wgmma_through_smem if interpret else plgpu.wgmma

    def run(y: Ref, shrunk: Ref, lora_b: Ref, index: Ref, metadata: Metadata, out: Ref, *scratch: Ref) -> None:
        b_ring, arrived, staged = scratch
        tile, strip = lax.axis_index("tile"), lax.axis_index("strip")
        own_strips = [strip + half * strips for half in range(halves)]
        matrix, count = index[0], metadata.num_slots[tile]

        def fetch(visit: Array) -> None:
            slot, stage = metadata.slots[tile, visit], lax.rem(visit, ring)
            for half, own in enumerate(own_strips):
                source = lora_b.at[slot, matrix, :, pl.ds(pl.multiple_of(own * width, width), width)]
                plgpu.copy_gmem_to_smem(source, b_ring.at[stage, half], arrived.at[stage])

        pl.loop(0, jnp.minimum(count, ring))(fetch)
        operand_rows = Rows(TILE_TOKENS, WGMMA, interpret)
        operand_token = tile * TILE_TOKENS + operand_rows.numbers()
        slot_of_row = operand_rows.gather(metadata.slot_of_token, operand_token)
        if EXPAND_PDL and not interpret:
            plgpu.griddepcontrol_wait()
            if EXPAND_PDL == 2:
                plgpu.griddepcontrol_launch_dependents()

        ends = list(itertools.accumulate(shape.outputs[:-1]))
        parts = [sum((own * width >= end).astype(jnp.int32) for end in ends) for own in own_strips]
        operands = [operand_rows.gather(shrunk, jnp.minimum(operand_token, tokens - 1), part) for part in parts]
        rows = Rows(height, row_major_layout(lanes, width), interpret)
        token = tile * TILE_TOKENS + rows.numbers()
        bases = [rows.gather(y, jnp.minimum(token, tokens - 1), own) for own in own_strips]

        def multiply(*accumulators: Ref) -> list[Array]:
            @pl.loop(0, count)
            def _(visit: Array) -> None:
                is_own, stage = slot_of_row == metadata.slots[tile, visit], lax.rem(visit, ring)
                masked = [jnp.where(per_row(is_own, operand), operand, 0) for operand in operands]
                plgpu.barrier_wait(arrived.at[stage])
                for half, accumulator in enumerate(accumulators):
                    wgmma(accumulator, masked[half], b_ring.at[stage, half])
                plgpu.wgmma_wait(0)  # The next visit overwrites the registers that it reads.
                pl.when(visit + ring < count)(lambda: fetch(visit + ring))

            return [accumulator[...] for accumulator in accumulators]

        sums = pl.run_scoped(multiply, *[plgpu.ACC((TILE_TOKENS, width), jnp.float32)] * halves)
        # Through shared memory, the sums get a layout in which a thread has neighbours enough for the widest accesses.
        for half in range(halves):
            staged[half] = sums[half].astype(staged.dtype)
        results = []
        for half, base in enumerate(bases):
            source = staged.at[half, :height]
            added = source[...] if interpret else plgpu.load(source, layout=rows.layout, optimized=False)
            results.append(base.astype(jnp.float32) + added.astype(jnp.float32))
        result = act_fn(results[0]) * results[1] if act_fn else results[0]
        rows.scatter(out, [token, strip], result.astype(out.dtype), token < tokens)

    scratch = [
        swizzled_smem((ring, halves, rank, width), lora_b.dtype, math.gcd(width, rank, 64)),
        plgpu.Barrier(num_arrivals=halves, num_barriers=ring),
        swizzled_smem((halves, TILE_TOKENS, width), lora_b.dtype, min(width, 64)),
    ]
    out_type = jax.ShapeDtypeStruct((tokens, strips, width), y.dtype)
    kernel = launch(run, "lora_expand", {"tile": tiles, "strip": strips}, out_type, interpret, scratch)
    result = kernel(y.reshape(tokens, -1, width), shrunk.reshape(tokens, -1, rank), lora_b, index, metadata)
    return result.reshape(tokens, outputs)


def _wgmma_through_smem(accumulator: Ref, a: Array, b: Ref) -> None:
    """The interpreter takes no operand from registers."""

    def run(staged: Ref) -> None:
        staged[...] = a
        plgpu.commit_smem()
        plgpu.wgmma(accumulator, staged, b)
        plgpu.wgmma_wait(0)

    pl.run_scoped(run, swizzled_smem(a.shape, a.dtype, math.gcd(*b.shape, 64)))
