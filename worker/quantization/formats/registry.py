"""Finds the format of a checkpoint, or refuses it by name."""

import logging
import re
from collections.abc import Callable, Mapping
from typing import Any

from podserve.common.checkpoint.checkpoint import Checkpoint
from podserve.common.checkpoint.side_files import MODELOPT, QUANTIZERS
from podserve.config.errors import SetupError
from podserve.worker.quantization.formats.auto_round import AutoRoundFormat, auto_round_format
from podserve.worker.quantization.formats.awq import AwqFormat
from podserve.worker.quantization.formats.base import CheckpointFormat, UnsupportedFormatError
from podserve.worker.quantization.formats.compressed_tensors import CompressedTensorsFormat
from podserve.worker.quantization.formats.fp8 import Fp8Format
from podserve.worker.quantization.formats.gptq import GptqFormat
from podserve.worker.quantization.formats.modelopt import ModelOptFormat
from podserve.worker.quantization.formats.mxfp4 import Mxfp4Format

log = logging.getLogger(__name__)

# By `quant_method`. Each takes the config, and the type of the checkpoint's other tensors.
FORMATS: dict[str, Callable[[Mapping[str, Any], str], CheckpointFormat]] = {
    format.method: format
    for format in (Fp8Format, CompressedTensorsFormat, Mxfp4Format, AwqFormat, GptqFormat, ModelOptFormat)
}
FORMATS[AutoRoundFormat.method] = auto_round_format  # Its config says which of two classes reads it.


def checkpoint_format(checkpoint: Checkpoint) -> CheckpointFormat:
    file = "config.json"
    try:
        config, file = _find_description(checkpoint)
        return _read_format(config, checkpoint.config)
    except UnsupportedFormatError as error:
        problem = (
            f"This checkpoint is quantized with {error} (see {file}), which is not supported. Supported: "
            f"{', '.join(FORMATS)}. Use such a copy, or a bfloat16 one with --quantization."
        )
    except SetupError as error:
        problem = str(error)
    except (KeyError, TypeError, ValueError, AttributeError, re.error) as error:
        problem = f"The quantization that {file} describes cannot be read ({error!r})."
    if checkpoint.pinned.load_format != "dummy":
        raise SetupError(problem)
    log.warning("The dummy weights ignore the checkpoint's quantization. %s", problem)  # They need only the shapes.
    return CheckpointFormat({})


def _read_format(config: Mapping[str, Any], model_config: Mapping[str, Any]) -> CheckpointFormat:
    if not config:
        if model_config.get("quantization"):  # as MLX writes it
            raise UnsupportedFormatError("a method under the key quantization")
        return CheckpointFormat({})
    method = str(config.get("quant_method", "an unnamed method")).lower()
    if method not in FORMATS:
        raise UnsupportedFormatError(method)
    dtype = model_config.get("dtype") or model_config.get("torch_dtype")
    return FORMATS[method](config, dtype if dtype in ("float16", "float32") else "bfloat16")


def _find_description(checkpoint: Checkpoint) -> tuple[Mapping[str, Any], str]:
    """The `quantization_config`, and its file. Some quantizers describe their work only in a file of their own."""
    config = checkpoint.config.get("quantization_config") or {}
    method = config.get("quant_method")
    modelopt = checkpoint.source.json(MODELOPT)
    described = modelopt.get("quantization", modelopt)
    algorithm = described.get("quant_algo") if isinstance(described, dict) else described
    if str(method).startswith("modelopt") or (not method and (algorithm or "quant_algo" in config)):
        config = config.get("quantization", config)  # Some hold the side file's content as it is.
        return {**config, **described, "quant_method": "modelopt"}, MODELOPT if algorithm else "config.json"
    if algorithm and algorithm not in ("FP8", "FP8_BLOCK_SCALES"):  # config.json may describe these in its own way.
        raise SetupError(f"config.json says {method}, but {MODELOPT} says {algorithm}. Remove the one that is wrong.")
    if not method:
        for file, usual_method in QUANTIZERS.items():
            if described := checkpoint.source.json(file):
                return {"quant_method": usual_method, **described}, file
    return config, "config.json"
