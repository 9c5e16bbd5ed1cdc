"""Trained models from the hub, against transformers."""

import pytest

from podserve.cluster import LLM, SamplingParams
from support import DATA, SMOLLM2, read_lines
from support.checks import check, check_preempted, status
from support.layouts import in_processes, layout

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"

pytestmark = pytest.mark.full


def test_smollm2_from_the_hub_matches_transformers(small):
    cases = read_lines(DATA / "smollm2.jsonl")
    blocks = 2 * -(-len(cases[2]["prompt"]) // small["block_size"]) + 1  # Two such prompts fit, but not their outputs.
    with LLM(SMOLLM2, **small | {"num_blocks": blocks}) as llm:
        check(llm, cases, prompt_logprobs=0)
        assert check(llm, cases[2:])[1].num_cached_tokens > 0
        check_preempted(llm, cases[2], copies=3)
        (result,) = llm.chat(
            [{"role": "user", "content": "What is the capital of France?"}], SamplingParams(temperature=0)
        )
        assert "Paris" in result.outputs[0].text


@pytest.mark.parametrize("tp_size", [2, 4])
def test_smollm2s_nine_and_three_heads_are_shared_out(tp_size, small):
    with LLM(SMOLLM2, **small | layout(tp_size) | {"num_blocks": 100}) as llm:
        check(llm, read_lines(DATA / "smollm2.jsonl"), prompt_logprobs=0)


def test_granite_matches_transformers_and_chats_with_its_experts_on_two_hosts(small):
    settings = small | layout(dp=2, hosts=2, ep=True) | {"num_blocks": 100, "max_num_batched_tokens": 64}
    with in_processes(GRANITE, **settings) as llm:
        check(llm, read_lines(DATA / "granite.jsonl"), prompt_logprobs=0)
        question = [{"role": "user", "content": "What is the capital of France?"}]
        (result,) = llm.chat(question, SamplingParams(temperature=0, max_tokens=80))
        assert result.outputs[0].text == (  # as transformers answers
            "The capital of France is Paris. It's known for its iconic landmarks like the Eiffel Tower, Louvre Museum, "
            "and Notre-Dame Cathedral. Paris is also famous for its art, culture, cuisine, and fashion."
        )
        assert result.outputs[0].finish_reason == "stop"
        # It has 1.33 billion parameters, of which 1.21 billion are experts'.
        assert all(worker.bytes_read < 2 * 0.74e9 for worker in status(llm).workers)
