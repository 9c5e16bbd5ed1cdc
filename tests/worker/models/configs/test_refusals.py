"""What changes a model's function is honoured or refused by name, from the small files alone. Notes do no harm."""

import copy
import dataclasses
import json
import math
import shutil

import pytest
import transformers
from huggingface_hub.errors import StrictDataclassFieldValidationError

from podserve.api.sampling_defaults import SamplingDefaults
from podserve.api.sampling_params import SamplingParams
from podserve.api.tokenizer.chat_template import Tokenizer
from podserve.common.checkpoint.checkpoint import Checkpoint
from podserve.common.checkpoint.model_config import text_config
from podserve.config.errors import SetupError
from podserve.config.settings import Settings
from podserve.worker.loader.abstract_model import build_model
from podserve.worker.models.configs.keys import Use
from podserve.worker.models.configs.reader import key_rules
from podserve.worker.models.registry import model_class
from support import CHECKPOINTS, DATA, FEATURES, VOCAB_SIZE, edit_json
from support.models import config_of, from_config, schemes, structure

YARN = {"factor": 4.0, "original_max_position_embeddings": 64}
# These are read, but in these checkpoints other keys leave them nothing to decide.
OVERRULED = {
    "gemma4-moe": {"use_double_wide_mlp", "vocab_size_per_layer_input"},
    "gemma4-shared": {"num_experts", "top_k_experts", "moe_intermediate_size"},
    "gemma4-unified": {"use_double_wide_mlp"},
    "deepseek-v3": {"num_mtp_layers"},
    "glm4-moe": {"num_mtp_layers", "topk_group"},
    "glm4-moe-lite": {"topk_group"},
    "granite4-dense": {
        *("intermediate_size", "num_experts_per_tok"),
        *("mamba_conv_bias", "mamba_d_conv", "mamba_d_state", "mamba_n_groups"),
    },
    "mistral4": {"intermediate_size", "topk_group"},
    "kimi-k2": {"num_mtp_layers", "topk_group"},
    "kimi-k25": {"num_mtp_layers", "topk_group"},
    "nemotron-h": {"topk_group"},
    "nemotron-latent": {"intermediate_size", "topk_group"},
    "qwen2": {"max_window_layers"},
    "qwen3": {"max_window_layers", "sliding_window", "use_sliding_window"},
    "qwen3-moe": {"sliding_window", "use_sliding_window"},
    "qwen3-next": {"intermediate_size"},
}


@pytest.fixture
def opened(tmp_path):
    """Opens a checkpoint that has no weights."""

    def open_checkpoint(config, files=None, **settings):
        for name, content in {"config.json": config, **(files or {})}.items():
            (tmp_path / name).write_text(json.dumps(content))
        return build_model(Checkpoint(Settings(model=str(tmp_path), **settings)))

    return open_checkpoint


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("qwen2", "dual_chunk_attention_config", {"chunk_size": 64, "local_size": 8}),
        ("qwen3-moe", "sparse_attention_config", {"top": 8}),
        ("qwen3-moe", "shared_expert_intermediate_size", 16),
        ("qwen3", "use_qk_norm", False),
        ("qwen3", "is_causal", False),
        ("qwen3", "per_layer_config", {"0": {"rms_norm_eps": 1}}),
        ("llama", "sliding_window", 16),
        ("llama", "layer_types", ["sliding_attention", "full_attention"]),
        ("llama", "logit_scale", 0.5),
        ("llama", "final_logit_softcapping", 30.0),
        ("llama", "rope_interleaved", True),
        ("llama", "no_rope_layers", [1, 0]),
        ("llama", "layer_norm_eps", 0.1),
        ("llama", "transformers_weights", "other.safetensors"),
        ("llama", "a_gate_that_nobody_has_invented", 3),
        ("mistral", "interleaved_sliding_window", [None, 8]),
        ("mistral", "llama_4_scaling", {"beta": 0.1}),
        ("mistral", "attention_bias", True),
        ("mixtral", "norm_topk_prob", False),
        ("gemma3-text", "attn_logit_softcapping", 50.0),
        ("gpt-oss", "swiglu_alpha", 1.0),
        ("gpt-oss", "swiglu_limit", 0),
        ("deepseek-v3", "index_topk", 2048),
        ("nemotron-h", "sliding_window", 16),
        ("nemotron-h", "attention_bias", True),
    ],
)
def test_a_key_that_would_change_the_function_is_refused_by_name(opened, name, key, value):
    with pytest.raises(SetupError, match=key):
        opened(config_of(name) | {key: value})


@pytest.mark.parametrize("level", [None, "text_config", "vision_config"])
def test_every_level_of_a_multimodal_config_is_checked(opened, level):
    config = config_of("gemma3")
    config.get(level, config)["use_alibi"] = True
    with pytest.raises(SetupError, match="use_alibi"):
        opened(config)


