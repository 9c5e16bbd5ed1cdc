"""Which small files a commit lacks, for a start without the hub.

A file that is not in the cache may be absent from the commit, or may never have been fetched. To take the second for
the first would change outputs silently: without generation_config.json, for one, a model runs past its end tokens.
"""

import contextlib
import functools
from pathlib import Path
from typing import Any

from podserve.config.files import read_json
from podserve.config.settings import Settings

# Not a quantizer's or an adapter's side files, which few clients ask for. They can only be a reason to refuse a model,
# and a quantization also shows in the tensors, which are checked.
ASKED_BY_ALL = {
    *("added_tokens.json", "special_tokens_map.json", "chat_template.jinja", "chat_template.json"),
    *("processor_config.json", "config_sentence_transformers.json", "sentence_bert_config.json"),
    "model.safetensors.index.json",
}


class CachedCommit:
    def __init__(self, settings: Settings, snapshot: Path) -> None:
        self._settings, self._snapshot = settings, snapshot
        repository = snapshot.parents[1]
        self._hub_records = repository / ".no_exist" / snapshot.name
        # A mirror's 404 may pass, so it is kept apart from the hub's, which no client ever asks about again.
        self._own_records = repository / ".podserve_no_exist" / snapshot.name

    def record_absent(self, name: str) -> None:
        with contextlib.suppress(OSError):  # The cache may be read-only.
            (self._own_records / name).parent.mkdir(parents=True, exist_ok=True)
            (self._own_records / name).touch()

    def lacks(self, name: str) -> bool:
        """Whether the file is not here, though the commit may have it and it would then matter."""
        if self._has(name) or (self._hub_records / name).exists() or (self._own_records / name).exists():
            return False
        if self._listing is not None and name not in self._listing:
            return False
        if self._is_essential(name):
            return True
        if not self._would_be_read(name):
            return False
        if self._listing is not None:
            return True
        # Most checkpoints have no such file. A client that records absences would have said so, had it asked.
        # One behind a mirror records none, and then nothing tells a whole cache from a partial one.
        return self._is_asked_by_all(name) and (self._hub_records.exists() or self._own_records.exists())

    def _is_essential(self, name: str) -> bool:
        """Nearly every checkpoint that needs such a file has it."""
        match name:
            case "tokenizer.json":
                return not (self._has("tekken.json") or self._has("tiktoken.model"))
            case "tokenizer_config.json":
                return self._has("tokenizer.json") or not self._has("tekken.json")
            case "generation_config.json":
                embeds = self._settings.runner == "pooling" or self._has("modules.json")
                return self._settings.runner == "generate" or not embeds
            case "params.json":  # It is asked for only where it changes the model, and transformers never fetches it.
                return True
            case "preprocessor_config.json":
                return self._has_images() and "image_processor" not in self._json("processor_config.json")
        return False

    def _would_be_read(self, name: str) -> bool:
        """False if a file that is here takes its place."""
        match name:
            case "tokenizer.model" | "vocab.json" | "merges.txt" | "added_tokens.json" | "tiktoken.model":
                return not any(map(self._has, ["tokenizer.json", "tekken.json", "tiktoken.model"]))
            case "special_tokens_map.json":
                return "eos_token" not in self._json("tokenizer_config.json") and not self._has("tekken.json")
            case "chat_template.json":
                return self._has_images() and not self._has("chat_template.jinja")
            case "preprocessor_config.json" | "processor_config.json":
                return self._has_images()
            case "model.safetensors.index.json":
                return not self._has("model.safetensors")
            case "modules.json":
                return self._settings.runner != "generate"
            case "generation_config.json":
                return False  # by a model that embeds
        return True

    def _is_asked_by_all(self, name: str) -> bool:
        """Whether any client that had loaded the model as we are to would have asked for the file."""
        if name == "modules.json":  # transformers does not. Without it the model generates, which nobody can miss.
            return self._settings.runner == "pooling" or self._settings.pooler_config is not None
        return name in ASKED_BY_ALL

    @functools.cached_property
    def _listing(self) -> set[str] | None:
        """`hf download` keeps the names of all the commit's files."""
        from huggingface_hub import errors, get_cached_repo_tree

        try:
            files = get_cached_repo_tree(
                self._settings.model, revision=self._snapshot.name, cache_dir=self._settings.download_dir
            )
        except errors.CachedRepoTreeNotFoundError:
            return None
        return {file.path for file in files}

    def _has_images(self) -> bool:
        return bool(self._json("config.json").get("vision_config")) and not self._settings.language_model_only

    def _has(self, name: str) -> bool:
        return (self._snapshot / name).exists()

    def _json(self, name: str) -> dict[str, Any]:
        return read_json(self._snapshot / name) if self._has(name) else {}
