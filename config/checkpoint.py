"""A checkpoint's small files, and which files hold which weights."""

import contextlib
import functools
import json
import logging
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from .errors import SetupError
from .families import describe, text_config
from .model import ModelSpec
from .names import owner, plain_name
from .published import read_published
from .quantization import quantize
from .settings import Settings
from .sizing import GIB
from .sources import open_source

log = logging.getLogger(__name__)

WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
VOCABULARY_FILES = ["tokenizer.json", "tokenizer.model", "vocab.json"]  # A tokenizer needs one of them.
TOKENIZER_FILES = [
    *VOCABULARY_FILES,
    "merges.txt",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
]


def read_json(path: Path, shown: str | None = None) -> dict[str, Any]:
    shown = shown or str(path)
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise SetupError(f"{shown} is missing.") from None
    except (OSError, ValueError) as error:
        raise SetupError(f"Cannot read {shown}: {error}.") from None
    if not isinstance(content, dict):
        raise SetupError(f"{shown} must hold a JSON object.")
    return content


def check_space(downloads: Mapping[str, int], free: int, machine: str) -> None:
    if (needed := sum(downloads.values())) > free:
        raise SetupError(
            f"{machine} must download {needed / GIB:.1f} GiB of weights, and its disk has {free / GIB:.1f} GiB free. "
            "Choose another --download-dir, or serve from a bucket (gs://…), which needs no disk."
        )


class Checkpoint:
    def __init__(self, settings: Settings) -> None:
        self.source = open_source(settings)
        self.config = text_config(self._read("config.json", required=True))
        try:
            self.published = read_published(self.config)
        except SetupError as error:
            if settings.load_format != "dummy":  # Random weights need only the shapes.
                raise
            log.warning("The dummy weights ignore the quantization_config. %s", error)
            self.published = None
        self.spec: ModelSpec = quantize(describe(self.config), settings, self.published)
        # With these, every host opens the same commit, even if the branch moves meanwhile.
        self.pinned = settings.model_copy(update=self.source.pinned() | {"served_model_name": settings.model_name})

    @functools.cached_property
    def stored_spec(self) -> ModelSpec:
        """With the schemes of the files, whatever the user chose."""
        return quantize(self.spec, self.pinned.model_copy(update={"quantization": None}), self.published)

    def generation_config(self) -> dict[str, Any]:
        return self._read("generation_config.json")

    def has_chat_template(self) -> bool:
        in_own_file = self.source.small_file("chat_template.jinja").exists()
        return in_own_file or bool(self._read("tokenizer_config.json").get("chat_template"))

    def tokenizer_folder(self) -> Path:
        if not {name for name in TOKENIZER_FILES if self.source.small_file(name).exists()} & set(VOCABULARY_FILES):
            raise SetupError(f"{self.source.locate('tokenizer.json')} is missing.")
        return self.source.folder

    @functools.cached_property
    def index(self) -> dict[str, str]:
        """The file of each tensor, by its plain name. It is empty if there is only one file."""
        return {plain_name(name): file for name, file in self._read(WEIGHTS_INDEX).get("weight_map", {}).items()}

    def weight_files(self, tensors: Iterable[str] | None = None) -> list[str]:
        """The files that hold these tensors, or all."""
        if not self.index:
            return [WEIGHTS]
        wanted = set(tensors or ())
        return sorted({file for name, file in self.index.items() if not wanted or owner(name) in wanted})

    def sample(self) -> bytes:
        """The config, and some of the weights."""
        files, sample = self.weight_files(), json.dumps(self.config, sort_keys=True).encode()
        with contextlib.suppress(FileNotFoundError):  # The workers will say so, if they need it.
            sample += self.source.sample(files[len(files) // 2])
        return sample

    def _read(self, name: str, required: bool = False) -> dict[str, Any]:
        path = self.source.small_file(name)
        return read_json(path, self.source.locate(name)) if required or path.exists() else {}
