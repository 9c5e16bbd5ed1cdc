"""Under the real TPU compiler, for those who have libtpu. Only it shows Mosaic's layouts, temporaries and copies."""

import dataclasses
import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
from collections import Counter

import pytest

from podserve.cli.main import run
from podserve.cluster.planner.compiling import compile_plan, compiler_environment
from podserve.config.chips import GENERATIONS, MIB, V4, V5E, V5P, V6E, V7X
from podserve.config.parallel import Layout
from podserve.worker.distributed.stages import whole_model
from podserve.worker.sizing.memory import StageMemory
from support import PODSERVE, ROOT, as_flags
from support.models import from_folder
from support.tpu.models import MODELS, SHAPES, chosen

needs_libtpu = pytest.mark.skipif(not importlib.util.find_spec("libtpu"), reason="libtpu is not installed")
FULL = pytest.mark.full
# Compile time grows with the batch and the vocabulary. A small batch also lets any copy stand out.
VOCABULARY = {"vocab_size": 2048}
BATCH = {"max_num_seqs": 8, "max_num_batched_tokens": 64, "language_model_only": True}


@pytest.fixture(autouse=True)
def usual_compiler(monkeypatch):
    monkeypatch.delenv("XLA_FLAGS", raising=False)


def check_in_child(*arguments):
    command = [sys.executable, "-m", "support.tpu.compiler", *arguments]
    subprocess.run(command, cwd=ROOT / "tests", env=compiler_environment(), check=True)


def plan_command(name, generation, folder, config_changes=None, **changes):
    model = MODELS[name]
    folder = model.write(folder, **VOCABULARY | (config_changes or {}))
    settings = model.flags(generation, **BATCH | changes)
    switches = {key: settings.pop(key) for key in list(settings) if isinstance(settings[key], bool)}
    words = [f"--{key}" if value else f"--no-{key}" for key, value in switches.items()]
    return ["plan", str(folder), "--compile", *(word.replace("_", "-") for word in words), *as_flags(settings)]


def estimated_temporaries(folder, layout, rows, tokens):
    model = from_folder(folder, language_model_only=True)
    sizes = layout["tensor_parallel_size"], layout["data_parallel_size"]
    planned = Layout(*sizes, expert_parallel=layout["enable_expert_parallel"])
    return StageMemory(model, whole_model(model), planned, "bfloat16", "tpu").temporaries(rows, tokens)


def best_layout(command, capsys):
    assert run([*command, "--json"]) == 0
    return json.loads(capsys.readouterr().out)["layouts"][0]


@needs_libtpu
@pytest.mark.parametrize(
    "arguments",
    [
        *(f"{kind} v6e 1" for kind in ("attention", "experts", "products")),
        *(pytest.param(f"attention {name}", marks=FULL) for name in ("v5e", "v5p", "v6e", "v7x")),
        *(pytest.param(f"experts {name}", marks=FULL) for name in GENERATIONS),
        *(pytest.param(f"products {name} 6", marks=FULL) for name in ("v4", "v5e", "v5p")),
        *(pytest.param(f"{kind} v6e", marks=FULL) for kind in ("products", "quantizing")),
        *(pytest.param(f"{kind} v7x", marks=FULL) for kind in ("products", "quantizing")),
    ],
)
@pytest.mark.timeout(3600)
def test_each_kernel_compiles_and_copies_no_cache_or_matrix(arguments):
    check_in_child("kernels", *arguments.split())


@needs_libtpu
@FULL
@pytest.mark.parametrize("generation", [V6E, V7X], ids=lambda generation: generation.name)
@pytest.mark.parametrize("name", MODELS)
def test_a_compiled_step_works_on_no_whole_pool(name, generation, tmp_path):
    check_in_child("step", json.dumps({"model": str(MODELS[name].write(tmp_path)), **MODELS[name].flags(generation)}))


@needs_libtpu
@FULL
@pytest.mark.parametrize("generation", [V6E, V7X], ids=lambda generation: generation.name)
@pytest.mark.parametrize("cache", ["auto", "fp8"])
@pytest.mark.parametrize("name", ["mistral", "qwen2", "gpt_oss", "kimi_k2", "nemotron_h", "qwen3_next"])
def test_block_transfers_copy_no_cache(name, cache, generation, tmp_path):
    # With contexts this short, the pools of states are large enough for a copy to stand out.
    flags = MODELS[name].flags(generation, kv_cache_dtype=cache, typical_context=128, max_num_seqs=1024)
    check_in_child("transfers", json.dumps({"model": str(MODELS[name].write(tmp_path)), **flags}))


