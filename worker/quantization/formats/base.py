"""What a format of quantized checkpoint must say: which weights it quantizes and how, and how to read their tensors.

`quantization_config` is only a forecast, for planning. In the end each tensor's own type decides.
"""

import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from podserve.common.checkpoint.tensor_names import plain_name
from podserve.config.quantization import Scheme
from podserve.worker.loader.parameters import Parameter

Shape = tuple[int, ...]

TEXT_MODEL_PREFIXES = ("model.", "language_model.model.", "model.language_model.", "backbone.")


class UnsupportedFormatError(Exception):
    """Its message names the method, or the variant of one."""


@dataclass(frozen=True)
class ConfigGroup:
    """Modules that are quantized alike."""

    scheme: Scheme
    block_height: int = 1  # The outputs that share a scale, unless each has its own or all have one.
    targets: tuple[str, ...] = ("*",)


class CheckpointFormat:
    """By itself, the format of a checkpoint that is not quantized."""

    method: ClassVar[str] = ""  # the `quant_method` that it matches
    # How a quantized weight is recognised: the suffix on its name and the dtype of its codes, and the type they encode.
    code_tensors: ClassVar[Mapping[tuple[str, str], str]] = {}
    # The ends of the names of a quantized weight's other tensors. Activations are scaled on the fly, so we need few.
    companions: ClassVar[re.Pattern[str]] = re.compile(
        r"\.(weight_(scale|scale_inv|packed|shape|zero_point)|(input|output)_(scale|zero_point))$"
    )

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.groups = self.read_groups(config)
        lists = (config.get(key) or () for key in ("modules_to_not_convert", "ignored_layers", "ignore"))
        self._ignored = tuple(name for names in lists for name in names)
        for entries in (self._ignored, *(group.targets for group in self.groups)):
            _pattern(entries)  # A faulty one raises now.

    def read_groups(self, config: Mapping[str, Any]) -> list[ConfigGroup]:
        """The groups in `quantization_config`. The first group that targets a module has it."""
        return []

    def adapt(self, parameter: Parameter) -> Parameter:
        """For a producer that arranges a parameter's tensors otherwise than the model's own checkpoints do."""
        return parameter

    def weight_of(self, tensor: str) -> str:
        """The weight that a tensor belongs to. Any other tensor is its own."""
        return self.companions.sub(".weight", tensor)

    def packed_shape(self, shape: Shape, dtype: str) -> Shape:
        """That of the codes of a weight of this shape."""
        return shape

    def unpack_codes(self, rows: np.ndarray) -> np.ndarray:
        """Turn rows as they are stored into one code a byte."""
        return rows

    def scale_suffixes(self, scheme: Scheme) -> tuple[str, ...]:
        """What the name of a weight's scales may add to its own, the usual first. A scale is always a factor."""
        return "_scale", "_scale_inv"

    def group_of(self, module: str) -> ConfigGroup | None:
        return next((group for group in self.groups if _matches(group.targets, module)), None)

    def expected_scheme(self, module: str) -> Scheme | None:
        group = None if _matches(self._ignored, module) else self.group_of(module)
        return group.scheme if group else None


def read_weight_block(sizes: Sequence[int]) -> tuple[int, int]:
    height, width = sizes
    if not all(isinstance(size, int) and size > 0 for size in sizes):
        raise ValueError(f"a block of {sizes}")
    return height, width


@functools.cache
def _pattern(entries: tuple[str, ...]) -> re.Pattern[str]:
    """An entry is a regular expression after `re:`, or else whole words of a name: layers.1 is not layers.10."""
    expressions = [entry.removeprefix("re:") for entry in entries if entry.startswith("re:")]
    names = [re.escape(plain_name(entry)).replace(r"\*", ".*") for entry in entries if not entry.startswith("re:")]
    any_name = "|".join(names) or "(?!)"
    return re.compile("|".join([rf"(?:.*\.)?(?:{any_name})(?:\.|$)", *expressions]))


def _matches(entries: tuple[str, ...], module: str) -> bool:
    return any(_pattern(entries).match(module.replace("model.", prefix, 1)) for prefix in TEXT_MODEL_PREFIXES)
