"""Builds the head that a `config.json` describes."""

from collections.abc import Callable

from transformers import PreTrainedConfig

from podserve.common.checkpoint.draft_method import is_assistant
from podserve.config.errors import SetupError
from podserve.worker.models.base import CausalLM
from podserve.worker.models.configs.keys import check_keys, warn_of_unknown_keys
from podserve.worker.models.configs.reader import Config, explained_errors, find_family, key_rules, parse_config
from podserve.worker.models.heads.base import DraftHead, check_target_size
from podserve.worker.models.heads.eagle3 import Eagle3Head
from podserve.worker.models.heads.gemma4_assistant import Gemma4Assistant
from podserve.worker.models.heads.mtp import DeepseekMTP, MiMoMTP, NemotronHMTP, Qwen3NextMTP
from podserve.worker.models.moe.gemma4 import Gemma4ForCausalLM

# By model_type.
MTP_HEADS: dict[str, Callable[[PreTrainedConfig, CausalLM], DraftHead]] = {
    "deepseek_v3": DeepseekMTP,
    "glm4_moe": DeepseekMTP,
    "glm4_moe_lite": DeepseekMTP,
    "qwen3_next": Qwen3NextMTP,
    "qwen3_5_text": Qwen3NextMTP,
    "qwen3_5_moe_text": Qwen3NextMTP,
    "nemotron_h": NemotronHMTP,
    "mimo": MiMoMTP,
}
OTHER_METHODS = 'Use {"method": "eagle3", "model": HEAD}, a draft model, or {"method": "ngram"}.'


def build_head(method: str | None, config: Config, target: CausalLM, max_model_len: int | None) -> DraftHead:
    """`config` is that of the checkpoint that holds the head, which may be the target's own."""
    if method != "eagle3" and not is_assistant(config):
        return _build_mtp(config, target, max_model_len)
    family = Eagle3Head if method == "eagle3" else Gemma4Assistant
    with explained_errors(config):
        config = {**config, **(config.get("transformer_layer_config") or {})}  # as the speculators library nests it
        warn_of_unknown_keys(check_keys(config, key_rules(family), "The draft head's config.json"))
        return family(parse_config(config, family, max_model_len), target)


def _build_mtp(config: Config, target: CausalLM, max_model_len: int | None) -> DraftHead:
    family, model_type = find_family(config), config["model_type"]
    if family is not type(target):
        raise SetupError(f"The prediction layers of a {model_type} model do not fit this one. {OTHER_METHODS}")
    if isinstance(target, Gemma4ForCausalLM):
        raise SetupError('Gemma 4 drafts with its assistant. Give {"method": "mtp", "model": ASSISTANT}.')
    if model_type not in MTP_HEADS:
        supported = ", ".join(MTP_HEADS)
        raise SetupError(f"mtp works with the model types {supported}, and not with {model_type}. {OTHER_METHODS}")
    # Qwen3-Next has them without saying so. Nemotron says so if it has, and Nano has none.
    unsaid = 0 if model_type == "nemotron_h" else 1
    if config.get("num_nextn_predict_layers", config.get("mtp_num_hidden_layers", unsaid)) == 0:
        raise SetupError(f"By its config.json, the model has no prediction layers. {OTHER_METHODS}")
    if config.get("mtp_use_dedicated_embeddings"):
        raise SetupError(f"Prediction layers with an embedding of their own are not supported. {OTHER_METHODS}")
    with explained_errors(config):
        parsed = parse_config(config, family, max_model_len)
        check_target_size("hidden size", parsed.hidden_size, target.hidden_size)
        check_target_size("vocabulary", parsed.vocab_size, target.vocab_size)
        return MTP_HEADS[model_type](parsed, target)
