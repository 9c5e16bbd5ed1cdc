"""Writes the files that launch a layout on Google Cloud: for `ray up`, for `serve deploy` and for KubeRay."""

import os
import re
from importlib.metadata import version
from pathlib import Path
from typing import Any

from podserve.cluster.launcher.hardware import hardware_for
from podserve.cluster.launcher.templates import render
from podserve.config.errors import SetupError
from podserve.config.settings import SERVE_DECIDES, Settings, flag

LAYOUT = {"tpu", "tensor_parallel_size", "data_parallel_size", "pipeline_parallel_size"}
NOT_ARGUMENTS = {"api_key", *SERVE_DECIDES}


def write_launch_files(folder: Path, settings: Settings, spot: bool) -> list[Path]:
    """Nothing is written if a file would be lost: people fill these in and edit them."""
    _check_portable(settings)
    files = {folder / name: text.encode() for name, text in _render_files(settings, spot).items()}
    try:
        changed = [str(path) for path, text in files.items() if path.exists() and path.read_bytes() != text]
        if changed:
            raise SetupError(f"This would overwrite {', '.join(changed)}. Delete that, or --write to another folder.")
        folder.mkdir(parents=True, exist_ok=True)
        for path, text in files.items():
            path.write_bytes(text)
    except OSError as error:
        raise SetupError(f"Cannot write {error.filename or folder}: {error.strerror}. Use another folder.") from None
    return list(files)


def _render_files(settings: Settings, spot: bool) -> dict[str, str]:
    hardware = hardware_for(settings, spot)
    values = {
        "name": settings.name,
        "host": settings.host,
        "port": settings.port,
        "route_prefix": settings.route_prefix,
        "arguments": _application_arguments(settings),
        "hardware": hardware,
        "ray_version": version("ray"),
    }
    names = ["serve.yaml", "rayservice.yaml"]
    if hardware.is_offered_as_vms:
        names.insert(0, "cluster.yaml")
    return {name: render(name, values) for name in names}


def _application_arguments(settings: Settings) -> dict[str, Any]:
    names = (settings.model_fields_set - NOT_ARGUMENTS) | LAYOUT
    given = settings.model_dump(mode="json", include=names)
    arguments = {name.replace("_", "-"): value for name, value in given.items() if value is not None}
    arguments.setdefault("compile-cache-dir", "gs://YOUR_BUCKET/compiled")
    return arguments


def _check_portable(settings: Settings) -> None:
    checkpoints = [("MODEL", settings.model)]
    checkpoints += [(flag("lora_modules"), source) for source in settings.adapters.values()]
    if settings.speculative_config and settings.speculative_config.model:
        checkpoints.append(("The draft model", settings.speculative_config.model))
    for name, source in checkpoints:
        _refuse_local(name, source, "Give a hub name, or copy it to a bucket and give its gs:// URL")
        _refuse_secret(source)
    _refuse_local(flag("chat_template"), settings.chat_template, "Give the template's text")
    _refuse_local(flag("generation_config"), settings.generation_config, "Put its file beside the model's weights")
    _refuse_secret(settings.compile_cache_dir or "")
    if not re.fullmatch(r"[a-z]([a-z0-9-]{0,28}[a-z0-9])?", settings.name):
        raise SetupError("--name also names cloud resources. Use up to 30 small letters, digits and inner dashes.")


def _refuse_local(name: str, value: str | None, cure: str) -> None:
    if not value or value in ("auto", "vllm"):
        return
    # Path's methods would raise on a template's text, which may be too long for a name.
    if value.startswith("file://") or os.path.exists(os.path.expanduser(value)):  # noqa: PTH110, PTH111
        raise SetupError(f"{name} {value} is on this machine, and the hosts will not have it. {cure}.")


def _refuse_secret(url: str) -> None:
    if re.match(r"\w+://([^/]*@|.*\?)", url):
        raise SetupError("A URL with a user or a query may hold a secret, which no file should. Use a gs:// URL.")
