"""Each kind of KV cache against transformers, through the real scheduler."""

import pytest

from podserve.cluster import LLM, SamplingParams
from support import expected
from support.checks import (
    cache_kinds,
    check,
    check_compiled_steps,
    check_hits,
    check_preempted,
    fill_cache_with_nan,
    growing_case,
)
from support.layouts import CHECKPOINT_OF_KIND, family_llm


@pytest.fixture(scope="module", params=CHECKPOINT_OF_KIND.values(), ids=list(CHECKPOINT_OF_KIND))
def name(request):
    return request.param


@pytest.fixture(scope="module")
def llm(name, checkpoints, small):
    with family_llm(name, checkpoints, small) as llm:
        fill_cache_with_nan(llm)
        yield llm


def test_a_request_alone_matches_transformers(llm, name):
    for case in expected(name):
        check(llm, [case], prompt_logprobs=0)


def test_a_batch_matches_transformers(llm, name):
    cases = expected(name)
    check(llm, cases + cases[::-1], prompt_logprobs=0)


def test_no_compiled_step_works_on_a_whole_pool(llm):
    check_compiled_steps(llm)


def test_prefix_hits_match_transformers(llm, name):
    check_hits(llm, expected(name))


def test_preempted_requests_match_transformers(llm, name):
    check_preempted(llm, growing_case(name), copies=5)


def test_a_prefix_sent_again_after_a_long_prompt_hits_what_is_left_of_it(llm, name):
    """Of 34 blocks of 4 tokens, the long prompt and its output take 26. The prefix has 37 tokens."""
    cases = expected(name)
    results = [check(llm, [case], cache_salt="churn")[0] for case in (cases[2], cases[3], cases[2], cases[2])]
    kinds = cache_kinds(llm)
    if kinds == {"full"}:
        left = 32
    elif kinds == {"window"}:  # A long prompt passes through a window pool without pushing out what was kept there.
        left = 36
    else:  # Its state or window was kept only at 36 tokens, for which the full pool now lacks a block.
        left = 0
    assert [result.num_cached_tokens for result in results] == [0, 0, left, 36]


def test_a_prompt_with_a_suffix_hits_after_an_unrelated_one(llm, name):
    cases = expected(name)
    llm.generate([cases[2]["prompt"][:22]], SamplingParams(max_tokens=1, cache_salt="suffix"))
    check(llm, [cases[0]], cache_salt="suffix")
    assert check(llm, [cases[2]], cache_salt="suffix")[0].num_cached_tokens == 20


@pytest.mark.full
@pytest.mark.parametrize(
    "checkpoint", ["llama-yarn", "deep", "mistral", "qwen2", "llama4", "kimi-k2", "nemotron-h", "qwen3-next"]
)
@pytest.mark.parametrize(("budget", "sequences", "block_size"), [(1, 1, 1), (5, 3, 7), (200, 20, 128)])
def test_any_chunking_and_block_size_matches_transformers(
    checkpoint, budget, sequences, block_size, checkpoints, small
):
    sizes = {"max_num_batched_tokens": budget, "max_num_seqs": sequences, "block_size": block_size, "num_blocks": 128}
    with LLM(checkpoints[checkpoint], **small | sizes) as llm:
        check(llm, expected(checkpoint), prompt_logprobs=0)
        check(llm, expected(checkpoint))
