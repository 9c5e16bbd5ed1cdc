"""Rotary position frequencies, with the scalings that checkpoints ask for."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from podserve.config.errors import SetupError

Parameters = Mapping[str, Any]

FOR_ANY_TYPE = {"rope_theta", "partial_rotary_factor"}
READ = FOR_ANY_TYPE | {
    "rope_type", "type", "factor", "max_position_embeddings", "original_max_position_embeddings", "low_freq_factor",
    "high_freq_factor", "attention_factor", "attn_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim",
    "truncate",
}  # fmt: skip
# The first matters only to dynamic YaRN. The others share channels among an image's axes, which are all one for text.
HARMLESS = {"finetuned", "mrope_section", "mrope_interleaved"}
NEUTRAL = {"extrapolation_factor": 1, "apply_yarn_scaling": True, "llama_4_scaling_beta": 0}


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]  # radians per position, for each pair of channels
    amplitude: float = 1.0
    reach: int = 0  # the context that the scaling claims, where it claims one
    head_amplitude: float = 1.0  # that latent attention gives to all of a head's channels
    interleaved: bool = False  # A pair is two neighbours, and not one channel from each half.


def _default(frequencies: np.ndarray, _: Parameters) -> Rope:
    return Rope(tuple(frequencies))


def _linear(frequencies: np.ndarray, rope: Parameters) -> Rope:
    return Rope(tuple(frequencies / rope["factor"]))


def _slowed(frequencies: np.ndarray, factor: float, share: np.ndarray) -> tuple[float, ...]:
    """Blend each frequency with its stretched form, of which it takes `share`."""
    share = share.clip(0, 1)
    return tuple(frequencies * (1 - share + share / factor))


def _llama3(frequencies: np.ndarray, rope: Parameters) -> Rope:
    turns = frequencies * rope["original_max_position_embeddings"] / math.tau
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    return Rope(_slowed(frequencies, rope["factor"], (high - turns) / max(high - low, 1e-9)))


def _yarn(frequencies: np.ndarray, rope: Parameters) -> Rope:
    pairs, trained = len(frequencies), rope["original_max_position_embeddings"]
    factor = rope.get("factor", rope["max_position_embeddings"] / trained)

    def pair_that_turns(times: float) -> float:
        return pairs * math.log(trained / (times * math.tau), rope["rope_theta"])

    def amplitude(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    first, last = pair_that_turns(rope.get("beta_fast") or 32), pair_that_turns(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    share = (np.arange(pairs) - first) / (last - first or 0.001)
    weighted = rope.get("mscale") and rope.get("mscale_all_dim")
    default = amplitude(rope["mscale"]) / amplitude(rope["mscale_all_dim"]) if weighted else amplitude(1)
    default *= rope.get("attn_factor", 1)  # YaRN's own name, as in DeepSeek-R1-0528-Qwen3-8B. transformers skips it.
    slowed, everywhere = _slowed(frequencies, factor, share), amplitude(rope.get("mscale_all_dim", 0))
    return Rope(slowed, rope.get("attention_factor", default), int(trained * factor), everywhere)


SCALINGS: dict[str, Callable[[np.ndarray, Parameters], Rope]] = {
    "default": _default,
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
}


def _with_type(block: Parameters | None) -> dict[str, Any]:
    """Without nulls, and with one name for the type."""
    given = {key: value for key, value in (block or {}).items() if value is not None}
    if "type" in given:
        given.setdefault("rope_type", given.pop("type"))
    return given


def merge_rope(parameters: Parameters | None, scaling: Parameters | None) -> dict[str, Any]:
    """Model cards say to add a `rope_scaling` block, also to a config whose theta is in `rope_parameters`."""
    base, added = _with_type(parameters), _with_type(scaling)
    if "rope_type" in added and added["rope_type"] != base.get("rope_type"):
        base = {key: value for key, value in base.items() if key in FOR_ANY_TYPE or key not in READ}
    merged = base | added
    if (kind := merged.get("rope_type", "default")) not in SCALINGS:
        raise SetupError(f"RoPE type {kind!r} is not supported. Supported: {', '.join(SCALINGS)}.")
    for key, value in merged.items():
        if key not in READ | HARMLESS and value != NEUTRAL.get(key):
            raise SetupError(f"config.json has {key} in its rope_parameters or rope_scaling, which is not supported.")
    untyped = [block for block in (base, added) if "rope_type" not in block]
    if kind == "default" and any(block.get("factor", 1) != 1 for block in untyped):
        raise SetupError(f"config.json has a RoPE factor with no rope_type. Give one of {', '.join(SCALINGS)}.")
    return merged


def read_rope(config: Mapping[str, Any], head_dim: int, partial: bool = False) -> Rope:
    """A family that is `partial` rotates only the first channels of a head."""
    longest = config["max_position_embeddings"]
    rope = {
        "rope_theta": config.get("rope_theta", 10000.0),
        "max_position_embeddings": longest,
        "original_max_position_embeddings": config.get("original_max_position_embeddings", longest),
        "partial_rotary_factor": config.get("partial_rotary_factor", 1),
        **merge_rope(config.get("rope_parameters"), config.get("rope_scaling")),
    }
    kind = rope.get("rope_type", "default")
    if rope["partial_rotary_factor"] != 1 and not partial:
        raise SetupError("A partial_rotary_factor other than 1 is not supported for this family.")
    rotated = int(head_dim * rope["partial_rotary_factor"])
    return SCALINGS[kind](float(rope["rope_theta"]) ** -(np.arange(0, rotated, 2) / rotated), rope)
