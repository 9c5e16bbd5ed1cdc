"""FP8 weights with a scale for each block, output or tensor, as DeepSeek and Qwen publish them."""

from collections.abc import Mapping
from typing import Any

from podserve.config.quantization import FP8, Scheme
from podserve.worker.quantization.formats.base import (
    CheckpointFormat,
    ConfigGroup,
    UnsupportedFormatError,
    read_weight_block,
)


class Fp8Format(CheckpointFormat):
    method = "fp8"
    code_tensors = {("", "F8_E4M3"): {FP8}}

    def read_groups(self, config: Mapping[str, Any]) -> list[ConfigGroup]:
        if config.get("fmt") not in ("e4m3", "e4m3fn", "float8_e4m3fn", None):
            raise UnsupportedFormatError(f"fp8 in the format {config['fmt']}")
        if not config.get("weight_block_size"):
            return [ConfigGroup(Scheme(FP8, FP8))]
        height, width = read_weight_block(config["weight_block_size"])
        return [ConfigGroup(Scheme(FP8, FP8, width), height)]

    def scale_suffixes(self, scheme: Scheme) -> tuple[str, ...]:
        return ("_scale_inv", "_scale") if scheme.group_size else super().scale_suffixes(scheme)
