"""Every family against transformers. Prompts take up to six chunks, and are up to nine windows long."""

import json

import jax
import pytest

from podserve.cluster import SamplingParams
from support import CHECKPOINTS, DATA, TOLERANCE, copy_checkpoint, edit_json, expected
from support.checks import (
    check,
    check_batch_hits_and_preemption,
    check_compiled_steps,
    errors,
    fill_cache_with_nan,
    scarce_blocks,
    status,
)
from support.layouts import CHECKPOINT_OF_KIND, FAMILY_LAYOUTS, family_llm, family_matrix, full, layout, quick_llm


@pytest.mark.parametrize("name", [name for name in CHECKPOINTS if name not in CHECKPOINT_OF_KIND.values()])
def test_a_family_matches_transformers_in_a_cache_full_of_nan_that_it_never_copies(name, checkpoints, small):
    """`test_kv_cache.py` does this and more for the rest."""
    with family_llm(name, checkpoints, small) as llm:
        fill_cache_with_nan(llm)
        check(llm, expected(name), prompt_logprobs=0)
        check_compiled_steps(llm)


@pytest.mark.full
@pytest.mark.parametrize(("name", "kind"), [*family_matrix(), *((name, "one device") for name in CHECKPOINTS)])
def test_a_family_matches_transformers_in_any_layout_after_hits_and_after_preemption(name, kind, checkpoints, small):
    settings = small | FAMILY_LAYOUTS.get(kind, layout()) | scarce_blocks(name)
    with quick_llm(checkpoints[name], **settings) as llm:
        check_batch_hits_and_preemption(llm, name)


@pytest.mark.parametrize("tp_size", [5, full(3), full(8)])
def test_a_norm_across_heads_counts_each_head_once(tp_size, checkpoints, small):
    """Of five TP ranks, two hold each of the two KV heads, and one has only padding."""
    with quick_llm(checkpoints["minimax-m2"], **small | layout(tp=tp_size)) as llm:
        check(llm, expected("minimax-m2"), prompt_logprobs=0)


def test_bfloat16_is_close_to_transformers(checkpoints, small):
    """On a Hopper GPU this runs the Mosaic kernel."""
    with quick_llm(checkpoints["mistral"], **small | {"dtype": "bfloat16", "block_size": 16}) as llm:
        fill_cache_with_nan(llm)
        (worker,) = status(llm).workers
        error = errors(llm, expected("mistral"))
    print(f"bfloat16 error: mean {error.mean():.4f}, worst {error.max():.4f}")
    assert 1e-4 < error.mean() < 0.05
    assert error.max() < 0.3
    assert worker.dtype == "bfloat16"
    assert ("Mosaic GPU" if jax.default_backend() == "gpu" else "XLA reference") in worker.kernels[0][:24]


@pytest.mark.full
def test_time_step_limit_bounds_mambas_step_on_both_sides(tmp_path, small):
    """That `time_step_min` is no floor shows in the family's own test, where it is large."""
    case = json.loads((DATA / "nemotron-h" / "variant.json").read_text())
    edit_json(copy_checkpoint("nemotron-h", tmp_path) / "config.json", **case["change"])
    with quick_llm(tmp_path, **small) as llm:
        (result,) = llm.generate([case["prompt"]], SamplingParams(max_tokens=1, prompt_logprobs=0))
    assert [score.logprob for score in result.prompt_logprobs[1:]] == pytest.approx(case["logprobs"], abs=TOLERANCE)
