"""Mamba's time step, against transformers. The checkpoint's `time_step_min` is large enough for a floor to show."""

import json

import pytest

from podserve.cluster import LLM, SamplingParams
from support import DATA, TOLERANCE, copy_checkpoint, edit_json, expected
from support.checks import check


def test_time_step_min_is_no_floor(checkpoints, small):
    with LLM(checkpoints["nemotron-h"], **small) as llm:
        check(llm, expected("nemotron-h")[1:3], prompt_logprobs=0)


@pytest.mark.full
def test_time_step_limit_bounds_the_step_on_both_sides(tmp_path, small):
    case = json.loads((DATA / "nemotron-h" / "variant.json").read_text())
    edit_json(copy_checkpoint("nemotron-h", tmp_path) / "config.json", **case["change"])
    with LLM(tmp_path, **small) as llm:
        (result,) = llm.generate([case["prompt"]], SamplingParams(max_tokens=1, prompt_logprobs=0))
    assert [score.logprob for score in result.prompt_logprobs[1:]] == pytest.approx(case["logprobs"], abs=TOLERANCE)
