"""Latent attention in the expanded form, for NVIDIA Hopper: flash attention over the keys and values in the workspace.

A thread block takes one head and a tile of 128 queries at a time. The producer warpgroup streams keys and values
through rings, and two consumers have 64 queries each. They take turns on the tensor cores, so that one multiplies
while the other computes its softmax.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from podserve.kernels.hopper import (
    MULTIPROCESSORS,
    WGMMA_ROWS,
    Ref,
    iota,
    launch,
    matmul,
    per_row,
    swizzled_smem,
)
from podserve.kernels.hopper_softmax import LOG2_E, MASKED, Softmax, empty_softmax, empty_sum
from podserve.kernels.latent_attention.base import LatentShape
from podserve.kernels.latent_attention.hopper_absorbed import COALESCED, widen
from podserve.kernels.latent_attention.hopper_launch import aligned, drain, launch_warpgroups, produce_and_consume
from podserve.kernels.latent_attention.hopper_metadata import SEGMENT, Pass, Work
from podserve.kernels.latent_attention.workspace import TILE

RING = 2
CONSUMERS = TILE // WGMMA_ROWS
SHARED_KEYS = 2**15  # of all the heads that run together. So many stay in the L2 cache.
STAGED_CHANNELS = 64  # No more fit in shared memory.
GATHERED_KEYS = 16  # at a time


def gather_entries(cache: Array, segments: Work) -> Float[Array, "keys entry_dim"]:
    """The contexts in bfloat16. Their padding is zeros, since a weight of zero would not remove NaN."""
    _, _, block_size, entry_dim = cache.shape
    length, thread_blocks = min(block_size, SEGMENT), 4 * MULTIPROCESSORS

    def run(cache: Ref, segments: Work, out: Ref) -> None:
        @pl.loop(lax.axis_index("first") * GATHERED_KEYS, segments.used[0] * length, step=thread_blocks * GATHERED_KEYS)
        def _(key: Array) -> None:
            segment, first = lax.div(key, length), lax.rem(key, length)
            source = cache.at[segments.table[segment, 0], aligned(first, GATHERED_KEYS)]
            entries = widen(plgpu.load(source, layout=COALESCED, optimized=False))
            row = plgpu.broadcasted_iota(jnp.int32, entries.shape, 0, layout=COALESCED)
            exists = row < segments.table[segment, 1] - first
            out[aligned(key, GATHERED_KEYS)] = jnp.where(exists, entries, jnp.zeros_like(entries))

    out = jax.ShapeDtypeStruct((len(segments.table) * length, entry_dim), jnp.bfloat16)
    kernel = launch(run, "gather_entries", {"first": thread_blocks}, out, False)
    return kernel(cache.reshape(-1, length, entry_dim), segments)


class Buffers(NamedTuple):
    queries: list[Ref]  # Queries and keys have two parts: without rotation, and with it.
    keys: list[Ref]
    values: Ref
    staged: Ref
    keys_arrived: Ref
    values_arrived: Ref
    keys_used: Ref
    values_used: Ref
    turn: Ref


class Item(NamedTuple):
    """One head's part of a tile."""

    head: Array  # within the pass
    token: Array
    position: Array
    first_key: Array
    rounds: Array
    earlier_rounds: Array  # of the thread block, which decide where in the rings it starts


