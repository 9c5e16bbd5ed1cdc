"""Reads each family's `config.json` into a ModelSpec. Absent keys mean what they mean to transformers."""

from collections.abc import Callable, Mapping
from typing import Any

from .errors import SetupError
from .model import AttentionSpec, LayerSpec, MlpSpec, ModelSpec
from .rope import read_rope

Config = Mapping[str, Any]


def _llama_like(config: Config, windows: list[int | None], mlp_bias: bool = False, **features: Any) -> ModelSpec:
    if (activation := config.get("hidden_act", "silu")) not in ("silu", "swish"):
        raise SetupError(f"hidden_act {activation!r} is not supported; only silu is.")
    heads = config["num_attention_heads"]
    kv_heads = config.get("num_key_value_heads") or heads
    if heads % kv_heads:
        raise SetupError(f"config.json has {heads} attention heads, which {kv_heads} KV heads do not divide.")
    head_dim = config.get("head_dim") or config["hidden_size"] // heads
    rope = read_rope(config, head_dim)
    mlp = MlpSpec(config["intermediate_size"], mlp_bias)
    return ModelSpec(
        model_type=config["model_type"],
        architecture="llama",
        vocab_size=config["vocab_size"],
        embed=config["hidden_size"],
        norm_epsilon=config.get("rms_norm_eps", 1e-6),
        tied_embeddings=config.get("tie_word_embeddings", False),
        max_positions=max(config["max_position_embeddings"], rope.reach),
        layers=tuple(
            LayerSpec(AttentionSpec(heads, kv_heads, head_dim, rope, window, **features), mlp) for window in windows
        ),
    )


def _windows(config: Config, window: int | None, first_windowed: int = 0) -> list[int | None]:
    if kinds := config.get("layer_types"):
        return [window if kind == "sliding_attention" else None for kind in kinds]
    return [window if index >= first_windowed else None for index in range(config["num_hidden_layers"])]


def _qwen_windows(config: Config) -> list[int | None]:
    window = config.get("sliding_window", 4096) if config.get("use_sliding_window") else None
    return _windows(config, window, config.get("max_window_layers", 28))


def _llama(config: Config) -> ModelSpec:
    config = {"max_position_embeddings": 2048, **config}
    bias = config.get("attention_bias", False)
    return _llama_like(config, _windows(config, None), config.get("mlp_bias", False), qkv_bias=bias, output_bias=bias)


def _mistral(config: Config) -> ModelSpec:
    config = {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096, **config}
    return _llama_like(config, _windows(config, config["sliding_window"]))


def _qwen2(config: Config) -> ModelSpec:
    return _llama_like({"max_position_embeddings": 32768, **config}, _qwen_windows(config), qkv_bias=True)


def _qwen3(config: Config) -> ModelSpec:
    config = {"max_position_embeddings": 32768, "head_dim": 128, **config}
    bias = config.get("attention_bias", False)
    return _llama_like(config, _qwen_windows(config), qkv_bias=bias, output_bias=bias, qk_norm=True)


FAMILIES: dict[str, Callable[[Config], ModelSpec]] = {
    "llama": _llama,
    "mistral": _mistral,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
}


def text_config(config: Config) -> Config:
    return {**config, **(config.get("text_config") or {})}


def describe(config: Config) -> ModelSpec:
    config = text_config(config)
    if (family := config.get("model_type")) not in FAMILIES:
        raise SetupError(f"Model type {family!r} is not supported. Supported: {', '.join(FAMILIES)}.")
    if quantization := config.get("quantization_config"):
        method = quantization.get("quant_method", "an unnamed method")
        raise SetupError(f"This checkpoint is quantized with {method}, which is not supported. Use its original.")
    try:
        return FAMILIES[family](config)
    except KeyError as error:
        raise SetupError(f"config.json lacks {error}, which a {family} model needs.") from None
