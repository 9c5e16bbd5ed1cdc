"""A `config.json` as one flat mapping, whether or not it wraps a text model."""

from collections.abc import Mapping
from typing import Any

from podserve.config.errors import SetupError


def text_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """The text model's keys win, but the outer level names the class, and an end token of either ends a completion.

    The outer `model_type` becomes `outer_type`.
    """
    inner = config.get("text_config") or {}
    if not isinstance(inner, Mapping):
        raise SetupError("text_config in config.json must be an object.")
    flat = dict(config)
    if inner:
        flat = {"outer_type": config.get("model_type"), **config, **inner}
        flat["architectures"], flat["auto_map"] = config.get("architectures"), config.get("auto_map")
        flat["eos_token_id"] = [*_as_list(config.get("eos_token_id")), *_as_list(inner.get("eos_token_id"))]
    for key in ("quantization_config", "compression_config"):
        if quantization := inner.get(key) or config.get(key):
            return flat | {"quantization_config": quantization}
    return flat


def config_value(config: Mapping[str, Any], key: str) -> Any:
    """A nested config leaves out what equals the default of transformers' class."""
    if config.get(key) is not None:
        return config[key]
    from transformers import CONFIG_MAPPING  # It is slow to import, and seldom needed.

    if config.get("model_type") not in CONFIG_MAPPING:
        raise SetupError(f"config.json lacks {key}.")
    return getattr(CONFIG_MAPPING[config["model_type"]]().get_text_config(), key)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
