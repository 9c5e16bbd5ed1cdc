"""`config.json` in its many spellings."""

import copy
import json

import pytest
import transformers

from podserve.common.checkpoint.model_config import text_config
from podserve.config.errors import SetupError
from support import CHECKPOINTS
from support.models import config_of, from_config, from_folder, structure


def without(config, *keys):
    return {key: value for key, value in config.items() if key not in keys}


def with_rope_scaling(config, type_key):
    rope = dict(config["rope_parameters"])
    theta, kind = rope.pop("rope_theta"), rope.pop("rope_type")
    scaling = None if kind == "default" else rope | {type_key: kind}
    return without(config, "rope_parameters") | {"rope_theta": theta, "rope_scaling": scaling}


SPELLINGS = {
    "rope_scaling": lambda config: with_rope_scaling(config, "rope_type"),
    "rope_scaling with type": lambda config: with_rope_scaling(config, "type"),
    "torch_dtype": lambda config: without(config, "dtype") | {"torch_dtype": "float16"},
    "no dtype": lambda config: without(config, "dtype"),
    "no layer_types": lambda config: without(config, "layer_types"),
    "explicit head_dim": lambda config: {"head_dim": 8} | config,
    "text_config": lambda config: {"model_type": "llava", "hidden_size": 1, "text_config": config},
}


@pytest.mark.parametrize("name", ["llama", "llama-linear", "llama-yarn", "mistral", "qwen2", "qwen3"])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_each_spelling_is_the_same_model(name, spelling):
    assert structure(SPELLINGS[spelling](config_of(name))) == structure(config_of(name))


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3"])
@pytest.mark.parametrize("extra", [{}, {"use_sliding_window": True}, {"sliding_window": None}], ids=str)
def test_absent_keys_mean_what_they_mean_to_transformers(family, extra):
    sizes = {
        "vocab_size": 9,
        "hidden_size": 64,
        "intermediate_size": 8,
        "num_attention_heads": 32,
        "num_hidden_layers": 30,
    }
    filled = transformers.AutoConfig.for_model(family, **copy.deepcopy(sizes | extra)).to_dict()
    assert structure({"model_type": family, **sizes, **extra}) == structure(filled)


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_config_is_the_same_model_as_transformers_would_save_it(name):
    config = config_of(name) | ({"model_type": "deepseek_v3"} if name == "kimi-k2" else {})
    assert structure(transformers.AutoConfig.for_model(**copy.deepcopy(config)).to_dict()) == structure(config)


NO_LAYERS = dict.fromkeys(("hybrid_override_pattern", "layers_block_type", "layer_types"))


@pytest.mark.parametrize(
    ("name", "change", "said"),
    [
        ("mixtral", {"num_experts_per_tok": 5}, "5 experts, and 4 to choose from"),
        ("deepseek-v3", {"n_group": 3}, "16 experts, which 3 groups do not divide"),
        ("deepseek-v3", {"scoring_func": "softmax"}, "scoring_func 'softmax'"),
        ("deepseek-v2", {"topk_method": "noaux_tc"}, "topk_method 'noaux_tc'"),
        ("glm4-moe-lite", {"mlp_layer_types": ["dense", "hash"]}, "mlp_layer_types"),
        ("granite4-dense", {"position_embedding_type": "alibi"}, "position_embedding_type 'alibi'"),
        ("olmo3", {"sliding_window": -1}, "sliding_window -1, which cannot be negative"),
        ("minimax-m2", {"attn_type_list": [1, 0]}, "attn_type_list"),
        ("minimax-m2", {"qk_norm_type": "per_head"}, "qk_norm_type"),
        ("nemotron-h", {"hybrid_override_pattern": "MX"}, "a layer of type 'X'"),
        ("nemotron-h", NO_LAYERS, "lacks 'hybrid_override_pattern'"),
        ("stablelm", {"norm_eps": 0.5}, "it is layer_norm_eps that counts"),
        ("gemma2", {"layer_types": ["full_attention"]}, "must be equal to the number of `layer_types`"),
        ("gemma3-text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("deepseek-v3", {"first_k_dense_replace": None}, "a value that a deepseek_v3 model cannot have"),
    ],
)
def test_a_variant_of_a_family_that_cannot_be_served_is_refused_by_name(name, change, said):
    with pytest.raises(SetupError, match=said):
        structure(config_of(name) | change)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"rope_parameters": {"rope_type": "axial"}}, "RoPE type 'axial' is not supported"),
        ({"rope_parameters": {"rope_type": "llama3", "factor": 8}}, "lacks 'low_freq_factor'"),
        ({"model_type": "gpt2"}, "Supported: llama, mistral, qwen2, qwen3"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"num_key_value_heads": 3}, "do not divide"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(change, said):
    with pytest.raises(SetupError, match=said):
        structure(config_of("llama") | change)


@pytest.mark.parametrize("method", ["bitsandbytes", "fbgemm_fp8", "quark"])
def test_a_quantized_checkpoint_is_refused_by_name_unless_its_weights_are_not_read(method, tmp_path):
    (tmp_path / "config.json").write_text(
        json.dumps(config_of("llama") | {"quantization_config": {"quant_method": method}})
    )
    with pytest.raises(SetupError, match=f"quantized with {method}"):
        from_folder(tmp_path)
    assert structure(from_folder(tmp_path, load_format="dummy")) == structure(config_of("llama"))


def test_a_multimodal_config_has_the_end_tokens_of_both_its_levels():
    assert set(text_config({"eos_token_id": [1, 106], "text_config": {"eos_token_id": 2}})["eos_token_id"]) == {
        1,
        2,
        106,
    }


@pytest.mark.parametrize("change", [{"moe_layers": []}, {"moe_layers": None, "interleave_moe_layer_step": 0}])
def test_a_llama4_may_have_no_experts(change):
    assert not from_config(config_of("llama4")["text_config"] | change | {"num_local_experts": 0}).has_experts


def test_a_nested_llama_has_the_defaults_of_transformers():
    truth = transformers.LlamaConfig()
    nested = {"model_type": "smolvlm", "text_config": {"model_type": "llama"}}
    assert structure(nested) == structure(truth.to_dict())


def test_numbers_and_nulls_that_older_releases_wrote_are_taken():
    loose = {"attn_temperature_tuning": 4, "attn_scale": 1, "use_qk_norm": None}
    strict = {"attn_temperature_tuning": True, "attn_scale": 1.0, "use_qk_norm": True}
    config = config_of("llama4")["text_config"]
    assert structure(config | loose) == structure(config | strict)


def test_mimo_is_qwen2_beside_layers_that_predict_further_tokens():
    own = {"model_type": "mimo", "architectures": ["MiMoForCausalLM"], "num_nextn_predict_layers": 1}
    code = {"auto_map": {"AutoModelForCausalLM": "modeling_mimo.MiMoForCausalLM"}}
    model = from_config(config_of("qwen2") | own | code | {"attention_bias": True, "use_mrope": False})
    assert structure(model) == structure(config_of("qwen2"))
    assert not model.unknown_tensors(["model.mtp_layers.0.input_proj.weight"])


def test_a_greedy_deepseek_v2_chooses_among_all_groups():
    config = config_of("deepseek-v2")
    assert structure(config | {"topk_method": "greedy"}) == structure(config | {"n_group": 1}) != structure(config)


def test_gemma4s_second_embedding_must_have_every_token():
    config = config_of("gemma4-shared")
    config["text_config"]["vocab_size"] += 1
    with pytest.raises(SetupError, match="vocab_size_per_layer_input must be at least vocab_size"):
        structure(config)
