"""Slots cover every adaptable matrix of every family, so each must take adapters, at its published shape."""

import pytest
from jax.sharding import AbstractDevice

from podserve.config.settings import parse_settings
from podserve.config.sizes import GIB
from podserve.worker.compilation.abstract_stage import build_abstract_stage
from podserve.worker.compilation.inspection import inspect_program
from support.layouts import layout
from support.tpu.models import MODELS


class Hopper(AbstractDevice):
    compute_capability = "9.0"


def adapted_stage(name, folder, devices=1, rank=32, **settings):
    (adapter := folder / "adapter").mkdir()
    (adapter / "adapter_config.json").write_text(f'{{"r": {rank}}}')
    settings |= {"model": str(MODELS[name].write(folder)), "num_blocks": 4096, "lora_modules": f"a={adapter}"}
    chips = [Hopper("NVIDIA H200", 132, "gpu")] * devices
    return build_abstract_stage(parse_settings({"max_loras": 8} | settings), devices=chips, device_bytes=999 * GIB)


def lower_without_waits(stage, bucket):
    buckets = stage.programs["adapted_backbone"]
    lowered = stage.mesh.lower(buckets[bucket]())
    assert not inspect_program(lowered, stage.pools["adapted_backbone"], "gpu")
    return lowered


def test_a_small_step_does_each_base_product_with_its_adapters(tmp_path):
    text = lower_without_waits(adapted_stage("qwen3", tmp_path), 64).as_text()
    assert "lora_fused" in text and "lora_shrink" not in text


@pytest.mark.full
@pytest.mark.parametrize("name", MODELS)
def test_a_family_s_adapted_step_lowers_for_hopper_and_never_waits(name, tmp_path):
    stage = adapted_stage(name, tmp_path)
    assert "adapters: Mosaic GPU" in stage.kernels
    assert "lora_expand" in lower_without_waits(stage, 192).as_text()


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "devices", "bucket", "settings"),
    [
        ("llama", 1, 1, {"rank": 256}),
        ("gemma3", 1, 4, {"rank": 48}),
        ("qwen2", 2, 32, {"rank": 16, **layout(tp=2)}),
        ("qwen2", 1, 4, {"rank": 48, "quantization": "int4"}),
        ("llama", 1, 300, {"rank": 16, "max_num_batched_tokens": 300}),
        ("deepseek_v3", 4, 16, layout(tp=2, dp=2, ep=True)),
        ("qwen3_next", 8, 1, layout(tp=8)),  # Some of its matrices are too narrow for the Hopper kernels.
    ],
)
def test_so_does_one_of_another_rank_size_or_layout(name, devices, bucket, settings, tmp_path):
    lower_without_waits(adapted_stage(name, tmp_path, devices, **settings), bucket)
