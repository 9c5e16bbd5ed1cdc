"""Which layers attend to a window, as most families say it."""

from transformers import PreTrainedConfig

from podserve.config.errors import SetupError
from podserve.worker.models.configs.keys import honoured_keys, unsupported_key

WINDOW_KEYS = honoured_keys("layer_types sliding_window use_sliding_window")


def is_layer_type(config: PreTrainedConfig, index: int, layer_type: str) -> bool:
    """Whether a layer is of this type, in a family whose other layers have full attention."""
    if config.layer_types[index] not in (layer_type, "full_attention"):
        raise SetupError(f"layer_types in config.json must name {layer_type} or full_attention for each layer.")
    return config.layer_types[index] == layer_type


def sliding_window(config: PreTrainedConfig, index: int) -> int | None:
    """Without `layer_types`, every layer has the window."""
    if getattr(config, "layer_types", None) and not is_layer_type(config, index, "sliding_attention"):
        return None
    return config.sliding_window


def refuse_windows(config: PreTrainedConfig) -> None:
    """Check a family that has no windows. A conversion may leave one behind that is off, or too wide to matter."""
    layer_types = getattr(config, "layer_types", None) or []
    if set(layer_types) - {"full_attention"}:
        raise unsupported_key("layer_types", layer_types)
    window = getattr(config, "sliding_window", None)
    if window and getattr(config, "use_sliding_window", True) and window < config.max_position_embeddings:
        raise unsupported_key("sliding_window", window)
