"""The recurrent kernels for Hopper, against float64: at real shapes on a GPU, and otherwise in the interpreter."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from podserve.kernels.ragged import Spans, locate_tokens
from podserve.kernels.recurrent import hopper, hopper_decode, hopper_metadata, hopper_scan
from podserve.kernels.recurrent.base import RecurrentShape
from support import recurrence
from support.recurrence import Layer, Span, check, random_batch

FULL = pytest.mark.full
ON_GPU = jax.default_backend() == "gpu"
REAL_SHAPES = {
    "Nemotron 3 Nano": RecurrentShape("mamba2", 64, 8, 128, 64, 4),
    "Qwen3.5-27B": RecurrentShape("gated_delta", 48, 16, 128, 128, 4),
    "Granite 4 H Tiny at TP 8": RecurrentShape("mamba2", 6, 1, 128, 64, 4),
    "keys of 64": RecurrentShape("gated_delta", 2, 2, 64, 64, 2),
}
SMALL_SHAPES = {
    "mamba": RecurrentShape("mamba2", 4, 2, 64, 64, 4),
    "delta": RecurrentShape("gated_delta", 2, 1, 64, 64, 4),
    "delta with two bands": RecurrentShape("gated_delta", 2, 2, 128, 128, 3),
}
SHAPES = REAL_SHAPES if ON_GPU else SMALL_SHAPES
every_shape = pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
delta_shapes = pytest.mark.parametrize("shape", [shape for shape in SHAPES.values() if shape.rule == "gated_delta"])


def make_layer(shape, tokens, spans):
    return Layer(hopper, shape, tokens, spans, jnp.bfloat16, 0.015, interpret=not ON_GPU, convolved=jnp.bfloat16)


@pytest.fixture(autouse=True)
def no_race(capfd):
    """The interpreter only prints a race."""
    yield
    assert "RACE DETECTED" not in capfd.readouterr().out


@pytest.mark.parametrize("name", list(SHAPES)[:2])
def test_a_decode_a_prompt_after_a_snapshot_a_draft_and_a_short_turn_match_the_recurrence(name):
    batch = [Span(5, 1, 0, 0), Span(16, 67, 2, 3), Span(0, 3, None, 1, committed=2), Span(9, 17, 4, 4)]
    check(make_layer(SHAPES[name], 90, 5), batch, np.random.default_rng(0))


@FULL
@every_shape
@pytest.mark.parametrize(("tokens", "spans"), [(1, 1), (16, 16), (64, 3), (300, 7)])
def test_ragged_batches_with_and_without_drafts_match_the_recurrence(shape, tokens, spans):
    layer = make_layer(shape, tokens, spans)
    for seed in range(1, 9 if ON_GPU else 3):
        rng = np.random.default_rng(seed)
        check(layer, random_batch(rng, layer, drafts=seed % 2), rng)
    check(layer, [], rng)


@FULL
@every_shape
def test_one_thread_block_takes_several_spans_that_outlast_its_ring(shape, monkeypatch):
    monkeypatch.setattr(hopper_decode, "MOST_THREAD_BLOCKS", 3)
    monkeypatch.setattr(hopper_scan, "MULTIPROCESSORS", 3)
    batch = [Span(0, 257, None, 0), Span(7, 1, 1, 1), Span(32, 128, 2, 3), Span(32, 2, 2, 4)]
    check(make_layer(shape, 391, 5), batch, np.random.default_rng(0))


@FULL
@every_shape
@pytest.mark.parametrize("poisoned", [0, 1])
def test_nan_in_a_sequence_reaches_no_other(shape, poisoned):
    recurrence.check_nan_stays_in_its_sequence(make_layer(shape, 300, 7), [1, 1, 70, 2, 5, 100, 9], poisoned)


@FULL
@delta_shapes
@pytest.mark.parametrize("case", [recurrence.check_repeated_key, recurrence.check_slow_decay_after_a_fast_one])
def test_the_delta_rule_keeps_its_precision(shape, case):
    case(make_layer(shape, 300, 7))


@pytest.mark.parametrize(("tokens", "most"), [(64, 5), (65, 65), (400, 3), (900, 60)])
def test_every_token_has_a_row_of_its_own_and_one_piece(tokens, most):
    @jax.jit
    def build(spans):
        return hopper.build_metadata(spans, locate_tokens(spans, tokens), jnp.zeros((most, 9), int), 1, 64)

    for seed in range(100):
        rng = np.random.default_rng(seed)
        ends = np.minimum(
            np.cumsum(rng.choice(rng.choice([1, 16, 17, 17, 64, 65, 65, 129, 300], 2), most)), tokens - seed % 2
        )
        lengths = np.diff(ends, prepend=0)
        metadata = jax.device_get(build(Spans(np.arange(most), 0 * lengths, lengths)))
        token_of_row = np.full(metadata.rows, -1)
        for piece in map(hopper_metadata.Run._make, metadata.pieces[: metadata.pieces[0, 0]]):
            rows, index = token_of_row[piece.row : piece.row + piece.rows], np.arange(piece.rows)
            assert (rows == -1).all()
            rows[:] = np.where(index < piece.length, piece.first + index, tokens)
        in_chunks = metadata.token_of_row[: metadata.chunks[:1, 0].sum()].ravel()
        np.testing.assert_array_equal(in_chunks, token_of_row[: len(in_chunks)])
        spans = [runs[: runs[:1, 0].sum()] for runs in (metadata.short_spans, metadata.long_spans)]
        assert sorted(hopper_metadata.Run(*np.vstack(spans).T).length) == sorted(lengths[lengths > 0])
        np.testing.assert_array_equal(token_of_row[metadata.row_of_token[: ends[-1]]], np.arange(ends[-1]))


@pytest.mark.parametrize("name", [pytest.param(name, marks=() if "27B" in name else FULL) for name in REAL_SHAPES])
@pytest.mark.parametrize(("tokens", "launches"), [pytest.param(64, 2, marks=FULL), (2048, 4)])
def test_a_layer_lowers_for_cuda_in_a_few_launches_and_no_loop(name, tokens, launches):
    layer, rng = make_layer(REAL_SHAPES[name], tokens, 64), np.random.default_rng(0)
    layer = dataclasses.replace(layer, interpret=False)

    def step(inputs, cache, spans, table):
        metadata = hopper.build_metadata(spans, locate_tokens(spans, tokens), table, layer.blocks, 64)
        return layer.apply(*inputs, layer.weights(rng), cache, metadata)

    inputs = [jax.ShapeDtypeStruct(x.shape, jnp.bfloat16) for x in layer.inputs(rng)]
    cache = map(jax.ShapeDtypeStruct, hopper.cache_shapes(layer.blocks, layer.shape), (jnp.bfloat16, jnp.float32))
    integers = functools.partial(np.zeros, dtype=np.int32)
    traced = jax.jit(step).trace(inputs, tuple(cache), Spans(*integers((3, 64))), integers((64, 8)))
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("@mosaic_gpu") == launches and "stablehlo.while" not in text
