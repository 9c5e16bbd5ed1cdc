"""A checkpoint's small files, and which files hold which weights."""

import contextlib
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from podserve.common.checkpoint.draft_method import draft_method
from podserve.common.checkpoint.generation_config import read_generation_config
from podserve.common.checkpoint.lora import Adapter
from podserve.common.checkpoint.model_config import config_value, text_config
from podserve.common.checkpoint.pooling import Pooling, read_pooling
from podserve.common.checkpoint.side_files import SIDE_FILES, check_for_adapter, with_mistral_params
from podserve.common.checkpoint.sources import NotCachedError, open_source
from podserve.common.checkpoint.tensor_list import list_tensors
from podserve.common.checkpoint.tensor_names import plain_name
from podserve.common.checkpoint.tokenizer_files import (
    TEKKEN,
    TOKENIZER_FILES,
    check_tokenizer_files,
    has_own_template,
    processor_template,
)
from podserve.common.checkpoint.vision import VisionSpec, read_vision
from podserve.config.errors import SetupError
from podserve.config.settings import Settings
from podserve.config.sizes import GIB

WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
OTHER_CONFIGS = ["generation_config.json", "preprocessor_config.json", "processor_config.json"]


def check_space(downloads: Mapping[str, int], free: int, machine: str) -> None:
    if (needed := sum(downloads.values())) > free:
        raise SetupError(
            f"{machine} must download {needed / GIB:.1f} GiB of weights, and its disk has {free / GIB:.1f} GiB free. "
            "Choose another --download-dir, or serve from a bucket (gs://…), which needs no disk."
        )


class Checkpoint:
    """What any process may ask. Whether its model can be served is for `worker/loader/abstract_model.py` to say."""

    def __init__(self, settings: Settings) -> None:
        self.source = open_source(settings, "config.json", *OTHER_CONFIGS, *SIDE_FILES, *TOKENIZER_FILES, WEIGHTS_INDEX)
        check_for_adapter(self.source, settings)
        self.config = with_mistral_params(self.source, text_config(self.source.json("config.json", required=True)))
        self.adapters = [Adapter(settings, name) for name in settings.adapters]
        self.draft = _open_draft(settings)
        # With these, every host opens the same commit, even if the branch moves meanwhile.
        pins: dict[str, Any] = self.source.pinned() | {"served_model_name": settings.model_name}
        pins["lora_modules"] = tuple(f"{adapter.name}={adapter.path}" for adapter in self.adapters)
        if self.draft and settings.speculative_config:
            method = draft_method(settings.speculative_config, self.draft.config)
            draft_pins = self.draft.source.pinned() | {"method": method}
            pins["speculative_config"] = settings.speculative_config.model_copy(update=draft_pins)
        self.pinned = settings.model_copy(update=pins)

    @property
    def vocab_size(self) -> int:
        return config_value(self.config, "vocab_size")

    @property
    def hidden_size(self) -> int:
        return config_value(self.config, "hidden_size")

    @functools.cached_property
    def pooling(self) -> Pooling | None:
        """None for a model that generates."""
        return read_pooling(self.source, self.pinned)

    @functools.cached_property
    def vision(self) -> VisionSpec | None:
        """None unless images are served."""
        if self.pinned.language_model_only or self.pooling:
            return None
        return read_vision(self.config)

    def processor_config(self) -> dict[str, Any]:
        """How images become pixels. Newer checkpoints keep it in one file."""
        whole = self.source.json("processor_config.json")
        return whole | self.source.json("preprocessor_config.json") | whole.get("image_processor", {})

    def generation_config(self) -> dict[str, Any]:
        return self.source.json("generation_config.json")

    def has_chat_template(self) -> bool:
        source = self.source
        return has_own_template(source) or source.small_file(TEKKEN).exists() or bool(processor_template(source))

    def tokenizer_folder(self) -> Path:
        check_tokenizer_files(self.source)
        return self.source.folder

    @functools.cached_property
    def index(self) -> dict[str, str]:
        """The file of each tensor, by its plain name. It is empty if there is only one file."""
        return {plain_name(name): file for name, file in self.source.json(WEIGHTS_INDEX).get("weight_map", {}).items()}

    def weight_files(self) -> list[str]:
        return sorted(set(self.index.values())) or [WEIGHTS]

    def known_tensors(self) -> set[str]:
        """The plain names of all its tensors, or none if it would take a download to tell."""
        if self.index:
            return set(self.index)
        # A plan needs no weights, and the loader says what is wrong with a file.
        with contextlib.suppress(OSError, SafetensorError, SetupError):
            if not self.source.to_download([WEIGHTS]):
                return {plain_name(tensor.name) for tensor in list_tensors(self.source, WEIGHTS)}
        return set()

    def check_for_api_server(self) -> None:
        """It starts only after the weights are downloaded, which is late for a refusal."""
        with contextlib.suppress(NotCachedError):  # A plan needs neither file, and a server asks for them again.
            if self.vision and self.processor_config().get("do_pan_and_scan"):
                raise SetupError("The image processor's do_pan_and_scan is not supported. Use --language-model-only.")
            if not self.pooling and self.pinned.generation_config == "auto":
                read_generation_config(self.source, self.pinned)


def _open_draft(settings: Settings) -> Checkpoint | None:
    speculation = settings.speculative_config
    if not (speculation and speculation.model):
        return None
    draft_settings = Settings(
        model=speculation.model,
        revision=speculation.revision,
        runner="generate",
        language_model_only=True,
        generation_config="vllm",  # It only guesses, so its own sampling defaults play no part.
        **settings.model_dump(include={"download_dir", "load_format", "kv_cache_dtype", "max_model_len"}),
    )
    return Checkpoint(draft_settings)
