"""The families with ordinary attention and a mixture of experts."""

from dataclasses import replace
from typing import Any

from podserve.config.families.common import (
    WINDOW_KEYS,
    Config,
    attention,
    experts,
    layer_types,
    mlp,
    model,
    refuse_windows,
    windows,
)
from podserve.config.families.keys import DECODER
from podserve.config.mixers import AttentionSpec
from podserve.config.mlps import ExpertsSpec, MlpSpec, Routing
from podserve.config.model import LayerSpec, ModelSpec

EXPERTS_KEYS = DECODER.plus(read="num_local_experts num_experts_per_tok", copies={"num_experts": "num_local_experts"})
MIXTRAL_KEYS = EXPERTS_KEYS.plus(read="hidden_act sliding_window layer_types", fixed={"norm_topk_prob": True})
GRANITE_KEYS = EXPERTS_KEYS.plus(
    read=f"""
        hidden_act attention_bias attention_multiplier embedding_multiplier residual_multiplier logits_scaling
        {WINDOW_KEYS}
    """
)
QWEN_EXPERTS_KEYS = EXPERTS_KEYS.plus(
    read="attention_bias num_experts moe_intermediate_size norm_topk_prob decoder_sparse_step mlp_only_layers",
    fixed={"use_qk_norm": True},
)
QWEN3_MOE_KEYS = QWEN_EXPERTS_KEYS.plus(read=f"hidden_act {WINDOW_KEYS}")
LLAMA4_KEYS = EXPERTS_KEYS.plus(
    read="""
        hidden_act attention_bias attention_chunk_size layer_types no_rope_layers no_rope_layer_interval use_qk_norm
        attn_temperature_tuning attn_scale floor_scale intermediate_size_mlp interleave_moe_layer_step moe_layers
    """,
    fixed={"nope_layer_interval": 4},
)
GPT_OSS_KEYS = EXPERTS_KEYS.plus(
    read="attention_bias layer_types sliding_window",
    harmless="hidden_act experts_per_token initial_context_length",  # for its makers' code, beside transformers' keys
    fixed={"swiglu_limit": 7.0, "swiglu_alpha": 1.702},
)

LONG = {"max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "num_key_value_heads": 8}


def _softmax_experts(config: Config) -> ExpertsSpec:
    return experts(config["num_local_experts"], mlp(config), Routing(config["num_experts_per_tok"]))


def mixtral(config: Config) -> ModelSpec:
    config = {**LONG, "rope_theta": 1e6, "sliding_window": None, **config, "attention_bias": False}
    layers = (LayerSpec(attention(config, window), _softmax_experts(config)) for window in windows(config))
    return model(config, "mixtral", layers)


def granitemoe(config: Config) -> ModelSpec:
    config = {"max_position_embeddings": 2048, **config}
    refuse_windows(config)
    layer = LayerSpec(attention(config, scale=config.get("attention_multiplier", 1.0)), _softmax_experts(config))
    return model(
        config,
        "granite",
        [layer] * config["num_hidden_layers"],
        embedding_scale=config.get("embedding_multiplier", 1.0),
        residual_scale=config.get("residual_multiplier", 1.0),
        logit_scale=1 / config.get("logits_scaling", 1.0),
    )


def qwen_mlp(config: Config, index: int, **shared: Any) -> MlpSpec | ExpertsSpec:
    count = config["num_local_experts" if "num_local_experts" in config else "num_experts"]
    if (
        not count
        or index in (config.get("mlp_only_layers") or ())
        or (index + 1) % config.get("decoder_sparse_step", 1)
    ):
        return mlp(config)
    routing = Routing(config["num_experts_per_tok"], normalized=config["norm_topk_prob"])
    return experts(count, mlp(config, "moe_intermediate_size"), routing, **shared)


def qwen3_moe(config: Config) -> ModelSpec:
    config = {"max_position_embeddings": 32768, "num_key_value_heads": 4, "norm_topk_prob": False, **config}
    window = config.get("sliding_window", 4096) if config.get("use_sliding_window") else None
    mixers = [attention(config, size, qk_norm=True) for size in windows({**config, "sliding_window": window})]
    return model(config, "llama", (LayerSpec(mixer, qwen_mlp(config, index)) for index, mixer in enumerate(mixers)))


def _llama4_attention(config: Config, rotated: bool, chunked: bool) -> AttentionSpec:
    window = config.get("attention_chunk_size", 8192) if chunked else None
    mixer = attention(config, window, chunked=bool(window))
    if rotated and mixer.rope:
        return replace(mixer, rope=replace(mixer.rope, interleaved=True), qk_unit_norm=config.get("use_qk_norm", True))
    sharpening = config.get("floor_scale", 8192), config.get("attn_scale", 0.1)
    return replace(mixer, rope=None, sharpening=sharpening if config.get("attn_temperature_tuning", True) else None)


def _llama4_experts(config: Config) -> ExpertsSpec:
    routing = Routing(config["num_experts_per_tok"], "sigmoid", normalized=False, weighs_inputs=True)
    return experts(config["num_local_experts"], mlp(config), routing, shared=mlp(config))


def llama4(config: Config) -> ModelSpec:
    config = {**LONG, "head_dim": 128, "rope_theta": 5e5, **config}
    numbers, step = range(config["num_hidden_layers"]), config.get("interleave_moe_layer_step", 1)
    period = config.get("no_rope_layer_interval", 4)
    rotated = config.get("no_rope_layers") or [(index + 1) % period for index in numbers]  # 1 does mean rotated.
    chunked = [kind != "full_attention" for kind in layer_types(config, "chunked_attention")]
    chunked = chunked if config.get("layer_types") else rotated
    if (sparse := config.get("moe_layers")) is None:
        sparse = numbers[step - 1 :: step] if step else ()
    layers = (
        LayerSpec(
            _llama4_attention(config, bool(rotated[index]), bool(chunked[index])),
            _llama4_experts(config) if index in sparse else mlp(config, "intermediate_size_mlp"),
        )
        for index in numbers
    )
    return model(config, "llama4", layers)


def gpt_oss(config: Config) -> ModelSpec:
    config = {**LONG, "head_dim": 64, "rope_theta": 1.5e5, "sliding_window": 128, "attention_bias": True, **config}
    if not (config.get("rope_scaling") or config.get("rope_parameters")):
        yarn = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}
        config = {**config, "rope_scaling": yarn}
    expert = MlpSpec(config["intermediate_size"], bias=True, activation="clamped_swiglu")
    mixture = experts(config["num_local_experts"], expert, Routing(config.get("num_experts_per_tok", 4), bias=True))
    layers = (LayerSpec(attention(config, window, sinks=True), mixture) for window in windows(config, period=2))
    return model(config, "gpt_oss", layers)
