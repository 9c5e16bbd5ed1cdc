"""Several decodes in one program give the tokens that they give one at a time."""

import pytest

from podserve.cluster import SamplingParams
from podserve.scheduler.engine.core import Engine
from support import expected
from support.checks import check_compiled_steps, fill_cache_with_nan, status
from support.layouts import full, layout, layout_id, quick_llm

SAMPLED = {"seed": 1, "presence_penalty": 1.5, "max_tokens": 24, "ignore_eos": True}


@pytest.mark.parametrize(
    ("name", "settings"),
    [("gpt-oss", layout()), ("qwen3-next", layout(tp=2, dp=2)), full("kimi-k2", layout()), full("llama", layout())],
    ids=layout_id,
)
def test_repeated_steps_match_transformers_and_single_steps(name, settings, checkpoints, small, monkeypatch):
    monkeypatch.setattr(Engine, "_steps_are_short", lambda *_: True)
    cases = expected(name)[:3]
    prompts = [case["prompt"] for case in cases]
    with quick_llm(checkpoints[name], **small | settings | {"num_scheduler_steps": 3, "block_size": 32}) as llm:
        fill_cache_with_nan(llm)
        executor, sent = llm._local.executor, []
        monkeypatch.setattr(executor, "send", lambda step, send=executor.send: (sent.append(step), send(step)))

        def generate(**params):
            """The outputs, and whether a step was repeated."""
            sent.clear()
            results = llm.generate(prompts, SamplingParams(**params))
            return [result.outputs[0].token_ids for result in results], any(step.num_steps for step in sent)

        assert generate(temperature=0, max_tokens=12, ignore_eos=True) == ([case["output"] for case in cases], True)
        for truncation in {}, {"top_p": 0.5}, {"top_k": 3}:
            singly, was_repeated = generate(**SAMPLED | truncation, logprobs=0)
            assert not was_repeated
            assert generate(**SAMPLED | truncation) == (singly, True)
        assert status(llm).compiles_after_ready == 0
        check_compiled_steps(llm)
