"""Reads JSON and YAML. A file that is missing or malformed gets one line that names it."""

import json
import os
from pathlib import Path
from typing import Any

import yaml

from .errors import SetupError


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


def read_yaml(path: str | Path) -> Any:
    try:
        # Given bytes, the parser detects UTF-16 and drops a byte order mark.
        return yaml.safe_load(Path(os.path.expanduser(path)).read_bytes())  # noqa: PTH111 (It never raises.)
    except (OSError, yaml.YAMLError) as error:
        raise SetupError(f"Cannot read {path}: {' '.join(str(error).split())}") from None
