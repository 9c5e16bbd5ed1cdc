"""Recurrent layers on a ragged batch, in plain XLA. `base.py` defines the rules.

Each rule has a form for one token, which decodes use a few at a time, and one for a chunk of a prompt, which is made of
matmuls. Both run in loops whose lengths follow the batch.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from podserve.kernels.device import Device
from podserve.kernels.ragged import Spans, Tokens, expand_runs
from podserve.kernels.recurrent.base import L2_NORM_EPS, Cache, RecurrentShape, RecurrentWeights, state_blocks

TOKENS_PER_CHUNK = 64
DECODES_PER_TILE = 8

# Takes a state and some inputs, and returns the outputs and the next state. Inputs of zero must leave the state alone.
Rule = Callable[..., tuple[Array, Array]]


class Runs(NamedTuple):
    """Runs of consecutive tokens, each of which takes a state from one block to another."""

    first: Array  # index in the batch; past its end for a run that does not exist
    length: Array
    committed: Array  # how many of the tokens enter the state that is written
    source: Array  # past the pool's end for a state of zeros
    target: Array  # past the pool's end if nothing is written

    def at(self, index: Array) -> "Runs":
        return Runs(*(field[index] for field in self))


class RecurrentMetadata(NamedTuple):
    spans: Runs
    span: Int[Array, " tokens"]
    depth: Int[Array, " tokens"]  # how many tokens of its span come before each; -1 for padding
    # The fields of `Runs` lie along the second axis, so that an iteration of a loop takes them in one slice.
    decodes: Int[Array, "tiles 5 lanes"]
    decode_tiles: Int[Array, ""]
    chunks: Int[Array, "chunks 5"]
    chunk_count: Int[Array, ""]


def unsupported_reason(device: Device, shape: RecurrentShape, dtype: jnp.dtype) -> None:
    """The reference supports every shape."""


def cache_shapes(blocks: int, shape: RecurrentShape) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The history is flat, since a TPU would pad a dimension of three."""
    history = (shape.conv_kernel - 1) * shape.conv_channels
    return (blocks, history), (blocks, shape.heads, shape.value_dim, shape.key_dim)


def to_canonical(cache: Cache, shape: RecurrentShape) -> tuple[Array, Array]:
    history, matrices = cache
    return history.reshape(len(history), -1, shape.conv_channels), matrices


def from_canonical(canonical: tuple[Array, Array], shape: RecurrentShape) -> Cache:
    history, matrices = canonical
    return history.reshape(len(history), -1), matrices


