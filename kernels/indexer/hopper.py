"""The indexer for NVIDIA Hopper, in Pallas Mosaic GPU. Its loops follow each token's context, without the host.

One kernel streams a token's pooled keys past its queries, and writes their scores. Another finds the lowest score to
be selected, from its highest bit down: scores are never negative, so they order as their bits do.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Bool, Float, Int

from podserve.kernels.device import Device
from podserve.kernels.hopper import WGMMA, WGMMA_ROWS, Ref, launch, matmul, swizzled_smem, unsupported_device_reason
from podserve.kernels.indexer.base import IndexerShape
from podserve.kernels.ragged import Spans, Tokens, round_up

GROUPS_PER_ROUND = WGMMA_ROWS
RING_SIZE = 3
HEAD_MULTIPLE = 8  # Heads are a wgmma's columns.
THREAD_BLOCKS_TO_FILL_CHIP = 512
MAX_SPLITS = 64
CHUNK = 2048  # scores that a thread block compares at once
SCORE_BITS = 31


class HopperMetadata(NamedTuple):
    table: Int[Array, "slots blocks"]
    slot: Int[Array, " tokens"]
    candidates: Int[Array, " tokens"]  # its complete groups, or 0 if it takes them all


def unsupported_reason(device: Device, shape: IndexerShape, dtype: jnp.dtype) -> str | None:
    if reason := unsupported_device_reason(device):
        return reason
    if dtype != jnp.bfloat16:
        return f"it needs bfloat16, not {dtype}"
    if shape.head_dim not in (64, 128, 256) or shape.heads > 64:
        return f"it needs at most 64 heads of 64, 128 or 256, not {shape.heads} of {shape.head_dim}"
    groups = shape.block_size / shape.group_size
    if groups not in (8, 16, 32) and groups % GROUPS_PER_ROUND:
        return f"it needs a --block-size of 8, 16, 32 or a multiple of 64 groups of {shape.group_size} keys"
    return None


def build_metadata(spans: Spans, tokens: Tokens, table: Array, shape: IndexerShape) -> HopperMetadata:
    complete = (tokens.position + 1) // shape.group_size
    must_choose = tokens.real & (complete > shape.budget // shape.group_size)
    return HopperMetadata(table, spans.slot[tokens.span], jnp.where(must_choose, complete, 0))


def _score(
    q: Float[Array, "tokens heads dim"], cache: Array, metadata: HopperMetadata, shape: IndexerShape, interpret: bool
) -> Int[Array, "tokens groups"]:
    """The bits of each candidate's score. The rest is left unwritten."""
    q = jnp.pad(q, ((0, 0), (0, -shape.heads % HEAD_MULTIPLE), (0, 0)))
    groups_per_block = shape.block_size // shape.group_size
    length = min(groups_per_block, GROUPS_PER_ROUND)  # of a segment, which one copy brings
    segments = cache.reshape(-1, length, shape.group_size * shape.head_dim)
    pooled_key = pl.ds((shape.group_size - 1) * shape.head_dim, shape.head_dim)
    splits = max(1, min(MAX_SPLITS, THREAD_BLOCKS_TO_FILL_CHIP // len(q)))

    def run(q: Ref, segments: Ref, metadata: HopperMetadata, scores: Ref, *scratch: Ref) -> None:
        queries, ring, queries_arrived, arrived = scratch
        token, split = lax.axis_index("token"), lax.axis_index("split")
        slot, candidates = metadata.slot[token], metadata.candidates[token]
        all_rounds = lax.div(candidates + GROUPS_PER_ROUND - 1, GROUPS_PER_ROUND)
        rounds = lax.div(all_rounds - split + splits - 1, splits)

        def first_group(index: Array | int) -> Array:
            return (index * splits + split) * GROUPS_PER_ROUND

        def fetch(index: Array | int) -> None:
            @pl.when(index < rounds)
            def _() -> None:
                buffer = lax.rem(index, RING_SIZE)
                for part in range(0, GROUPS_PER_ROUND, length):
                    group = jnp.minimum(first_group(index) + part, candidates - 1)
                    block = metadata.table[slot, lax.div(group, groups_per_block)]
                    segment = lax.div(block * groups_per_block + lax.rem(group, groups_per_block), length)
                    target = ring.at[buffer, pl.ds(part, length)]
                    plgpu.copy_gmem_to_smem(segments.at[segment, :, pooled_key], target, arrived.at[buffer])

        def run_round(index: Array, _: None) -> None:
            buffer = lax.rem(index, RING_SIZE)
            plgpu.barrier_wait(arrived.at[buffer])
            products = matmul(ring.at[buffer], queries.transpose((1, 0)))
            fetch(index + RING_SIZE)
            sums = plgpu.layout_cast(jnp.where(products > 0, products, 0.0), WGMMA).sum(axis=1)
            scores[token, pl.ds(first_group(index), GROUPS_PER_ROUND)] = lax.bitcast_convert_type(sums, jnp.int32)

        @pl.when(rounds > 0)
        def _() -> None:
            plgpu.copy_gmem_to_smem(q.at[token], queries, queries_arrived)
            for index in range(RING_SIZE):
                fetch(index)
            plgpu.barrier_wait(queries_arrived)
            lax.fori_loop(0, rounds, run_round, None)

    scratch = [
        swizzled_smem(q.shape[1:], q.dtype),
        swizzled_smem((RING_SIZE, GROUPS_PER_ROUND, shape.head_dim), cache.dtype),
        plgpu.Barrier(),
        plgpu.Barrier(num_arrivals=GROUPS_PER_ROUND // length, num_barriers=RING_SIZE),
    ]
    scores = jax.ShapeDtypeStruct((len(q), round_up(shape.num_groups(metadata.table) + 1, CHUNK)), jnp.int32)
    grid = {"token": len(q), "split": splits}
    return launch(run, "indexer_scores", grid, scores, interpret, scratch)(q, segments, metadata)


def _mark_best(scores: Ref, candidates_of_token: Ref, marks: Ref, *, count: int) -> None:
    """Marks a token's best candidates and its own group. Chunks after that are left unwritten."""
    token, layout = lax.axis_index("token"), plgpu.Layout.WG_STRIDED((CHUNK,), 4)
    candidates = candidates_of_token[token]
    chunks = lax.div(candidates, CHUNK) + 1

    def load(chunk: Array) -> tuple[Array, Array]:
        """Its groups and their scores, which are negative past the candidates."""
        groups = plgpu.broadcasted_iota(jnp.int32, (CHUNK,), 0, layout=layout) + chunk * CHUNK
        stored = plgpu.load(scores.at[token, pl.ds(chunk * CHUNK, CHUNK)], layout=layout, optimized=False)
        return groups, jnp.where(groups < candidates, stored, -1)

    def count_where(test: Callable[[Array, Array], Array]) -> Array:
        def add_chunk(chunk: Array, counts: Array) -> Array:
            return counts + jnp.where(test(*load(chunk)), 1.0, 0.0)

        return lax.fori_loop(0, chunks, add_chunk, plgpu.layout_cast(jnp.zeros(CHUNK, jnp.float32), layout)).sum()

    def highest(bits: Array | int, holds: Callable[[Array], Array]) -> Array:
        """The highest number of so many bits for which this holds, if it does for all below."""

        def decide_bit(index: Array, found: Array) -> Array:
            trial = found | (1 << (bits - 1 - index))
            return jnp.where(holds(trial), trial, found)

        return lax.fori_loop(0, bits, decide_bit, jnp.int32(0))

    @pl.when(candidates > 0)
    def _() -> None:
        lowest = highest(SCORE_BITS, lambda trial: count_where(lambda _, score: score >= trial) >= count)

        def is_best(ties_end: Array, groups: Array, score: Array) -> Array:
            return (score > lowest) | ((score == lowest) & (groups < ties_end))

        has_too_many = count_where(functools.partial(is_best, candidates)) > count
        group_bits = jnp.where(has_too_many, scores.shape[1].bit_length(), 0)
        ties_end = highest(group_bits, lambda trial: count_where(functools.partial(is_best, trial)) <= count)
        ties_end = jnp.where(has_too_many, ties_end, candidates)

        @pl.loop(0, chunks)
        def _(chunk: Array) -> None:
            groups, score = load(chunk)
            is_marked = is_best(ties_end, groups, score) | (groups == candidates)
            marks[token, pl.ds(chunk * CHUNK, CHUNK)] = jnp.where(is_marked, 1, 0).astype(jnp.int8)


@functools.partial(jax.jit, static_argnames=("shape", "interpret"))
def select_keys(
    q: Float[Array, "tokens heads dim"],
    cache: Array,
    metadata: HopperMetadata,
    shape: IndexerShape,
    interpret: bool = False,
) -> Bool[Array, "tokens groups"]:
    scores = _score(q, cache, metadata, shape, interpret)
    mark_best = functools.partial(_mark_best, count=shape.budget // shape.group_size)
    marks_type = jax.ShapeDtypeStruct(scores.shape, jnp.int8)
    marks = launch(mark_best, "indexer_marks", {"token": len(q)}, marks_type, interpret)(scores, metadata.candidates)
    return (metadata.candidates[:, None] == 0) | (marks[:, : shape.num_groups(metadata.table)] != 0)
