"""llm-compressor's checkpoints, in FP8, int8, int4, NVFP4 and MXFP4."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from podserve.config.quantization import BITS, FP4, FP8, MXFP4, NVFP4, Scheme
from podserve.worker.layers.weights import FUSED_TENSORS
from podserve.worker.loader.parameters import Parameter, find_source
from podserve.worker.quantization.formats.base import (
    EVERY_MODULE,
    CheckpointFormat,
    ConfigGroup,
    Shape,
    UnsupportedFormatError,
    read_weight_block,
)
from podserve.worker.quantization.formats.packing import count_words, signed_codes, signed_zero_points, unpack

NUMBER_TYPES = {("int", 8): "int8", ("int", 4): "int4", ("float", 8): FP8, ("float", 4): FP4}
INTEGERS = {"int8", "int4"}
EMBEDDINGS = ("embed_tokens", "embed_tokens_per_layer", "embeddings")


class CompressedTensorsFormat(CheckpointFormat):
    method = "compressed-tensors"
    code_tensors = {
        ("", "F8_E4M3"): {FP8},
        ("", "I8"): INTEGERS,
        ("_packed", "I32"): INTEGERS,
        ("_packed", "U8"): {FP4},
    }

    def read_groups(self, config: Mapping[str, Any]) -> list[ConfigGroup]:
        if (config.get("sparsity_config") or {}).get("format", "dense") != "dense":
            raise UnsupportedFormatError("compressed-tensors sparsity")
        if config.get("format") == "marlin-24":
            raise UnsupportedFormatError("compressed-tensors in the format marlin-24")
        if config.get("transform_config"):
            raise UnsupportedFormatError("compressed-tensors transforms")
        cache = config.get("kv_cache_scheme") or {}
        if cache.get("type", "float") != "float" or cache.get("num_bits", 8) != 8:
            raise UnsupportedFormatError("a compressed-tensors cache of integers or of 4 bits")
        described = (config.get("config_groups") or {}).values()
        return _by_precedence([_read_group(group, self.model_dtype) for group in described if group["weights"]])

    def adapt(self, parameter: Parameter) -> Parameter:
        """It quantizes only linear modules, so it splits the experts that Llama 4 has in one tensor."""
        if parameter.source.transposed and ".feed_forward.experts." in parameter.path:
            return dataclasses.replace(parameter, source=find_source(parameter.path, FUSED_TENSORS))
        return parameter

    def packed_shape(self, shape: Shape, dtype: str, scheme: Scheme) -> Shape:
        *rows, inputs = shape
        return *rows, {"I32": count_words(inputs, scheme), "U8": math.ceil(inputs / 2)}.get(dtype, inputs)

    def unpack_codes(self, rows: np.ndarray, scheme: Scheme) -> np.ndarray:
        """Integers are unsigned in an int32, and signed if each has a byte of its own."""
        if rows.dtype == np.int32:
            return signed_codes(unpack(rows, scheme), scheme)
        if scheme.weights == "int4":
            return rows.view(np.uint8) & 15
        return unpack(rows, scheme) if scheme.weights == FP4 else rows

    def zero_points_shape(self, scales: Shape, dtype: str, scheme: Scheme) -> Shape:
        """They are packed along the outputs, unlike the codes."""
        if dtype != "I32" or len(scales) < 2:
            return scales
        *experts, outputs, groups = scales
        return *experts, count_words(outputs, scheme), groups

    def unpack_zero_points(self, stored: np.ndarray, scheme: Scheme) -> np.ndarray:
        if stored.dtype != np.int32 or stored.ndim < 2:
            return stored.astype(np.int8)
        return signed_zero_points(unpack(stored.mT, scheme), scheme).mT

    def global_factor(self, stored: np.ndarray) -> np.ndarray:
        return 1 / stored


def _by_precedence(groups: list[ConfigGroup]) -> list[ConfigGroup]:
    """As the library has it: names, then regular expressions in alphabetical order, and then classes."""
    by_name, by_expression, by_class = [], [], []
    for group in groups:
        names = []
        for target in group.targets:
            if target.startswith("re:"):
                by_expression.append(dataclasses.replace(group, targets=(target,)))
            elif not target[:1].isupper():
                names.append(target)
            elif target.endswith("Embedding"):
                names += EMBEDDINGS
            else:  # Linear, or a class of experts
                by_class.append(dataclasses.replace(group, targets=EVERY_MODULE))
        by_name.append(dataclasses.replace(group, targets=tuple(names)))
    return [*by_name, *sorted(by_expression, key=lambda group: group.targets), *by_class]


def _read_group(group: Mapping[str, Any], model_dtype: str) -> ConfigGroup:
    weights, inputs, targets = group["weights"], group.get("input_activations"), tuple(group["targets"])
    weight_type, asymmetric = _number_type(weights, "weights"), not weights.get("symmetric", True)
    if asymmetric and weight_type not in INTEGERS:
        raise UnsupportedFormatError("compressed-tensors floats with zero points")
    height, width = 1, None
    if weights.get("strategy") == "block":
        height, width = read_weight_block(weights["block_structure"])
    elif (weights.get("group_size") or 0) > 0:
        height, width = read_weight_block([1, weights["group_size"]])
    if weight_type == FP4:
        return ConfigGroup(_fp4_scheme(width), height, targets)

    activations = _number_type(inputs, "activations") if inputs else None
    if activations and (asymmetric or BITS[activations] == 4):
        activations = None  # No kernel would multiply in their type, so they would only lose precision.
    # The order `weight`, or `static`, is only that in which the columns were rounded, and leaves the groups in place.
    act_order = bool(width) and weights.get("actorder") in (True, "group", "dynamic")
    scales = model_dtype if width and weight_type in INTEGERS else "float32"
    return ConfigGroup(Scheme(weight_type, activations, width, scales, asymmetric, act_order), height, targets)


def _fp4_scheme(group_size: int | None) -> Scheme:
    for scheme in (NVFP4, MXFP4):
        if scheme.group_size == group_size:
            return scheme
    raise UnsupportedFormatError("compressed-tensors float4 weights other than NVFP4's and MXFP4's")


def _number_type(numbers: Mapping[str, Any], what: str) -> str:
    kind, bits = numbers.get("type", "int"), numbers.get("num_bits", 8)
    if (kind, bits) not in NUMBER_TYPES:
        raise UnsupportedFormatError(f"compressed-tensors {kind}{bits} {what}")
    return NUMBER_TYPES[kind, bits]
