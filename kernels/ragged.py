"""A ragged batch, as attention and the recurrent rules see it, and the index arithmetic of runs laid end to end."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int


class Spans(NamedTuple):
    """A ragged batch: one run of consecutive tokens for each sequence, packed end to end.

    Unused spans come last and have a length of 0. Tokens after the last span are padding.
    """

    slot: Int[Array, " spans"]  # the sequence's row in the block table
    start: Int[Array, " spans"]  # the position of the span's first token in its sequence
    length: Int[Array, " spans"]

    @property
    def offset(self) -> Int[Array, " spans"]:
        """Where each span begins in the packed batch."""
        return run_starts(self.length)


class Tokens(NamedTuple):
    """The same batch, seen from each token."""

    span: Int[Array, " tokens"]
    position: Int[Array, " tokens"]  # in its sequence
    real: Bool[Array, " tokens"]  # The others are padding.


def round_up(number: int, multiple: int) -> int:
    return number + -number % multiple


def run_starts(sizes: Int[Array, " runs"]) -> Int[Array, " runs"]:
    return jnp.cumsum(sizes) - sizes


def expand_runs(sizes: Int[Array, " runs"], length: int) -> tuple[Array, Array, Array]:
    """For each of `length` items in runs laid end to end: its run, its index there, and whether it exists."""
    item = jnp.arange(length)
    run = (item[:, None] >= jnp.cumsum(sizes)).sum(axis=1)
    exists = run < len(sizes)
    run = jnp.minimum(run, len(sizes) - 1)
    return run, jnp.where(exists, item - run_starts(sizes)[run], 0), exists


def locate_tokens(spans: Spans, tokens: int) -> Tokens:
    span, index, real = expand_runs(spans.length, tokens)
    return Tokens(span, spans.start[span] + index, real)


def drop_empty_spans(spans: Spans) -> Spans:
    """Move those of no length to the end, where kernels expect them."""
    span, _, exists = expand_runs((spans.length > 0).astype(jnp.int32), len(spans.length))
    return Spans(*(jnp.where(exists, field[span], 0) for field in spans))
