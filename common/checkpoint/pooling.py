"""How a model's last hidden states become one embedding, as its sentence-transformers files say."""

import json
from dataclasses import dataclass
from typing import Any

from podserve.common.checkpoint.sources import Folder
from podserve.config.errors import SetupError
from podserve.config.options import PoolerConfig
from podserve.config.settings import Settings

MODES = {"lasttoken": "LAST", "mean": "MEAN", "mean_tokens": "MEAN"}
TRANSFORMER = "sentence_bert_config.json"
TRANSFORMER_OPTIONS = ("do_lower_case", "config_args", "config_kwargs", "processing_kwargs", "query_expansion")


@dataclass(frozen=True)
class Pooling:
    mean: bool = False  # of all tokens, and not the last one's alone
    normalize: bool = True
    prefix: str = ""  # of every text


def read_pooling(source: Folder, settings: Settings) -> Pooling | None:
    """None for a model that generates."""
    listing, chosen = source.small_file("modules.json"), settings.pooler_config
    if settings.runner == "generate" or not (listing.exists() or chosen or settings.runner == "pooling"):
        return None
    chosen = chosen or PoolerConfig()
    folders = _modules(source) if listing.exists() else {"Normalize": ""}
    if unknown := folders.keys() - {"Transformer", "Pooling", "Normalize"}:
        raise SetupError(f"{source.locate('modules.json')} has a {min(unknown)} module, which is not supported.")
    own = _pooling_config(source, folders["Pooling"]) if "Pooling" in folders else {"pooling_mode": "lasttoken"}
    prompts = source.json("config_sentence_transformers.json")
    prefix = (prompts.get("prompts") or {}).get(prompts.get("default_prompt_name"), "")
    mean = (chosen.pooling_type or _mode(own)) == "MEAN"
    if mean and prefix and own.get("include_prompt") is False:
        raise SetupError("The model's mean leaves out its default prompt (include_prompt), which is not supported.")
    if prompts.get("truncate_dim"):
        raise _refusal(source, "config_sentence_transformers.json", "truncate_dim")
    _check_transformer(source)
    normalize = chosen.normalize
    if normalize is None:
        normalize = "Normalize" in folders
    return Pooling(mean, normalize, prefix)


def _refusal(source: Folder, file: str, what: str) -> SetupError:
    return SetupError(
        f"{source.locate(file)} has {what}, which is not supported. To do without, serve a copy that lacks it."
    )


def _check_transformer(source: Folder) -> None:
    """The module that makes hidden states of a text."""
    config = source.json(TRANSFORMER)
    for key in TRANSFORMER_OPTIONS:
        if config.get(key):
            raise _refusal(source, TRANSFORMER, key)
    if (task := config.get("transformer_task", "feature-extraction")) != "feature-extraction":
        raise _refusal(source, TRANSFORMER, f"the transformer_task {task}")
    if "message" in (config.get("modality_config") or {}):
        raise _refusal(source, TRANSFORMER, "a message modality (it puts each text in the chat template)")


def _kind(module_class: str) -> str:
    """A class of the checkpoint's own keeps its whole name, whichever of the library's it is named after."""
    return module_class.rpartition(".")[2] if module_class.startswith("sentence_transformers.") else module_class


def _modules(source: Folder) -> dict[str, str]:
    """The folder of each kind."""
    try:
        listed = json.loads(source.small_file("modules.json").read_bytes())
        return {_kind(module["type"]): module["path"] for module in listed}
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        raise SetupError(f"{source.locate('modules.json')} must list modules, each with a type and a path.") from None


def _pooling_config(source: Folder, folder: str) -> dict[str, Any]:
    if ".." in (name := f"{folder}/config.json") or name.startswith("/"):
        raise SetupError(f"{source.locate('modules.json')} names a file outside the checkpoint.")
    return source.json(name, required=True)


def _mode(config: dict[str, Any]) -> str:
    """Older files have a flag for each mode."""
    flagged = [key.removeprefix("pooling_mode_") for key, on in config.items() if on and "pooling_mode_" in key]
    named = config.get("pooling_mode") or flagged
    modes = [named] if isinstance(named, str) else named
    if len(modes) != 1 or modes[0] not in MODES:
        raise SetupError(
            f"The model pools by {' and '.join(modes) or 'nothing'}, and only the last token and the mean are "
            'supported. To use one of those, give --pooler-config \'{"pooling_type": "LAST"}\' or "MEAN".'
        )
    return MODES[modes[0]]