def test_another_image_encoder_is_refused_unless_it_is_left_out(opened):
    config = config_of("gemma3")
    config["vision_config"]["model_type"] = "clip_vision_model"
    with pytest.raises(SetupError, match="clip_vision_model"):
        opened(config)
    assert not opened(config, language_model_only=True).image_encoder


def test_pan_and_scan_is_refused_with_the_small_files(opened):
    with pytest.raises(SetupError, match="do_pan_and_scan"):
        opened(config_of("gemma3"), {"preprocessor_config.json": {"do_pan_and_scan": True}})


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_what_trainers_leave_in_a_config_changes_nothing(name, caplog):
    notes = {
        "_attn_implementation_autoset": True,
        "attn_implementation": "flash_attention_2",
        "cache_implementation": "hybrid",
        "embd_pdrop": 0.1,
        "gradient_checkpointing": True,
        "mask_token_id": 7,
        "max_sequence_length": 2048,
        "router_aux_loss_coef": 0.01,
        "unsloth_fixed": True,
        "use_flash_attention": True,
        "use_mrope": False,
        "dual_chunk_attention_config": None,
        "our_experiment": "run 7",
    }
    config = config_of(name)
    config["architectures"] = [f"FSDP{architecture}" for architecture in config["architectures"]]
    assert structure(config | notes) == structure(config_of(name))
    assert caplog.messages == ["These keys of config.json are unknown, and taken for notes: our_experiment."]


@pytest.mark.parametrize(
    "leftover",
    [
        {"sliding_window": 256},
        {"sliding_window": 16, "use_sliding_window": False, "max_window_layers": 1},
        {"layer_types": ["full_attention"] * 2, "logit_scale": 1.0, "layer_norm_eps": 1e-6},
        {"activation_function": "silu"},
        {"architectures": ["LLaMAForCausalLM"]},
    ],
    ids=str,
)
def test_what_a_conversion_leaves_without_effect_changes_nothing(leftover):
    assert structure(config_of("llama") | leftover) == structure(config_of("llama"))


def other_values(value):
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int | float):
        return [value * 2 + 1, 0]
    if isinstance(value, list):
        return [value[::-1], value[:-1], [0]]
    return [{"rope_type": "other"}] if isinstance(value, dict) else ["other", 3, True, [0], ["other"]]


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_every_key_of_transformers_class_has_an_effect_or_is_declared_to_have_none(name):
    """A release of transformers that adds a key fails this, until somebody has decided about that key."""
    config = dict(text_config(config_of(name)))
    config.pop("text_config", None)
    family = model_class(config["model_type"])
    usual = structure(config)

    def has_effect(key, value):
        try:
            return structure(config | {key: value}) != usual
        except SetupError as error:  # That transformers rejects the value's type says nothing about the key.
            return not isinstance(error.__context__, StrictDataclassFieldValidationError)

    idle = set()
    for field in dataclasses.fields(family.config_class):
        values = other_values(config.get(field.name, field.default))
        is_declared = key_rules(family).get(field.name, Use.IGNORED) == Use.IGNORED
        if not is_declared and not any(has_effect(field.name, value) for value in values):
            idle.add(field.name)
    assert idle == OVERRULED.get(name, set())


@pytest.mark.parametrize(
    ("name", "architecture"),
    [
        ("llama", "LlamaForSequenceClassification"),
        ("llama", "LlamaForCausalLMEagle3"),
        ("llama", "LlavaLlamaForCausalLM"),
        ("llama", "Gemma2ForCausalLM"),
        ("qwen2", "Qwen2ForRewardModel"),
        ("qwen3", "Qwen3ForTokenClassification"),
        ("gemma3", "Gemma3ForSequenceClassification"),
    ],
)
@pytest.mark.parametrize("runner", ["generate", "pooling"])
def test_a_class_that_computes_something_else_is_refused_by_name(opened, name, architecture, runner):
    config = config_of(name) | {"architectures": [architecture]}
    config.get("text_config", {})["architectures"] = None  # as transformers writes it
    with pytest.raises(SetupError, match=architecture):
        opened(config, runner=runner)


def test_a_class_with_no_head_only_embeds(opened):
    config = config_of("llama") | {"architectures": ["LlamaModel"]}
    with pytest.raises(SetupError, match=r"LlamaModel.*--runner pooling"):
        opened(config)
    assert opened(config, runner="pooling").pooling


def test_paligemma_is_not_taken_for_its_text_model(opened):
    config = transformers.PaliGemmaConfig(text_config=config_of("gemma2")).to_dict()
    with pytest.raises(SetupError, match="'paligemma' is not supported"):
        opened(config)


