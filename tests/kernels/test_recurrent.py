"""The XLA form of the recurrent layers, against their definitions run token by token in float64."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest

from podserve.kernels.ragged import Spans
from podserve.kernels.recurrent import xla
from podserve.kernels.recurrent.base import RecurrentShape, state_blocks
from support import recurrence
from support.recurrence import Layer, check, random_batch

MAMBA = Layer(xla, RecurrentShape("mamba2", 6, 2, 8, 5, conv_kernel=2), tokens=200, spans=11)
DELTA = Layer(xla, RecurrentShape("gated_delta", 6, 2, 8, 5, conv_kernel=4), tokens=200, spans=11)
every_layer = pytest.mark.parametrize("layer", [MAMBA, DELTA], ids=["mamba", "delta"])


@every_layer
@pytest.mark.parametrize(
    ("tokens", "spans"),
    [
        (200, 11),
        *(pytest.param(*sizes, marks=pytest.mark.full) for sizes in [(1, 1), (2, 2), (12, 12), (37, 5), (64, 3)]),
    ],
)
def test_ragged_batches_with_and_without_drafts_match_the_recurrence(layer, tokens, spans):
    layer = dataclasses.replace(layer, tokens=tokens, spans=spans)
    for seed in range(20):
        rng = np.random.default_rng(seed)
        check(layer, random_batch(rng, layer, drafts=seed % 2), rng)


@pytest.mark.parametrize(
    ("length", "asked", "committed", "target"),
    [(16, 3, 3, 2), (16, 0, 0, 9), (3, -1, 0, 9), (3, 40, 3, 2), (0, 1, 0, 9), (17, 0, 17, 3), (17, 3, 17, 3)],
)
def test_no_commit_reaches_past_its_span_or_stops_within_a_long_one(length, asked, committed, target):
    spans, table = Spans(*jnp.array([[0], [16], [length]])), jnp.array([[1, 2, 3, 4]])
    found = state_blocks(spans, table, blocks=9, block_size=16, committed=jnp.array([asked]))
    assert (found.committed, found.target) == (committed, target)


@every_layer
def test_a_rank_with_no_tokens_writes_nothing(layer):
    check(layer, [], np.random.default_rng(0))


@every_layer
@pytest.mark.parametrize("poisoned", [0, 1])
def test_nan_in_a_sequence_reaches_no_other(layer, poisoned):
    recurrence.check_nan_stays_in_its_sequence(layer, [1, 1, 70, 2, 1, 1, 5, 100, 9, 10], poisoned)


@pytest.mark.full
@every_layer
def test_bfloat16_inputs_are_summed_in_float32(layer):
    layer, rng = dataclasses.replace(layer, dtype=jnp.bfloat16), np.random.default_rng(1)
    check(layer, random_batch(rng, layer), rng)


def test_the_delta_rule_is_stable_when_one_key_repeats_and_nothing_decays():
    recurrence.check_repeated_key(DELTA)


def test_a_slow_decay_is_not_lost_after_a_fast_one():
    recurrence.check_slow_decay_after_a_fast_one(DELTA)
