"""Prefixes that come back from host memory."""

import pytest

from podserve.cluster import LLM, SamplingParams
from podserve.config.errors import SetupError
from support import expected
from support.checks import check, fill_cache_with_nan, status
from support.layouts import LAYOUTS, layout, quick_llm

OTHERS = "gemma2", "deepseek-v3", "nemotron-h"  # windowed, latent and recurrent


def evict(llm):
    for turn in range(12):
        salted = [SamplingParams(max_tokens=1, cache_salt=f"{turn} {rank}") for rank in range(len(status(llm).ranks))]
        llm.generate([[7] * 100] * len(salted), salted)


@pytest.mark.parametrize(
    ("name", "chosen"),
    [
        *(pytest.param("llama", *case.values, id=case.id, marks=case.marks) for case in LAYOUTS),
        *(pytest.param(name, layout(tp=2), id=name, marks=pytest.mark.full) for name in OTHERS),
    ],
)
def test_an_evicted_prefix_comes_back_with_the_same_log_probabilities(checkpoints, small, name, chosen):
    cases = expected(name)[3:4]
    with quick_llm(checkpoints[name], host_cache_gb=0.01, **small, **chosen) as llm:
        check(llm, cases)
        evict(llm)
        if chosen["hosts_per_stage"] == 1:
            fill_cache_with_nan(llm)
        before = status(llm).prompt_tokens_computed
        assert check(llm, cases)[0].num_cached_tokens == status(llm).host_cache_hits == 88
        assert status(llm).prompt_tokens_computed - before == 2


@pytest.mark.parametrize("settings", [{"host_cache_gb": 2**19}, {"host_cache_gb": 1, "enable_prefix_caching": False}])
def test_what_cannot_work_is_refused(checkpoints, settings):
    with pytest.raises(SetupError, match="--host-cache-gb"):
        LLM(checkpoints["llama"], **settings)
