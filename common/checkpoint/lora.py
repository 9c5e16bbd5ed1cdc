"""A LoRA adapter as PEFT saves it. What we could not apply in full is refused."""

import hashlib
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from podserve.common.checkpoint.sources import open_source
from podserve.config.errors import SetupError
from podserve.config.lora import LoraSizes, choose_lora_sizes
from podserve.config.settings import Settings

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
DEFAULT_RANK = 8  # PEFT's
PIECE = 2**25  # bytes

# These say what was trained, or how. The tensors show the first, and the second no longer matters.
IDLE = {
    "auto_mapping", "base_model_name_or_path", "corda_config", "ensure_weight_tying", "eva_config", "exclude_modules",
    "fan_in_fan_out", "inference_mode", "layers_pattern", "layers_to_transform", "lora_dropout", "megatron_config",
    "megatron_core", "peft_version", "qalora_group_size", "revision", "runtime_config", "target_modules", "task_type",
}  # fmt: skip
READ = {"alpha_pattern", "lora_alpha", "r", "rank_pattern", "use_rslora"}
# The other ways to begin, such as PiSSA's, change the base model too.
ALLOWED = {"peft_type": ("LORA",), "bias": ("none",), "init_lora_weights": (True, "gaussian", "eva", "orthogonal")}


class Adapter:
    def __init__(self, settings: Settings, name: str) -> None:
        self.name = name
        path, revision = settings.adapters[name], None
        if "://" not in path and not Path(path).expanduser().exists() and "@" in path:
            path, revision = path.rsplit("@", 1)
        try:
            self.source = open_source(settings.model_copy(update={"model": path, "revision": revision}), CONFIG)
            self.config = self.source.json(CONFIG, required=True)
        except SetupError as error:
            raise self.error(str(error)) from None
        pins = self.source.pinned()
        self._commit = pins.get("revision")
        self.path = f"{path}@{self._commit}" if self._commit else pins.get("model", path)
        for key, value in self.config.items():
            if value and key not in IDLE | READ and value not in ALLOWED.get(key, ()):
                raise self.error(f"Its {CONFIG} has {key} {value!r}, which is not supported. Merge it into the model.")
        if name == settings.model_name:
            raise self.error("The model has that name too.")
        self.rank = self._largest_rank()

    def error(self, problem: str) -> SetupError:
        return SetupError(f"The adapter {self.name}: {problem}")

    def scale(self, module: str, rank: int) -> float:
        """The factor on the product of a module's two matrices."""
        try:
            alpha = _patterned(self.config.get("alpha_pattern") or {}, module, self.config.get("lora_alpha", 8))
            return alpha / (rank**0.5 if self.config.get("use_rslora") else rank)
        except (TypeError, AttributeError, re.error):
            raise self.error(f"Its {CONFIG} has an invalid lora_alpha or alpha_pattern.") from None

    def _largest_rank(self) -> int:
        patterns = self.config.get("rank_pattern") or {}
        ranks = [self.config.get("r", DEFAULT_RANK), *(patterns.values() if isinstance(patterns, dict) else [None])]
        if not all(isinstance(rank, int) and rank > 0 for rank in ranks):
            raise self.error(f"Its {CONFIG} has an invalid r or rank_pattern.")
        return max(ranks)

    def digest(self) -> bytes:
        """Tells it from any other under the same name."""
        digest = hashlib.sha256(json.dumps([self.name, self.config, self._commit], sort_keys=True).encode())
        try:
            size = 0 if self._commit else self.source.size(WEIGHTS)
        except FileNotFoundError:
            raise self.missing() from None
        for start in range(0, size, PIECE):
            digest.update(self.source.read(WEIGHTS, start, min(start + PIECE, size)))
        return digest.digest()

    def missing(self) -> SetupError:
        return self.error(f"{self.source.locate(WEIGHTS)} is missing. Pickled weights (.bin) are never loaded.")


def lora_sizes(settings: Settings, adapters: Sequence[Adapter]) -> LoraSizes | None:
    return choose_lora_sizes(settings, [adapter.rank for adapter in adapters])


def _patterned(patterns: dict[str, Any], module: str, default: Any) -> Any:
    """A pattern is a regex for the end of a module's name."""
    for pattern, value in patterns.items():
        if re.fullmatch(rf"(.*\.)?({pattern})", module):
            return value
    return default
