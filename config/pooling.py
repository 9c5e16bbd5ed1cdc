"""How a model's last hidden states become one embedding, as its sentence-transformers files say."""

import json
from dataclasses import dataclass
from typing import Any

from .errors import SetupError
from .options import PoolerConfig
from .settings import Settings
from .sources import Folder

MODES = {"lasttoken": "LAST", "mean": "MEAN", "mean_tokens": "MEAN"}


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
    chosen, folders = chosen or PoolerConfig(), _modules(source) if listing.exists() else {"Normalize": ""}
    if unknown := folders.keys() - {"Transformer", "Pooling", "Normalize"}:
        raise SetupError(f"{source.locate('modules.json')} has a {min(unknown)} module, which is not supported.")
    own = _pooling_config(source, folders["Pooling"]) if "Pooling" in folders else {"pooling_mode": "lasttoken"}
    prompts = source.json("config_sentence_transformers.json")
    prefix = (prompts.get("prompts") or {}).get(prompts.get("default_prompt_name"), "")
    mean = (chosen.pooling_type or _mode(own)) == "MEAN"
    lowered = source.json("sentence_bert_config.json").get("do_lower_case")
    if lowered or (mean and prefix and own.get("include_prompt") is False):
        raise SetupError("The model's do_lower_case, or its pooling without its default prompt, is not supported.")
    return Pooling(mean, "Normalize" in folders if chosen.normalize is None else chosen.normalize, prefix)


def _modules(source: Folder) -> dict[str, str]:
    """The folder of each kind."""
    try:
        listed = json.loads(source.small_file("modules.json").read_bytes())
        return {module["type"].rpartition(".")[2]: module["path"] for module in listed}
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