def _for_each_item(tiles: Work, of_pass: Pass, body: Callable[[Item], None]) -> Array:
    """Returns the number of rounds of this thread block's items.

    A thread block takes a late tile and an early one together, since the pairs of a prompt are equally long. Pairs are
    listed by group of heads, then by tile, and then by head, so that neighbours share their keys. Thread blocks take
    them in turn, forwards and backwards, which evens out prompts of unlike lengths.
    """
    own, tile_count, heads = lax.axis_index("thread_block"), tiles.used[0], of_pass.heads[0]
    pairs = lax.div(tile_count + 1, 2)
    group_size = jnp.maximum(lax.div(SHARED_KEYS, jnp.maximum(of_pass.keys[0], 1)), 1)
    waves, left_over = lax.div(pairs * heads, MULTIPROCESSORS), lax.rem(pairs * heads, MULTIPROCESSORS)

    def place(wave: Array) -> Array:
        return jnp.where(lax.rem(wave, 2) == 0, own, MULTIPROCESSORS - 1 - own)

    def run_pair(wave: Array, earlier_rounds: Array) -> Array:
        index = wave * MULTIPROCESSORS + place(wave)
        first_head = lax.div(index, pairs * group_size) * group_size
        in_group, members = index - first_head * pairs, jnp.minimum(group_size, heads - first_head)
        head, first = first_head + lax.rem(in_group, members), lax.div(in_group, members)
        second = tile_count - 1 - first

        def run_item(half: Array, earlier_rounds: Array) -> Array:
            tile = jnp.where(half == 0, first, second)
            token, position, first_key = (tiles.table[tile, column] for column in range(3))
            rounds = lax.div(position + 2 * TILE - 1, TILE)
            body(Item(head, token, position, first_key, rounds, earlier_rounds))
            return earlier_rounds + rounds

        return lax.fori_loop(0, jnp.where(first == second, 1, 2), run_item, earlier_rounds)

    return lax.fori_loop(0, waves + (place(waves) < left_over).astype(jnp.int32), run_pair, jnp.int32(0))


def _fetch(expanded: Ref, rotated: Ref, keys_per_head: Array, buffers: Buffers, item: Item) -> None:
    nope_dim = buffers.keys[0].shape[2]

    @pl.loop(0, item.rounds)
    def _(index: Array) -> None:
        buffer, is_reused = lax.rem(item.earlier_rounds + index, RING), item.earlier_rounds + index >= RING
        key = item.first_key + index * TILE
        rows = aligned(item.head * keys_per_head + key, TILE)
        pl.when(is_reused)(lambda: plgpu.barrier_wait(buffers.keys_used.at[buffer]))
        for source, ring in zip(
            (expanded.at[rows, :nope_dim], rotated.at[aligned(key, TILE)]), buffers.keys, strict=True
        ):
            plgpu.copy_gmem_to_smem(source, ring.at[buffer], buffers.keys_arrived.at[buffer])
        pl.when(is_reused)(lambda: plgpu.barrier_wait(buffers.values_used.at[buffer]))
        plgpu.copy_gmem_to_smem(
            expanded.at[rows, nope_dim:], buffers.values.at[buffer], buffers.values_arrived.at[buffer]
        )


def _attend_rows(item: Item, consumer: Array, sources: list[Ref], buffers: Buffers, scale: float) -> Array:
    """Queries come through registers: the copy engine cannot start at an arbitrary row."""
    queries = [part.at[consumer] for part in buffers.queries]
    loaded = [plgpu.load(source, layout=COALESCED, optimized=False) for source in sources]
    for part, values in zip(queries, loaded, strict=True):
        part[...] = values
    plgpu.commit_smem()
    position = item.position + consumer * WGMMA_ROWS

    def wait_for_turn() -> None:
        plgpu.barrier_wait(buffers.turn.at[consumer])

    def run_round(is_at_edge: bool, index: Array, carry: tuple[Array, Softmax]) -> tuple[Array, Softmax]:
        total, softmax = carry
        buffer = lax.rem(item.earlier_rounds + index, RING)

        def multiply(accumulator: Ref) -> Array:
            for part, ring in zip(queries, buffers.keys, strict=True):
                plgpu.wgmma(accumulator, part, ring.at[buffer].transpose((1, 0)))
            plgpu.barrier_arrive(buffers.turn.at[1 - consumer])
            return accumulator[...]

        plgpu.barrier_wait(buffers.keys_arrived.at[buffer])
        products = pl.run_scoped(multiply, plgpu.ACC((WGMMA_ROWS, TILE), jnp.float32))
        plgpu.barrier_arrive(buffers.keys_used.at[buffer])
        if is_at_edge:
            ahead = iota(products.shape, 1) - iota(products.shape, 0)
            products = jnp.where(ahead <= position - index * TILE, products, MASKED)
        softmax, weights, decay = softmax.update(products, scale * LOG2_E)
        weights = weights.astype(jnp.bfloat16)
        total *= per_row(decay, total)
        plgpu.barrier_wait(buffers.values_arrived.at[buffer])
        # The second consumer waited before its first round instead of in its last.
        pl.when(index + consumer < item.rounds if is_at_edge else True)(wait_for_turn)
        total = matmul(weights, buffers.values.at[buffer], total)
        plgpu.barrier_arrive(buffers.values_used.at[buffer])
        return total, softmax

    pl.when(consumer == 1)(wait_for_turn)
    unmasked, empty = lax.div(position + 1, TILE), (empty_sum(buffers.values.shape[2]), empty_softmax())
    carry = lax.fori_loop(0, unmasked, functools.partial(run_round, False), empty)
    total, softmax = lax.fori_loop(unmasked, item.rounds, functools.partial(run_round, True), carry)
    return total * per_row(1 / softmax.total_weight, total)


