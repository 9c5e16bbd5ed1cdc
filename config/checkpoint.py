"""Finds a checkpoint's files, on disk or on the hub, and reads the small ones."""

import contextlib
import json
from pathlib import Path
from typing import Any

from .errors import SetupError
from .families import describe, text_config
from .model import ModelSpec
from .settings import Settings

WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise SetupError(f"{path} is missing.") from None
    except (OSError, ValueError) as error:
        raise SetupError(f"Cannot read {path}: {error}.") from None
    if not isinstance(content, dict):
        raise SetupError(f"{path} must hold a JSON object.")
    return content


class Checkpoint:
    """A model's folder. Opening a hub name downloads what is not yet cached, apart from the weights."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        local = Path(settings.model).expanduser()
        if local.is_file():
            raise SetupError(f"{local} is a file. Give the folder that holds config.json.")
        self._on_hub = not local.is_dir()
        self.folder = self._download(SMALL_FILES) if self._on_hub else local.absolute()
        self.config = text_config(read_json(self.folder / "config.json"))
        self.spec: ModelSpec = describe(self.config)

    def generation_config(self) -> dict[str, Any]:
        path = self.folder / "generation_config.json"
        return read_json(path) if path.exists() else {}

    def has_chat_template(self) -> bool:
        config = self.folder / "tokenizer_config.json"
        return (self.folder / "chat_template.jinja").exists() or (
            config.exists() and bool(read_json(config).get("chat_template"))
        )

    def weight_files(self) -> list[Path]:
        """The safetensors files, downloaded if need be."""
        index = self.folder / WEIGHTS_INDEX
        names = sorted(set(read_json(index).get("weight_map", {}).values())) if index.exists() else [WEIGHTS]
        missing = [name for name in names if not (self.folder / name).exists()]
        if missing and self._on_hub:
            self._download(missing, revision=self.folder.name)
            missing = [name for name in missing if not (self.folder / name).exists()]
        if missing == [WEIGHTS]:
            raise SetupError(
                f"{self._settings.model} has no {WEIGHTS}. Pickled weights (.bin, .pt) are never loaded: "
                "convert them to safetensors."
            )
        if missing:
            raise SetupError(f"{self.folder / missing[0]} is missing, though {WEIGHTS_INDEX} lists it.")
        return [self.folder / name for name in names]

    def _download(self, patterns: list[str], revision: str | None = None) -> Path:
        from huggingface_hub import errors, snapshot_download, utils  # Slow to import, and a folder needs none.

        name, revision = self._settings.model, revision or self._settings.revision
        try:
            # Only weights take long enough to need a progress bar.
            with utils.disable_progress_bars() if patterns is SMALL_FILES else contextlib.nullcontext():
                folder = snapshot_download(
                    name,
                    revision=revision,
                    cache_dir=self._settings.download_dir,
                    allow_patterns=patterns,
                    ignore_patterns=["*/*"],
                )
        except errors.HFValidationError:
            raise SetupError(f"{name} is neither a folder nor a hub name such as owner/model.") from None
        except errors.GatedRepoError:
            raise SetupError(f"{name} is gated. Accept its terms on huggingface.co, and set HF_TOKEN.") from None
        except errors.RevisionNotFoundError:
            raise SetupError(f"{name} has no revision {revision}.") from None
        except errors.RepositoryNotFoundError:
            raise SetupError(
                f"{name} is not a folder, and is not on the hub. Check the spelling; if it is private, set HF_TOKEN."
            ) from None
        except OSError as error:
            cause = str(error.__cause__ or error).strip().splitlines()[0]
            raise SetupError(f"{name} is not a folder, and could not be downloaded: {cause}") from None
        return Path(folder).absolute()
