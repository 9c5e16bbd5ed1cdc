"""A checkpoint's weights, however each is stored: as numbers, or as codes and scales."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import ml_dtypes
import numpy as np

from podserve.config.errors import SetupError
from podserve.config.quantization import FP4, FP8, Scheme
from podserve.worker.loader.safetensors_files import FLOAT_TYPES, SafetensorsFiles
from podserve.worker.quantization.formats.base import CheckpointFormat, Shape

BYTES = np.arange(256, dtype=np.uint8)
CODE_VALUES = {
    FP8: BYTES.view(ml_dtypes.float8_e4m3fn).astype(np.float32),
    FP4: BYTES[:16].view(ml_dtypes.float4_e2m1fn).astype(np.float32),
    "int8": BYTES.view(np.int8).astype(np.float32),
    "int4": BYTES[:16].view(ml_dtypes.int4).astype(np.float32),
}
POWERS_OF_TWO = BYTES.view(ml_dtypes.float8_e8m0fnu).astype(np.float32)


class QuantizedTensor(NamedTuple):
    scheme: Scheme
    shape: Shape  # of the weight
    codes: str
    scales: str
    block_height: int  # outputs for each row of scales, or 0 if the whole tensor has one scale

    @property
    def groups(self) -> int:
        return math.ceil(self.shape[-1] / (self.scheme.group_size or self.shape[-1]))


class StoredWeights:
    """A weight is checked before it is read. Readers see it as rows of some length, and are safe in any thread."""

    def __init__(self, files: SafetensorsFiles, format: CheckpointFormat) -> None:
        self._files, self._format = files, format
        self._quantized: dict[str, QuantizedTensor] = {}

    def check(self, name: str, shape: Shape, may_be_quantized: bool, may_be_scalar: bool) -> None:
        tensors = self._files.tensors
        if may_be_quantized:
            for (suffix, dtype), weights in self._format.code_tensors.items():
                if name + suffix in tensors and tensors[name + suffix].dtype == dtype:
                    self._quantized[name] = self._check_quantized(name, shape, name + suffix, weights)
                    return
        if name not in tensors:
            raise _missing(name)
        stored = tensors[name].shape
        is_convolution = len(stored) > len(shape) == 2 and (stored[0], math.prod(stored[1:])) == shape
        is_scale = may_be_scalar and math.prod(stored) in (1, math.prod(shape))
        if stored != shape and not (is_convolution or is_scale):
            raise _wrong_shape(name, stored, shape)
        if tensors[name].dtype not in FLOAT_TYPES:
            raise _wrong_dtype(name, tensors[name].dtype)
        if f"{name}_scale_inv" in tensors:
            raise SetupError(
                f"{name} is stored as {tensors[name].dtype}, and yet has the scales of a quantized tensor."
            )

    def scheme(self, names: Iterable[str]) -> Scheme | None:
        """That in which all these are stored, if there is one."""
        schemes = {self._quantized[name].scheme if name in self._quantized else None for name in names}
        return schemes.pop() if len(schemes) == 1 else None

    def are_bfloat16(self, names: Iterable[str]) -> bool:
        return all(name not in self._quantized and self._files.tensors[name].dtype == "BF16" for name in names)

    def size(self, name: str) -> int:
        """Its size in bytes, as stored."""
        return self._files.tensors[self._quantized[name].codes if name in self._quantized else name].size

    def numbers(self, name: str, rows: range, length: int) -> np.ndarray:
        if name in self._quantized:
            return self._dequantize(name, rows, length)
        if math.prod(self._files.tensors[name].shape) == 1:  # one scale for all heads
            return self._files.read_rows(name, range(1), 1).repeat(len(rows), axis=0)
        return self._files.read_rows(name, rows, length)

    def codes(self, name: str, rows: range, length: int) -> np.ndarray:
        """One to a byte."""
        tensor = self._quantized[name]
        inputs, items = tensor.shape[-1], math.prod(self._files.tensors[tensor.codes].shape[len(tensor.shape) - 1 :])
        packed = self._files.read_rows(tensor.codes, _subdivide(rows, length // inputs), items)
        return self._format.unpack_codes(packed)[:, :inputs].reshape(len(rows), length)

    def scales(self, name: str, rows: range, length: int) -> np.ndarray:
        """As if each output had its own for each group."""
        tensor = self._quantized[name]
        outputs, height = tensor.shape[-2], tensor.block_height
        expert, output = np.divmod(np.array(_subdivide(rows, length // tensor.groups)), outputs)
        stored_rows = expert * math.ceil(outputs / height) + output // height if height else np.zeros_like(output)
        scales = self._files.read_rows(tensor.scales, range(stored_rows[0], stored_rows[-1] + 1), tensor.groups)
        scales = POWERS_OF_TWO[scales] if scales.dtype == np.uint8 else scales.astype(np.float32)
        return scales[stored_rows - stored_rows[0]].reshape(len(rows), length)

    def _dequantize(self, name: str, rows: range, length: int) -> np.ndarray:
        tensor = self._quantized[name]
        inputs, group_size = tensor.shape[-1], tensor.scheme.group_size
        codes = self.codes(name, rows, length).view(np.uint8)
        values = CODE_VALUES[tensor.scheme.weights][codes].reshape(-1, inputs)
        scales = self.scales(name, rows, length // inputs * tensor.groups).reshape(-1, tensor.groups)
        values *= scales.repeat(group_size, axis=1)[:, :inputs] if group_size else scales
        return values.reshape(len(rows), length)

    def _check_quantized(self, name: str, shape: Shape, codes: str, weights: str) -> QuantizedTensor:
        tensors = self._files.tensors
        packed_shape = self._format.packed_shape(shape, tensors[codes].dtype)
        if tensors[codes].shape != packed_shape:
            raise _wrong_shape(codes, tensors[codes].shape, packed_shape)
        group = self._format.group_of(name.removesuffix(".weight"))
        if not group or group.scheme.weights != weights:
            raise _wrong_dtype(codes, tensors[codes].dtype)
        candidates = [name + suffix for suffix in self._format.scale_suffixes(group.scheme)]
        scales = next((candidate for candidate in candidates if candidate in tensors), None)
        if not scales:
            raise _missing(candidates[0])
        if tensors[scales].dtype not in (*FLOAT_TYPES, "U8", "F8_E8M0"):
            raise _wrong_dtype(scales, tensors[scales].dtype)

        # Only the shape of the scales tells whether they are for each block, each output, each expert or the tensor.
        *experts, outputs, _ = shape
        heights = (group.block_height, 1) if group.scheme.group_size else (1, outputs, 0)
        expected = []
        for height in heights:
            tensor = QuantizedTensor(group.scheme, shape, codes, scales, height)
            expected.append((*experts, math.ceil(outputs / height), tensor.groups) if height else ())
            if _squeezed(tensors[scales].shape) == _squeezed(expected[-1]):
                return tensor
        raise _wrong_shape(scales, tensors[scales].shape, expected[0])


def _squeezed(shape: Shape) -> list[int]:
    return [size for size in shape if size != 1]


def _subdivide(rows: range, parts: int) -> range:
    """The same items, as rows that are so many times shorter."""
    return range(rows.start * parts, rows.stop * parts)


def _missing(name: str) -> SetupError:
    return SetupError(f"The checkpoint lacks the tensor {name}, which its config.json calls for.")


def _wrong_shape(name: str, shape: Shape, wanted: Shape) -> SetupError:
    return SetupError(f"{name} has shape {shape}, but config.json calls for {wanted}.")


def _wrong_dtype(name: str, dtype: str) -> SetupError:
    return SetupError(
        f"{name} is stored as {dtype}, which no quantization_config in config.json explains. Without one, it must be "
        f"{', '.join(FLOAT_TYPES)}."
    )
