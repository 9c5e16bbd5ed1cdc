"""Finds the format of a checkpoint, or refuses it by name."""

import logging
import re
from collections.abc import Mapping
from typing import Any

from podserve.common.checkpoint.checkpoint import Checkpoint
from podserve.common.checkpoint.side_files import MODELOPT, QUANTIZERS
from podserve.config.errors import SetupError
from podserve.worker.quantization.formats.base import CheckpointFormat, UnsupportedFormatError
from podserve.worker.quantization.formats.compressed_tensors import CompressedTensorsFormat
from podserve.worker.quantization.formats.fp8 import Fp8Format
from podserve.worker.quantization.formats.mxfp4 import Mxfp4Format

log = logging.getLogger(__name__)

FORMATS = {format.method: format for format in (Fp8Format, CompressedTensorsFormat, Mxfp4Format)}


def checkpoint_format(checkpoint: Checkpoint) -> CheckpointFormat:
    try:
        _check_side_files(checkpoint)
        return _read_format(checkpoint.config)
    except UnsupportedFormatError as error:
        problem = (
            f"This checkpoint is quantized with {error}, which is not supported. Supported: {', '.join(FORMATS)}. "
            "Use such a copy, or a bfloat16 one with --quantization."
        )
    except SetupError as error:
        problem = str(error)
    except (KeyError, TypeError, ValueError, AttributeError, re.error) as error:
        problem = f"The quantization_config in config.json cannot be read ({error!r})."
    if checkpoint.pinned.load_format != "dummy":
        raise SetupError(problem)
    log.warning("The dummy weights ignore the checkpoint's quantization. %s", problem)  # They need only the shapes.
    return CheckpointFormat({})


def _read_format(model_config: Mapping[str, Any]) -> CheckpointFormat:
    config = model_config.get("quantization_config")
    if not config:
        if model_config.get("quantization"):  # as MLX writes it
            raise UnsupportedFormatError("a method (see quantization in config.json)")
        return CheckpointFormat({})
    method = config.get("quant_method", "an unnamed method")
    if method not in FORMATS:
        raise UnsupportedFormatError(method)
    return FORMATS[method](config)


def _check_side_files(checkpoint: Checkpoint) -> None:
    """Some quantizers describe their work only in a file of their own."""
    quantization = checkpoint.config.get("quantization_config")
    names_method = isinstance(quantization, Mapping) and "quant_method" in quantization
    modelopt = checkpoint.source.json(MODELOPT)
    described = modelopt.get("quantization", modelopt)
    algorithm = described.get("quant_algo") if isinstance(described, dict) else described
    # Plain FP8 may be described in config.json too, in a form that is read.
    if algorithm and not (names_method and algorithm == "FP8"):
        raise UnsupportedFormatError(f"modelopt {algorithm} (see {MODELOPT})")
    if names_method:
        return
    for file, usual_method in QUANTIZERS.items():
        if described := checkpoint.source.json(file):
            raise UnsupportedFormatError(f"{described.get('quant_method', usual_method)} (see {file})")
