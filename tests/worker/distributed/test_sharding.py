"""Each way of sharding a layer, against transformers. `test_layouts.py` has plain attention in more layouts."""

import re

import pytest

from support import expected
from support.checks import check, check_batch_hits_and_preemption
from support.layouts import full, layout, layout_id, quick_llm


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("deepseek-v3", layout(tp=2, dp=2, ep=True)),  # latent attention, and whole experts on each device
        # TP ranks divide a Mamba group's three heads and each expert, and the first stage has no attention.
        ("nemotron-h", layout(tp=4, pp=2) | {"block_size": 5, "num_blocks": 27}),
        ("qwen3-next", layout(tp=3) | {"block_size": 3, "num_blocks": 45}),  # DeltaNet, with heads that are padding
        full("gpt-oss", layout(tp=4)),
        full("nemotron-h", layout(pp=5)),  # Two stages have no cache at all.
        full("nemotron-h", layout(tp=3, dp=2, ep=True) | {"block_size": 7, "num_blocks": 20}),
        full("qwen3-next", layout(tp=3, pp=2) | {"block_size": 3, "num_blocks": 45}),
        full("granitemoe", layout(tp=4, ep=True)),  # One device has none of the six experts.
        full("gpt-oss", layout(tp=2, dp=2, pp=2, ep=True)),
        full("llama4", layout(tp=2, dp=2)),
        full("kimi-k2", layout(tp=8)),
        full("gemma3", layout(tp=4, pp=2)),
        full("llama", layout(tp=4, pp=2)),
    ],
    ids=layout_id,
)
def test_a_sharded_layer_matches_transformers_after_hits_and_after_preemption(name, settings, checkpoints, small):
    with quick_llm(checkpoints[name], **small | settings) as llm:
        check_batch_hits_and_preemption(llm, name)


def collectives(program):
    """Each one's kind and the shape of its result."""
    pattern = r"= \(?\w+\[([\d,]*)\][^=]*? (all-[a-z-]+?|reduce-scatter|collective-[a-z]+?)(?:-start)?\("
    return [(kind, shape) for shape, kind in re.findall(pattern, program.as_text())]


def test_a_step_holds_two_all_reduces_a_layer_and_gathers_only_activations(checkpoints, small):
    with quick_llm(checkpoints["llama"], **small | layout(tp=2, dp=2, pp=2)) as llm:
        check(llm, expected("llama"), prompt_logprobs=0)
        first, last = (worker.started.runner._programs for worker in llm._local.executor.workers)
    summed = ("all-reduce", "16,32")  # tokens by embed. Each stage has one layer.
    assert collectives(first["backbone", 16]) == [summed] * 3  # One is the embedding's.
    assert collectives(last["backbone", 16]) == [("all-gather", "16,32"), summed, summed]
    assert collectives(last["head", 4]) == []
