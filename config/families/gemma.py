"""Gemma 2 and Gemma 3."""

from typing import Any

from podserve.config.errors import SetupError
from podserve.config.families.common import Config, attention, mlp, model, windows
from podserve.config.families.keys import DECODER
from podserve.config.mixers import AttentionSpec
from podserve.config.model import LayerSpec, ModelSpec
from podserve.config.rope import merge_rope

GEMMA_KEYS = DECODER.plus(
    read="hidden_activation attention_bias query_pre_attn_scalar layer_types sliding_window final_logit_softcapping",
    harmless="hidden_act sliding_window_size",  # earlier names, which were published beside the ones that count
)
GEMMA2_KEYS = GEMMA_KEYS.plus(read="attn_logit_softcapping", fixed={"sliding_window_pattern": 2})
GEMMA3_KEYS = GEMMA_KEYS.plus(read="rope_local_base_freq sliding_window_pattern")

# The multimodal checkpoints leave out of their text_config whatever equals these.
DEFAULTS = {
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}


def _attention(config: Config, window: int | None, **features: Any) -> AttentionSpec:
    return attention(config, window, scale=config["query_pre_attn_scalar"] ** -0.5, **features)


def _model(config: Config, mixers: list[AttentionSpec]) -> ModelSpec:
    config = {**config, "hidden_activation": config["hidden_activation"] or DEFAULTS["hidden_activation"]}
    layers = (LayerSpec(mixer, mlp(config, key="hidden_activation"), norms=4) for mixer in mixers)
    scale, cap = config["hidden_size"] ** 0.5, config.get("final_logit_softcapping")
    return model(config, "gemma", layers, norm_offset=1, embedding_scale=scale, logit_cap=cap)


def gemma2(config: Config) -> ModelSpec:
    caps = {"final_logit_softcapping": 30.0, "attn_logit_softcapping": 50.0}
    config = {**DEFAULTS, **caps, "vocab_size": 256000, "max_position_embeddings": 8192, **config}
    cap = config["attn_logit_softcapping"]
    return _model(config, [_attention(config, window, soft_cap=cap) for window in windows(config, period=2)])


def gemma3(config: Config) -> ModelSpec:
    config = {**DEFAULTS, "vocab_size": 262208, "max_position_embeddings": 131072, "rope_theta": 1e6, **config}
    ropes = config.get("rope_parameters") or {}
    if ropes.keys() - {"full_attention", "sliding_attention"}:
        raise SetupError("In config.json, Gemma 3's rope_parameters must go under full_attention or sliding_attention.")
    far = {**config, "rope_scaling": merge_rope(ropes.get("full_attention"), config.get("rope_scaling"))}
    near = {**config, "rope_scaling": ropes.get("sliding_attention")}
    near["rope_theta"] = config.get("rope_local_base_freq", 1e4)
    far["rope_parameters"] = near["rope_parameters"] = None
    sizes = windows(config, period=config.get("sliding_window_pattern", 6))
    return _model(config, [_attention(near if window else far, window, qk_norm=True) for window in sizes])