@pytest.mark.parametrize("wrapper", ["llava", "vipllava", "mistral3", "internvl", "idefics2", "got_ocr2"])
def test_a_wrapper_that_leaves_text_alone_is_served_as_its_text_model(wrapper):
    config = transformers.AutoConfig.for_model(wrapper, text_config=config_of("mistral")).to_dict()
    assert structure(config) == structure(config_of("mistral"))


def test_a_checkpoints_own_code_is_refused_unless_it_passes_for_the_usual_class(opened):
    def with_code(name, **keys):
        return config_of("llama") | {"auto_map": {"AutoModelForCausalLM": name}} | keys

    with pytest.raises(SetupError, match=r"auto_map.*own\.LoopedForCausalLM"):
        opened(with_code("own.LoopedForCausalLM"))
    with pytest.raises(SetupError, match=r"auto_map.*turns 3"):
        opened(with_code("own.LlamaForCausalLM", turns=3))
    assert structure(opened(with_code("own.LlamaForCausalLM"))) == structure(config_of("llama"))


@pytest.mark.parametrize(
    ("file", "content", "said"),
    [
        ("hf_quant_config.json", {"quantization": {"quant_algo": "W4A8_AWQ"}}, "modelopt W4A8_AWQ"),
        ("hf_quant_config.json", {"quant_algo": "INT8_SQ"}, "modelopt INT8_SQ"),
        ("quantize_config.json", {"bits": 3}, "gptq of 3 bits"),
        ("quant_config.json", {"w_bit": 4, "version": "GEMV"}, "awq in the layout gemv"),
        ("quantization_config.json", {"quant_method": "exl3"}, "exl3"),
        ("config.json", config_of("llama") | {"quantization": {"bits": 4}}, "quantized with"),
    ],
)
def test_a_quantization_outside_quantization_config_is_refused_unless_no_weights_are_read(opened, file, content, said):
    with pytest.raises(SetupError, match=f"{said}.*{file}"):
        opened(config_of("llama"), {file: content})
    assert structure(opened(config_of("llama"), {file: content}, load_format="dummy")) == structure(config_of("llama"))


def test_modelopts_file_may_repeat_the_config_but_not_contradict_it(opened):
    config = config_of("llama") | {"quantization_config": {"quant_method": "fp8"}}
    assert schemes(opened(config, {"hf_quant_config.json": {"quantization": {"quant_algo": "FP8"}}}))
    with pytest.raises(SetupError, match="NVFP4"):
        opened(config, {"hf_quant_config.json": {"quantization": {"quant_algo": "NVFP4"}}})


def test_modelopts_file_names_a_method_that_the_config_does_not(opened):
    config = config_of("llama") | {"quantization_config": {"config_groups": {}}}
    assert opened(config, {"hf_quant_config.json": {"quantization": {"quant_algo": "FP8"}}}).format.method == "modelopt"


def test_an_unknown_family_is_reported_before_an_unknown_quantization(opened):
    config = config_of("llama") | {"model_type": "novel", "quantization_config": {"quant_method": "quark"}}
    with pytest.raises(SetupError, match="Model type 'novel'"):
        opened(config, {"quant_config.json": {"w_bit": 4}})


def test_fp8_may_name_its_format_as_torch_does(opened):
    config = config_of("quantized/deepseek-fp8")
    usual = opened(config)
    config["quantization_config"]["fmt"] = "float8_e4m3fn"
    assert schemes(usual) and structure(opened(config)) == structure(usual)
    config["quantization_config"]["fmt"] = "float8_e4m3fnuz"
    with pytest.raises(SetupError, match="float8_e4m3fnuz"):
        opened(config)


def test_an_adapter_in_a_models_folder_is_refused_unless_it_is_served(opened, tmp_path):
    shutil.copytree(FEATURES / "adapters" / "all", tmp_path, dirs_exist_ok=True)
    with pytest.raises(SetupError, match=r"is an adapter\. Serve deep with --lora-modules"):
        Checkpoint(Settings(model=str(tmp_path)))
    with pytest.raises(SetupError, match=r"adapter_config\.json.*--lora-modules"):
        opened(config_of("deep"))
    assert Checkpoint(Checkpoint(Settings(model=str(tmp_path), lora_modules=f"mine={tmp_path}")).pinned).adapters
    (tmp_path / "adapter_model.safetensors").unlink()
    assert structure(opened(config_of("deep"))) == structure(config_of("deep"))


