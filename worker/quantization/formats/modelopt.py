"""NVIDIA's Model Optimizer: FP8, NVFP4, or a table that gives each module one of them."""

import dataclasses
import math
import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from podserve.config.quantization import FP4, FP8, NVFP4, Scheme
from podserve.worker.quantization.formats.base import CheckpointFormat, ConfigGroup, Shape, UnsupportedFormatError
from podserve.worker.quantization.formats.packing import unpack

# No kernel multiplies in 4 bits, so NVFP4's activations stay exact.
ALGORITHMS = {
    "FP8": ConfigGroup(Scheme(FP8, FP8)),
    "FP8_PER_CHANNEL_PER_TOKEN": ConfigGroup(Scheme(FP8, FP8)),
    "FP8_PB_WO": ConfigGroup(Scheme(FP8, group_size=128), block_height=128),
    "FP8_BLOCK_SCALES": ConfigGroup(Scheme(FP8, FP8, 128), block_height=128),
    "NVFP4": ConfigGroup(NVFP4),
    "W4A16_NVFP4": ConfigGroup(NVFP4),
}


class ModelOptFormat(CheckpointFormat):
    method = "modelopt"
    code_tensors = {("", "F8_E4M3"): {FP8}, ("", "U8"): {FP4}}
    global_scale_suffix = "_scale_2"
    companions = re.compile(r"\.(weight_scale(_2|_inv)?|input_scale|output_scale)$")

    def read_groups(self, config: Mapping[str, Any]) -> list[ConfigGroup]:
        if str(config.get("kv_cache_quant_algo")).upper() not in ("NONE", "FP8"):
            raise UnsupportedFormatError(f"a modelopt cache in {config['kv_cache_quant_algo']}")
        if not config["quant_algo"]:  # It has only the scales of a cache.
            return []
        if config["quant_algo"] != "MIXED_PRECISION":
            return [_read_algorithm(config)]
        modules: dict[ConfigGroup, list[str]] = {}
        for module, described in config["quantized_layers"].items():
            modules.setdefault(_read_algorithm(described), []).append(module)
        return [dataclasses.replace(group, targets=tuple(names)) for group, names in modules.items()]

    def group_of_codes(self, module: str, types: Collection[str]) -> ConfigGroup | None:
        """Older files name one algorithm for a checkpoint that has both, and the codes' type tells which it is."""
        return super().group_of_codes(module, types) or ALGORITHMS["NVFP4" if FP4 in types else "FP8"]

    def tensor_name(self, weight: str, suffix: str) -> str:
        is_stacked = not weight.endswith(".weight")
        return f"{weight}_weight{suffix}" if is_stacked and suffix else weight + suffix

    def packed_shape(self, shape: Shape, dtype: str, scheme: Scheme) -> Shape:
        return (*shape[:-1], math.ceil(shape[-1] / 2)) if scheme.weights == FP4 else shape

    def unpack_codes(self, rows: np.ndarray, scheme: Scheme) -> np.ndarray:
        return unpack(rows, scheme) if scheme.weights == FP4 else rows


def _read_algorithm(config: Mapping[str, Any]) -> ConfigGroup:
    name = config["quant_algo"].upper()
    if name not in ALGORITHMS:
        raise UnsupportedFormatError(f"modelopt {name}")
    group = ALGORITHMS[name]
    if group.scheme == NVFP4 and config.get("group_size") not in (None, NVFP4.group_size):
        raise UnsupportedFormatError(f"modelopt {name} in groups of {config['group_size']}")
    return group