def build_metadata(
    spans: Spans,
    tokens: Tokens,
    table: Int[Array, "slots width"],
    blocks: int,
    block_size: int,
    committed: Array | None = None,
) -> RecurrentMetadata:
    token_count, span_count = len(tokens.span), len(spans.length)
    source, target, committed = state_blocks(spans, table, blocks, block_size, committed)
    whole = Runs(spans.offset, spans.length, committed, source, target)
    is_decode = spans.length == 1

    lanes = min(DECODES_PER_TILE, -(-span_count // 4))
    span, _, exists = expand_runs(is_decode.astype(jnp.int32), -(-span_count // lanes) * lanes)
    no_run = jnp.array([[token_count], [0], [0], [blocks], [blocks]])
    decodes = jnp.where(exists, jnp.stack(whole.at(span)), no_run)

    width = min(TOKENS_PER_CHUNK, token_count)
    chunks_per_span = jnp.where(is_decode, 0, -(-spans.length // width))
    span, index, _ = expand_runs(chunks_per_span, token_count // width + span_count)
    owner, done = whole.at(span), index * width
    chunks = Runs(
        first=owner.first + done,
        length=jnp.minimum(owner.length - done, width),
        committed=owner.committed - done,
        source=jnp.where(done, owner.target, owner.source),  # A later chunk goes on from what the one before wrote.
        target=owner.target,
    )

    return RecurrentMetadata(
        spans=whole,
        span=tokens.span,
        depth=jnp.where(tokens.real, tokens.position - spans.start[tokens.span], -1),
        decodes=decodes.reshape(len(whole), -1, lanes).swapaxes(0, 1),
        decode_tiles=-(-is_decode.sum() // lanes),
        chunks=jnp.stack(chunks, axis=1),
        chunk_count=chunks_per_span.sum(),
    )


def _keep_rows(keep: Bool[Array, " rows"], x: Float[Array, "rows ..."]) -> Array:
    """Zeros in place of the other rows. They may hold NaN, which a factor of zero would not remove."""
    return jnp.where(jnp.expand_dims(keep, range(keep.ndim, x.ndim)), x, 0)


def _read_state(cache: Array, block: Array) -> Array:
    # If the read were fused into a write to another block, XLA would copy the whole pool to keep them apart.
    return _keep_rows(block < len(cache), lax.optimization_barrier(cache.at[block].get(mode="clip")))


@jax.jit
def causal_conv1d(
    x: Float[Array, "tokens channels"],
    weight: Float[Array, "channels kernel_size"],
    bias: Float[Array, " channels"] | None,
    cache: Float[Array, "blocks history*channels"],
    metadata: RecurrentMetadata,
) -> tuple[Float[Array, "tokens channels"], Array]:
    """Convolve each channel by itself, with no activation. The result is in float32."""
    tokens, history = len(x), weight.shape[1] - 1
    spans, depth = metadata.spans, metadata.depth
    weights = weight.T.astype(jnp.float32)  # the oldest input's first
    earlier = jnp.split(_read_state(cache, spans.source), history, axis=1)

    # What the inputs of earlier steps add to each of a span's first tokens.
    carried = []
    for token in range(history):
        carried.append(sum(weights[index] * old for index, old in enumerate(earlier[token:])))
    carried_row = depth * len(spans.first) + metadata.span
    y = _keep_rows((depth >= 0) & (depth < history), jnp.concatenate(carried).at[carried_row].get(mode="clip"))
    for lag in range(history + 1):
        y += weights[history - lag] * _keep_rows(depth >= lag, jnp.pad(x, ((lag, 0), (0, 0)))[:tokens])
    if bias is not None:
        y += bias

    def kept_input(index: int) -> Array:
        in_span = spans.committed - history + index
        row = x.at[spans.first + in_span].get(mode="clip")
        for older in range(index + 1, history):  # A short span leaves some of the earlier inputs.
            row = jnp.where((in_span == older - history)[:, None], earlier[older], row)
        return row

    state = jnp.concatenate([kept_input(index) for index in range(history)], axis=1)
    return y, cache.at[spans.target].set(state, mode="drop")


def _run_rule(
    token_rule: Rule, chunk_rule: Rule, inputs: Sequence[Array], cache: Array, metadata: RecurrentMetadata
) -> tuple[Array, Array]:
    """Run the decodes by one form of a rule, and the chunks by the other. The output is shaped as `inputs[0]`."""
    tokens = len(metadata.span)
    width = min(TOKENS_PER_CHUNK, tokens)

    def decode(tile: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        out, cache = carry
        lanes = Runs(*metadata.decodes[tile])
        states = _read_state(cache, lanes.source)
        taken = [x.at[lanes.first].get(mode="clip") for x in inputs]
        y, states = jax.vmap(token_rule)(states, *taken)
        return out.at[lanes.first].set(y, mode="drop"), cache.at[lanes.target].set(states, mode="drop")

    def prefill(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        out, cache = carry
        chunk = Runs(*metadata.chunks[index])
        first = jnp.minimum(chunk.first, tokens - width)
        token = first + jnp.arange(width)
        own = (token >= chunk.first) & (token < chunk.first + chunk.length)
        committed = own & (token < chunk.first + chunk.committed)
        state = _read_state(cache, chunk.source)
        taken = [_keep_rows(own, lax.dynamic_slice_in_dim(x, first, width)) for x in inputs]
        y, state = chunk_rule(committed, state, *taken)
        y = jnp.where(own[:, None, None], y, lax.dynamic_slice_in_dim(out, first, width))
        out = lax.dynamic_update_slice_in_dim(out, y, first, 0)
        return out, cache.at[chunk.target].set(state, mode="drop")

    carry = lax.fori_loop(0, metadata.decode_tiles, decode, (jnp.zeros(inputs[0].shape, jnp.float32), cache))
    return lax.fori_loop(0, metadata.chunk_count, prefill, carry)


class Decays(NamedTuple):
    """How much is left of the state before a chunk, and of what each of its tokens added."""

    of_state: Float[Array, "heads tokens 1"]  # at each token
    of_token: Float[Array, "heads tokens tokens"]
    of_state_at_commit: Float[Array, "heads 1 1"]  # after the last token that is committed
    of_token_at_commit: Float[Array, "heads tokens 1"]


def _decays(log_decay: Float[Array, "heads tokens"], committed: Bool[Array, " tokens"]) -> Decays:
    token = jnp.arange(len(committed))
    so_far = token[:, None] >= token
    # Each stretch is summed by itself: a difference of two long sums would lose a slow decay after a fast one.
    between = jnp.einsum(
        "htm,ms->hts",
        jnp.where(jnp.vstack([so_far, committed]), log_decay[:, None], 0),
        (token[:, None] > token).astype(log_decay.dtype),
        precision=lax.Precision.HIGHEST,
    )
    of_state = jnp.exp(between[..., :1] + log_decay[:, :1, None])
    of_token = jnp.where(jnp.vstack([so_far, committed]), jnp.exp(between), 0)
    return Decays(of_state[:, :-1], of_token[:, :-1], of_state[:, -1:], of_token[:, -1, :, None])


def _per_head(shared: Float[Array, "key_heads ..."], heads: int) -> Float[Array, "heads ..."]:
    return jnp.repeat(shared, heads // len(shared), axis=0)


def _committed_state(state: Array, added: Array, k: Array, decays: Decays) -> Array:
    return decays.of_state_at_commit * state + (decays.of_token_at_commit * added).mT @ _per_head(k, len(state))


def _convolve(
    x: Array, weights: RecurrentWeights, history: Array, metadata: RecurrentMetadata, shape: RecurrentShape
) -> tuple[Array, Array, Array, Array]:
    """The queries, keys and values by head, and the new history."""
    y, history = causal_conv1d(x, weights.conv_weight, weights.conv_bias, history, metadata)
    y = jax.nn.silu(y)

    def part(first: int, heads: int, size: int) -> Array:
        return y[:, first : first + heads * size].reshape(len(y), heads, size)

    q, k, v = shape.first_channels
    keys = shape.key_heads, shape.key_dim
    return part(q, *keys), part(k, *keys), part(v, shape.heads, shape.value_dim), history


def _mamba2_token(state: Array, added: Array, q: Array, k: Array, log_decay: Array) -> tuple[Array, Array]:
    q, k = _per_head(q, len(state))[:, None], _per_head(k, len(state))[:, None]
    state = jnp.exp(log_decay)[:, None, None] * state + added[..., None] * k
    return (state * q).sum(axis=-1), state


def _mamba2_chunk(
    committed: Array, state: Array, added: Array, q: Array, k: Array, log_decay: Array
) -> tuple[Array, Array]:
    heads = len(state)
    added, q, k = (by_token.swapaxes(0, 1) for by_token in (added, q, k))
    decays = _decays(log_decay.T, committed)
    from_tokens = (_per_head(q @ k.mT, heads) * decays.of_token) @ added
    y = from_tokens + decays.of_state * (_per_head(q, heads) @ state.mT)
    return y.swapaxes(0, 1), _committed_state(state, added, k, decays)


@functools.partial(jax.jit, static_argnames=("shape", "dt_limit"))
def mamba2(
    zxbcdt: Array,
    weights: RecurrentWeights,
    cache: Cache,
    metadata: RecurrentMetadata,
    shape: RecurrentShape,
    dt_limit: tuple[float, float],
) -> tuple[Array, Cache]:
    assert weights.skip is not None
    history, matrices = cache
    _, xbc, dt = jnp.split(zxbcdt, [shape.value_channels, shape.value_channels + shape.conv_channels], axis=1)
    q, k, v, history = _convolve(xbc, weights, history, metadata, shape)
    dt = jax.nn.softplus(dt + weights.dt_bias).clip(*dt_limit)
    inputs = dt[..., None] * v, q, k, -jnp.exp(weights.a_log) * dt
    y, matrices = _run_rule(_mamba2_token, _mamba2_chunk, inputs, matrices, metadata)
    return (y + weights.skip[:, None] * v).reshape(len(y), -1), (history, matrices)


def _delta_token(state: Array, v: Array, q: Array, k: Array, log_decay: Array, beta: Array) -> tuple[Array, Array]:
    q, k = _per_head(q, len(v))[:, None], _per_head(k, len(v))[:, None]
    decay = jnp.exp(log_decay)[:, None]
    # Both products are with the old state, so that one pass over it can give them.
    recalled = decay * (state * k).sum(axis=-1)
    y = decay * (state * q).sum(axis=-1)
    added = beta[:, None] * (v - recalled)
    return y + (q * k).sum(axis=-1) * added, decay[..., None] * state + added[..., None] * k


def _invert_unit_lower(lower: Float[Array, "heads tokens tokens"]) -> Array:
    """The inverse of the identity plus what lies below the diagonal, by joining inverted blocks in pairs.

    Every intermediate is a part of the result. A series of powers would be as short, but its terms grow huge and cancel
    when keys repeat; XLA's own solver takes an iteration of a loop for each row on a TPU.
    """
    size = lower.shape[-1]
    row, column = jnp.arange(size)[:, None], jnp.arange(size)

    def corners(level: Array | int) -> Array:
        return jnp.where((row > column) & ((row ^ column) >> level == 1), lower, 0)

    def join(level: Array, inverse: Array) -> Array:
        with jax.default_matmul_precision("highest"):
            return inverse - inverse @ corners(level) @ inverse

    return lax.fori_loop(1, (size - 1).bit_length(), join, jnp.eye(size, dtype=lower.dtype) - corners(0))


def _delta_chunk(
    committed: Array, state: Array, v: Array, q: Array, k: Array, log_decay: Array, beta: Array
) -> tuple[Array, Array]:
    heads = len(state)
    v, q, k, beta = (by_token.swapaxes(0, 1) for by_token in (v, q, k, beta[..., None]))
    decays = _decays(log_decay.T, committed)
    k_and_q = jnp.concatenate([k, q], axis=1)
    overlaps, scores = (half * decays.of_token for half in jnp.split(_per_head(k_and_q @ k.mT, heads), 2, axis=1))
    recalled, y = (half * decays.of_state for half in jnp.split(_per_head(k_and_q, heads) @ state.mT, 2, axis=1))
    # What a token adds depends on what the earlier ones added, which makes a triangular system.
    added = _invert_unit_lower(beta * overlaps) @ (beta * (v - recalled))
    return (y + scores @ added).swapaxes(0, 1), _committed_state(state, added, k, decays)


def _l2_normalize(x: Array) -> Array:
    return x * lax.rsqrt(jnp.square(x).sum(axis=-1, keepdims=True) + L2_NORM_EPS)


@functools.partial(jax.jit, static_argnames="shape")
def gated_delta(
    qkv: Array, ba: Array, weights: RecurrentWeights, cache: Cache, metadata: RecurrentMetadata, shape: RecurrentShape
) -> tuple[Array, Cache]:
    history, matrices = cache
    q, k, v, history = _convolve(qkv, weights, history, metadata, shape)
    b, a = jnp.split(ba.astype(jnp.float32), 2, axis=1)
    log_decay = -jnp.exp(weights.a_log) * jax.nn.softplus(a + weights.dt_bias)
    inputs = v, _l2_normalize(q) * shape.key_dim**-0.5, _l2_normalize(k), log_decay, jax.nn.sigmoid(b)
    y, matrices = _run_rule(_delta_token, _delta_chunk, inputs, matrices, metadata)
    return y.reshape(len(y), -1), (history, matrices)
