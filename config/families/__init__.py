"""Reads each family's `config.json` into a ModelSpec. Absent keys mean what they mean to transformers."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

from ..errors import SetupError
from ..model import ModelSpec
from ..vision import read_vision
from . import deepseek, dense, experts, gemma, hybrids
from .common import Config


class Family(NamedTuple):
    models: str
    read: Callable[[Config], ModelSpec]


FAMILIES = {  # by model_type
    "llama": Family("Llama 2 and 3, SmolLM2; Idefics3 and SmolVLM, with images", dense.llama),
    "mistral": Family("Mistral", dense.mistral),
    "qwen2": Family("Qwen2, Qwen2.5", dense.qwen2),
    "qwen3": Family("Qwen3", dense.qwen3),
    "gemma2": Family("Gemma 2", gemma.gemma2),
    "gemma3": Family("Gemma 3, with images", gemma.gemma3),
    "gemma3_text": Family("Gemma 3", gemma.gemma3),
    "mixtral": Family("Mixtral", experts.mixtral),
    "qwen3_moe": Family("Qwen3-MoE", experts.qwen3_moe),
    "granitemoe": Family("GraniteMoE", experts.granitemoe),
    "llama4": Family("Llama 4 (the text model of a multimodal checkpoint)", experts.llama4),
    "llama4_text": Family("Llama 4", experts.llama4),
    "gpt_oss": Family("GPT-OSS", experts.gpt_oss),
    "deepseek_v3": Family("DeepSeek-V3, R1", deepseek.deepseek_v3),
    "kimi_k2": Family("Kimi K2", deepseek.deepseek_v3),
    "nemotron_h": Family("Nemotron-H, Nemotron 3 Nano", hybrids.nemotron_h),
    "qwen3_next": Family("Qwen3-Next", hybrids.qwen3_next),
}


def text_config(config: Config) -> Config:
    """The text model's keys win, but an end token of either level ends an answer."""
    inner = config.get("text_config") or {}
    found = (level.get(key) for key in ("quantization_config", "compression_config") for level in (inner, config))
    quantization = {"quantization_config": first} if (first := next(filter(None, found), None)) else {}
    if not inner:
        return {**config, **quantization}
    ends = (level.get("eos_token_id") for level in (config, inner))
    return {
        "outer_type": config.get("model_type"),
        **config,
        **inner,
        **quantization,
        "eos_token_id": [end for each in ends for end in (each if isinstance(each, list) else [each])],
    }


def describe(config: Config) -> ModelSpec:
    config = text_config(config)
    if (family := config.get("model_type")) not in FAMILIES:
        raise SetupError(f"Model type {family!r} is not supported. Supported: {', '.join(FAMILIES)}.")
    try:
        spec = FAMILIES[family].read(config)
        return dataclasses.replace(spec, vision=read_vision(config, spec.embed))
    except KeyError as error:
        raise SetupError(f"config.json lacks {error}, which a {family} model needs.") from None
    except SetupError:
        raise
    except (TypeError, ValueError, IndexError, AttributeError, ZeroDivisionError) as error:
        raise SetupError(f"config.json has a value that a {family} model cannot have ({error}).") from None
