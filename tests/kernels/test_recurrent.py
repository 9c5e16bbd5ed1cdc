"""The recurrent layers, against their definitions run token by token in float64."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from podserve.kernels.ragged import Spans, locate_tokens
from podserve.kernels.recurrent import xla as recurrent
from podserve.kernels.recurrent.xla import gated_delta, mamba2
from podserve.worker.distributed.mesh import StageMesh
from support.recurrent_pools import POOLS, assert_pool_stays_in_place

BLOCK_SIZE, BLOCKS, SLOTS = 16, 30, 12


class Convolution:
    def __init__(self, kernel_size, biased):
        rng = np.random.default_rng(0)
        self.state = ((kernel_size - 1) * 6,)
        self.weight, self.bias = rng.normal(size=(6, kernel_size)), rng.normal(size=6) if biased else None

    def inputs(self, rng, tokens):
        return [rng.normal(size=(tokens, 6))]

    def kernel(self, x, cache, plan):
        return recurrent.causal_conv1d(x, self.weight, self.bias, cache, plan)

    def define(self, state, x):
        window = np.vstack([state.reshape(-1, 6), x])
        return (window * self.weight.T).sum(axis=0) + (0 if self.bias is None else self.bias), window[1:].ravel()


class Mamba:
    state, a = (6, 5, 8), -np.geomspace(0.01, 30, 6)

    def inputs(self, rng, tokens):
        x, (b, c) = rng.normal(size=(tokens, 6, 5)), rng.normal(size=(2, tokens, 2, 8))
        return [x, np.logaddexp(0, 3 * rng.normal(size=(tokens, 6))), b, c]

    def kernel(self, x, dt, b, c, cache, plan):
        return mamba2(x, dt, self.a, b, c, cache, plan)

    def define(self, state, x, dt, b, c):
        state = np.stack([np.exp(dt[h] * self.a[h]) * state[h] + dt[h] * np.outer(x[h], b[h // 3]) for h in range(6)])
        return np.stack([state[h] @ c[h // 3] for h in range(6)]), state


class Delta:
    state, kernel = (6, 8, 5), staticmethod(gated_delta)

    def inputs(self, rng, tokens):
        q, k = (x / np.linalg.norm(x, axis=-1, keepdims=True) for x in rng.normal(size=(2, tokens, 2, 8)))
        log_decay = -np.geomspace(0.001, 30, 6) * rng.exponential(size=(tokens, 6))
        return [q, k, rng.normal(size=(tokens, 6, 5)), log_decay, rng.random((tokens, 6))]

    def define(self, state, q, k, v, log_decay, beta):
        state = state * np.exp(log_decay)[:, None, None]
        for h in range(6):
            state[h] += np.outer(k[h // 3], beta[h] * (v[h] - state[h].T @ k[h // 3]))
        return np.stack([state[h].T @ q[h // 3] for h in range(6)]), state


LAYERS = {
    "convolution": Convolution(4, True),
    "kernel size 2": Convolution(2, False),
    "mamba": Mamba(),
    "delta": Delta(),
}
every_layer = pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)


class Span(NamedTuple):
    start: int
    length: int
    source: int | None
    target: int


def random_batch(rng, tokens, most):
    """Fresh sequences, states that move or stay in place, and two snapshots that several spans may start from."""
    free, batch = list(rng.permutation(BLOCKS)), []
    snapshots = free.pop(), free.pop()
    while tokens and len(batch) < most and rng.random() > 0.05:
        length = min(tokens, int(rng.choice([1, 1, 1, 1, 2, 3, 17, 63, 64, 65, 150])))
        start, target = int(rng.choice([0, BLOCK_SIZE, 2 * BLOCK_SIZE, rng.integers(1, 50)])), free.pop()
        in_place = (start - 1) // BLOCK_SIZE == (start + length - 1) // BLOCK_SIZE
        source = target if in_place else rng.choice([*snapshots, target, free.pop()])
        batch.append(Span(start, length, source if start else None, target))
        tokens -= length
    return batch


@functools.partial(jax.jit, static_argnums=0)
def step(layer, inputs, cache, spans, table):
    plan = recurrent.build_metadata(spans, locate_tokens(spans, len(inputs[0])), table, len(cache), BLOCK_SIZE)
    with jax.default_matmul_precision("highest"):
        return layer.kernel(*inputs, cache, plan)


def check(layer, batch, inputs, most, rng, dtype=jnp.float32, tolerance=2e-5):
    """Whatever the step must not read is NaN, and whatever it must not write stays as it was."""
    total, slots = sum(span.length for span in batch), rng.permutation(SLOTS)
    table, spans = rng.integers(BLOCKS, size=(SLOTS, 16)), np.zeros((3, most), np.int32)
    cache = np.full((BLOCKS, *layer.state), np.nan, dtype if isinstance(layer, Convolution) else np.float32)
    inputs = [x.astype(dtype if x.ndim == 3 or len(inputs) == 1 else np.float32) for x in inputs]
    for x in inputs:
        x[total:] = np.nan
    for index, (start, length, source, target) in enumerate(batch):
        spans[:, index] = slots[index], start, length
        table[slots[index], (start + length - 1) // BLOCK_SIZE] = target
        if start:
            table[slots[index], (start - 1) // BLOCK_SIZE], cache[source] = source, rng.normal(size=layer.state)

    y, after = (np.asarray(x, np.float64) for x in step(layer, inputs, cache, Spans(*spans), table))

    def assert_close(found, wanted):
        scale = np.abs(np.nan_to_num(wanted)).max() + 1
        np.testing.assert_allclose(found, wanted, rtol=0, atol=tolerance * scale)

    for span, first in zip(batch, np.cumsum(spans[2]) - spans[2], strict=False):
        state, outputs = cache[span.source].astype(np.float64) if span.start else np.zeros(layer.state), []
        for token in range(first, first + span.length):
            output, state = layer.define(state, *(x[token].astype(np.float64) for x in inputs))
            outputs.append(output)
        assert_close(y[first : first + span.length], np.stack(outputs))
        assert_close(after[span.target], state)
    unwritten = np.setdiff1d(np.arange(BLOCKS), [span.target for span in batch])
    np.testing.assert_array_equal(after[unwritten], cache[unwritten].astype(np.float64))
    assert np.isfinite(y[total:]).all()


@every_layer
@pytest.mark.parametrize(
    ("tokens", "most"),
    [
        (200, 11),
        *(pytest.param(*sizes, marks=pytest.mark.full) for sizes in [(1, 1), (2, 2), (12, 12), (37, 5), (64, 3)]),
    ],
)
def test_ragged_batches_match_the_recurrence(layer, tokens, most):
    for seed in range(20):
        rng = np.random.default_rng(seed)
        check(layer, random_batch(rng, tokens, most), layer.inputs(rng, tokens), most, rng)


@every_layer
def test_a_rank_with_no_tokens_writes_nothing(layer):
    rng = np.random.default_rng(0)
    check(layer, [], layer.inputs(rng, 200), 11, rng)


@every_layer
@pytest.mark.parametrize("poisoned", [0, 1])
def test_nan_in_a_sequence_reaches_no_other(layer, poisoned):
    rng, lengths = np.random.default_rng(0), [1, 1, 70, 2, 1, 1, 5, 100, 9, 10]
    inputs = layer.inputs(rng, 200)
    for x in inputs:
        x[np.repeat(np.arange(10) % 2 == poisoned, lengths)] = np.nan
    check(layer, [Span(5, length, block, block) for block, length in enumerate(lengths)], inputs, 11, rng)


@pytest.mark.full
@every_layer
def test_bfloat16_inputs_are_summed_in_float32(layer):
    rng, tolerance = np.random.default_rng(1), 2**-8 if isinstance(layer, Convolution) else 2e-5
    check(layer, random_batch(rng, 200, 11), layer.inputs(rng, 200), 11, rng, jnp.bfloat16, tolerance)


def test_the_delta_rule_is_stable_when_one_key_repeats_and_nothing_decays():
    layer, rng = LAYERS["delta"], np.random.default_rng(0)
    q, k, v, log_decay, beta = layer.inputs(rng, 200)
    inputs = [q, np.broadcast_to(k[0], k.shape), v, 0 * log_decay, 1 - beta / 100]
    check(layer, [Span(3, 200, 0, 1)], inputs, 11, rng)


def test_a_slow_decay_is_not_lost_after_a_fast_one():
    layer, rng = LAYERS["delta"], np.random.default_rng(0)
    q, k, v, log_decay, beta = layer.inputs(rng, 200)
    log_decay[::64] = -1e6
    check(layer, [Span(3, 200, 0, 1)], [q, k, v, log_decay, beta], 11, rng)


@pytest.mark.parametrize(
    "name", [name if "Mamba" in name else pytest.param(name, marks=pytest.mark.full) for name in POOLS]
)
def test_a_step_does_not_copy_the_pool(name):
    assert_pool_stays_in_place(StageMesh(jax.devices()[:1]), name)