@pytest.mark.parametrize("type_key", ["rope_type", "type"])
@pytest.mark.parametrize("name", ["qwen3", "llama-linear", "gemma3"])
def test_a_rope_scaling_block_added_to_rope_parameters_keeps_theta(name, type_key):
    added, rewritten = config_of(name), config_of(name)
    added.get("text_config", added)["rope_scaling"] = YARN | {type_key: "yarn"}
    parameters = rewritten.get("text_config", rewritten)["rope_parameters"]
    parameters.get("full_attention", parameters).update(YARN, rope_type="yarn")
    if name == "qwen3":  # Its theta is the default, which would hide a loss.
        added["rope_parameters"]["rope_theta"] = parameters["rope_theta"] = 1e6
    saved = transformers.AutoConfig.for_model(**copy.deepcopy(rewritten)).to_dict()
    assert structure(added) == structure(saved) != structure(config_of(name))


def test_a_rope_scaling_block_with_no_type_keeps_the_type():
    config, rewritten = config_of("llama"), config_of("llama")
    rewritten["rope_parameters"]["factor"] = 16.0
    assert structure(config | {"rope_scaling": {"factor": 16.0}}) == structure(rewritten) != structure(config)


def test_yarns_attn_factor_scales_its_amplitude():
    """DeepSeek-R1-0528-Qwen3-8B gives the factor that cancels YaRN's own, which is 1 + ln(factor) / 10."""
    scaling = YARN | {"rope_type": "yarn", "attn_factor": 1 / (1 + math.log(4) / 10)}
    layer = from_config(config_of("qwen3") | {"rope_scaling": scaling}).network.model.layers[0]
    assert layer.self_attn.rotary_emb.rope.attention_factor == pytest.approx(1)


@pytest.mark.parametrize(
    ("name", "change", "said"),
    [
        ("qwen3", {"rope_scaling": {"factor": 4.0}}, "no rope_type"),
        ("qwen3", {"rope_scaling": YARN | {"type": "yarn", "llama_4_scaling_beta": 0.1}}, "llama_4_scaling_beta"),
        ("qwen3", {"rope_scaling": YARN | {"type": "yarn", "apply_yarn_scaling": False}}, "apply_yarn_scaling"),
        ("qwen3", {"rope_parameters": {"full_attention": {"rope_theta": 1e6}}}, "full_attention"),
        ("gemma3-text", {"rope_parameters": {"rope_theta": 5.0}}, "rope_parameters"),
    ],
)
def test_a_rope_setting_that_would_be_dropped_is_refused(name, change, said):
    with pytest.raises(SetupError, match=said):
        structure(config_of(name) | change)


@pytest.mark.parametrize("key", ["time_step_limit", "mamba_dt_limit"])
@pytest.mark.parametrize("infinity", [math.inf, 1e308, {"__float__": "Infinity"}], ids=str)
def test_time_step_limit_is_read_however_infinity_is_written(key, infinity):
    layer = from_config(config_of("nemotron-h") | {key: [0.25, infinity]}).network.model.layers[0]
    assert layer.mixer.time_step_limit == (0.25, math.inf)


@pytest.mark.parametrize(("name", "key"), [("nemotron-h", "conv_kernel"), ("qwen3-next", "linear_conv_kernel_dim")])
def test_a_convolution_without_a_history_is_refused(name, key):
    with pytest.raises(SetupError, match="convolution kernel of 1"):
        from_config(config_of(name) | {key: 1})


def test_nemotrons_attention_head_dim_is_its_head_dim():
    config = config_of("nemotron-h")
    assert structure(config | {"head_dim": None, "attention_head_dim": 16}) == structure(config)


@pytest.mark.parametrize(
    "asked",
    [{"no_repeat_ngram_size": 3}, {"typical_p": 0.9}, {"stop_strings": ["."]}, {"bad_words_ids": [[7, 8]]}],
    ids=str,
)
def test_a_generation_config_that_cannot_be_applied_is_refused_unless_it_is_not_used(opened, asked):
    with pytest.raises(SetupError, match=f"{next(iter(asked))}.*--generation-config"):
        opened(config_of("llama"), {"generation_config.json": asked})
    assert structure(opened(config_of("llama"), generation_config="vllm")) == structure(config_of("llama"))


def test_tokens_that_the_generation_config_bans_are_banned_unless_a_request_biases_them(opened, tmp_path):
    shutil.copytree(DATA / "tokenizer", tmp_path, dirs_exist_ok=True)
    neutral = transformers.GenerationConfig._get_default_generation_params()
    opened(config_of("llama"), {"generation_config.json": neutral})
    edit_json(tmp_path / "generation_config.json", suppress_tokens=[7, 8], bad_words_ids=[[9]])
    checkpoint = Checkpoint(Settings(model=str(tmp_path)))
    defaults = SamplingDefaults(checkpoint.pinned, checkpoint, Tokenizer(tmp_path, VOCAB_SIZE))
    assert dict(defaults.resolve(SamplingParams(logit_bias={8: 1})).logit_bias) == {7: -100, 8: 1, 9: -100}
