"""Real models whose prompts are prefilled in one engine and decoded in another, of another layout. It needs no Ray."""

import pytest

from support import TOLERANCE, eventually, expected
from support.buckets import one_bucket
from support.servers import ThreadServer

GREEDY = {"temperature": 0, "max_tokens": 12, "logprobs": 0}
LAYOUTS = {
    "TP 2 to PP 2": {
        "prefill_tensor_parallel_size": 2,
        "prefill_pipeline_parallel_size": 1,
        "pipeline_parallel_size": 2,
    },
    "TP 1 to TP 4 on two hosts": {"prefill_tensor_parallel_size": 1, "tensor_parallel_size": 4, "hosts_per_stage": 2},
    "PP 2 to TP 2, with DP 2": {
        "prefill_tensor_parallel_size": 1,
        "prefill_pipeline_parallel_size": 2,
        "tensor_parallel_size": 2,
        "data_parallel_size": 2,
    },
}
MODELS = "llama", "gemma2", "deepseek-v3", "nemotron-h"  # dense, windowed, latent and recurrent
QUICK = [("llama", "TP 2 to PP 2")]
CASES = [
    *((name, layout) for name in MODELS for layout in list(LAYOUTS)[:2]),
    ("qwen3-next", "PP 2 to TP 2, with DP 2"),
]


def complete(server, prompt, **options):
    extra = {"ignore_eos": True, "return_token_ids": True}
    (choice,) = server.complete(prompt, extra_body=extra, **GREEDY, **options).choices
    return choice.token_ids, choice.logprobs.token_logprobs


@pytest.mark.parametrize(
    ("name", "layout"), [case if case in QUICK else pytest.param(*case, marks=pytest.mark.full) for case in CASES]
)
def test_completions_from_a_transferred_kv_cache_match_transformers(checkpoints, small, name, layout):
    with one_bucket(), ThreadServer(checkpoints[name], prefill_engines=1, **small, **LAYOUTS[layout]) as server:
        for case, echo in zip(expected(name)[2:5], (True, False, False), strict=True):
            before = server.engine()
            tokens, scores = complete(server, case["prompt"], echo=echo)
            assert tokens == case["output"]
            if echo:  # The first token has no log-probability.
                assert scores[1:] == pytest.approx(case["logprobs"], abs=TOLERANCE)
            else:
                assert scores == pytest.approx(case["logprobs"][-12:], abs=TOLERANCE)
            after = server.engine()
            assert after["kv_bytes_received"] > before["kv_bytes_received"]
            assert after["prompt_tokens_computed"] - before["prompt_tokens_computed"] <= small["block_size"]
        eventually(server.idle)
        assert [engine["role"] for engine in server.engines()] == ["decode", "prefill"]
        assert not any(engine["failed_pulls"] or engine["compiles_after_ready"] for engine in server.engines())


@pytest.mark.full
def test_an_fp8_kv_cache_moves_as_it_is(checkpoints, small):
    prompt, settings = expected("llama")[3]["prompt"], small | {"kv_cache_dtype": "fp8"}
    with ThreadServer(checkpoints["llama"], **settings) as server:
        tokens, scores = complete(server, prompt)
    with ThreadServer(checkpoints["llama"], prefill_engines=1, pipeline_parallel_size=2, **settings) as server:
        assert complete(server, prompt) == (tokens, pytest.approx(scores, abs=TOLERANCE))
        assert server.engine()["prompt_tokens_computed"] <= small["block_size"]
