"""A checkpoint's weights, however each is stored: as numbers, or as codes and scales."""

import math
from collections.abc import Iterable, Sequence

import ml_dtypes
import numpy as np

from podserve.config.errors import SetupError
from podserve.config.quantization import FP4, FP8, Scheme
from podserve.worker.loader.parameters import Parameter
from podserve.worker.loader.safetensors_files import SafetensorsFiles
from podserve.worker.quantization.formats.base import CheckpointFormat
from podserve.worker.quantization.stored_tensors import (
    QuantizedTensor,
    check_fp8,
    check_indices,
    check_plain,
    find_quantized,
)

BYTES = np.arange(256, dtype=np.uint8)
CODE_VALUES = {
    FP8: BYTES.view(ml_dtypes.float8_e4m3fn).astype(np.float32),
    FP4: BYTES[:16].view(ml_dtypes.float4_e2m1fn).astype(np.float32),
    "int8": BYTES.view(np.int8).astype(np.float32),
    "int4": BYTES[:16].view(ml_dtypes.int4).astype(np.float32),
}
POWERS_OF_TWO = BYTES.view(ml_dtypes.float8_e8m0fnu).astype(np.float32)


class StoredWeights:
    """A weight is checked before it is read. Readers see it as rows of some length, and are safe in any thread."""

    def __init__(self, files: SafetensorsFiles, format: CheckpointFormat) -> None:
        self._files, self._format = files, format
        self._quantized: dict[str, QuantizedTensor] = {}
        self._converted: dict[str, np.ndarray] = {}

    def check(self, parameter: Parameter) -> None:
        tensors, spec = self._files.tensors, parameter.spec
        for name, shape in parameter.tensors().items():
            if parameter.source.convert:
                check_indices(tensors, name)
                self._converted[name] = parameter.source.convert(self._files.read(name))
                continue
            if parameter.is_fp8:
                check_fp8(tensors, name, shape)
                continue
            quantized = spec.inputs and find_quantized(tensors, self._format, name, shape, parameter.source.transposed)
            if quantized:
                self._quantized[name] = quantized
            else:
                check_plain(tensors, name, shape, may_be_scalar=spec.optional)

    def scheme(self, names: Iterable[str]) -> Scheme | None:
        """That in which all these are stored, if there is one."""
        schemes = {self._quantized[name].scheme if name in self._quantized else None for name in names}
        return schemes.pop() if len(schemes) == 1 else None

    def are_bfloat16(self, names: Iterable[str]) -> bool:
        return all(name not in self._quantized and self._files.tensors[name].dtype == "BF16" for name in names)

    def has_inputs_first(self, names: Iterable[str]) -> bool:
        """Whether any of these is stored so that a row of it takes reading the whole matrix."""
        return any(name in self._quantized and self._quantized[name].inputs_first for name in names)

    def have_one_order(self, names: Sequence[str]) -> bool:
        """Whether these weights in act-order have the same inputs in each group."""
        first, *others = (self._files.read(str(self._quantized[name].group_index)) for name in names)
        return all(np.array_equal(first, other) for other in others)

    def size(self, name: str) -> int:
        """Its size in bytes, as stored."""
        return self._files.tensors[self._quantized[name].codes if name in self._quantized else name].size

    def numbers(self, name: str, rows: range, length: int) -> np.ndarray:
        if name in self._converted:
            return self._converted[name].reshape(-1, length)[rows.start : rows.stop]
        if name in self._quantized:
            return self._dequantize(name, rows, length)
        if math.prod(self._files.tensors[name].shape) == 1:  # one scale for all heads
            return self._files.read_rows(name, range(1), 1).repeat(len(rows), axis=0)
        return self._files.read_rows(name, rows, length)

    def codes(self, name: str, rows: range, length: int) -> np.ndarray:
        """One to a byte. With act-order, the columns are sorted by group."""
        tensor = self._quantized[name]
        outputs = _subdivide(rows, length // tensor.shape[-1])
        codes = self._read_codes(tensor, outputs)
        if tensor.zero_points and not tensor.scheme.asymmetric:
            self._check_symmetric(tensor)
        if tensor.group_index:
            order = self._order_of_outputs(name, outputs)  # It also refuses an order that the scheme lacks.
            if tensor.scheme.act_order:
                codes = codes.take(order, axis=1)
        return codes.reshape(len(rows), length)

    def scales(self, name: str, rows: range, length: int) -> np.ndarray:
        """As if each output had its own for each group."""
        tensor = self._quantized[name]
        wanted = _scale_rows(tensor, _subdivide(rows, length // tensor.groups))
        first, stop = wanted[0], wanted[-1] + 1
        if tensor.inputs_first and tensor.block_height:
            height = math.ceil(tensor.shape[-2] / tensor.block_height)
            scales = self._read_transposed(tensor.scales, first // height, tensor.groups, height)
            first -= first % height
        else:
            scales = self._files.read_rows(tensor.scales, range(first, stop), tensor.groups)
        scales = scales[wanted - first].reshape(len(rows), length)
        return POWERS_OF_TWO[scales] if scales.dtype == np.uint8 else scales

    def zero_points(self, name: str, rows: range, length: int) -> np.ndarray:
        """One beside each of `scales`."""
        tensor = self._quantized[name]
        zero_points = self._read_zero_points(tensor)
        return zero_points[_scale_rows(tensor, _subdivide(rows, length // tensor.groups))].reshape(len(rows), length)

    def global_scales(self, name: str, rows: range, length: int) -> np.ndarray:
        """As if each output had its own."""
        tensor = self._quantized[name]
        assert tensor.global_scale
        factors = self._format.global_factor(self._files.read(tensor.global_scale).astype(np.float32).ravel())
        experts = np.array(_subdivide(rows, length)) // tensor.shape[-2]
        return factors[experts % len(factors)].reshape(len(rows), length)

    def order(self, name: str, rows: range, length: int) -> np.ndarray:
        """A row for each matrix, with the input that each column of `codes` is for."""
        tensor = self._quantized[name]
        assert tensor.group_index and tensor.scheme.group_size
        groups, in_place = self._files.read_rows(tensor.group_index, rows, length), np.arange(length)
        if (groups == -1).all():  # compressed-tensors leaves that in a module that it did not reorder.
            return np.broadcast_to(in_place, groups.shape)
        order = groups.argsort(kind="stable")
        if (np.take_along_axis(groups, order, axis=1) != in_place // tensor.scheme.group_size).any():
            raise SetupError(f"{tensor.group_index} does not give each group {tensor.scheme.group_size} inputs.")
        if not tensor.scheme.act_order and (order != in_place).any():
            raise SetupError(
                f"{tensor.group_index} reorders the inputs, but the checkpoint's config does not say so. In it, set "
                "desc_act to true and static_groups to false (GPTQ), or actorder to group (compressed-tensors)."
            )
        return order

    def _order_of_outputs(self, name: str, outputs: range) -> np.ndarray:
        *_, height, inputs = self._quantized[name].shape
        index = outputs.start // height
        return self.order(name, range(index, index + 1), inputs)[0]

    def _read_codes(self, tensor: QuantizedTensor, outputs: range) -> np.ndarray:
        """A row for each of these outputs, which are all of one matrix."""
        *experts, height, inputs = tensor.shape
        stored_shape = self._files.tensors[tensor.codes].shape[len(experts) :]
        if not tensor.inputs_first:
            packed = self._files.read_rows(tensor.codes, outputs, math.prod(stored_shape[1:]))
            return self._format.unpack_codes(packed, tensor.scheme)[:, :inputs]
        index, first = divmod(outputs.start, height)
        packed = self._read_transposed(tensor.codes, index, *stored_shape)
        return self._format.unpack_codes(packed, tensor.scheme)[first : first + len(outputs), :inputs]

    def _read_transposed(self, name: str, index: int, rows: int, columns: int) -> np.ndarray:
        """One of the tensor's matrices, which has so many rows and columns as stored."""
        return self._files.read_rows(name, range(index * rows, (index + 1) * rows), columns).T

    def _read_zero_points(self, tensor: QuantizedTensor) -> np.ndarray:
        """All of them, in as many rows as the scales have."""
        assert tensor.zero_points
        zero_points = self._format.unpack_zero_points(self._files.read(tensor.zero_points), tensor.scheme)
        if not tensor.block_height:
            return zero_points.reshape(-1, 1)[:1]
        by_matrix = zero_points.reshape(math.prod(tensor.shape[:-2]), -1, tensor.groups)
        return by_matrix[:, : math.ceil(tensor.shape[-2] / tensor.block_height)].reshape(-1, tensor.groups)

    def _check_symmetric(self, tensor: QuantizedTensor) -> None:
        """Any one value will do, since GPTQ's two versions are often mislabelled, and both mean the middle."""
        zero_points = self._read_zero_points(tensor)
        if zero_points.min() != zero_points.max():
            raise SetupError(
                f"The zero points in {tensor.zero_points} differ, but the checkpoint's config calls it symmetric. In "
                "it, set sym (GPTQ) or symmetric (compressed-tensors) to false."
            )

    def _dequantize(self, name: str, rows: range, length: int) -> np.ndarray:
        tensor = self._quantized[name]
        scheme, inputs = tensor.scheme, tensor.shape[-1]
        outputs = _subdivide(rows, length // inputs)

        def for_each_input(of_groups: np.ndarray) -> np.ndarray:
            of_groups = of_groups.astype(np.float32)
            return of_groups.repeat(scheme.group_size, axis=1)[:, :inputs] if scheme.group_size else of_groups

        values = CODE_VALUES[scheme.weights][self.codes(name, outputs, inputs).view(np.uint8)]
        if scheme.asymmetric:
            values -= for_each_input(self.zero_points(name, outputs, tensor.groups))
        values *= for_each_input(self.scales(name, outputs, tensor.groups))
        if scheme.has_global_scale:
            values *= self.global_scales(name, outputs, 1)
        if scheme.act_order:
            values = values.take(self._order_of_outputs(name, outputs).argsort(), axis=1)
        return values.reshape(len(rows), length)


def _scale_rows(tensor: QuantizedTensor, outputs: range) -> np.ndarray:
    """The row of scales that each of these outputs has."""
    height, block_height = tensor.shape[-2], tensor.block_height
    expert, output = np.divmod(np.array(outputs), height)
    return expert * math.ceil(height / block_height) + output // block_height if block_height else np.zeros_like(output)


def _subdivide(rows: range, parts: int) -> range:
    """The same items, as rows that are so many times shorter."""
    return range(rows.start * parts, rows.stop * parts)