def _store(attended: Array, staged: Ref, target: Ref) -> None:
    """Through shared memory, so that a warp writes whole cache lines."""
    for first in range(0, target.shape[1], STAGED_CHANNELS):
        staged[...] = attended[:, first : first + STAGED_CHANNELS]
        target[:, pl.ds(first, STAGED_CHANNELS)] = plgpu.load(staged, layout=COALESCED)


def attend(
    q: Float[Array, "tokens heads nope_dim+rope_dim"],
    q_rope: Float[Array, "tokens padded_heads rope_dim"],
    entries: Float[Array, "keys entry_dim"],
    expanded: Ref,
    tiles: Work,
    of_pass: Pass,
    out: Ref,
    shape: LatentShape,
    scale: float,
) -> None:
    """Overwrites the tiles' rows of `out`, which is [tokens, heads * value_dim], for the heads of the pass."""

    def run(q: Ref, q_rope: Ref, entries: Ref, tiles: Work, of_pass: Pass, *scratch: Ref) -> None:
        buffers, rotated = Buffers(*scratch), entries.at[:, shape.latent_dim :]

        def produce() -> None:
            fetch = functools.partial(_fetch, expanded, rotated, of_pass.keys[0], buffers)
            rounds = _for_each_item(tiles, of_pass, fetch)
            drain(buffers.keys_used, rounds, RING)
            drain(buffers.values_used, rounds, RING)

        def attend_item(consumer: Array, item: Item) -> None:
            rows, head = pl.ds(item.token + consumer * WGMMA_ROWS, WGMMA_ROWS), of_pass.first_head[0] + item.head
            sources = [q.at[rows, head, : shape.nope_dim], q_rope.at[rows, head]]
            attended = _attend_rows(item, consumer, sources, buffers, scale)
            target = out.at[rows, aligned(head * shape.value_dim, shape.value_dim)]
            _store(attended.astype(out.dtype), buffers.staged.at[consumer], target)

        def consume(consumer: Array) -> None:
            _for_each_item(tiles, of_pass, functools.partial(attend_item, consumer))

        produce_and_consume(produce, consume, CONSUMERS)

    scratch = Buffers(
        queries=[swizzled_smem((CONSUMERS, WGMMA_ROWS, size), q.dtype) for size in (shape.nope_dim, shape.rope_dim)],
        keys=[swizzled_smem((RING, TILE, size), q.dtype) for size in (shape.nope_dim, shape.rope_dim)],
        values=swizzled_smem((RING, TILE, shape.value_dim), q.dtype),
        staged=swizzled_smem((CONSUMERS, WGMMA_ROWS, STAGED_CHANNELS), q.dtype),
        keys_arrived=plgpu.Barrier(num_arrivals=2, num_barriers=RING),
        values_arrived=plgpu.Barrier(num_barriers=RING),
        keys_used=plgpu.Barrier(num_arrivals=CONSUMERS, num_barriers=RING),
        values_used=plgpu.Barrier(num_arrivals=CONSUMERS, num_barriers=RING),
        turn=plgpu.Barrier(num_barriers=CONSUMERS),
    )
    kernel = launch_warpgroups(run, "expanded_attention", MULTIPROCESSORS, CONSUMERS + 1, [], list(scratch))
    kernel(q, q_rope, entries, tiles, of_pass)
