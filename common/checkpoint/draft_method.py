"""Tells from its `config.json` what kind of drafts a checkpoint makes."""

from collections.abc import Mapping
from typing import Any

from podserve.config.errors import SetupError
from podserve.config.options import Speculation

ASSISTANTS = ("gemma4_assistant", "gemma4_unified_assistant")


def is_assistant(config: Mapping[str, Any]) -> bool:
    return config.get("outer_type") in ASSISTANTS


def draft_method(speculation: Speculation, config: Mapping[str, Any]) -> str:
    """`config` is that of `speculation.model`."""
    found, given = _kind_of_head(config), speculation.method
    if found not in (None, "eagle3", "mtp"):
        raise SetupError(f"{speculation.model} is a head of the kind {found}, which is not supported. Use EAGLE-3's.")
    if found and given not in (None, found):
        raise SetupError(f'{speculation.model} is a head for "method": "{found}". Give that, or no method.')
    return given or found or "draft_model"


def _kind_of_head(config: Mapping[str, Any]) -> str | None:
    if is_assistant(config):
        return "mtp"
    if kind := config.get("speculators_model_type"):
        return str(kind)
    # The EAGLE repository's heads call themselves LlamaForCausalLM.
    if "draft_vocab_size" in config or "eagle3" in str(config.get("architectures")).lower():
        return "eagle3"
    return None
