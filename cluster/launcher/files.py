"""Writes the files that launch a layout on Google Cloud."""

import os
import re
from pathlib import Path
from typing import Any

import yaml

from podserve.cluster.launcher.gke import ray_service
from podserve.cluster.launcher.hardware import Hardware, hardware_for
from podserve.cluster.launcher.vms import cluster_file, is_offered_as_vms
from podserve.config.errors import SetupError
from podserve.config.settings import SERVE_DECIDES, Settings, flag

PLACEHOLDERS = {
    "YOUR_PROJECT": "the ID of the Google Cloud project",
    "YOUR_REGION": "the zone's region",
    "YOUR_ZONE": "a zone where the project has quota for these TPUs",
    "YOUR_BUCKET": "a Cloud Storage bucket that the hosts may read and write",
    "YOUR_IMAGE": "where the images of deploy/Dockerfile were pushed, without a tag",
}
LAYOUT = {"tpu", "tensor_parallel_size", "data_parallel_size", "pipeline_parallel_size"}
NOT_ARGUMENTS = {"api_key", *SERVE_DECIDES}


class _QuotingDumper(yaml.SafeDumper):
    """KubeRay's YAML reader takes more for numbers and switches than PyYAML does: 1234e56, 0189 and y, for example."""

    def represent_text(self, text: str) -> yaml.ScalarNode:
        is_ambiguous = re.fullmatch(r"[-+.\d][\w.+-]*|[yYnN]", text) and text.count(".") < 2
        return self.represent_scalar("tag:yaml.org,2002:str", text, style="'" if is_ambiguous else None)


_QuotingDumper.add_representer(str, _QuotingDumper.represent_text)


def write_launch_files(folder: Path, settings: Settings, spot: bool) -> list[Path]:
    """Nothing is written if a file would be lost: people fill these in and edit them."""
    _check_portable(settings)
    hardware = hardware_for(settings, spot)
    files = {folder / name: _with_legend(text).encode() for name, text in _texts(settings, hardware).items()}
    try:
        if changed := [str(path) for path, text in files.items() if path.exists() and path.read_bytes() != text]:
            raise SetupError(f"This would overwrite {', '.join(changed)}. Delete that, or --write to another folder.")
        folder.mkdir(parents=True, exist_ok=True)
        for path, text in files.items():
            path.write_bytes(text)
    except OSError as error:
        raise SetupError(f"Cannot write {error.filename or folder}: {error.strerror}. Use another folder.") from None
    return list(files)


def _check_portable(settings: Settings) -> None:
    sources = [("MODEL", settings.model), *((flag("lora_modules"), path) for path in settings.adapters.values())]
    if settings.speculative_config and settings.speculative_config.model:
        sources.append(("The draft model", settings.speculative_config.model))
    for name, value, cure in (
        *((*source, "Give a hub name, or copy it to a bucket and give its gs:// URL") for source in sources),
        (flag("chat_template"), settings.chat_template, "Give the template's text"),
        (flag("generation_config"), settings.generation_config, "Put its file beside the model's weights"),
    ):
        if value and value not in ("auto", "vllm") and _is_local(value):
            raise SetupError(f"{name} {value} is on this machine, and the hosts will not have it. {cure}.")
    for url in (*(url for _, url in sources), settings.compile_cache_dir or ""):
        if re.match(r"\w+://([^/]*@|.*\?)", url):
            raise SetupError("A URL with a user or a query may hold a secret, which no file should. Use a gs:// URL.")
    if not re.fullmatch(r"[a-z]([a-z0-9-]{0,28}[a-z0-9])?", settings.name):
        raise SetupError("--name also names cloud resources. Use up to 30 small letters, digits and inner dashes.")


def _is_local(value: str) -> bool:
    """Path's methods would raise on a template's text, which may be too long for a name."""
    return value.startswith("file://") or os.path.exists(os.path.expanduser(value))  # noqa: PTH110, PTH111


def _texts(settings: Settings, hardware: Hardware) -> dict[str, str]:
    texts = {"cluster.yaml": cluster_file(settings.name, hardware)} if is_offered_as_vms(hardware) else {}
    texts["serve.yaml"] = f"# For `serve deploy`, on a Ray cluster with {hardware}.\n" + _serve(settings, settings.host)
    # A Service reaches a pod from outside it. The pods do not start without a key.
    texts["rayservice.yaml"] = ray_service(settings.name, hardware, _serve(settings, "0.0.0.0"), settings.port)
    return texts


def _serve(settings: Settings, host: str) -> str:
    given = settings.model_dump(mode="json", include=settings.model_fields_set - NOT_ARGUMENTS | LAYOUT)
    arguments = {key.replace("_", "-"): value for key, value in given.items() if value is not None}
    arguments.setdefault("compile-cache-dir", "gs://YOUR_BUCKET/compiled")
    application = {
        "name": settings.name,
        "route_prefix": settings.route_prefix,
        "import_path": "podserve.cluster:build_app",
        "args": arguments,
    }
    config: dict[str, Any] = {"proxy_location": "HeadOnly", "http_options": {"host": host, "port": settings.port}}
    return yaml.dump(config | {"applications": [application]}, Dumper=_QuotingDumper, sort_keys=False)


def _with_legend(text: str) -> str:
    legend = "".join(f"#   {name}: {meaning}\n" for name, meaning in PLACEHOLDERS.items() if name in text)
    return "# docs/gcp.md has the steps." + (f" Fill in:\n{legend}" if legend else "\n") + "#\n" + text
