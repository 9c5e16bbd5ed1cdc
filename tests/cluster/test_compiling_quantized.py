"""Whole quantized steps under the real TPU compiler, with a few layers of published shapes."""

import importlib.util
import json
import subprocess
import sys

import pytest

from support import ROOT

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("libtpu"), reason="libtpu is not installed")

DEEPSEEK = {"num_hidden_layers": 2, "first_k_dense_replace": 1}
ONE, TWO = {"num_hidden_layers": 1}, {"num_hidden_layers": 2}


def case(name, changes, tpu, shards, ranks=1, quick=False, **settings):
    layout = {"tensor_parallel_size": shards, "data_parallel_size": ranks, "enable_expert_parallel": ranks > 1}
    title = " ".join([name, tpu, *settings.values()])
    return pytest.param(
        name, changes, {"tpu": tpu, **layout, **settings}, id=title, marks=[pytest.mark.full] * (not quick)
    )


@pytest.mark.parametrize(
    ("name", "changes", "settings"),
    [
        case("deepseek-v3", ONE | {"first_k_dense_replace": 0}, "v6e-64", 8, 8, kv_cache_dtype="fp8"),
        case("deepseek-v3", DEEPSEEK, "v7x-16", 8, 2),
        case("deepseek-v3", DEEPSEEK, "v7x-16", 8, 2, quantization="deepseek-mixed", kv_cache_dtype="fp8"),
        case("deepseek-v3", DEEPSEEK, "v6e-64", 4, 16, quantization="deepseek-mixed"),
        case("gpt-oss-120b", TWO, "v6e-4", 4, quick=True, kv_cache_dtype="fp8"),
        case("llama-3.1-70b", ONE, "v6e-8", 8, quantization="fp8", kv_cache_dtype="fp8"),
        case("llama-3.1-70b", ONE, "v5e-4", 4, quantization="int4"),
        case("llama-3.1-70b", ONE, "v4-8", 4, quantization="w8a8-int8", kv_cache_dtype="fp8"),
        case("llama-3.1-70b", ONE, "v4-8", 4, quantization="fp8"),
        case("llama-3.1-70b", ONE, "v4-8", 4, quantization="fp4"),
        case("mixtral-8x7b", ONE, "v5p-8", 4, quantization="w8a8-int8"),
        case("mixtral-8x7b", ONE, "v6e-4", 4, quantization="int8"),
    ],
)
def test_a_step_takes_narrow_arguments_and_widens_no_matrix(name, changes, settings, tmp_path):
    config = json.loads((ROOT / "tests" / "shapes" / name / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | changes | {"vocab_size": 2048, "layer_types": None}))
    # With this many tokens, no activation has the size of a matrix.
    settings = settings | {"model": str(tmp_path), "max_num_seqs": 8, "max_num_batched_tokens": 88, "num_blocks": 64}
    command = [sys.executable, "-m", "support.compile_step", json.dumps(settings)]
    child = subprocess.run(command, cwd=ROOT / "tests", capture_output=True, text=True)
    assert not child.returncode, child.stderr[-2000:]
    print(child.stdout)
    report = json.loads(child.stdout.splitlines()[-1])
    assert not any("XLA reference" in choice for choice in report["kernels"])
    assert report["weight_bytes"] == pytest.approx(report["planned_bytes"], rel=0.05)
    assert report["results"] > 20
    assert not report["copies"]
