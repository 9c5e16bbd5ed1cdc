"""What a format of quantized checkpoint must say: which weights it quantizes and how, and how to read their tensors.

`quantization_config` is only a forecast, for planning. In the end each tensor's own type decides.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from podserve.config.quantization import Scheme
from podserve.worker.loader.parameters import Parameter
from podserve.worker.quantization.formats.module_names import ModuleNames

Shape = tuple[int, ...]

EVERY_MODULE = ("*",)
# A tensor of all the experts has no `.weight` in its name, and nor have its scales.
OF_STACKED_EXPERTS = re.compile(r"(?<=_proj)_(scale_inv|weight_scale|weight_scale_2|input_scale|activation_scale)$")


class UnsupportedFormatError(Exception):
    """Its message names the method, or the variant of one."""


@dataclass(frozen=True)
class ConfigGroup:
    """Modules that are quantized alike."""

    scheme: Scheme
    block_height: int = 1  # The outputs that share a scale, unless each has its own or all have one.
    targets: tuple[str, ...] = EVERY_MODULE


class CheckpointFormat:
    """By itself, the format of a checkpoint that is not quantized."""

    method: ClassVar[str] = ""  # the `quant_method` that it matches
    # How a quantized weight is recognised: the suffix and the dtype of its codes, and the types that they may encode.
    code_tensors: ClassVar[Mapping[tuple[str, str], Collection[str]]] = {}
    inputs_first: ClassVar[bool] = False  # Codes and scales are stored transposed, in any model.
    zero_points_suffix: ClassVar[str] = "_zero_point"
    group_index_suffix: ClassVar[str] = "_g_idx"  # the group of each input, for act-order
    global_scale_suffix: ClassVar[str] = "_global_scale"
    # The ends of the names of a quantized weight's other tensors. Activations are scaled on the fly, so we need few.
    companions: ClassVar[re.Pattern[str]] = re.compile(
        r"\.(weight_(scale_inv|packed|shape|g_idx)|(weight|input|output)_(scale|zero_point|global_scale)|activation_scale)$"
    )

    def __init__(self, config: Mapping[str, Any], model_dtype: str = "bfloat16") -> None:
        self.model_dtype = model_dtype  # that of the checkpoint's other tensors
        self.groups = self.read_groups(config)
        self._targets = [ModuleNames(group.targets) for group in self.groups]
        self._ignored = ModuleNames(self.read_ignored(config))

    def read_groups(self, config: Mapping[str, Any]) -> list[ConfigGroup]:
        """The groups in `quantization_config`. The first group that targets a module has it."""
        return []

    def read_ignored(self, config: Mapping[str, Any]) -> list[str]:
        keys = "modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules"
        return [name for key in keys for name in config.get(key) or ()]

    def adapt(self, parameter: Parameter) -> Parameter:
        """For a producer that arranges a parameter's tensors otherwise than the model's own checkpoints do."""
        return parameter

    def weight_of(self, tensor: str) -> str:
        """The weight that a tensor belongs to. Any other tensor is its own."""
        return OF_STACKED_EXPERTS.sub("", self.companions.sub(".weight", tensor))

    def belongs_to(self, tensor: str, wanted: Collection[str]) -> bool:
        """Whether it is one of these, or a part of one."""
        return tensor in wanted or self.weight_of(tensor) in wanted

    def tensor_name(self, weight: str, suffix: str) -> str:
        """A suffix that begins with a dot replaces `.weight`."""
        return weight.removesuffix(".weight") + suffix if suffix.startswith(".") else weight + suffix

    def packed_shape(self, shape: Shape, dtype: str, scheme: Scheme) -> Shape:
        """That of the codes of a weight of this shape. Both have the outputs before the inputs."""
        return shape

    def unpack_codes(self, rows: np.ndarray, scheme: Scheme) -> np.ndarray:
        """Turn rows of that shape into one code a byte. Integers are signed, and four bits are a byte's low half."""
        return rows

    def scale_suffixes(self, scheme: Scheme) -> tuple[str, ...]:
        """Those that a weight's scales may have, the usual first. A scale is always a factor."""
        return "_scale", "_scale_inv"

    def zero_points_shape(self, scales: Shape, dtype: str, scheme: Scheme) -> Shape:
        """That of the zero points beside scales of this shape, both as they are stored."""
        return scales

    def unpack_zero_points(self, stored: np.ndarray, scheme: Scheme) -> np.ndarray:
        """As int8, with the outputs before the groups, and any padding after the outputs. They are signed."""
        return stored

    def global_factor(self, stored: np.ndarray) -> np.ndarray:
        """What a stored global scale multiplies the weights by."""
        return stored

    def group_of(self, module: str) -> ConfigGroup | None:
        for group, targets in zip(self.groups, self._targets, strict=True):
            if module in targets:
                return group
        return None

    def group_of_codes(self, module: str, types: Collection[str]) -> ConfigGroup | None:
        """That of a module whose codes are found to have one of these types."""
        group = self.group_of(module)
        return group if group and group.scheme.weights in types else None

    def names_module(self, module: str) -> bool:
        """Whether a group singles the module out, and it is not ignored."""
        group = self.group_of(module)
        return bool(group and "*" not in group.targets and module not in self._ignored)

    def expected_scheme(self, module: str) -> Scheme | None:
        group = None if module in self._ignored else self.group_of(module)
        return group.scheme if group else None


def read_group_size(size: Any) -> int | None:
    """-1 is one group for all inputs."""
    return None if size == -1 else read_weight_block([1, size])[1]


def read_weight_block(sizes: Sequence[int]) -> tuple[int, int]:
    height, width = sizes
    if not all(isinstance(size, int) and size > 0 for size in sizes):
        raise ValueError(f"a block of {sizes}")
    return height, width
