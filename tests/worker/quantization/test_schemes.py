"""Which matrix gets which scheme, from presets, rules and published configs."""

import json
import re

import pytest

from podserve.common.checkpoint.checkpoint import Checkpoint
from podserve.common.checkpoint.tensor_names import plain_name
from podserve.config.errors import SetupError
from podserve.config.parallel import Layout
from podserve.config.quantization import FP4, FP8, Scheme
from podserve.config.settings import Settings, parse_settings
from podserve.config.sizes import GIB
from podserve.worker.distributed.stages import whole_model
from podserve.worker.loader.abstract_model import build_model
from podserve.worker.sizing.memory import choose_sizes
from support import DATA, models
from support.models import SHAPES, from_folder

INT8 = {"module_path": ".*", "weight_qtype": "int8"}


def schemes(folder, quantization=None):
    return models.schemes(from_folder(folder, quantization=quantization))


def with_config(tmp_path, quantization_config):
    config = json.loads((DATA / "deep" / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": quantization_config}))
    return tmp_path


def compressed(weights=(), **others):
    group = {"targets": ["Linear"], "weights": {"num_bits": 8, "type": "int", "strategy": "channel", **dict(weights)}}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}, **others}


def test_the_first_match_wins_and_a_null_type_excludes():
    found = schemes(
        "deep",
        [
            {"module_path": r"model\.layers\.1\..*", "weight_qtype": None},
            {"module_path": ".*/mlp/down_proj", "weight_qtype": "fp4", "act_qtype": "fp8", "tile_size": 8},
            {"module_path": ".*norm.*"},
            INT8,
        ],
    )
    assert not [path for path in found if path.startswith("layers.1.")]
    assert found["layers.10.mlp.down_proj"] == Scheme(FP4, FP8, 8)
    assert found["layers.10.mlp.gate_up_proj"] == found["layers.0.self_attn.qkv_proj"] == Scheme("int8")


@pytest.mark.parametrize(
    ("pattern", "spared"),
    [
        (".*", set()),
        (".*mlp.*", set()),
        ("lm_head", {"lm_head"}),
        (".*_proj|lm_head", {"lm_head"}),
        (".*embed.*", {"embed_tokens"}),
        (r".*\.0\.mlp\.gate", {"layers.0.mlp.gate"}),
    ],
)
def test_only_a_rule_that_singles_them_out_reaches_routers_and_tables(pattern, spared):
    found = schemes("qwen3-moe", [INT8 | {"module_path": pattern}])
    assert {path for path in found if re.search("head|embed|gate$", path)} == spared


@pytest.mark.parametrize(
    ("choice", "said"),
    [
        ("awq", "--quantization: awq is not supported. Give fp8,"),
        ("int-8", "Did you mean int8?"),
        ("mxfp4", "this one is not"),
        ("missing.yaml", "Cannot read missing.yaml"),
        ([], "Give a list of rules"),
        ({"rule": [INT8]}, "rule is not known"),
        (["int8"], "rule 1:"),
        ([INT8, {"weight_qtype": "int3"}], "rule 2, weight_qtype:"),
        ([INT8 | {"tile_size": 0.5}], "rule 1, tile_size:"),
        ([INT8 | {"op_names": ["einsum"]}], "rule 1, op_names: not known"),
        ([INT8 | {"module_path": "*"}], "no regular expression"),
        ([{"tile_size": 128}], "needs a weight_qtype"),
        ([INT8, INT8], "rule 2 (.*) matches only what earlier rules took"),
        ([INT8 | {"module_path": "a{99999999999}"}], "no regular expression"),
        ("~nobody9/rules.yaml", "Cannot read"),
        ([{"act_qtype": "int8"}], "needs a weight_qtype"),
        ([INT8 | {"module_path": "o_proj"}], "matches nothing. It must match a whole name, such as model.layers"),
        ([INT8, {"module_path": ".*o_proj"}], "rule 2 (.*o_proj) matches only what earlier rules took"),
        ([INT8 | {"module_path": ".*norm"}], "never quantized"),
        ([INT8 | {"module_path": ".*k_proj"}], "q_proj and model.layers.0.self_attn.k_proj are served as one matrix"),
        ([INT8 | {"module_path": r".*experts\.0\..*"}], "are served as one matrix"),
    ],
)
def test_a_wrong_choice_is_refused_in_one_line(choice, said):
    with pytest.raises(SetupError, match=re.escape(said)) as refusal:
        schemes("qwen3-moe", choice)
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(
    "text",
    [
        "- {module_path: '.*', weight_qtype: float8_e4m3fn, scale_dtype: bfloat16}",
        "rules:\n  - weight_qtype: fp8\n    scale_dtype: bfloat16",
        "qwix:\n  use_abstract_model: true\n  scale_dtype: bfloat16\n  rules:\n    - weight_qtype: float8_e4m3fn",
    ],
)
def test_a_files_rules_travel_with_the_settings(text, tmp_path):
    (tmp_path / "rules.yaml").write_text(text)
    settings = parse_settings({"model": str(DATA / "llama"), "quantization": str(tmp_path / "rules.yaml")})
    (tmp_path / "rules.yaml").unlink()
    arrived = Settings(**json.loads(json.dumps(settings.model_dump())))
    assert set(models.schemes(build_model(Checkpoint(arrived))).values()) == {Scheme(FP8, scales="bfloat16")}


