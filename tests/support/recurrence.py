"""The recurrent layers by their definitions, token by token in float64, and a check of any kernel against them."""

import functools
from dataclasses import dataclass
from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from podserve.kernels.ragged import Spans, locate_tokens
from podserve.kernels.recurrent.base import MAX_DRAFT_SPAN, RecurrentShape, RecurrentWeights

BLOCK_SIZE = 16
DT_LIMIT = 0.02, 6.0  # Both bind.
LENGTHS = 1, 1, 1, 1, 2, 3, 17, 63, 64, 65, 150


class Span(NamedTuple):
    start: int
    length: int
    source: int | None
    target: int
    committed: int | None = None  # all, unless given


def softplus(x):
    return np.logaddexp(0, x)


def sigmoid(x):
    return np.exp(-softplus(-x))


@dataclass(frozen=True)
class Layer:
    """A kernel with one shape, and the sizes of its steps."""

    kernel: ModuleType
    shape: RecurrentShape
    tokens: int
    spans: int
    dtype: type = jnp.float32
    tolerance: float = 2e-5  # of each token's output and of each head's state, relative to their norms
    interpret: object = None  # passed on, unless None
    # The type of the convolution's output. Where a query and a key nearly cancel, its rounding would outweigh all else.
    convolved: type = np.float64

    @property
    def blocks(self):
        return 2 * self.spans + 3

    def weights(self, rng):
        shape, is_mamba = self.shape, self.shape.rule == "mamba2"
        return RecurrentWeights(
            conv_weight=(rng.normal(size=(shape.conv_channels, shape.conv_kernel)) / 2).astype(self.dtype),
            conv_bias=rng.normal(size=shape.conv_channels).astype(self.dtype) if is_mamba else None,
            a_log=rng.permutation(np.linspace(-7, 3, shape.heads, dtype=np.float32)),
            dt_bias=rng.normal(size=shape.heads).astype(np.float32),
            skip=rng.normal(size=shape.heads).astype(np.float32) if is_mamba else None,
        )

    def inputs(self, rng):
        """What is convolved, and the gates: dt, or b and a."""
        gates = self.shape.heads * (1 if self.shape.rule == "mamba2" else 2)
        return rng.normal(size=(self.tokens, self.shape.conv_channels)), 2 * rng.normal(size=(self.tokens, gates))

    def define(self, weights, history, matrices, x, gates):
        """One token's output, and the state after it."""
        shape, window = self.shape, np.vstack([history, x])
        x = (window * weights.conv_weight.T).sum(axis=0) + (0 if weights.conv_bias is None else weights.conv_bias)
        x = (x * sigmoid(x)).astype(self.convolved).astype(np.float64)
        if shape.rule == "mamba2":
            v, k, q = np.split(x, [shape.heads * shape.value_dim, len(x) - shape.key_heads * shape.key_dim])
        else:
            q, k, v = np.split(x, [shape.key_heads * shape.key_dim, 2 * shape.key_heads * shape.key_dim])
        q, k = (np.repeat(part.reshape(-1, shape.key_dim), shape.heads // shape.key_heads, axis=0) for part in (q, k))
        v, dt = v.reshape(shape.heads, -1), softplus(gates[-shape.heads :] + weights.dt_bias)
        if shape.rule == "mamba2":
            dt = dt.clip(*DT_LIMIT)
        matrices = matrices * np.exp(-np.exp(weights.a_log) * dt)[:, None, None]
        if shape.rule == "mamba2":
            added, skipped = dt[:, None] * v, weights.skip[:, None] * v
        else:
            q, k = (part / np.sqrt(np.square(part).sum(axis=1, keepdims=True) + 1e-6) for part in (q, k))
            q, skipped = q / np.sqrt(shape.key_dim), 0
            added = sigmoid(gates[: shape.heads, None]) * (v - np.einsum("hvk,hk->hv", matrices, k))
        matrices += added[:, :, None] * k[:, None]
        return (np.einsum("hvk,hk->hv", matrices, q) + skipped).ravel(), window[1:], matrices

    def apply(self, x, gates, weights, cache, metadata):
        options = {} if self.interpret is None else {"interpret": self.interpret}
        if self.shape.rule == "gated_delta":
            return self.kernel.gated_delta(x, gates, weights, cache, metadata, self.shape, **options)
        unused_gate = jnp.full((len(x), self.shape.value_channels), jnp.nan, x.dtype)
        zxbcdt = jnp.concatenate([unused_gate, x, gates], axis=1)
        return self.kernel.mamba2(zxbcdt, weights, cache, metadata, self.shape, DT_LIMIT, **options)


def random_batch(rng, layer, lengths=LENGTHS, drafts=False):
    """Fresh sequences, states that move or stay in place, and two snapshots that several spans may start from."""
    free, batch, tokens = list(rng.permutation(layer.blocks)), [], layer.tokens
    snapshots = free.pop(), free.pop()
    while tokens and len(batch) < layer.spans and rng.random() > 0.05:
        length = committed = min(tokens, int(rng.choice(lengths)))
        if drafts and length <= MAX_DRAFT_SPAN:
            committed = int(rng.integers(length + 1))
        start, target = int(rng.choice([0, BLOCK_SIZE, 2 * BLOCK_SIZE, rng.integers(1, 50)])), free.pop()
        in_place = (start - 1) // BLOCK_SIZE == (start + committed - 1) // BLOCK_SIZE
        source = target if in_place else rng.choice([*snapshots, target, free.pop()])
        batch.append(Span(start, length, source if start else None, target, committed))
        tokens -= length
    return batch


@functools.partial(jax.jit, static_argnums=0)
def _step(layer, inputs, weights, canonical, spans, table, committed):
    kernel, tokens = layer.kernel, locate_tokens(spans, layer.tokens)
    metadata = kernel.build_metadata(spans, tokens, table, layer.blocks, BLOCK_SIZE, committed)
    cache = kernel.from_canonical(canonical, layer.shape)
    assert tuple(array.shape for array in cache) == kernel.cache_shapes(layer.blocks, layer.shape)
    with jax.default_matmul_precision("highest" if layer.dtype == jnp.float32 else None):
        y, cache = layer.apply(*inputs, weights, cache, metadata)
    return y, kernel.to_canonical(cache, layer.shape)


def _error(found, wanted):
    """The worst among the rows. Where NaN is wanted, anything will do."""
    found, wanted = (array.reshape(len(array), -1) for array in (found, wanted))
    rows = np.isfinite(wanted).all(axis=1)
    assert np.isfinite(found[rows]).all()
    return (np.linalg.norm((found - wanted)[rows], axis=1) / np.linalg.norm(wanted[rows], axis=1)).max(initial=0)


def check(layer, batch, rng, inputs=None, weights=None):
    """Whatever the step must not read is NaN, and whatever it must not write stays as it was. Returns the error."""
    shape, total, slots = layer.shape, sum(span.length for span in batch), rng.permutation(layer.spans + 1)
    inputs, weights = [x.astype(layer.dtype) for x in inputs or layer.inputs(rng)], weights or layer.weights(rng)
    for x in inputs:
        x[total:] = np.nan
    table = rng.integers(layer.blocks, size=(len(slots), layer.tokens // BLOCK_SIZE + 5))
    history = np.full((layer.blocks, shape.conv_kernel - 1, shape.conv_channels), np.nan, layer.dtype)
    matrices = np.full((layer.blocks, shape.heads, shape.value_dim, shape.key_dim), np.nan, np.float32)
    columns = np.zeros((4, layer.spans), np.int32)
    for index, (start, length, source, target, committed) in enumerate(batch):
        committed = length if committed is None else committed
        columns[:, index] = slots[index], start, length, committed
        if committed:
            table[slots[index], (start + committed - 1) // BLOCK_SIZE] = target
        if start:
            table[slots[index], (start - 1) // BLOCK_SIZE] = source
            history[source], matrices[source] = rng.normal(size=history.shape[1:]), rng.normal(size=matrices.shape[1:])
    spans, commits = Spans(*columns[:3]), columns[3]

    found = _step(layer, inputs, weights, (history, matrices), spans, table, commits)
    (y, after), inputs, weights, before = jax.tree.map(
        lambda array: np.asarray(array, np.float64), (found, inputs, weights, (history, matrices))
    )

    errors, first, written = [0], 0, []
    for span, committed in zip(batch, commits, strict=False):
        state = [pool[span.source] if span.start else np.zeros(pool.shape[1:]) for pool in before]
        for token in range(first, first + span.length):
            output, *state = layer.define(weights, *state, *(x[token] for x in inputs))
            errors.append(_error(y[token, None], output[None]))
            if token - first + 1 == committed:
                np.testing.assert_array_equal(after[0][span.target], state[0])
                errors.append(_error(after[1][span.target], state[1]))
                written.append(span.target)
        first += span.length
    assert max(errors) <= layer.tolerance
    unwritten = np.setdiff1d(np.arange(layer.blocks), written)
    for pool_after, pool_before in zip(after, before, strict=True):
        np.testing.assert_array_equal(pool_after[unwritten], pool_before[unwritten])
    assert np.isfinite(y[total:]).all()
    return max(errors)


def check_nan_stays_in_its_sequence(layer, lengths, poisoned):
    """Every other sequence has inputs of NaN."""
    rng = np.random.default_rng(0)
    inputs, is_poisoned = layer.inputs(rng), np.repeat(np.arange(len(lengths)) % 2 == poisoned, lengths)
    for x in inputs:
        x[np.flatnonzero(is_poisoned)] = np.nan
    with np.errstate(invalid="ignore"):
        return check(layer, [Span(5, length, block, block) for block, length in enumerate(lengths)], rng, inputs)


def check_repeated_key(layer):
    """One key, nothing decays and beta is near 1: a series of powers would overflow in the delta rule's inverse."""
    rng, shape = np.random.default_rng(0), layer.shape
    (x, gates), keys = layer.inputs(rng), slice(shape.key_channels, 2 * shape.key_channels)
    x[:, keys] = x[0, keys]
    gates[:, : shape.heads], gates[:, shape.heads :] = 5 + rng.random((layer.tokens, shape.heads)), -40
    return check(layer, [Span(3, layer.tokens, 0, 1)], rng, (x, gates))


def check_slow_decay_after_a_fast_one(layer):
    """The difference of two running sums of the delta rule's decays would lose it."""
    rng = np.random.default_rng(0)
    x, gates = layer.inputs(rng)
    gates[::64, layer.shape.heads :] = 1e7
    return check(layer, [Span(3, layer.tokens, 0, 1)], rng, (x, gates))
