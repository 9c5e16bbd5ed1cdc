"""Checks a `config.json` against the class that would serve it, and builds that class."""

import contextlib
import dataclasses
import logging
import typing
from collections.abc import Iterator, Mapping
from typing import Any

from huggingface_hub.errors import StrictDataclassError
from transformers import PreTrainedConfig

from podserve.config.errors import SetupError
from podserve.worker.models.base import CausalLM
from podserve.worker.models.configs.keys import (
    COMMON_KEYS,
    KeyRule,
    Use,
    check_keys,
    ignored_keys,
    unsupported_key,
    warn_of_unknown_keys,
)
from podserve.worker.models.configs.rope import rope_parameters
from podserve.worker.models.configs.wrappers import WRAPPERS
from podserve.worker.models.registry import MODELS, model_class

log = logging.getLogger(__name__)

Config = Mapping[str, Any]  # as `text_config` returns it

CLASS_ENDINGS = ("ForCausalLM", "ForConditionalGeneration", "Model", "TextModel")
AUTO_MODELS = ("AutoModel", "AutoModelForCausalLM", "AutoModelForImageTextToText", "AutoModelForVision2Seq")
# A config class has these fields too, but they play no part in a forward pass.
OUTSIDE_THE_NETWORK = ignored_keys("""
    bos_token_id eos_token_id pad_token_id use_cache pretraining_tp output_router_logits num_logits_to_keep
    initializer_range attention_dropout hidden_dropout residual_dropout router_aux_loss_coef router_jitter_noise
""")


def build_causal_lm(config: Config, pooling: bool = False, max_model_len: int | None = None) -> CausalLM:
    """Refuses a config that it could not honour in full. Some types of RoPE depend on `max_model_len`."""
    family = find_family(config)
    with explained_errors(config):
        _check_architectures(config, family)
        _check_unknown_keys(config, family, key_rules(family), pooling)
        return family(parse_config(config, family, max_model_len))


def parse_config(config: Config, family: type[CausalLM], max_model_len: int | None) -> PreTrainedConfig:
    """The keys that the family honours, with the defaults of transformers' class."""
    rules = key_rules(family)
    honoured = {key: value for key, value in config.items() if rules.get(key) == Use.HONOURED}
    _check_signs(honoured)
    values = family.normalize_config(honoured) | {"max_model_len": max_model_len}
    return _transformers_config(family.config_class, values)


@contextlib.contextmanager
def explained_errors(config: Config) -> Iterator[None]:
    """Around code that builds a network, which a key that is missing or makes no sense can break anywhere."""
    model_type = config.get("model_type")
    try:
        yield
    except SetupError:
        raise
    except KeyError as error:
        raise SetupError(f"config.json lacks {error}, which a {model_type} model needs.") from None
    except (StrictDataclassError, TypeError, ValueError, IndexError, AttributeError, ZeroDivisionError) as error:
        cause = " ".join(str(error.__cause__ or error).split())
        raise SetupError(f"config.json has a value that a {model_type} model cannot have ({cause}).") from None


def warn_of_short_context(config: Config, network: CausalLM) -> None:
    longest = config.get("max_position_embeddings") or 0
    if network.max_positions < longest:
        log.warning(
            "The context is %s tokens, for which LongRoPE has its short factors. --max-model-len can raise it to %s, "
            "and then all requests get the long ones.",
            network.max_positions,
            longest,
        )


def find_family(config: Config) -> type[CausalLM]:
    model_type, outer_type = config.get("model_type"), config.get("outer_type")
    if outer_type and outer_type != model_type and outer_type not in WRAPPERS:
        supported = f"{', '.join(MODELS)}; and around one of those, {', '.join(WRAPPERS)}"
        raise SetupError(f"Model type {outer_type!r} is not supported. Supported: {supported}.")
    return model_class(model_type)


def key_rules(family: type[CausalLM]) -> dict[str, KeyRule]:
    inherited = {field.name for field in dataclasses.fields(PreTrainedConfig)}
    fields = {
        field.name: Use.HONOURED for field in dataclasses.fields(family.config_class) if field.name not in inherited
    }
    return {**COMMON_KEYS, **fields, **OUTSIDE_THE_NETWORK, **family.config_keys}


def _transformers_config(config_class: type[PreTrainedConfig], values: dict[str, Any]) -> PreTrainedConfig:
    parameters, scaling = values.pop("rope_parameters", None), values.pop("rope_scaling", None)
    for field in dataclasses.fields(config_class):
        if field.name not in values:
            continue
        # The class checks types strictly, and files that older releases wrote have 1 for 1.0 or true, and stray nulls.
        value, types = values[field.name], typing.get_args(field.type) or (field.type,)
        if value is None and type(None) not in types:
            del values[field.name]
        elif type(value) is int and int not in types and types[0] in (float, bool):
            values[field.name] = types[0](value)
    config = config_class(**values)
    if defaults := getattr(config, "rope_parameters", None):
        config.rope_parameters = rope_parameters(defaults, parameters, scaling)
    return config


def _check_signs(values: Config) -> None:
    """transformers checks only types, and a negative window, epsilon or count would give nonsense without an error."""
    for key, value in values.items():
        if isinstance(value, int | float) and value < 0:
            raise SetupError(f"config.json has {key} {value}, which cannot be negative.")


def _own_code(config: Config) -> list[str]:
    """The classes in the checkpoint's Python files that would compute the model, as `file.Class`."""
    auto_map = config.get("auto_map") or {}
    return [auto_map[name] for name in AUTO_MODELS if auto_map.get(name)]


def _own_code_error(name: str) -> SetupError:
    return SetupError(
        f"The auto_map in config.json names {name}, and a checkpoint's own code is never run. If it computes what "
        "transformers' class does, serve a copy without auto_map."
    )


def _check_architectures(config: Config, family: type[CausalLM]) -> None:
    """Another class computes something else from the same config, such as a score in place of the next token."""
    usual = family.__name__
    prefixes = [usual.removesuffix("ForCausalLM"), *family.equivalent_families]
    if wrapper := WRAPPERS.get(config.get("outer_type", "")):
        usual = f"{wrapper.family}ForConditionalGeneration"
        prefixes.append(wrapper.family)
    known = {f"{prefix}{ending}".lower() for prefix in prefixes for ending in CLASS_ENDINGS}
    for name in config.get("architectures") or ():
        # PyTorch renames a class that it shards for training, and transformers writes Kimi's KimiK25 as Kimi_K25.
        if name.lower().removeprefix("fsdp").replace("kimi_", "kimi") not in known:
            raise SetupError(f"The architecture {name} is not supported. Of this model type, serve a {usual}.")
    for name in _own_code(config):
        if name.rpartition(".")[2].lower() not in known:
            raise _own_code_error(name)


def _check_unknown_keys(config: Config, family: type[CausalLM], rules: dict[str, KeyRule], pooling: bool) -> None:
    """An unknown key is taken for a note, unless the checkpoint brings code that might read it."""
    if wrapper := WRAPPERS.get(config.get("outer_type", config["model_type"])):
        rules = rules | ignored_keys(f"vision_config ignore_index {wrapper.keys}")
    unknown = check_keys(config, rules)
    own_code = _own_code(config)
    if own_code and not family.ships_code:
        if pooling:  # Embedding models bring code in order to attend in both directions.
            raise _own_code_error(own_code[0])
        if unknown:
            raise unsupported_key(unknown[0], config[unknown[0]], f"config.json, whose auto_map names {own_code[0]},")
        log.warning("%s is not run. The model is served as transformers' class of that name.", own_code[0])
    warn_of_unknown_keys(unknown)
