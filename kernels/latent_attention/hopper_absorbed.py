"""Latent attention in the absorbed form, for NVIDIA Hopper.

A thread block takes tiles of 64 rows of queries, and streams 64 entries in each round through two buffers. The sums of
a whole latent would not fit in a warpgroup's registers, so two warpgroups each sum a half. The first also computes the
weights, and hands them over in shared memory. The second also starts the copies.

A small step cannot fill the chip, so its contexts are split, and the caller merges the parts.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from podserve.kernels.hopper import MULTIPROCESSORS, WGMMA, WGMMA_ROWS, Ref, iota, matmul, per_row, swizzled_smem
from podserve.kernels.hopper_softmax import (
    LOG2_E,
    MASKED,
    ROWS,
    Softmax,
    empty_softmax,
    empty_sum,
)
from podserve.kernels.latent_attention.base import LatentShape
from podserve.kernels.latent_attention.hopper_launch import aligned, launch_warpgroups
from podserve.kernels.latent_attention.hopper_metadata import SEGMENT, HopperMetadata, Work

KEYS = SEGMENT  # in a round
RING = 2
MAX_SPLITS = 32
# For 16 entries or more: eight neighbouring channels to a thread, and no bank conflict.
COALESCED = plgpu.Layout.TILED(
    plgpu.Tiling(((16, 64), (4, 64), (8,))), warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1
)
COPIES = 8  # of a row's logarithm, since a wgmma's layout has no fewer columns


class Buffers(NamedTuple):
    """With a latent of 512, they take all of the shared memory."""

    queries: list[Ref]  # the two halves, which later hold the results, and the rotated channels
    ring: Ref
    weights_or_logs: Ref
    factors: Ref  # by which the second warpgroup is to multiply its sums
    queries_arrived: Ref
    keys_arrived: Ref
    weighed: Ref
    used: Ref  # Both warpgroups are done with a round.


class Split:
    """A tile's rows, and their share of the rounds of its context."""

    def __init__(self, item: Array, splits: int, tiles: Ref, table: Ref, heads: int, block_size: int) -> None:
        self._splits, self._table, self._heads, self._block_size = splits, table, heads, block_size
        tile, self.number = lax.div(item, splits), lax.rem(item, splits)
        self._slot, self.batch_row, self._first_row, self.rows = (tiles[tile, column] for column in range(4))
        self.end = lax.div(self._first_row + self.rows - 1, heads) + 1
        # A split past the end has one round, in which it sees nothing.
        self.rounds = lax.div(jnp.maximum(self.end - 1 - self.number * KEYS, 0), splits * KEYS) + 1

    def first_key(self, index: Array | int) -> Array:
        return (index * self._splits + self.number) * KEYS

    def segments(self, index: Array | int) -> list[Array]:
        """Where a round's keys lie in the KV cache."""
        block_size, length = self._block_size, min(self._block_size, KEYS)
        numbers = []
        for part in range(0, KEYS, length):
            key = jnp.minimum(self.first_key(index) + part, self.end - 1)
            block = self._table[self._slot, lax.div(key, block_size)]
            numbers.append(block * (block_size // length) + lax.div(lax.rem(key, block_size), length))
        return numbers

    def mask(self, products: Array, entries: Ref, index: Array) -> Array:
        """Entries past the context are also zeroed. They may be NaN, which a weight of zero would not remove."""
        key = self.first_key(index)

        def zero_unwritten(piece: Array) -> None:
            channels = entries.at[:, aligned(piece * 64, 64)]
            stored = plgpu.load(channels, layout=WGMMA)
            channels[...] = jnp.where(iota(stored.shape, 0) < self.end - key, stored, jnp.zeros_like(stored))

        def masked() -> Array:
            pl.loop(0, jnp.where(key + KEYS > self.end, entries.shape[1] // 64 - 1, 0))(zero_unwritten)
            seen = (iota(products.shape, 1) + key) * self._heads <= iota(products.shape, 0) + self._first_row
            return jnp.where(seen, products, MASKED)

        return lax.cond((key + KEYS - 1) * self._heads > self._first_row, masked, lambda: products)


def _prepare_fetch(split: Split, segments: Ref, buffers: Buffers, index: Array | int) -> Callable[[], None]:
    """Starts all the reads that need no buffer, and returns what is left to do once the round's buffer is free.

    FP8 goes through registers, to be widened: a wgmma takes two operands of one width.
    """
    buffer, length = lax.rem(index, RING), segments.shape[1]
    sources, arrived = [segments.at[number] for number in split.segments(index)], buffers.keys_arrived.at[buffer]
    targets = [buffers.ring.at[buffer, pl.ds(first, length)] for first in range(0, KEYS, length)]

    def copy() -> None:
        for source, target in zip(sources, targets, strict=True):
            plgpu.copy_gmem_to_smem(source, target, arrived)

    def store_widened(loaded: list[Array]) -> None:
        for entries, target in zip(loaded, targets, strict=True):
            target[...] = widen(entries)
        plgpu.commit_smem()
        for _ in targets:
            plgpu.barrier_arrive(arrived)

    if segments.dtype == buffers.ring.dtype:
        return copy
    return functools.partial(store_widened, [plgpu.load(each, layout=COALESCED, optimized=False) for each in sources])


def widen(entries: Array) -> Array:
    return entries if entries.dtype == jnp.bfloat16 else entries.astype(jnp.float32).astype(jnp.bfloat16)


def _sum_first_half(split: Split, buffers: Buffers, scale: float) -> Array:
    half = buffers.queries[0].shape[2]
    shared_weights, logs = buffers.weights_or_logs

    def run_round(index: Array, carry: tuple[Array, Softmax]) -> tuple[Array, Softmax]:
        total, softmax = carry
        entries = buffers.ring.at[lax.rem(index, RING)]
        # Were the queries' address the same in every round, the compiler would keep its 36 descriptors in registers.
        zero = lax.shift_right_logical(split.first_key(index), 30)

        def multiply(accumulator: Ref) -> Array:
            for number, part in enumerate(buffers.queries):
                keys = entries.at[:, pl.ds(number * half, part.shape[2])]
                plgpu.wgmma(accumulator, part.at[zero], keys.transpose((1, 0)))
            return accumulator[...]

        plgpu.barrier_wait(buffers.keys_arrived.at[lax.rem(index, RING)])
        products = pl.run_scoped(multiply, plgpu.ACC((WGMMA_ROWS, KEYS), jnp.float32))
        softmax, weights, decay = softmax.update(split.mask(products, entries, index), scale * LOG2_E)
        weights = weights.astype(jnp.bfloat16)
        pl.when(index > 0)(lambda: plgpu.barrier_wait(buffers.used))
        shared_weights[...], buffers.factors[...] = weights, decay
        plgpu.commit_smem()
        plgpu.barrier_arrive(buffers.weighed)
        total = matmul(weights, entries.at[:, :half], total * per_row(decay, total))
        plgpu.barrier_arrive(buffers.used)
        return total, softmax

    plgpu.barrier_wait(buffers.queries_arrived)
    total, softmax = lax.fori_loop(0, split.rounds, run_round, (empty_sum(half), empty_softmax()))
    plgpu.barrier_wait(buffers.used)
    buffers.factors[...] = inverse = 1 / softmax.total_weight
    plgpu.barrier_arrive(buffers.weighed)
    logs[...] = lax.broadcast_in_dim(softmax.max_score + jnp.log2(softmax.total_weight), logs.shape, [0])
    return total * per_row(inverse, total)


def _sum_second_half(split: Split, buffers: Buffers, queries: list[Ref], segments: Ref) -> Array:
    half = buffers.queries[0].shape[2]
    shared_weights, _ = buffers.weights_or_logs

    def rescaled(total: Array) -> Array:
        plgpu.barrier_wait(buffers.weighed)
        return total * per_row(plgpu.load(buffers.factors, layout=ROWS), total)

    def run_round(index: Array, total: Array) -> Array:
        fetch = _prepare_fetch(split, segments, buffers, index + RING)
        total = matmul(shared_weights, buffers.ring.at[lax.rem(index, RING), :, pl.ds(half, half)], rescaled(total))
        plgpu.barrier_arrive(buffers.used)
        plgpu.barrier_wait(buffers.used)
        pl.when(index + RING < split.rounds)(fetch)
        return total

    fetches = [_prepare_fetch(split, segments, buffers, index) for index in range(RING)]
    for source, target in zip(queries, buffers.queries, strict=True):
        rows = aligned(split.batch_row, WGMMA_ROWS, 8)  # Those past the end arrive as zeros.
        plgpu.copy_gmem_to_smem(source.at[rows], target.at[0], buffers.queries_arrived)
    for index, fetch in enumerate(fetches):
        pl.when(index < split.rounds)(fetch)
    return rescaled(lax.fori_loop(0, split.rounds, run_round, empty_sum(half)))


def _store(split: Split, buffers: Buffers, copies: list[tuple[Ref, Ref]], strip: int) -> None:
    """The rows after a span's last belong to another tile, so a tile leaves in strips."""
    plgpu.commit_smem()

    @pl.loop(0, split.rows, step=strip)
    def _(row: Array) -> None:
        for source, target in copies:
            plgpu.copy_smem_to_gmem(source.at[aligned(row, strip)], target.at[aligned(split.batch_row + row, strip)])

    plgpu.wait_smem_to_gmem(0, wait_read_only=True)
    plgpu.barrier_arrive(buffers.used)
    plgpu.barrier_wait(buffers.used)


def attend(
    q_latent: Float[Array, "tokens padded_heads latent_dim"],
    q_rope: Float[Array, "tokens padded_heads rope_dim"],
    cache: Array,
    metadata: HopperMetadata,
    shape: LatentShape,
    scale: float,
) -> tuple[Float[Array, "splits tokens padded_heads latent_dim"], Float[Array, "splits tokens padded_heads copies"]]:
    """Each split's output, and the base-2 logarithm of its weight."""
    tokens, heads, latent_dim = q_latent.shape
    half, length, strip = latent_dim // 2, min(shape.block_size, KEYS), math.gcd(heads, WGMMA_ROWS)
    splits = max(1, min(MAX_SPLITS, MULTIPROCESSORS // len(metadata.tiles.table)))
    thread_blocks = min(MULTIPROCESSORS, len(metadata.tiles.table) * splits)

    def run(
        q_latent: Ref, q_rope: Ref, segments: Ref, table: Ref, tiles: Work, out: Ref, logs: Ref, *scratch: Ref
    ) -> None:
        buffers, warpgroup = Buffers(*scratch), lax.axis_index("warpgroup")
        (left, right, _), (_, staged_logs) = buffers.queries, buffers.weights_or_logs

        @pl.loop(lax.axis_index("thread_block"), tiles.used[0] * splits, step=thread_blocks)
        def _attend_split(item: Array) -> None:
            split = Split(item, splits, tiles.table, table, heads, shape.block_size)

            @pl.when(warpgroup == 0)
            def _() -> None:
                left[0] = _sum_first_half(split, buffers, scale).astype(out.dtype)
                copies = [(left.at[0], out.at[split.number, :, :half]), (staged_logs, logs.at[split.number])]
                _store(split, buffers, copies, strip)

            @pl.when(warpgroup == 1)
            def _() -> None:
                queries = [q_latent.at[:, :half], q_latent.at[:, half:], q_rope]
                right[0] = _sum_second_half(split, buffers, queries, segments).astype(out.dtype)
                _store(split, buffers, [(right.at[0], out.at[split.number, :, half:])], strip)

    smem = functools.partial(swizzled_smem, dtype=q_latent.dtype)
    scratch = Buffers(
        queries=[smem((1, WGMMA_ROWS, width)) for width in (half, half, shape.rope_dim)],
        ring=smem((RING, KEYS, shape.entry_dim)),
        weights_or_logs=plgpu.RefUnion(smem((WGMMA_ROWS, KEYS)), plgpu.SMEM((WGMMA_ROWS, COPIES), jnp.float32)),
        factors=plgpu.SMEM((WGMMA_ROWS,), jnp.float32),
        queries_arrived=plgpu.Barrier(num_arrivals=3),
        keys_arrived=plgpu.Barrier(num_arrivals=KEYS // length, num_barriers=RING),
        weighed=plgpu.Barrier(),
        used=plgpu.Barrier(num_arrivals=2),
    )
    rows = tokens * heads
    outputs = [
        jax.ShapeDtypeStruct((splits, rows, latent_dim), q_latent.dtype),
        jax.ShapeDtypeStruct((splits, rows, COPIES), jnp.float32),
    ]
    kernel = launch_warpgroups(run, "absorbed_attention", thread_blocks, 2, outputs, list(scratch))
    segments = cache.reshape(-1, length, shape.entry_dim)
    parts, logs = kernel(q_latent.reshape(rows, -1), q_rope.reshape(rows, -1), segments, metadata.table, metadata.tiles)
    return parts.reshape(splits, tokens, heads, -1), logs.reshape(splits, tokens, heads, -1)