@needs_libtpu
@pytest.mark.parametrize(
    ("name", "generation"),
    [
        *(("llama", generation) for generation in (V5E, V6E, V7X)),
        *(pytest.param("llama", generation, marks=FULL) for generation in (V4, V5P)),
        *(pytest.param(name, V6E, marks=FULL) for name in MODELS if name != "llama"),
        pytest.param("deepseek_v3", V7X, marks=FULL),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_a_family_has_its_kernels_and_copies_no_weights_or_cache(name, generation, tmp_path, capsys):
    best = best_layout(plan_command(name, generation, tmp_path, quantization="none"), capsys)
    model = MODELS[name]
    assert chosen(best["kernels"]["chosen"]) == model.kernels
    assert best["kernels"]["calls"] >= model.attention_layers + 2 * model.moe_layers
    assert best["temp_bytes"] < min(best["weight_bytes_per_chip"], best["cache_bytes_per_chip"]) / 8
    assert best["temp_bytes"] <= estimated_temporaries(tmp_path, best, 8, 64)


@needs_libtpu
@FULL
def test_the_compiler_adds_no_collective_to_pipeline_stages(tmp_path, capsys):
    layout = {"tpu": "v5e-16", "tensor_parallel_size": 4, "pipeline_parallel_size": 4}
    stages = best_layout(plan_command("llama", V5E, tmp_path, {"num_hidden_layers": 8}, **layout), capsys)
    stages = stages["compiled_stages"]
    assert (stages[0]["layers"][0], stages[-1]["layers"][1]) == (0, 8)
    for stage in stages:
        start, end = stage["layers"]
        expected = Counter({"all-reduce": 2 * (end - start)})
        # The embedding takes one more all-reduce. A later stage gathers the activations that it was sent.
        expected["all-gather" if start else "all-reduce"] += 1
        assert stage["programs"]["backbone"]["collectives"] == expected
    assert stages[-1]["programs"]["head"]["collectives"] == {}


@needs_libtpu
@pytest.mark.parametrize(
    ("name", "generation", "quantization", "cache"),
    [
        ("gpt_oss", V6E, None, "fp8"),
        pytest.param("deepseek_v3", V6E, None, "fp8", marks=FULL),
        pytest.param("deepseek_v3", V7X, None, "auto", marks=FULL),
        pytest.param("deepseek_v3", V6E, "deepseek-mixed", "auto", marks=FULL),
        pytest.param("deepseek_v3", V7X, "deepseek-mixed", "fp8", marks=FULL),
        pytest.param("llama", V6E, "fp8", "fp8", marks=FULL),
        pytest.param("llama", V5E, "int4", "auto", marks=FULL),
        pytest.param("llama", V4, "w8a8-int8", "fp8", marks=FULL),
        pytest.param("llama", V4, "fp8", "auto", marks=FULL),
        pytest.param("llama", V4, "fp4", "auto", marks=FULL),
        pytest.param("mixtral", V5P, "w8a8-int8", "auto", marks=FULL),
        pytest.param("mixtral", V6E, "int8", "auto", marks=FULL),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_a_quantized_step_takes_narrow_arguments_and_widens_no_matrix(name, generation, quantization, cache, tmp_path):
    # With this many tokens, no activation has the size of a matrix.
    batch = {"max_num_seqs": 8, "max_num_batched_tokens": 88, "num_blocks": 64}
    flags = MODELS[name].flags(generation, quantization=quantization, kv_cache_dtype=cache, **batch)
    check_in_child("quantized_step", json.dumps({"model": str(MODELS[name].write(tmp_path, **VOCABULARY)), **flags}))


@needs_libtpu
@FULL
@pytest.mark.timeout(1800)
def test_the_whole_of_llama_70b_compiles_for_v6e_16(capsys):
    best = best_layout(["plan", str(SHAPES / "llama-3.1-70b"), "--tpu", "v6e-16", "--compile"], capsys)
    assert best["kernels"] == {"chosen": list(MODELS["llama"].kernels), "calls": 80}
    assert best["temp_bytes"] <= estimated_temporaries(SHAPES / "llama-3.1-70b", best, 256, 2048) < 1024 * MIB


@needs_libtpu
@FULL
def test_a_step_that_overflows_hbm_is_refused_in_one_line(tmp_path, capsys, monkeypatch):
    def with_too_many_blocks(plan):
        sizes = dataclasses.replace(plan.sizes, blocks=plan.sizes.blocks * 5 // 4)
        return compile_plan(dataclasses.replace(plan, sizes=sizes))

    monkeypatch.setattr("podserve.cluster.planner.compiling.compile_plan", with_too_many_blocks)
    assert run(plan_command("mistral", V5E, tmp_path, tpu="v5e-1")) == 1
    assert re.search(r"v5e-1.*15\.75.*Lower --gpu-memory-utilization", capsys.readouterr().err.splitlines()[-1])


@needs_libtpu
@FULL
@pytest.mark.skipif(
    not (shutil.which("strace") and shutil.which("unshare")) or os.geteuid() != 0, reason="needs strace and root"
)
def test_compiling_contacts_nothing_even_with_no_variable_set(tmp_path):
    bare = {name: value for name, value in os.environ.items() if not name.startswith(("TPU_", "JAX_"))}
    # In a network namespace of its own, so that a failure reaches nothing either.
    traced = ["unshare", "--net", "strace", "-f", "-e", "trace=connect,bind,sendto,execve", "-o", tmp_path / "trace"]
    command = [*traced, *PODSERVE, *plan_command("qwen2", V6E, tmp_path)]
    output = subprocess.run(command, env=bare, check=True, capture_output=True, text=True).stdout
    assert re.search(r"backbone: \d+ MiB of temporaries, 1 kernel calls?, 3 all-reduces", output)
    trace = (tmp_path / "trace").read_text()
    assert "podserve.worker.compilation.ahead" in trace
    assert "AF_INET" not in trace


def test_without_libtpu_the_extra_is_named(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "libtpu", None)
    assert run(plan_command("qwen2", V6E, tmp_path)) == 1
    assert "tpu extra" in capsys.readouterr().err.splitlines()[-1]
