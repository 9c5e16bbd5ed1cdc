"""The RoPE settings of a `config.json`, which has several ways to spell them."""

from collections.abc import Mapping
from typing import Any

from podserve.config.errors import SetupError
from podserve.worker.layers.rotary import SCALINGS

Parameters = Mapping[str, Any]

FOR_ANY_TYPE = {"rope_theta", "partial_rotary_factor"}
HONOURED = FOR_ANY_TYPE | {
    "rope_type", "type", "factor", "max_position_embeddings", "original_max_position_embeddings", "low_freq_factor",
    "high_freq_factor", "attention_factor", "attn_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim",
    "truncate", "short_factor", "long_factor",
}  # fmt: skip
# The first matters only to dynamic YaRN. The others share channels among an image's axes, which are all one for text.
HARMLESS = {"finetuned", "mrope_section", "mrope_interleaved"}
NEUTRAL = {"extrapolation_factor": 1, "apply_yarn_scaling": True}
FOR_SOME_FAMILIES = {"llama_4_scaling_beta"}  # whatever the type. `RotaryEmbedding` refuses it for the others.


def rope_parameters(defaults: Parameters, parameters: Parameters | None, scaling: Parameters | None) -> dict[str, Any]:
    """A config's `rope_parameters` and `rope_scaling` as one block, over what its class makes when given neither.

    Model cards say to add a `rope_scaling` block, also to a config whose theta is in `rope_parameters`. transformers
    would then drop that theta.
    """
    if "full_attention" in defaults:  # Each type of layer has a block of its own.
        parameters = parameters or {}
        if parameters.keys() - defaults.keys():
            raise SetupError(f"In config.json, this model's rope_parameters must go under {' or '.join(defaults)}.")
        scalings = {"full_attention": scaling}
        return {kind: rope_parameters(defaults[kind], parameters.get(kind), scalings.get(kind)) for kind in defaults}
    given = _merge(_tidy(parameters), _tidy(scaling))
    if not given:
        return dict(defaults)
    return {"rope_type": "default"} | {key: defaults[key] for key in FOR_ANY_TYPE & defaults.keys()} | given


def _tidy(block: Parameters | None) -> dict[str, Any]:
    """Without nulls, and with one name for the type."""
    tidy = {key: value for key, value in (block or {}).items() if value is not None}
    if "type" in tidy:
        tidy.setdefault("rope_type", tidy.pop("type"))
    return tidy


def _merge(base: dict[str, Any], added: dict[str, Any]) -> dict[str, Any]:
    if "rope_type" in added and added["rope_type"] != base.get("rope_type"):
        base = {key: value for key, value in base.items() if key in FOR_ANY_TYPE or key not in HONOURED}
    merged = base | added
    rope_type = merged.get("rope_type", "default")
    if rope_type not in SCALINGS:
        raise SetupError(f"RoPE type {rope_type!r} is not supported. Supported: {', '.join(SCALINGS)}.")
    for key, value in merged.items():
        if key not in HONOURED | HARMLESS | FOR_SOME_FAMILIES and value != NEUTRAL.get(key):
            raise SetupError(f"config.json has {key} in its rope_parameters or rope_scaling, which is not supported.")
    for block in (base, added):
        if rope_type == "default" and "rope_type" not in block and block.get("factor", 1) != 1:
            raise SetupError(f"config.json has a RoPE factor with no rope_type. Give one of {', '.join(SCALINGS)}.")
    return merged
