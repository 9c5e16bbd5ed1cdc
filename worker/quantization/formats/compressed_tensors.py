"""llm-compressor's checkpoints, in FP8 and int8."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from podserve.config.quantization import FP8, Scheme
from podserve.worker.layers.weights import FUSED_TENSORS
from podserve.worker.loader.parameters import Parameter, find_source
from podserve.worker.quantization.formats.base import (
    CheckpointFormat,
    ConfigGroup,
    Shape,
    UnsupportedFormatError,
    read_weight_block,
)


class CompressedTensorsFormat(CheckpointFormat):
    method = "compressed-tensors"
    code_tensors = {("", "F8_E4M3"): FP8, ("", "I8"): "int8", ("_packed", "I32"): "int8"}

    def read_groups(self, config: Mapping[str, Any]) -> list[ConfigGroup]:
        if (config.get("sparsity_config") or {}).get("format", "dense") != "dense":
            raise UnsupportedFormatError("compressed-tensors sparsity")
        if config.get("transform_config"):
            raise UnsupportedFormatError("compressed-tensors transforms")
        if (config.get("kv_cache_scheme") or {}).get("type", "float") != "float":
            raise UnsupportedFormatError("a compressed-tensors cache of integers")
        groups = [_read_group(group) for group in (config.get("config_groups") or {}).values() if group["weights"]]
        return sorted(groups, key=lambda group: "*" in group.targets)  # A name wins over a class.

    def adapt(self, parameter: Parameter) -> Parameter:
        """It quantizes only linear modules, so it splits the experts that Llama 4 has in one tensor."""
        if parameter.source.transposed and ".feed_forward.experts." in parameter.path:
            return dataclasses.replace(parameter, source=find_source(parameter.path, FUSED_TENSORS))
        return parameter

    def packed_shape(self, shape: Shape, dtype: str) -> Shape:
        return (*shape[:-1], math.ceil(shape[-1] / 4)) if dtype == "I32" else shape

    def unpack_codes(self, rows: np.ndarray) -> np.ndarray:
        """In an int32, each of four codes has 128 added."""
        return rows.view(np.int8) ^ np.int8(-128) if rows.dtype == np.int32 else rows


def _read_group(group: Mapping[str, Any]) -> ConfigGroup:
    weights, inputs = group["weights"], group.get("input_activations")
    weight_type = _number_type(weights, "weights")
    activation_type = _number_type(inputs, "activations") if inputs else None
    if not weights.get("symmetric", True) or weights.get("actorder") in (True, "group", "dynamic"):
        raise UnsupportedFormatError("compressed-tensors weights with zero points or reordered groups")
    height, width = 1, None
    if weights.get("strategy") == "block":
        height, width = read_weight_block(weights["block_structure"])
    elif (weights.get("group_size") or 0) > 0:
        height, width = read_weight_block([1, weights["group_size"]])
    # A target may be the name of a class, and then it is that of all the projections.
    targets = tuple("*" if target[:1].isupper() else target for target in group["targets"])
    return ConfigGroup(Scheme(weight_type, activation_type, width), height, targets)


def _number_type(numbers: Mapping[str, Any], what: str) -> str:
    kind, bits = numbers.get("type", "int"), numbers.get("num_bits", 8)
    if bits != 8 or kind not in ("int", "float"):
        raise UnsupportedFormatError(f"compressed-tensors {kind}{bits} {what}")
    return FP8 if kind == "float" else "int8"
