"""A checkpoint's small files, and which files hold which weights."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from podserve.common.checkpoint.generation_config import read_generation_config
from podserve.common.checkpoint.lora import Adapter
from podserve.common.checkpoint.pooling import read_pooling
from podserve.common.checkpoint.side_files import SIDE_FILES, check_for_adapter, check_quantizer_files
from podserve.common.checkpoint.sources import NotCachedError, open_source
from podserve.config.errors import SetupError
from podserve.config.families import check_family, describe, text_config
from podserve.config.mixers import CacheKind
from podserve.config.model import ModelSpec
from podserve.config.names import owner, plain_name
from podserve.config.published import Published, read_published
from podserve.config.quantization import quantize
from podserve.config.settings import Settings
from podserve.config.sizing import GIB

log = logging.getLogger(__name__)

WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
VOCABULARY_PADDING = 512  # Models with one tokenizer pad it differently.
VOCABULARY_FILES = ["tokenizer.json", "tokenizer.model", "vocab.json"]  # A tokenizer needs one of them.
TOKENIZER_FILES = [
    *VOCABULARY_FILES,
    "merges.txt",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
]
OTHER_CONFIGS = ["generation_config.json", "preprocessor_config.json", "processor_config.json"]


def check_space(downloads: Mapping[str, int], free: int, machine: str) -> None:
    if (needed := sum(downloads.values())) > free:
        raise SetupError(
            f"{machine} must download {needed / GIB:.1f} GiB of weights, and its disk has {free / GIB:.1f} GiB free. "
            "Choose another --download-dir, or serve from a bucket (gs://…), which needs no disk."
        )


class Checkpoint:
    def __init__(self, settings: Settings) -> None:
        self.source = open_source(settings, "config.json", *OTHER_CONFIGS, *SIDE_FILES, *TOKENIZER_FILES, WEIGHTS_INDEX)
        check_for_adapter(self.source, settings)
        self.config = text_config(self.source.json("config.json", required=True))
        check_family(self.config)  # No cure for a later refusal would help, if this is one.
        self.pooling = read_pooling(self.source, settings)
        unquantized = self._describe(settings)
        self.published = self._read_published(settings)
        self.spec: ModelSpec = quantize(unquantized, settings, self.published)
        with contextlib.suppress(NotCachedError):  # A plan needs neither file, and a server asks for them again.
            self._check_for_api_server(settings)
        self.adapters = [Adapter(settings, name) for name in settings.adapters]
        self.draft = self._open_draft(settings)
        self.spec = dataclasses.replace(self.spec, draft=self.draft.spec if self.draft else None)
        # With these, every host opens the same commit, even if the branch moves meanwhile.
        pins: dict[str, Any] = self.source.pinned() | {"served_model_name": settings.model_name}
        pins["lora_modules"] = tuple(f"{it.name}={it.path}" for it in self.adapters)
        if self.draft and settings.speculative_config:
            pins["speculative_config"] = settings.speculative_config.model_copy(update=self.draft.source.pinned())
        self.pinned = settings.model_copy(update=pins)

    @functools.cached_property
    def stored_spec(self) -> ModelSpec:
        """With the schemes of the files, whatever the user chose."""
        return quantize(self.spec, self.pinned.model_copy(update={"quantization": None}), self.published)

    def processor_config(self) -> dict[str, Any]:
        """How images become pixels. Newer checkpoints keep it in one file."""
        whole = self.source.json("processor_config.json")
        return whole | self.source.json("preprocessor_config.json") | whole.get("image_processor", {})

    def generation_config(self) -> dict[str, Any]:
        return self.source.json("generation_config.json")

    def has_chat_template(self) -> bool:
        in_own_file = any(self.source.small_file(f"chat_template.{kind}").exists() for kind in ("jinja", "json"))
        return in_own_file or bool(self.source.json("tokenizer_config.json").get("chat_template"))

    def tokenizer_folder(self) -> Path:
        if not {name for name in TOKENIZER_FILES if self.source.small_file(name).exists()} & set(VOCABULARY_FILES):
            raise SetupError(f"{self.source.locate('tokenizer.json')} is missing.")
        return self.source.folder

    @functools.cached_property
    def index(self) -> dict[str, str]:
        """The file of each tensor, by its plain name. It is empty if there is only one file."""
        return {plain_name(name): file for name, file in self.source.json(WEIGHTS_INDEX).get("weight_map", {}).items()}

    def weight_files(self, tensors: Iterable[str] | None = None) -> list[str]:
        """The files that hold these tensors, or all."""
        if not self.index:
            return [WEIGHTS]
        wanted = set(tensors or ())
        return sorted({file for name, file in self.index.items() if not wanted or owner(name) in wanted})

    def _describe(self, settings: Settings) -> ModelSpec:
        text_only = settings.language_model_only or self.pooling
        spec = describe({**self.config, "vision_config": None} if text_only else self.config, bool(self.pooling))
        if spec.vision and CacheKind.STATE in spec.caches:  # A snapshot could fall inside a tile.
            raise SetupError("Images do not work with recurrent layers. Use --language-model-only.")
        if self.pooling:  # Such a checkpoint may lack a head, which no embedding needs.
            return dataclasses.replace(spec, tied_embeddings=True, pools=True)
        headless = [name for name in self.config.get("architectures") or () if name.endswith("Model")]
        if headless and not (spec.tied_embeddings or "lm_head.weight" in self.index or settings.load_format == "dummy"):
            raise SetupError(f"A {headless[0]} has no head to write text with. For embeddings, use --runner pooling.")
        return spec

    def _check_for_api_server(self, settings: Settings) -> None:
        """It starts only after the weights are downloaded, which is late for a refusal."""
        if self.spec.vision and self.processor_config().get("do_pan_and_scan"):
            raise SetupError("The image processor's do_pan_and_scan is not supported. Use --language-model-only.")
        if not self.pooling and settings.generation_config == "auto":
            read_generation_config(self.source, settings)

    def _read_published(self, settings: Settings) -> Published | None:
        try:
            check_quantizer_files(self.source, self.config)
            return read_published(self.config)
        except SetupError as error:
            if settings.load_format != "dummy":  # Random weights need only the shapes.
                raise
            log.warning("The dummy weights ignore the checkpoint's quantization. %s", error)
            return None

    def _open_draft(self, settings: Settings) -> "Checkpoint | None":
        if not (speculation := settings.speculative_config):
            return None
        if CacheKind.STATE in self.spec.caches or self.pooling:
            cause = "it makes embeddings" if self.pooling else "a recurrent state cannot take back a wrong guess"
            raise SetupError(f"--speculative-config does not work with this model: {cause}.")
        if not speculation.model:
            return None
        shared = settings.model_dump(include={"download_dir", "load_format", "kv_cache_dtype"})
        own = {"revision": speculation.revision, "runner": "generate", "language_model_only": True}
        own["generation_config"] = "vllm"  # It only guesses, so its own sampling defaults play no part.
        draft = Checkpoint(Settings(model=speculation.model, **shared | own))
        if abs(draft.spec.vocab_size - self.spec.vocab_size) > VOCABULARY_PADDING:
            sizes = f"{draft.spec.vocab_size} tokens, and the model {self.spec.vocab_size}"
            raise SetupError(f"The draft model has {sizes}. Choose one with the same tokenizer.")
        if not set(draft.spec.caches) <= set(self.spec.caches) or draft.spec.window > self.spec.window:
            raise SetupError("The draft model shares the model's blocks, so it needs the same kinds of attention.")
        return draft
