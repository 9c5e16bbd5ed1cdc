"""Compares an `LLM` with what transformers computes."""

import jax
import jax.numpy as jnp
import pytest

from podserve.cluster import SamplingParams
from support import TOLERANCE

GREEDY = {"temperature": 0, "max_tokens": 12, "ignore_eos": True, "logprobs": 5}


def status(llm):
    return llm._local.call(llm._local.link.fresh_status()).result()


def check(llm, cases, adapter=None, **options):
    results = llm.generate([case["prompt"] for case in cases], SamplingParams(**GREEDY, **options), adapter=adapter)
    for case, result in zip(cases, results, strict=True):
        (output,) = result.outputs
        assert output.token_ids == case["output"]
        scores = [score.logprob for score in (result.prompt_logprobs or [None])[1:] + output.logprobs]
        assert scores == pytest.approx(case["logprobs"][0 if result.prompt_logprobs else -12 :], abs=TOLERANCE)
        top = {int(token): logprob for token, logprob in case["top_after_prompt"].items()}
        assert output.logprobs[0].top == pytest.approx(top, abs=TOLERANCE)
    assert status(llm).compiles_after_ready == 0
    return results


def fill_cache_with_nan(llm):
    for member in llm._local.pipeline.members:
        runner = member.started.runner
        # FP8 is kept as bytes, of which 255 is NaN.
        caches = jax.tree.map(
            lambda it: jnp.full_like(it, 255 if it.dtype == jnp.uint8 else jnp.nan), runner.state.caches
        )
        runner.state = runner.state._replace(caches=caches)


def check_hits(llm, cases, spec):
    """A prompt of 90 tokens twice, a conversation's next turn, and a prompt that shares 50 tokens with the first."""
    size, long = status(llm).capacity.block_size, cases[3]

    def hit(case):
        return check(llm, [case], cache_salt="hits")[0].num_cached_tokens

    assert [hit(long), hit(long)] == [0, 89 // size * size]
    params = SamplingParams(temperature=0, max_tokens=1, logprobs=0, cache_salt="hits")
    turn = long["prompt"] + long["output"] + cases[1]["prompt"]
    (warm,), (cold,) = (
        llm.generate([turn], each) for each in (params, params.model_copy(update={"cache_salt": "cold"}))
    )
    assert (warm.num_cached_tokens, cold.num_cached_tokens) == (101 // size * size, 0)
    assert warm.outputs[0].token_ids == cold.outputs[0].token_ids
    assert warm.outputs[0].logprobs[0].logprob == pytest.approx(cold.outputs[0].logprobs[0].logprob, abs=TOLERANCE)
    hit(long)
    # Only a full pool is sure to have kept a place that no prompt had ended or forked at.
    assert hit(cases[4]) == 50 // size * size or spec.caches != ("full",)


def check_preempted(llm, case, copies):
    """Salts keep the copies from sharing blocks, so that together they outgrow the cache."""
    before = status(llm).preemptions
    salted = [SamplingParams(**GREEDY, prompt_logprobs=0, cache_salt=f"copy {index}") for index in range(copies)]
    for result in llm.generate([case["prompt"]] * copies, salted):
        scores = [score.logprob for score in result.prompt_logprobs[1:] + result.outputs[0].logprobs]
        assert scores == pytest.approx(case["logprobs"], abs=TOLERANCE)
    assert status(llm).preemptions > before
    assert not any(rank.blocks_in_use for rank in status(llm).ranks)
