"""AWQ in AutoAWQ's GEMM layout: unsigned 4-bit codes and zero points, both packed along the outputs."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from podserve.config.quantization import Scheme
from podserve.worker.quantization.formats.base import ConfigGroup, Shape, UnsupportedFormatError, read_group_size
from podserve.worker.quantization.formats.gptq import QweightFormat
from podserve.worker.quantization.formats.packing import count_words, signed_codes, signed_zero_points

NIBBLE_OF_OUTPUT = (0, 4, 1, 5, 2, 6, 3, 7)  # A word has its four even outputs, and then the odd ones.


class AwqFormat(QweightFormat):
    method = "awq"
    code_tensors = {(".qweight", "I32"): {"int4"}}

    def read_groups(self, config: Mapping[str, Any]) -> list[ConfigGroup]:
        """The side file has older names for the keys."""
        layout = str(config.get("version") or config.get("checkpoint_format") or config.get("format") or "gemm").lower()
        bits = config.get("bits") or config["w_bit"]
        if layout != "gemm":
            raise UnsupportedFormatError(f"awq in the layout {layout}")
        if bits != 4:
            raise UnsupportedFormatError(f"awq of {bits} bits")
        group_size = read_group_size(config.get("group_size") or config["q_group_size"])
        return [ConfigGroup(Scheme("int4", None, group_size, "float16", asymmetric=True))]

    def packed_shape(self, shape: Shape, dtype: str, scheme: Scheme) -> Shape:
        *experts, outputs, inputs = shape
        return *experts, count_words(outputs, scheme), inputs

    def unpack_codes(self, rows: np.ndarray, scheme: Scheme) -> np.ndarray:
        return signed_codes(_unpack_outputs(rows), scheme)

    def unpack_zero_points(self, stored: np.ndarray, scheme: Scheme) -> np.ndarray:
        return signed_zero_points(_unpack_outputs(stored.mT), scheme)


def _unpack_outputs(words: np.ndarray) -> np.ndarray:
    """Eight rows for each."""
    words = np.ascontiguousarray(words)
    rows = [(words >> 4 * nibble).astype(np.uint8) & 15 for nibble in NIBBLE_OF_OUTPUT]
    return np.stack(rows, axis=-2).reshape(*words.shape[:-2], -1, words.shape[-1])
