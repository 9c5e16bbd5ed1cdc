"""The server's step under the real TPU compiler."""

import dataclasses
import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from podserve.cli.main import run
from podserve.cluster.planner.compiling import compile_plan
from podserve.cluster.planner.planner import Planner
from podserve.config.chips import read_slice_type
from podserve.config.cuts import Split
from podserve.config.errors import SetupError
from podserve.config.families import describe
from podserve.config.settings import Settings
from podserve.config.sizing import temporary_bytes
from support import PODSERVE, ROOT, as_flags

needs_libtpu = pytest.mark.skipif(not importlib.util.find_spec("libtpu"), reason="libtpu is not installed")

# Compile time grows with the batch and the vocabulary, so those are small. A layer is that of a real model.
CONFIG = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 2048,
    "max_position_embeddings": 8192,
}
BATCH = {"max_num_seqs": 8, "max_num_batched_tokens": 16}
STOCK, OURS = "attention: JAX's ragged paged attention", "attention: Pallas TPU"


def command(folder, config, **settings):
    (folder / "config.json").write_text(json.dumps(config))
    return ["plan", str(folder), "--compile", *as_flags(BATCH | settings)]


@needs_libtpu
@pytest.mark.parametrize(
    ("tpu", "shards", "stages", "head_dim", "kernel"),
    [
        ("v5e-4", 4, 1, 64, OURS),
        ("v6e-16", 8, 1, 128, STOCK),
        ("v7x-8", 4, 1, 64, OURS),
        *(
            pytest.param(*case, marks=pytest.mark.full)
            for case in [
                ("v4-8", 4, 1, 128, STOCK),
                ("v5e-16", 4, 4, 128, STOCK),
                ("v5p-16", 8, 2, 64, OURS),
                ("v6e-4", 3, 1, 64, OURS),
                ("v7x-16", 16, 1, 128, STOCK),
            ]
        ),
    ],
)
def test_the_step_has_its_kernels_and_neither_moves_nor_copies_weights_or_cache(
    tmp_path, capsys, tpu, shards, stages, head_dim, kernel
):
    config = CONFIG | {"head_dim": head_dim, "num_hidden_layers": 2 * stages}
    words = command(tmp_path, config, tpu=tpu, tensor_parallel_size=shards, pipeline_parallel_size=stages)
    assert run([*words, "--json"]) == 0
    best = json.loads(capsys.readouterr().out)["layouts"][0]
    assert [choice.startswith(kernel) for choice in best["kernels"]["chosen"]] == [True]

    compiled = best["compiled_stages"]
    assert (compiled[0]["layers"][0], compiled[-1]["layers"][1]) == (0, 2 * stages)
    for stage in compiled:
        (start, end), backbone = stage["layers"], stage["programs"]["backbone"]
        assert backbone["kernel_calls"] >= end - start
        # The embedding takes one more all-reduce. A later stage gathers the activations that it was sent.
        expected = {"all-reduce": 2 * (end - start) + (start == 0)} | ({"all-gather": 1} if start else {})
        assert backbone["collectives"] == expected
    assert compiled[-1]["programs"]["head"]["collectives"] == {}
    assert best["temp_bytes"] < min(best["weight_bytes_per_chip"], best["cache_bytes_per_chip"]) / 10
    assert best["temp_bytes"] <= temporary_bytes(describe(config), *BATCH.values(), Split(shards), "tpu")


@needs_libtpu
@pytest.mark.full
@pytest.mark.timeout(1800)
def test_llama_70b_compiles_for_v6e_16_within_the_estimate_of_temporaries(capsys):
    folder = ROOT / "tests" / "shapes" / "llama-3.1-70b"
    assert run(["plan", str(folder), "--tpu", "v6e-16", "--compile", "--json"]) == 0
    best = json.loads(capsys.readouterr().out)["layouts"][0]
    spec = describe(json.loads((folder / "config.json").read_text()))
    assert best["kernels"] == {"chosen": [STOCK], "calls": 80}
    assert best["temp_bytes"] <= temporary_bytes(spec, 256, 2048, Split(best["tensor_parallel_size"]), "tpu") < 2**30


@needs_libtpu
@pytest.mark.full
def test_a_step_that_overflows_hbm_is_refused_in_one_line():
    spec = describe(CONFIG | {"num_hidden_layers": 1})
    (plan,) = Planner(Settings(model="model", **BATCH), spec).plans(read_slice_type("v5e-1"))
    too_large = dataclasses.replace(plan, sizes=dataclasses.replace(plan.sizes, blocks=plan.sizes.blocks * 5 // 4))
    with pytest.raises(SetupError, match=r"^.*v5e-1.*15\.75.*Lower --gpu-memory-utilization.*$"):
        compile_plan(too_large, spec)


@needs_libtpu
@pytest.mark.full
@pytest.mark.skipif(
    not (shutil.which("strace") and shutil.which("unshare")) or os.geteuid() != 0, reason="needs strace and root"
)
def test_compiling_contacts_nothing_even_with_no_variable_set(tmp_path):
    bare = {name: value for name, value in os.environ.items() if not name.startswith(("TPU_", "JAX_"))}
    # In a network namespace of its own, so that a failure reaches nothing either.
    traced = ["unshare", "--net", "strace", "-f", "-e", "trace=connect,bind,sendto,execve", "-o", tmp_path / "trace"]
    words = command(tmp_path, CONFIG, tpu="v6e-4", tensor_parallel_size=4)
    output = subprocess.run([*traced, *PODSERVE, *words], env=bare, check=True, capture_output=True, text=True).stdout
    assert re.search(r"backbone: \d+ MiB of temporaries, 2 kernel calls, 5 all-reduces", output)
    assert "podserve.worker.compilation.ahead" in (trace := (tmp_path / "trace").read_text())
    assert "AF_INET" not in trace


def test_without_libtpu_the_extra_is_named(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "libtpu", None)
    assert run(command(tmp_path, CONFIG, tpu="v6e-4")) == 1
    assert "tpu extra" in capsys.readouterr().err.splitlines()[-1]
