"""GPTQ, as AutoGPTQ and GPTQModel write it: unsigned codes packed along inputs, and zero points along outputs."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from podserve.config.quantization import Scheme
from podserve.worker.quantization.formats.base import (
    EVERY_MODULE,
    CheckpointFormat,
    ConfigGroup,
    Shape,
    UnsupportedFormatError,
    read_group_size,
)
from podserve.worker.quantization.formats.packing import count_words, signed_codes, signed_zero_points, unpack

ONE_IN_EACH_FIELD = {"int4": 0x11111111, "int8": 0x01010101}


class QweightFormat(CheckpointFormat):
    """What AWQ has in common with GPTQ."""

    inputs_first = True
    zero_points_suffix = ".qzeros"
    group_index_suffix = ".g_idx"
    # AutoGPTQ saves a bias of zeros for a module that has none.
    companions = re.compile(r"\.(qweight|qzeros|scales|g_idx|bias)$")

    def scale_suffixes(self, scheme: Scheme) -> tuple[str, ...]:
        return (".scales",)

    def zero_points_shape(self, scales: Shape, dtype: str, scheme: Scheme) -> Shape:
        return *scales[:-1], count_words(scales[-1], scheme)


class GptqFormat(QweightFormat):
    method = "gptq"
    code_tensors = {(".qweight", "I32"): {"int4", "int8"}}

    def __init__(self, config: Mapping[str, Any], model_dtype: str = "bfloat16") -> None:
        super().__init__(config, model_dtype)
        layout = str(config.get("checkpoint_format") or config.get("format") or "gptq").lower()
        if config.get("is_marlin_format"):
            layout = "marlin"
        if layout not in ("gptq", "gptq_v2"):
            raise UnsupportedFormatError(f"gptq in the format {layout}")
        if config.get("pack_dtype", "int32") != "int32":
            raise UnsupportedFormatError(f"gptq packed in {config['pack_dtype']}")
        self._is_v1 = layout == "gptq"

    def read_groups(self, config: Mapping[str, Any]) -> list[ConfigGroup]:
        """GPTQModel's `dynamic` has other settings for some modules, by regular expressions."""
        groups = []
        for pattern, changes in (config.get("dynamic") or {}).items():
            if not pattern.startswith("-:"):
                target = f"re:{pattern.removeprefix('+:')}"
                groups.append(ConfigGroup(read_scheme({**config, **changes}), targets=(target,)))
        if config.get("lm_head"):
            groups.append(ConfigGroup(read_scheme(config), targets=("lm_head",)))
        listed = tuple(name for names in config.get("modules_in_block_to_quantize") or () for name in names)
        return [*groups, ConfigGroup(read_scheme(config), targets=listed or EVERY_MODULE)]

    def read_ignored(self, config: Mapping[str, Any]) -> list[str]:
        skipped = [f"re:{pattern[2:]}" for pattern in config.get("dynamic") or () if pattern.startswith("-:")]
        if not config.get("lm_head"):  # Qwen3.5's `dynamic` names the head, which is not quantized for all that.
            skipped.append("lm_head")
        return [*super().read_ignored(config), *skipped]

    def packed_shape(self, shape: Shape, dtype: str, scheme: Scheme) -> Shape:
        return *shape[:-1], count_words(shape[-1], scheme)

    def unpack_codes(self, rows: np.ndarray, scheme: Scheme) -> np.ndarray:
        return signed_codes(unpack(rows, scheme), scheme)

    def unpack_zero_points(self, stored: np.ndarray, scheme: Scheme) -> np.ndarray:
        """Version 1 stores each less one. That is subtracted from whole words, so a 0 borrows from its neighbour."""
        if self._is_v1:
            stored = stored + np.int32(ONE_IN_EACH_FIELD[scheme.weights])
        return signed_zero_points(unpack(stored, scheme), scheme).mT


def read_scheme(config: Mapping[str, Any], method: str = "gptq") -> Scheme:
    if config["bits"] not in (4, 8):
        raise UnsupportedFormatError(f"{method} of {config['bits']} bits")
    group_size = read_group_size(config.get("group_size", -1))
    # Static groups are fixed before the columns are sorted, so they stay in place.
    act_order = bool(group_size and config.get("desc_act") and not config.get("static_groups"))
    return Scheme(f"int{config['bits']}", None, group_size, "float16", not config.get("sym", True), act_order)
