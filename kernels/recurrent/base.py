"""Recurrent layers on a ragged batch, in plain XLA: a step's plan, the convolution, and the loops that run a rule.

One block of a pool is one state. A span reads the block of the token before it, and writes the block of its last
token. Where the two differ, the first is a snapshot, which other spans may read too.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from podserve.kernels.attention.base import Spans, Tokens, unpack

TOKENS_PER_CHUNK = 64
DECODES_PER_TILE = 8

# Takes a state and some inputs, and returns the outputs and the next state. Inputs of zero must leave the state alone.
Rule = Callable[..., tuple[Array, Array]]


class Runs(NamedTuple):
    """Runs of consecutive tokens, each of which takes a state from one block to another."""

    first: Array  # index in the batch; past its end for a run that does not exist
    length: Array
    source: Array  # past the pool's end for a state of zeros
    target: Array  # past the pool's end for a run that does not exist

    def at(self, index: Array) -> "Runs":
        return Runs(*(field[index] for field in self))


class Plan(NamedTuple):
    spans: Runs
    span: Int[Array, " tokens"]
    depth: Int[Array, " tokens"]  # how many tokens of its span come before each; -1 for padding
    # The fields of `Runs` lie along the second axis, so that a turn of a loop takes them in one slice.
    decodes: Int[Array, "tiles 4 lanes"]
    decode_tiles: Int[Array, ""]
    chunks: Int[Array, "chunks 4"]
    chunk_count: Int[Array, ""]


def plan(spans: Spans, tokens: Tokens, table: Int[Array, "slots width"], blocks: int, block_size: int) -> Plan:
    """The indices of one step, which all the layers of a pool share."""
    total, most = len(tokens.span), len(spans.length)

    def block_before(position: Array, exists: Array) -> Array:
        return jnp.where(exists, table[spans.slot, jnp.maximum(position - 1, 0) // block_size], blocks)

    used, single = spans.length > 0, spans.length == 1
    source, target = block_before(spans.start, used & (spans.start > 0)), block_before(spans.start + spans.length, used)
    whole = Runs(spans.offset, spans.length, source, target)

    lanes = min(DECODES_PER_TILE, -(-most // 4))
    span, _, exists = unpack(single.astype(jnp.int32), -(-most // lanes) * lanes)
    decodes = jnp.where(exists, jnp.stack(whole.at(span)), jnp.array([[total], [0], [blocks], [blocks]]))

    width = min(TOKENS_PER_CHUNK, total)
    per_span = jnp.where(single, 0, -(-spans.length // width))
    span, index, _ = unpack(per_span, total // width + most)
    of, done = whole.at(span), index * width
    # A later chunk goes on from what the one before it wrote.
    chunks = Runs(
        of.first + done, jnp.minimum(of.length - done, width), jnp.where(done, of.target, of.source), of.target
    )

    return Plan(
        whole,
        tokens.span,
        jnp.where(tokens.real, tokens.position - spans.start[tokens.span], -1),
        decodes.reshape(len(whole), -1, lanes).swapaxes(0, 1),
        -(-single.sum() // lanes),
        jnp.stack(chunks, axis=1),
        per_span.sum(),
    )


def _kept(keep: Bool[Array, " rows"], x: Float[Array, "rows ..."]) -> Array:
    """Zeros in place of the other rows. They may hold NaN, which a factor of zero would not remove."""
    return jnp.where(jnp.expand_dims(keep, range(keep.ndim, x.ndim)), x, 0)


def _read(cache: Array, block: Array) -> Array:
    # If the read were fused into a write to another block, XLA would copy the whole pool to keep them apart.
    return _kept(block < len(cache), lax.optimization_barrier(cache.at[block].get(mode="clip")))


@jax.jit
def convolve(
    x: Float[Array, "tokens channels"],
    weight: Float[Array, "channels taps"],
    bias: Float[Array, " channels"] | None,
    cache: Float[Array, "blocks history*channels"],
    plan: Plan,
) -> tuple[Float[Array, "tokens channels"], Array]:
    """A causal convolution of each channel. A block holds the last `taps - 1` inputs, the oldest first."""
    tokens, history = len(x), weight.shape[1] - 1
    taps = weight.T.astype(jnp.float32)
    before = jnp.split(_read(cache, plan.spans.source), history, axis=1)

    # What the earlier inputs add to each of a span's first tokens.
    carried = [sum(taps[tap] * old for tap, old in enumerate(before[depth:])) for depth in range(history)]
    carried_row = plan.depth * len(plan.spans.first) + plan.span
    y = _kept((plan.depth >= 0) & (plan.depth < history), jnp.concatenate(carried).at[carried_row].get(mode="clip"))
    for lag in range(history + 1):
        y += taps[history - lag] * _kept(plan.depth >= lag, jnp.pad(x, ((lag, 0), (0, 0)))[:tokens])
    if bias is not None:
        y += bias

    def newest(place: int) -> Array:
        depth = plan.spans.length - history + place
        row = x.at[plan.spans.first + depth].get(mode="clip")
        for older in range(place + 1, history):  # A short span leaves some of the earlier inputs.
            row = jnp.where((depth == older - history)[:, None], before[older], row)
        return row

    after = jnp.concatenate([newest(place) for place in range(history)], axis=1)
    return y.astype(x.dtype), cache.at[plan.spans.target].set(after, mode="drop")


def decays(log_decay: Float[Array, "... tokens"]) -> tuple[Array, Float[Array, "... tokens tokens"]]:
    """How much is left at each token: of the state before the chunk, and of what each token so far added."""
    token = jnp.arange(log_decay.shape[-1])
    # Each stretch is summed by itself: a difference of two long sums would lose a slow decay after a fast one.
    between = jnp.einsum(
        "...tm,ms->...ts",
        jnp.where(token[:, None] >= token, log_decay[..., None, :], 0),
        (token[:, None] > token).astype(log_decay.dtype),
        precision=lax.Precision.HIGHEST,
    )
    return jnp.exp(between[..., 0] + log_decay[..., :1]), jnp.where(token[:, None] >= token, jnp.exp(between), 0)


def advance(
    token_rule: Rule, chunk_rule: Rule, inputs: Sequence[Array], cache: Array, plan: Plan
) -> tuple[Float[Array, "tokens heads width"], Array]:
    """Run one token of one sequence, or one chunk of it, by the rule for each. The output is shaped as `inputs[0]`."""
    tokens = len(plan.span)
    width = min(TOKENS_PER_CHUNK, tokens)

    def decode(tile: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        (out, cache), lanes = carry, Runs(*plan.decodes[tile])
        taken = (x.at[lanes.first].get(mode="clip").astype(jnp.float32) for x in inputs)
        y, states = jax.vmap(token_rule)(_read(cache, lanes.source), *taken)
        return out.at[lanes.first].set(y, mode="drop"), cache.at[lanes.target].set(states, mode="drop")

    def prefill(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        (out, cache), chunk = carry, Runs(*plan.chunks[index])
        first = jnp.minimum(chunk.first, tokens - width)
        token = first + jnp.arange(width)
        own = (token >= chunk.first) & (token < chunk.first + chunk.length)
        taken = (_kept(own, lax.dynamic_slice_in_dim(x, first, width)).astype(jnp.float32) for x in inputs)
        y, state = chunk_rule(_read(cache, chunk.source), *taken)
        y = jnp.where(own[:, None, None], y, lax.dynamic_slice_in_dim(out, first, width))
        out = lax.dynamic_update_slice_in_dim(out, y, first, 0)
        return out, lax.dynamic_update_index_in_dim(cache, state, chunk.target, 0)

    carry = lax.fori_loop(0, plan.decode_tiles, decode, (jnp.zeros(inputs[0].shape, jnp.float32), cache))
    return lax.fori_loop(0, plan.chunk_count, prefill, carry)
