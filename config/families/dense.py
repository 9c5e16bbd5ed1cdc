"""Llama, Mistral and Qwen."""

from typing import Any

from podserve.config.families.common import WINDOW_KEYS, Config, attention, mlp, model, refuse_windows, windows
from podserve.config.families.keys import DECODER
from podserve.config.model import LayerSpec, ModelSpec

LLAMA_KEYS = DECODER.plus(read=f"hidden_act attention_bias mlp_bias {WINDOW_KEYS}")
MISTRAL_KEYS = DECODER.plus(read="hidden_act layer_types sliding_window", harmless="use_sliding_window")
QWEN2_KEYS = DECODER.plus(
    read=f"hidden_act max_window_layers {WINDOW_KEYS}",
    harmless="attention_bias",  # Its queries, keys and values have a bias in any case.
    fixed={"qkv_bias": True},
)
QWEN3_KEYS = DECODER.plus(
    read=f"hidden_act attention_bias max_window_layers {WINDOW_KEYS}", fixed={"use_qk_norm": True}
)

# A text_config leaves out what equals these.
NESTED_LLAMA = {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32, "num_attention_heads": 32}


def _dense(config: Config, sizes: list[int | None], mlp_bias: bool = False, **features: Any) -> ModelSpec:
    each = mlp(config, bias=mlp_bias)
    return model(config, "llama", (LayerSpec(attention(config, window, **features), each) for window in sizes))


def _qwen_windows(config: Config) -> list[int | None]:
    window = config.get("sliding_window", 4096) if config.get("use_sliding_window") else None
    first = 0 if config.get("layer_types") else config.get("max_window_layers", 28)
    sizes = windows({**config, "sliding_window": window})
    return [size if index >= first else None for index, size in enumerate(sizes)]


def llama(config: Config) -> ModelSpec:
    config = {"max_position_embeddings": 2048, **(NESTED_LLAMA if "outer_type" in config else {}), **config}
    refuse_windows(config)
    return _dense(config, [None] * config["num_hidden_layers"], config.get("mlp_bias", False))


def mistral(config: Config) -> ModelSpec:
    config = {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096, **config}
    return _dense({**config, "attention_bias": False}, windows(config))


def qwen2(config: Config) -> ModelSpec:
    config = {"max_position_embeddings": 32768, **config}
    return _dense(config, _qwen_windows(config), qkv_bias=True, output_bias=False)


def qwen3(config: Config) -> ModelSpec:
    config = {"max_position_embeddings": 32768, "head_dim": 128, **config}
    return _dense(config, _qwen_windows(config), qk_norm=True)
