"""Compares an `LLM` with what transformers computes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from podserve.cluster import SamplingParams
from podserve.worker.compilation.inspection import inspect_program
from support import TOLERANCE, expected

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
    def nan_like(array):
        return jnp.full_like(array, 255 if array.dtype == jnp.uint8 else jnp.nan)  # FP8 is kept as bytes.

    for worker in llm._local.executor.workers:
        runner = worker.started.runner
        runner.state = runner.state._replace(caches=jax.tree.map(nan_like, runner.state.caches))


def check_compiled_steps(llm):
    """No program that the engine has compiled works on a whole pool, or calls on the host."""
    for worker in llm._local.executor.workers:
        runner = worker.started.runner
        assert runner._programs.pool_types("backbone") and any(
            key[0] == "backbone" for key in runner._programs._compiled
        )
        for programs in filter(None, (runner._programs, runner.proposer, runner.committer)):
            for (name, _), program in programs._compiled.items():
                # In float32, a GPU runs the reference kernels, whose loops do wait.
                assert not inspect_program(program, programs.pool_types(name), "cpu"), name


def errors(llm, cases):
    """How far from the cases' the log-probability of each of their tokens is, whatever the engine would sample."""
    params = SamplingParams(max_tokens=1, prompt_logprobs=0)
    results = llm.generate([case["prompt"] + case["output"] for case in cases], params)
    ours = [score.logprob for result in results for score in result.prompt_logprobs[1:]]
    return np.abs(np.array(ours) - [logprob for case in cases for logprob in case["logprobs"]])


def cache_kinds(llm):
    return set(status(llm).capacity.blocks)


def check_hits(llm, cases):
    """A prompt of 90 tokens twice, a conversation's next turn, and prompts that share 50 tokens with the first."""
    block_size, long = status(llm).capacity.block_size, cases[3]
    one_token = SamplingParams(temperature=0, max_tokens=1, logprobs=0, cache_salt="hits")

    def hit(case):
        return check(llm, [case], cache_salt="hits")[0].num_cached_tokens

    def in_whole_blocks(tokens):
        return tokens // block_size * block_size

    assert [hit(long), hit(long)] == [0, in_whole_blocks(89)]

    turn = long["prompt"] + long["output"] + cases[1]["prompt"]
    (warm,) = llm.generate([turn], one_token)
    (cold,) = llm.generate([turn], one_token.model_copy(update={"cache_salt": "cold"}))
    assert (warm.num_cached_tokens, cold.num_cached_tokens) == (in_whole_blocks(101), 0)
    assert warm.outputs[0].token_ids == cold.outputs[0].token_ids
    assert warm.outputs[0].logprobs[0].logprob == pytest.approx(cold.outputs[0].logprobs[0].logprob, abs=TOLERANCE)

    # A state or a window is kept only where a prompt ends or forks, so the first to fork leaves it for the second.
    check(llm, [long], cache_salt="forks")
    other_fork = long["prompt"][:50] + cases[2]["prompt"][:7]
    (first,) = llm.generate([other_fork], one_token.model_copy(update={"cache_salt": "forks"}))
    (second,) = check(llm, [cases[4]], cache_salt="forks")
    shared, kinds = in_whole_blocks(50), cache_kinds(llm)
    assert second.num_cached_tokens == shared
    if kinds == {"full", "window"}:  # That window pool is large enough to keep passed blocks, unless others filled it.
        assert first.num_cached_tokens in (0, shared)
    else:
        assert first.num_cached_tokens == (shared if kinds == {"full"} else 0)


def check_preempted(llm, case, copies):
    """Salts keep the copies from sharing blocks, so that together they outgrow the cache."""
    before = status(llm).preemptions
    salted = [SamplingParams(**GREEDY, prompt_logprobs=0, cache_salt=f"copy {index}") for index in range(copies)]
    for result in llm.generate([case["prompt"]] * copies, salted):
        scores = [score.logprob for score in result.prompt_logprobs[1:] + result.outputs[0].logprobs]
        assert scores == pytest.approx(case["logprobs"], abs=TOLERANCE)
    assert status(llm).preemptions > before
    assert not any(rank.blocks_in_use for rank in status(llm).ranks)


def scarce_blocks(name):
    """Mistral has only sliding windows, which need so few blocks that the usual number would preempt none."""
    return {"num_blocks": 14} if name == "mistral" else {}


def growing_case(name):
    """A case whose completion takes more blocks than its prompt did. Past its window, a sequence needs no more."""
    return expected(name)[1 if name == "mistral" else 2]


def check_batch_hits_and_preemption(llm, name):
    cases = expected(name)
    fill_cache_with_nan(llm)
    check(llm, cases + cases[::-1], prompt_logprobs=0)
    check_hits(llm, cases)
    check_preempted(llm, growing_case(name), copies=5 * len(status(llm).ranks))
