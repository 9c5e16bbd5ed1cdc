"""How the recurrent kernels for Hopper divide a step among thread blocks.

A long span goes chunk by chunk, and a short one token by token. A step of up to 64 tokens has only short spans, so its
decodes wait for no kernel of chunks. The convolution moves each token to a row: long spans come first, each padded with
zeros to whole chunks, since the copy engine cannot start at an arbitrary row. The short ones follow.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Bool, Int

from podserve.kernels.hopper import Ref
from podserve.kernels.ragged import Spans, Tokens, expand_runs, round_up, run_starts
from podserve.kernels.recurrent.base import MAX_DRAFT_SPAN, state_blocks

CHUNK = 64  # tokens
# Spans that are longer than drafts but fit in one chunk, such as a prompt's end, are slow token by token. As chunks
# they need rows of padding, so only this many in a step count as long.
MOST_SINGLE_CHUNKS = 8


class Run(NamedTuple):
    """Some consecutive tokens of a span. A table has these fields in each row, and the runs that exist come first."""

    runs: Array  # how many exist. In every row, so that one read brings a thread block all that it needs.
    first: Array  # index in the batch
    row: Array
    length: Array
    rows: Array  # of a piece, with its padding
    depth: Array  # how many tokens of the span come before
    committed: Array  # This and the rest are the whole span's.
    source: Array
    target: Array


class HopperMetadata(NamedTuple):
    pieces: Int[Array, "runs fields"]  # the chunks and the short spans
    short_spans: Int[Array, "runs fields"]
    long_spans: Int[Array, "runs fields"]
    chunks: Int[Array, "runs fields"]
    token_of_row: Int[Array, "chunks CHUNK"]  # past the batch's end for padding
    row_of_token: Int[Array, " tokens"]
    is_real: Bool[Array, " tokens"]

    @property
    def rows(self) -> int:
        return self.token_of_row.size or len(self.row_of_token)


def build_metadata(
    spans: Spans,
    tokens: Tokens,
    table: Int[Array, "slots width"],
    blocks: int,
    block_size: int,
    committed: Array | None = None,
) -> HopperMetadata:
    token_count, span_count = len(tokens.span), len(spans.length)
    source, target, committed = state_blocks(spans, table, blocks, block_size, committed)
    if token_count <= CHUNK:  # Each span is one run, and each token stays in its row.
        count, first, length = jnp.full(span_count, (spans.length > 0).sum()), spans.offset, spans.length
        runs = jnp.stack(Run(count, first, first, length, length, 0 * first, committed, source, target), axis=1)
        none = jnp.zeros((0, CHUNK), jnp.int32)
        return HopperMetadata(runs, runs, runs[:0], runs[:0], none, jnp.arange(token_count), tokens.real)

    is_single_chunk = (spans.length > MAX_DRAFT_SPAN) & (spans.length <= CHUNK)
    is_long = (spans.length > CHUNK) | (is_single_chunk & (jnp.cumsum(is_single_chunk) <= MOST_SINGLE_CHUNKS))
    most_long = min(span_count, token_count // (MAX_DRAFT_SPAN + 1), token_count // (CHUNK + 1) + MOST_SINGLE_CHUNKS)
    is_short = ~is_long & (spans.length > 0)
    chunks_per_span = jnp.where(is_long, -(-spans.length // CHUNK), 0)
    short_rows = CHUNK * chunks_per_span.sum() + run_starts(jnp.where(is_short, spans.length, 0))
    row = jnp.where(is_long, CHUNK * run_starts(chunks_per_span), short_rows)

    def runs_table(runs_per_span: Array, most: int, longest: int) -> Array:
        span, index, _ = expand_runs(runs_per_span.astype(jnp.int32), most)
        count, depth = jnp.full(most, runs_per_span.sum()), index * longest
        length = jnp.minimum(spans.length[span] - depth, longest)
        first, rows = spans.offset[span] + depth, jnp.where(is_long[span], CHUNK, length)
        run = Run(count, first, row[span] + depth, length, rows, depth, committed[span], source[span], target[span])
        return jnp.stack(run, axis=1)

    most_chunks = round_up(token_count + (CHUNK - 1) * most_long, CHUNK) // CHUNK
    chunks = runs_table(chunks_per_span, most_chunks, CHUNK)
    chunk, in_chunk = Run(*chunks.T[:, :, None]), jnp.arange(CHUNK)
    return HopperMetadata(
        pieces=runs_table(chunks_per_span + is_short, token_count // CHUNK + span_count, CHUNK),
        short_spans=runs_table(is_short, span_count, CHUNK),
        long_spans=runs_table(is_long, most_long, token_count),
        chunks=chunks,
        token_of_row=jnp.where(in_chunk < chunk.length, chunk.first + in_chunk, token_count),
        row_of_token=row[tokens.span] + tokens.position - spans.start[tokens.span],
        is_real=tokens.real,
    )


def thread_blocks(table: Array, parts: int, most: int | None = None) -> dict[str, int]:
    """The grid for `for_each_part`. Most runs of a large step do not exist, and an idle thread block takes time."""
    return {"thread_block": min(len(table) * parts, most or len(table) * parts)}


def for_each_part(table: Ref, parts: int, work: Callable[[Run, Array], None]) -> None:
    """The thread blocks take turns at the parts of the runs that exist."""
    first, step = lax.axis_index("thread_block"), lax.axis_size("thread_block")
    end = table[lax.div(first, parts), 0] * parts

    def run_item(item: Array) -> None:
        work(Run(*(table[lax.div(item, parts), field] for field in range(len(Run._fields)))), lax.rem(item, parts))

    if step < table.shape[0] * parts:
        pl.loop(first, end, step=step)(run_item)
    else:  # A loop would cost registers, for what the compiler hoists out of it.
        pl.when(first < end)(lambda: run_item(first))
