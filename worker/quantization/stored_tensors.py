"""Finds the tensors in which a checkpoint has a weight, and checks their shapes and types."""

import dataclasses
import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

from podserve.common.checkpoint.tensor_list import Tensor
from podserve.config.errors import SetupError
from podserve.config.quantization import BITS, Scheme
from podserve.worker.loader.safetensors_files import FLOAT_TYPES, INDEX_TYPES
from podserve.worker.quantization.formats.base import CheckpointFormat, ConfigGroup, Shape

Tensors = Mapping[str, Tensor]

POWER_OF_TWO_TYPES = ("U8", "F8_E8M0")
ZERO_POINT_TYPES = ("I8", "I32")


class QuantizedTensor(NamedTuple):
    scheme: Scheme
    shape: Shape  # of the weight
    inputs_first: bool  # Its codes and scales are stored transposed.
    codes: str
    scales: str
    block_height: int  # outputs for each row of scales, or 0 if the whole tensor has one scale
    # A checkpoint may have these two even if the scheme has no use for them.
    zero_points: str | None = None
    group_index: str | None = None
    global_scale: str | None = None

    @property
    def groups(self) -> int:
        return math.ceil(self.shape[-1] / (self.scheme.group_size or self.shape[-1]))


def check_plain(tensors: Tensors, name: str, shape: Shape, may_be_scalar: bool) -> None:
    if name not in tensors:
        raise _missing(name)
    stored = tensors[name].shape
    is_convolution = len(stored) > len(shape) == 2 and (stored[0], math.prod(stored[1:])) == shape
    is_scale = may_be_scalar and math.prod(stored) in (1, math.prod(shape))
    if tensors[name].dtype not in FLOAT_TYPES:
        raise _unexplained(name, tensors[name].dtype)
    if stored != shape and not (is_convolution or is_scale):
        raise _wrong_shape(name, stored, shape)
    if f"{name}_scale_inv" in tensors:
        raise SetupError(f"{name} is stored as {tensors[name].dtype}, and yet has the scales of a quantized tensor.")


def check_fp8(tensors: Tensors, name: str, shape: Shape) -> None:
    _require(tensors, name, ["F8_E4M3"])
    _require_shape(tensors, name, shape)


def check_indices(tensors: Tensors, name: str) -> None:
    _require(tensors, name, INDEX_TYPES)


def find_quantized(
    tensors: Tensors, format: CheckpointFormat, name: str, shape: Shape, transposed: bool
) -> QuantizedTensor | None:
    """None if the weight has no codes. With `transposed`, the model's own checkpoints and `shape` have inputs first."""
    shape, inputs_first = _transposed(shape) if transposed else shape, transposed or format.inputs_first
    for (suffix, dtype), types in format.code_tensors.items():
        codes = format.tensor_name(name, suffix)
        if codes in tensors and tensors[codes].dtype == dtype:
            group = format.group_of_codes(name.removesuffix(".weight"), types)
            if not group:
                raise _unexplained(codes, dtype)
            tensor = _with_scales(tensors, format, name, shape, inputs_first, codes, group)
            return _with_companions(tensors, format, name, tensor)
    return None


def _with_scales(
    tensors: Tensors,
    format: CheckpointFormat,
    name: str,
    shape: Shape,
    inputs_first: bool,
    codes: str,
    group: ConfigGroup,
) -> QuantizedTensor:
    scheme = group.scheme

    def as_stored(shape: Shape) -> Shape:
        return _transposed(shape) if inputs_first else shape

    packed_shape = as_stored(format.packed_shape(shape, tensors[codes].dtype, scheme))
    if tensors[codes].shape != packed_shape:
        raise _wrong_shape(codes, tensors[codes].shape, packed_shape)
    candidates = [format.tensor_name(name, suffix) for suffix in format.scale_suffixes(scheme)]
    scales = next((candidate for candidate in candidates if candidate in tensors), candidates[0])
    dtype = _require(tensors, scales, ["F8_E4M3"] if scheme.has_global_scale else [*FLOAT_TYPES, *POWER_OF_TWO_TYPES])
    if BITS[scheme.scales] == 16 and dtype in FLOAT_TYPES:  # Any other type of that size would round them.
        scheme = dataclasses.replace(scheme, scales=FLOAT_TYPES[dtype].name)

    # Only the shape of the scales tells whether they are for each block, each output, each expert or the tensor.
    *experts, outputs, _ = shape
    expected = []
    for height in (group.block_height, 1) if scheme.group_size else (1, outputs, 0):
        tensor = QuantizedTensor(scheme, shape, inputs_first, codes, scales, height)
        expected.append(as_stored((*experts, math.ceil(outputs / height), tensor.groups)) if height else ())
        if _squeezed(tensors[scales].shape) == _squeezed(expected[-1]):
            return tensor
    raise _wrong_shape(scales, tensors[scales].shape, expected[0])


def _with_companions(tensors: Tensors, format: CheckpointFormat, name: str, tensor: QuantizedTensor) -> QuantizedTensor:
    scheme, (*experts, _, inputs) = tensor.scheme, tensor.shape

    zero_points = format.tensor_name(name, format.zero_points_suffix)
    found = tensors.get(zero_points)  # It may be empty, as for a gate with too few outputs to fill a word.
    if scheme.asymmetric or (found and found.dtype == "I32" and found.size):
        dtype = _require(tensors, zero_points, ZERO_POINT_TYPES)
        _require_shape(tensors, zero_points, format.zero_points_shape(tensors[tensor.scales].shape, dtype, scheme))
        tensor = tensor._replace(zero_points=zero_points)

    group_index = format.tensor_name(name, format.group_index_suffix)
    if scheme.act_order or (group_index in tensors and tensor.groups > 1):
        _require(tensors, group_index, ["I32"])
        _require_shape(tensors, group_index, (*experts, inputs))
        tensor = tensor._replace(group_index=group_index)

    if scheme.has_global_scale:
        global_scale = format.tensor_name(name, format.global_scale_suffix)
        _require(tensors, global_scale, FLOAT_TYPES)
        if math.prod(tensors[global_scale].shape) > 1:
            _require_shape(tensors, global_scale, tuple(experts))
        tensor = tensor._replace(global_scale=global_scale)
    return tensor


def _require(tensors: Tensors, name: str, dtypes: Collection[str]) -> str:
    """Its dtype."""
    if name not in tensors:
        raise _missing(name)
    if tensors[name].dtype not in dtypes:
        raise SetupError(f"{name} is stored as {tensors[name].dtype}, but config.json calls for {' or '.join(dtypes)}.")
    return tensors[name].dtype


def _require_shape(tensors: Tensors, name: str, shape: Shape) -> None:
    if _squeezed(tensors[name].shape) != _squeezed(shape):
        raise _wrong_shape(name, tensors[name].shape, shape)


def _transposed(shape: Shape) -> Shape:
    return *shape[:-2], shape[-1], shape[-2]


def _squeezed(shape: Shape) -> list[int]:
    return [size for size in shape if size != 1]


def _missing(name: str) -> SetupError:
    return SetupError(f"The checkpoint lacks the tensor {name}, which its config.json calls for.")


def _wrong_shape(name: str, shape: Shape, wanted: Shape) -> SetupError:
    return SetupError(f"{name} has shape {shape}, but config.json calls for {wanted}.")


def _unexplained(name: str, dtype: str) -> SetupError:
    return SetupError(
        f"{name} is stored as {dtype}, which no quantization_config in config.json explains. Without one, it must be "
        f"{', '.join(FLOAT_TYPES)}."
    )
