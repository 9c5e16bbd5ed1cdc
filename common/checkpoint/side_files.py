"""Files beside `config.json` that make a checkpoint another model than that file describes."""

import logging
from pathlib import Path
from typing import Any

from podserve.common.checkpoint.lora import CONFIG, WEIGHTS
from podserve.common.checkpoint.sources import Folder
from podserve.config.errors import SetupError
from podserve.config.settings import Settings

log = logging.getLogger(__name__)

MODELOPT = "hf_quant_config.json"
# Older quantizers describe their work only here. Each has the method that it means if it names none.
QUANTIZERS = {"quantize_config.json": "gptq", "quant_config.json": "awq", "quantization_config.json": "a method"}
SIDE_FILES = [MODELOPT, *QUANTIZERS, CONFIG]


def check_for_adapter(source: Folder, settings: Settings) -> None:
    """transformers would apply it. But it is also often left beside weights that it was merged into."""
    if not source.small_file(CONFIG).exists():
        return
    if any(_is_same_place(path, settings.model) for path in settings.adapters.values()):
        return
    if not source.small_file("config.json").exists():
        base = source.json(CONFIG).get("base_model_name_or_path") or "BASE"
        raise SetupError(f"{settings.model} is an adapter. Serve {base} with --lora-modules NAME={settings.model}.")
    if _has(source, WEIGHTS) or _has(source, "adapter_model.bin"):
        raise SetupError(
            f"{settings.model} holds an adapter ({CONFIG}) beside the model. To serve both, each under its own name, "
            f"add --lora-modules NAME={settings.model}. If it is already merged, serve a copy without its files."
        )


def refuse_pickled_weights(source: Folder, model: str) -> None:
    """The first EAGLE-3 heads were published only so. To open such a file is to run its code."""
    try:
        is_pickled = not _has(source, "model.safetensors") and _has(source, "pytorch_model.bin")
    except SetupError:  # The hub is out of reach, and a plan needs no weights.
        return
    if is_pickled:
        raise SetupError(
            f"{model} has only pytorch_model.bin, and pickled weights are never loaded. Convert a copy with "
            "safetensors.torch.save_file(torch.load('pytorch_model.bin', weights_only=True), 'model.safetensors')."
        )


def with_mistral_params(source: Folder, config: dict[str, Any]) -> dict[str, Any]:
    """Mistral's own file says that YaRN leaves Mistral Small 4's attention scores alone.

    Its `config.json` meant the same until transformers read `mscale_all_dim` as DeepSeek does, which multiplies them by
    2.2. A checkpoint that transformers has saved since has no such file, and is served as transformers runs it.
    """
    if config.get("model_type") != "mistral4" or not config.get("rope_parameters"):
        return config
    params = source.json("params.json")
    if not params and config["rope_parameters"].get("mscale_all_dim"):
        log.warning(
            "%s is missing, so attention scores are scaled as in transformers, and not as Mistral trained them. If "
            "this is a copy of one of Mistral's models, add the original's file.",
            source.locate("params.json"),
        )
    if (params.get("yarn") or {}).get("apply_scale", True):
        return config
    return config | {"rope_parameters": config["rope_parameters"] | {"attention_factor": 1.0, "mscale_all_dim": 0.0}}


def _is_same_place(adapter: str, model: str) -> bool:
    """A hub name may have a revision, and may have been replaced by its folder in the cache."""
    name, _, revision = adapter.rpartition("@")
    if name and (name == model or revision == Path(model).name):
        return True
    return Path(adapter).expanduser().resolve() == Path(model).expanduser().resolve()


def _has(source: Folder, name: str) -> bool:
    try:
        return name in source.to_download([name]) or source.size(name) > 0
    except FileNotFoundError:
        return False
