"""Reads each family's `config.json` into a ModelSpec. Absent keys mean what they mean to transformers."""

import dataclasses
import logging
from collections.abc import Callable
from typing import NamedTuple

from podserve.config.errors import SetupError
from podserve.config.families import deepseek, dense, experts, gemma, hybrids
from podserve.config.families.common import Config
from podserve.config.families.keys import ANY_MODEL, Keys, check_keys, refusal
from podserve.config.families.wrappers import WRAPPERS, text_config
from podserve.config.model import ModelSpec
from podserve.config.vision import read_vision

log = logging.getLogger(__name__)


class Family(NamedTuple):
    models: str
    read: Callable[[Config], ModelSpec]
    keys: Keys
    classes: str  # how the names of transformers' classes begin
    ships_code: bool = False  # Its makers publish it with the code that transformers has since taken in.


FAMILIES = {  # by model_type
    "llama": Family(
        "Llama 2 and 3, SmolLM2; Idefics3 and SmolVLM, with images", dense.llama, dense.LLAMA_KEYS, "Llama Mistral"
    ),
    "mistral": Family("Mistral", dense.mistral, dense.MISTRAL_KEYS, "Mistral Ministral Llama"),
    "qwen2": Family("Qwen2, Qwen2.5", dense.qwen2, dense.QWEN2_KEYS, "Qwen2"),
    "qwen3": Family("Qwen3", dense.qwen3, dense.QWEN3_KEYS, "Qwen3"),
    "gemma2": Family("Gemma 2", gemma.gemma2, gemma.GEMMA2_KEYS, "Gemma2"),
    "gemma3": Family("Gemma 3, with images", gemma.gemma3, gemma.GEMMA3_KEYS, "Gemma3"),
    "gemma3_text": Family("Gemma 3", gemma.gemma3, gemma.GEMMA3_KEYS, "Gemma3"),
    "mixtral": Family("Mixtral", experts.mixtral, experts.MIXTRAL_KEYS, "Mixtral"),
    "qwen3_moe": Family("Qwen3-MoE", experts.qwen3_moe, experts.QWEN3_MOE_KEYS, "Qwen3Moe"),
    "granitemoe": Family("GraniteMoE", experts.granitemoe, experts.GRANITE_KEYS, "GraniteMoe"),
    "llama4": Family(
        "Llama 4 (the text model of a multimodal checkpoint)", experts.llama4, experts.LLAMA4_KEYS, "Llama4"
    ),
    "llama4_text": Family("Llama 4", experts.llama4, experts.LLAMA4_KEYS, "Llama4"),
    "gpt_oss": Family("GPT-OSS", experts.gpt_oss, experts.GPT_OSS_KEYS, "GptOss"),
    "deepseek_v3": Family("DeepSeek-V3, R1", deepseek.deepseek_v3, deepseek.KEYS, "DeepseekV3", ships_code=True),
    "kimi_k2": Family("Kimi K2", deepseek.deepseek_v3, deepseek.KEYS, "DeepseekV3", ships_code=True),
    "nemotron_h": Family(
        "Nemotron-H, Nemotron 3 Nano", hybrids.nemotron_h, hybrids.NEMOTRON_KEYS, "NemotronH", ships_code=True
    ),
    "qwen3_next": Family("Qwen3-Next", hybrids.qwen3_next, hybrids.QWEN3_NEXT_KEYS, "Qwen3Next"),
}

CLASS_ENDINGS = ("ForCausalLM", "ForConditionalGeneration", "Model", "TextModel")
AUTO_MODELS = ("AutoModel", "AutoModelForCausalLM", "AutoModelForImageTextToText", "AutoModelForVision2Seq")
SIGLIP_KEYS = ANY_MODEL.plus(
    read="""
        hidden_size intermediate_size num_hidden_layers num_attention_heads num_channels image_size patch_size
        layer_norm_eps hidden_act
    """,
    # The head's output is not used, and the processor has sizes of its own.
    harmless="""
        vision_use_head use_base_siglip max_image_size size num_image_tokens num_positions projection_dim
        tie_word_embeddings
    """,
)