def test_rules_override_a_checkpoints_scheme_only_where_they_match():
    blocks = Scheme(FP8, FP8, 128)
    assert set(schemes(SHAPES / "deepseek-v3").values()) == set(schemes(SHAPES / "deepseek-v3", "fp8").values())
    found = schemes("quantized/deepseek-fp8", [INT8 | {"module_path": ".*o_proj"}, {"module_path": ".*kv_b_proj"}])
    assert [found.get(f"layers.0.self_attn.{name}") for name in ("o_proj", "kv_b_proj", "kv_a_proj_with_mqa")] == [
        Scheme("int8"),
        None,
        blocks,
    ]
    assert not schemes("quantized/deepseek-fp8", "none")


def test_groups_that_save_nothing_get_a_warning(caplog):
    schemes(SHAPES / "llama-3.1-70b", [INT8 | {"tile_size": 128}])
    assert not caplog.text
    schemes(SHAPES / "llama-3.1-70b", [INT8 | {"tile_size": 100}])
    assert "save nothing" in caplog.text


@pytest.mark.parametrize("name", ["k_scale", "kv_scale", "attn.k_scale", "k_proj.k_scale", "k_proj.output_scale"])
def test_every_producers_name_for_the_scale_of_keys_is_known(name):
    assert plain_name(f"model.layers.0.self_attn.{name}") == "model.layers.0.self_attn.attn.k_scale"


def test_deepseek_mixed_gives_experts_fp4_and_leaves_the_router():
    found = schemes(SHAPES / "deepseek-v3", "deepseek-mixed")
    layer = {path.removeprefix("layers.3."): scheme for path, scheme in found.items() if path.startswith("layers.3.")}
    experts = {f"mlp.{kind}.{name}" for kind in ("experts", "shared_experts") for name in ("gate_up_proj", "down_proj")}
    assert {layer.pop(path) for path in experts} == {Scheme(FP4, FP8, 256, "bfloat16")}
    assert {*layer.values(), found["layers.0.mlp.gate_up_proj"]} == {Scheme(FP8, FP8, None, "bfloat16")}
    assert all(path.startswith("self_attn.") for path in layer)


def test_published_gpt_oss_has_only_its_experts_in_fp4():
    found = schemes(SHAPES / "gpt-oss-120b", "mxfp4")
    assert set(found) == {
        f"layers.{layer}.mlp.experts.{name}" for layer in range(36) for name in ("gate_up_proj", "down_proj")
    }


@pytest.mark.parametrize(
    "entry",
    ["model.layers.1", "layers.1", r"re:.*layers\.1\..*", "model.layers.1.*", r"re:model\.language_model\.layers\.1\."],
)
def test_to_ignore_layer_1_is_not_to_ignore_layer_10(entry, tmp_path):
    layers = {path.split(".")[1] for path in schemes(with_config(tmp_path, compressed(ignore=[entry])))}
    assert "1" not in layers
    assert {"0", "2", "10"} <= layers


@pytest.mark.parametrize(
    ("config", "said"),
    [
        (compressed({"num_bits": 4}), "compressed-tensors int4 weights"),
        (compressed({"num_bits": 4, "type": "float"}), "compressed-tensors float4 weights"),
        (compressed({"symmetric": False}), "zero points"),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "sparsity"),
        (compressed(kv_cache_scheme={"type": "int"}), "cache of integers"),
        (compressed(ignore=["re:("]), "cannot be read"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, "cannot be read"),
        ({"quant_method": "fp8", "weight_block_size": [0, 128]}, "cannot be read"),
        ("fp8", "cannot be read"),
    ],
)
def test_other_kinds_of_a_known_method_are_refused_by_name(config, said, tmp_path):
    with pytest.raises(SetupError, match=said):
        from_folder(with_config(tmp_path, config))


@pytest.mark.parametrize(("name", "platform"), [("llama-3.1-70b", "gpu"), ("deepseek-v3", "tpu"), ("llama", "cpu")])
def test_an_fp8_cache_doubles_the_blocks_in_the_same_memory(name, platform):
    def blocks(cache):
        values = {"kv_cache_dtype": cache, "dtype": "bfloat16", "max_num_seqs": 256 if platform != "cpu" else 2**17}
        model = from_folder(name if platform == "cpu" else SHAPES / name, **values)
        return choose_sizes(
            Settings(model=name, **values), model, whole_model(model), Layout(), platform, 80 * GIB, 20 * GIB
        ).blocks

    assert blocks("fp8") == 2 * blocks("auto")
