"""Programs that come from the compile cache without being traced."""

import contextlib
import logging

import jax
import pytest

from podserve.cluster import LLM, SamplingParams
from support import copy_checkpoint, edit_json, expected
from support.checks import GREEDY, check

CASES = expected("llama")


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("programs")


@pytest.fixture(scope="module")
def settings(checkpoints, small, cache):
    """Of an engine that has started once."""
    settings = small | {"compile_cache_dir": str(cache), "max_num_seqs": 1, "max_num_batched_tokens": 4}
    LLM(checkpoints["llama"], **settings).close()
    return settings


@contextlib.contextmanager
def lowered_backbones():
    names = []

    def note(event, *_, fun_name="", **__):
        if event == "/jax/core/compile/jaxpr_to_mlir_module_duration" and "backbone" in fun_name:
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(note)
    yield names
    jax.monitoring.unregister_event_duration_listener(note)


def test_a_second_start_lowers_nothing_and_answers_as_transformers_does(checkpoints, settings):
    with lowered_backbones() as lowered, LLM(checkpoints["llama"], **settings) as llm:
        check(llm, CASES)
    assert not lowered


def test_a_model_of_the_same_shapes_gets_programs_of_its_own(settings, tmp_path):
    edit_json(copy_checkpoint("llama", tmp_path) / "config.json", rms_norm_eps=10.0)
    with LLM(tmp_path, **settings) as llm:
        (output,) = llm.generate(CASES[0]["prompt"], SamplingParams(**GREEDY))[0].outputs
    assert [it.logprob for it in output.logprobs] != pytest.approx(CASES[0]["logprobs"][-12:], abs=0.01)


def test_damaged_programs_are_replaced(checkpoints, settings, cache, caplog):
    for file in cache.glob("*.program"):
        file.write_bytes(file.read_bytes()[:-9])
    for damaged in (True, False):
        caplog.clear()
        with (
            caplog.at_level(logging.WARNING),
            lowered_backbones() as lowered,
            LLM(checkpoints["llama"], **settings) as llm,
        ):
            check(llm, CASES)
        assert bool(lowered) == ("is made again" in caplog.text) == damaged