def describe(config: Config, embeds: bool = False) -> ModelSpec:
    """Refuses what it cannot describe in full."""
    try:
        config = text_config(config)
        family = check_family(config)
        _check_classes(config, family)
        spec = family.read(config)
        spec = dataclasses.replace(spec, vision=read_vision(config, spec.embed))
        _check_rest(config, family, spec, embeds)
    except KeyError as error:
        raise SetupError(f"config.json lacks {error}, which a {config['model_type']} model needs.") from None
    except SetupError:
        raise
    except (TypeError, ValueError, IndexError, AttributeError, ZeroDivisionError) as error:
        name = config.get("model_type")
        raise SetupError(f"config.json has a value that a {name} model cannot have ({error}).") from None
    return spec


def check_family(config: Config) -> Family:
    name, outer = config.get("model_type"), config.get("outer_type")
    if outer and outer != name and outer not in WRAPPERS:
        cure = f"Supported: {', '.join(FAMILIES)}; and around one of those, {', '.join(WRAPPERS)}"
        raise SetupError(f"Model type {outer!r} is not supported. {cure}.")
    if not isinstance(name, str) or name not in FAMILIES:
        raise SetupError(f"Model type {name!r} is not supported. Supported: {', '.join(FAMILIES)}.")
    return FAMILIES[name]


def _own_code(config: Config) -> list[str]:
    """The classes in the checkpoint's Python files that would compute the model, as `file.Class`."""
    listed = config.get("auto_map") or {}
    return [listed[name] for name in AUTO_MODELS if listed.get(name)]


def _check_classes(config: Config, family: Family) -> None:
    """Another class computes something else from the same config, such as a score in place of the next token."""
    beginnings = family.classes.split()
    if wrapper := WRAPPERS.get(config.get("outer_type", "")):
        beginnings.insert(0, wrapper.classes)
    known = {f"{beginning}{ending}".lower() for beginning in beginnings for ending in CLASS_ENDINGS}
    usual = beginnings[0] + ("ForConditionalGeneration" if wrapper else "ForCausalLM")
    for name in config.get("architectures") or ():
        if name.lower().removeprefix("fsdp") not in known:  # PyTorch renames a class that it shards for training.
            raise SetupError(f"The architecture {name} is not supported. Of this model type, serve a {usual}.")
    for name in _own_code(config):
        if name.rpartition(".")[2].lower() not in known:
            raise _code_refusal(name)


def _code_refusal(name: str) -> SetupError:
    return SetupError(
        f"The auto_map in config.json names {name}, and a checkpoint's own code is never run. If it computes what "
        "transformers' class does, serve a copy without auto_map."
    )


def _check_rest(config: Config, family: Family, spec: ModelSpec, embeds: bool) -> None:
    """The keys that the family did not read, and the code that might."""
    keys = family.keys
    if wrapper := WRAPPERS.get(config.get("outer_type", config["model_type"])):
        keys = keys.plus(read="vision_config", harmless=f"ignore_index {wrapper.keys}")
    unknown = check_keys(config, keys)
    if spec.vision:
        unknown += check_keys(config["vision_config"], SIGLIP_KEYS, "The vision_config in config.json")
    if (code := _own_code(config)) and not family.ships_code:
        if embeds:  # Embedding models bring code in order to attend in both directions.
            raise _code_refusal(code[0])
        if unknown:
            raise refusal(f"config.json, whose auto_map names {code[0]},", unknown[0], config.get(unknown[0]))
        log.warning("%s is not run. The model is served as transformers' class of that name.", code[0])
    if unknown:
        log.warning("These keys of config.json are unknown, and taken for notes: %s.", ", ".join(unknown))
