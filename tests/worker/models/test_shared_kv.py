"""Layers that share a KV cache, and a pytree between PP stages, in Gemma 4's small checkpoint."""

import pytest

from podserve.config.errors import SetupError
from podserve.worker.distributed.stages import split_layers
from support import expected
from support.checks import check
from support.layouts import layout, quick_llm
from support.models import from_folder

NAME = "gemma4-shared"  # Of its five layers, 3 reads the cache of 2, and 4 that of 1.


def test_per_layer_inputs_pass_between_stages(checkpoints, small):
    with quick_llm(checkpoints[NAME], **small | layout(pp=2)) as llm:
        check(llm, expected(NAME), prompt_logprobs=0)


@pytest.mark.parametrize("kv_cache_dtype", ["auto", "fp8"])
def test_a_shared_cache_counts_once_and_its_layers_stay_on_one_stage(kv_cache_dtype):
    model = from_folder(NAME, kv_cache_dtype=kv_cache_dtype)
    assert {cache.spec.fp8 for cache in model.caches} == {kv_cache_dtype == "fp8"}
    assert [cache.layers for cache in model.caches] == [(0,), (1, 4), (2, 3)]
    assert [stage.layers for stage in split_layers(model, 2)] == [range(1), range(1, 5)]
    with pytest.raises(SetupError, match="at most 2 pipeline stages"):
        split_layers(model, 3)
