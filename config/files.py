"""Reads JSON and YAML. A file that is missing or malformed gets one line that names it."""

import json
import os
from pathlib import Path
from typing import Any

import yaml

from podserve.config.errors import SetupError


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


class _TextLoader(yaml.SafeLoader):
    """Leaves values as they were typed, for their settings to convert: YAML would make 3.1 of `3.10`."""

    def construct_document(self, node: yaml.Node) -> Any:
        _check_keys(node, set())  # Later, the keys of a `<<` merge could not be told from a mapping's own.
        return super().construct_document(node)


for _tag in ("bool", "int", "float", "timestamp"):
    _TextLoader.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda _, node: node.value)


def _check_keys(node: yaml.Node, visited: set[yaml.Node]) -> None:
    if node in visited or isinstance(node, yaml.ScalarNode):
        return
    visited.add(node)
    children = node.value
    if isinstance(node, yaml.MappingNode):
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.YAMLError(f"line {key.start_mark.line + 1} gives {key.value} a second time. Keep one.")
            seen.add(str(key.value))
        children = [value for _, value in node.value]
    for child in children:
        _check_keys(child, visited)


def read_yaml(path: str | Path) -> Any:
    """Every value but null is text."""
    try:
        # Given bytes, the parser detects UTF-16 and drops a byte order mark.
        return yaml.load(Path(os.path.expanduser(path)).read_bytes(), _TextLoader)  # noqa: PTH111 (It never raises.)
    except (OSError, yaml.YAMLError) as error:
        raise SetupError(f"Cannot read {path}: {' '.join(str(error).split())}") from None
