"""Published shapes under the real TPU compiler, with a few of their layers. `docs/testing.md` has the whole models."""

import importlib.util
import json

import pytest

from podserve.cli.main import run
from podserve.config.families import describe
from podserve.config.parallel import choose_layout
from podserve.config.settings import Settings
from podserve.config.sizing import temporary_bytes
from support import ROOT, as_flags

pytestmark = [
    pytest.mark.full,
    pytest.mark.skipif(not importlib.util.find_spec("libtpu"), reason="libtpu is not installed"),
]

DEEPSEEK = {"num_hidden_layers": 2, "first_k_dense_replace": 1}


def case(name, changes, tpu, shards, ranks=1, spread=False, *, calls):
    settings = {"tpu": tpu, "tensor_parallel_size": shards, "data_parallel_size": ranks}
    return pytest.param(name, changes, settings, spread, calls, id=f"{name} on {tpu}")


@pytest.mark.parametrize(
    ("name", "changes", "settings", "spread", "calls"),
    [
        case("deepseek-v3", DEEPSEEK, "v6e-64", 8, 8, spread=True, calls=4),
        case("deepseek-v3", DEEPSEEK, "v7x-16", 8, 2, spread=True, calls=4),
        case("gemma-3-27b", {"num_hidden_layers": 6}, "v6e-4", 4, calls=6),
        case("qwen3-235b-a22b", {"num_hidden_layers": 2}, "v6e-32", 4, 8, spread=True, calls=6),
        case("nemotron-3-nano", {"hybrid_override_pattern": "ME*M"}, "v6e-4", 4, calls=3),
        case("qwen3-next-80b", {"num_hidden_layers": 4}, "v6e-8", 8, spread=True, calls=9),
        case("llama-4-scout", {"num_hidden_layers": 4}, "v6e-8", 8, calls=12),
        case("gpt-oss-120b", {"num_hidden_layers": 2, "quantization_config": {}}, "v5p-8", 4, spread=True, calls=6),
        case("mixtral-8x7b", {"num_hidden_layers": 1}, "v5e-8", 8, calls=3),
    ],
)
def test_a_family_has_its_kernels_and_copies_no_weights_or_cache(
    tmp_path, capsys, name, changes, settings, spread, calls
):
    config = json.loads((ROOT / "tests" / "shapes" / name / "config.json").read_text())
    # Compile time grows with the batch and the vocabulary. A small batch also lets any copy stand out. Blocks
    # are the largest allowed, which strains vector memory most.
    config.get("text_config", config).update(changes, vocab_size=2048, layer_types=None)
    (tmp_path / "config.json").write_text(json.dumps(config))
    settings = settings | {"max_num_seqs": 8, "max_num_batched_tokens": 64, "block_size": 2048}
    flag = "--enable-expert-parallel" if spread else "--no-enable-expert-parallel"
    assert run(["plan", str(tmp_path), "--compile", "--json", flag, *as_flags(settings)]) == 0
    best = json.loads(capsys.readouterr().out)["layouts"][0]

    assert not any("XLA reference" in choice for choice in best["kernels"]["chosen"])
    assert best["kernels"]["calls"] >= calls
    assert best["temp_bytes"] < min(best["weight_bytes_per_chip"], best["cache_bytes_per_chip"]) / 8
    split = choose_layout(Settings(model=name, enable_expert_parallel=spread, **settings)).split
    assert best["temp_bytes"] <= temporary_bytes(describe(config), 8, 64, split, "tpu")
