"""Adds the shrunk tokens' products with their adapters' B to a matrix's own, on NVIDIA Hopper.

A thread block has a tile of tokens and a strip of outputs. It multiplies by each slot that the tile uses, with the
other tokens' rows at zero. It also sums the splits of the kernel before it, and applies an MLP's gate.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from podserve.kernels.hopper import WARPGROUP_THREADS, WGMMA, Ref, launch, per_row, swizzled_smem
from podserve.kernels.hopper_gather import MOST_NEIGHBOURS, Rows, row_major_layout
from podserve.kernels.lora.hopper_metadata import TILE_TOKENS, Metadata, slots_from
from podserve.kernels.ragged import round_up

EXPAND_RING_BYTES = 64 * 1024
FEW_TILES = 4
MOST_SUMMED = 512  # numbers of a shrunk token, over its splits


class ExpandBlocks(NamedTuple):
    width: int  # of a strip
    slots: int  # in one product
    stages: int  # of the ring


@functools.partial(jax.jit, static_argnames=("parts", "act_fn", "interpret"))
def lora_expand(
    y: Float[Array, "y_splits padded_tokens outputs"],
    shrunk: Float[Array, "splits tokens ranks"],
    lora_b: Float[Array, "slots matrices rank outputs"],
    index: Int[Array, " 1"],
    metadata: Metadata,
    parts: tuple[int, ...],
    act_fn: Callable[[Array], Array] | None,
    interpret: bool,
    residual: Float[Array, "tokens outputs"] | None = None,
) -> Array:
    """With `act_fn`, the two halves of the sum become `act_fn(gate) * up`.

    `parts` are the outputs of each. `worker/lora/residuals.py` finds this by its name, and gives it the residual.
    """
    tokens, rank, halves = shrunk.shape[1], lora_b.shape[2], 2 if act_fn else 1
    # Each thread block sums the splits anew. With many tiles, or too few registers, a launch for that is cheaper.
    if metadata.tiles > 2 or len(shrunk) * halves * rank > MOST_SUMMED:
        shrunk = _sum(list(shrunk)).astype(shrunk.dtype)[None]
    width, slots_at_once, stages = _choose_blocks(parts, rank, halves, metadata)
    strips, lanes = sum(parts) // (halves * width), width // MOST_NEIGHBOURS
    # A wgmma's layout gives a thread two neighbours. This one gives it enough for the widest loads and stores.
    height = round_up(min(tokens, TILE_TOKENS), WARPGROUP_THREADS // lanes)
    rows, operand_rows = Rows(height, row_major_layout(lanes, width), interpret), Rows(TILE_TOKENS, WGMMA, interpret)
    wgmma = _wgmma_through_smem if interpret else plgpu.wgmma

    def run(
        terms: list[Ref], shrunk: Ref, lora_b: Ref, index: Ref, metadata: Metadata, out: Ref, *scratch: Ref
    ) -> None:
        b_ring, arrived, staged = scratch
        tile, strip = lax.axis_index("tile"), lax.axis_index("strip")
        own_strips = [strip + half * strips for half in range(halves)]
        matrix, slots = index[0], metadata.slots.at[tile]
        count = slots[0]

        def read_splits(rows: Rows, source: Ref, column: Array | int) -> list[Array]:
            token = jnp.minimum(tile * TILE_TOKENS + rows.numbers(), tokens - 1)
            return [rows.gather(source, split, token, column) for split in range(source.shape[0])]

        # All reads start before anything waits for one.
        slot_of_row = operand_rows.gather(metadata.slot_of_token, tile * TILE_TOKENS + operand_rows.numbers())
        shrunk_splits = [read_splits(operand_rows, shrunk, _part_of(own * width, parts)) for own in own_strips]
        y_splits = [[split for term in terms for split in read_splits(rows, term, own)] for own in own_strips]
        rounds = lax.div(count + slots_at_once - 1, slots_at_once)

        def fetch(round_: Array) -> None:
            stage = lax.rem(round_, stages)
            for place, slot in enumerate(slots_from(slots, round_ * slots_at_once, slots_at_once)):
                for half, own in enumerate(own_strips):
                    source = lora_b.at[slot, matrix, :, pl.ds(pl.multiple_of(own * width, width), width)]
                    target = b_ring.at[stage, half, pl.ds(place * rank, rank)]
                    plgpu.copy_gmem_to_smem(source, target, arrived.at[stage])

        pl.loop(0, jnp.minimum(rounds, stages))(fetch)
        operands = [_sum(splits).astype(shrunk.dtype) for splits in shrunk_splits]

        def multiply(*accumulators: Ref) -> list[Array]:
            @pl.loop(0, rounds)
            def _(round_: Array) -> None:
                first, stage = round_ * slots_at_once, lax.rem(round_, stages)
                masks = [
                    (slot_of_row == slot) & (first + place < count)
                    for place, slot in enumerate(slots_from(slots, first, slots_at_once))
                ]
                masked = [_side_by_side(operand, masks) for operand in operands]
                plgpu.barrier_wait(arrived.at[stage])
                for half, accumulator in enumerate(accumulators):
                    wgmma(accumulator, masked[half], b_ring.at[stage, half])
                plgpu.wgmma_wait(0)  # The next round overwrites the registers that it reads.
                pl.when(round_ + stages < rounds)(lambda: fetch(round_ + stages))

            return [accumulator[...] for accumulator in accumulators]

        for half, added in enumerate(pl.run_scoped(multiply, *[plgpu.ACC((TILE_TOKENS, width), jnp.float32)] * halves)):
            staged[half] = added.astype(staged.dtype)
        sums = []
        for half in range(halves):
            source = staged.at[half, :height]
            added = source[...] if interpret else plgpu.load(source, layout=rows.layout, optimized=False)
            sums.append(_sum([*y_splits[half], added]))
        result = act_fn(sums[0]) * sums[1] if act_fn else sums[0]
        token = tile * TILE_TOKENS + rows.numbers()
        rows.scatter(out, [token, strip], result.astype(out.dtype), token < tokens)

    depth = slots_at_once * rank
    scratch = [
        swizzled_smem((stages, halves, depth, width), lora_b.dtype, math.gcd(depth, width, 64)),
        plgpu.Barrier(num_arrivals=halves * slots_at_once, num_barriers=stages),
        swizzled_smem((halves, TILE_TOKENS, width), lora_b.dtype, min(width, 64)),
    ]
    out_type = jax.ShapeDtypeStruct((tokens, strips, width), y.dtype)
    kernel = launch(run, "lora_expand", {"tile": metadata.tiles, "strip": strips}, out_type, interpret, scratch)
    terms = [y] if residual is None else [y, residual[None]]
    terms = [term.reshape(*term.shape[:2], -1, width) for term in terms]
    result = kernel(terms, shrunk.reshape(*shrunk.shape[:2], -1, rank), lora_b, index, metadata)
    # Without a barrier, XLA moves the reshape past a norm that follows, which then takes two launches.
    return lax.optimization_barrier(result.reshape(tokens, -1))


def _choose_blocks(parts: tuple[int, ...], rank: int, halves: int, metadata: Metadata) -> ExpandBlocks:
    """Many tiles keep reads in flight by having many thread blocks in a multiprocessor, and few by a long ring."""
    has_few = metadata.tiles <= FEW_TILES
    outputs = sum(parts) // halves
    width = math.gcd(64 if has_few else 128, outputs, *parts)  # No strip then lies in two parts.
    # A wgmma takes its rows of B in runs no wider than it is deep, and narrow runs are slow to copy.
    slots = min(max(width // rank, 1), metadata.most_slots) if has_few else 1
    room = EXPAND_RING_BYTES // (halves * slots * rank * width * jnp.dtype(jnp.bfloat16).itemsize)
    stages = min(pl.cdiv(metadata.most_slots, slots), room, room if has_few else 2)
    return ExpandBlocks(width, slots, max(stages, 1))


def _part_of(output: Array, parts: tuple[int, ...]) -> Array | int:
    return sum((output >= end).astype(jnp.int32) for end in itertools.accumulate(parts[:-1]))


def _sum(terms: Sequence[Array]) -> Array:
    return functools.reduce(jnp.add, [term.astype(jnp.float32) for term in terms])


def _side_by_side(operand: Array, masks: Sequence[Array]) -> Array:
    """A copy for each mask, with only its rows."""
    return jnp.concatenate([jnp.where(per_row(mask, operand), operand, 0) for mask in masks], axis=1)


def _wgmma_through_smem(accumulator: Ref, a: Array, b: Ref) -> None:
    """The interpreter takes no operand from registers."""

    def run(staged: Ref) -> None:
        staged[...] = a
        plgpu.commit_smem()
        plgpu.wgmma(accumulator, staged, b)
        plgpu.wgmma_wait(0)

    pl.run_scoped(run, swizzled_smem(a.shape, a.dtype, math.gcd(*b.shape, 64)))
