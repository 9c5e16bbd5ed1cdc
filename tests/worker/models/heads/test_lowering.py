"""The programs of published heads, lowered for a TPU."""

import pytest

from podserve.config.chips import V6E
from podserve.worker.compilation.abstract_stage import build_abstract_stage
from support import edit_json
from support.layouts import full
from support.models import SHAPES
from support.tpu.lowering import lower_and_check
from support.tpu.models import MODELS


@pytest.mark.parametrize(
    ("name", "head", "attention_layers"),
    [
        ("qwen3_5", None, 1),
        full("llama", "llama-3.1-8b-eagle3", 1),
        full("gemma4 with shared KV", "gemma-4-e4b-assistant", 4),
        *(
            full(name, None, 1)
            for name in ("deepseek_v3", "glm4_moe", "glm4_moe_lite", "qwen3_5_moe", "qwen3_next", "mimo")
        ),
        full("nemotron_h with latent experts", None, 1),
    ],
)
def test_a_heads_programs_lower(name, head, attention_layers, tmp_path):
    speculation = {"model": str(SHAPES / head)} if head else {"method": "mtp"}
    settings = MODELS[name].settings(tmp_path, V6E, speculative_config=speculation)
    if name == "llama":  # As wide as the 8B, and deep enough to have three layers to read.
        edit_json(tmp_path / "config.json", hidden_size=4096, num_attention_heads=32, num_hidden_layers=6)
    stage = build_abstract_stage(settings)

    def trace(program):
        buckets = stage.programs[program]
        return buckets[min(buckets)]()

    kernels = lower_and_check(stage.mesh, trace("draft")).kernels
    assert sum(count for kernel, count in kernels.items() if "attention" in kernel) == attention_layers
    for program in "verify", "pick_greedy", "pick_sample":
        lower_and_check(stage.mesh, trace(program))
    if "follow" in stage.programs:  # It only fills the cache, so its last layer's MLP is dead code.
        assert "grouped_matmul" not in stage.mesh.lower(trace("follow")).as_text()
