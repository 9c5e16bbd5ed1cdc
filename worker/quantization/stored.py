"""A checkpoint's weights, however each is stored: as numbers, or as codes and scales."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import ml_dtypes
import numpy as np

from podserve.config.errors import SetupError
from podserve.config.published import Published
from podserve.config.schemes import FP4, FP8, Scheme
from podserve.worker.loader.tensors import FLOAT_TYPES, TensorFiles

BYTES = np.arange(256, dtype=np.uint8)
VALUES = {  # of each code
    FP8: BYTES.view(ml_dtypes.float8_e4m3fn).astype(np.float32),
    FP4: BYTES[:16].view(ml_dtypes.float4_e2m1fn).astype(np.float32),
    "int8": BYTES.view(np.int8).astype(np.float32),
}
POWERS_OF_TWO = BYTES.view(ml_dtypes.float8_e8m0fnu).astype(np.float32)


class Container(NamedTuple):
    """How a producer stores a quantized weight. Its tensors have the weight's name and a suffix."""

    suffix: str
    dtype: str
    weights: str
    scales: tuple[str, ...]
    per_item: int = 1  # codes

    def shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        items = -(-shape[-1] // self.per_item)
        return (*shape[:-1], -(-items // 16), 16) if self.weights == FP4 else (*shape[:-1], items)


CONTAINERS = (
    Container("", "F8_E4M3", FP8, ("_scale_inv", "_scale")),  # Either is a factor.
    Container("", "I8", "int8", ("_scale",)),
    Container("_packed", "I32", "int8", ("_scale",), per_item=4),  # Each has 128 added.
    Container("_blocks", "U8", FP4, ("_scales",), per_item=2),  # The first is in the low half.
)


class Coded(NamedTuple):
    container: Container
    scheme: Scheme
    shape: tuple[int, ...]
    scales: str
    height: int  # outputs for each row of scales, or 0 if the whole tensor has one scale

    @property
    def tiles(self) -> int:
        return -(-self.shape[-1] // (self.scheme.tile or self.shape[-1]))


class StoredWeights:
    """A weight is checked before it is read. Readers see it as rows of some length, and are safe in any thread."""

    def __init__(self, files: TensorFiles, published: Published | None) -> None:
        self._files, self._published = files, published
        self._coded: dict[str, Coded] = {}

    def check(self, name: str, shape: tuple[int, ...], may_be_coded: bool, may_be_scalar: bool) -> None:
        tensors = self._files.tensors
        for container in CONTAINERS if may_be_coded and self._published else ():
            if (found := tensors.get(name + container.suffix)) and found.dtype == container.dtype:
                self._expect(name + container.suffix, container.shape(shape))
                self._coded[name] = self._describe(name, shape, container)
                return
        if not (tensor := tensors.get(name)):
            raise _lacking(name)
        is_patches = len(tensor.shape) == 4 and (tensor.shape[0], math.prod(tensor.shape[1:])) == shape
        if not (is_patches or (may_be_scalar and math.prod(tensor.shape) in (1, math.prod(shape)))):
            self._expect(name, shape, (shape[0], 1, *shape[1:]))  # The second is how convolutions are stored.
        if tensor.dtype not in FLOAT_TYPES:
            raise _unexpected(name, tensor.dtype)
        if f"{name}_scale_inv" in tensors:
            raise SetupError(f"{name} is stored as {tensor.dtype}, and yet has the scales of a quantized tensor.")

    def scheme(self, names: Iterable[str]) -> Scheme | None:
        """That in which all these are stored, if there is one."""
        schemes = {coded.scheme if (coded := self._coded.get(name)) else None for name in names}
        return schemes.pop() if len(schemes) == 1 else None

    def are_bfloat16(self, names: Iterable[str]) -> bool:
        return all(name not in self._coded and self._files.tensors[name].dtype == "BF16" for name in names)

    def size(self, name: str) -> int:
        """In bytes, as stored."""
        tensor = self._files.tensors[name + self._coded[name].container.suffix if name in self._coded else name]
        return tensor.end - tensor.start

    def numbers(self, name: str, rows: range, length: int) -> np.ndarray:
        if not (coded := self._coded.get(name)):
            if math.prod(self._files.tensors[name].shape) == 1:
                return self._files.read_rows(name, range(1), 1).repeat(len(rows), axis=0)
            return self._files.read_rows(name, rows, length)
        inputs = coded.shape[-1]
        values = VALUES[coded.scheme.weights][self.codes(name, rows, length).view(np.uint8)].reshape(-1, inputs)
        scales = self.scales(name, rows, length // inputs * coded.tiles).reshape(-1, coded.tiles)
        values *= scales.repeat(coded.scheme.tile, axis=1)[:, :inputs] if coded.scheme.tile else scales
        return values.reshape(len(rows), length)

    def codes(self, name: str, rows: range, length: int) -> np.ndarray:
        """One to a byte."""
        container, _, shape, _, _ = self._coded[name]
        items = math.prod(container.shape(shape)[len(shape) - 1 :])
        codes = self._files.read_rows(name + container.suffix, _finer(rows, length // shape[-1]), items)
        if container.weights == FP4:
            codes = np.stack([codes & 15, codes >> 4], axis=-1).reshape(len(codes), -1)
        elif container.per_item > 1:
            codes = codes.view(np.int8) ^ np.int8(-128)
        return codes[:, : shape[-1]].reshape(len(rows), length)

    def scales(self, name: str, rows: range, length: int) -> np.ndarray:
        """As if each output had its own for each tile."""
        coded = self._coded[name]
        matrix, output = np.divmod(np.array(_finer(rows, length // coded.tiles)), coded.shape[-2])
        at = matrix * -(-coded.shape[-2] // coded.height) + output // coded.height if coded.height else 0 * output
        scales = self._files.read_rows(coded.scales, range(at[0], at[-1] + 1), coded.tiles)
        scales = POWERS_OF_TWO[scales] if scales.dtype == np.uint8 else scales.astype(np.float32)
        return scales[at - at[0]].reshape(len(rows), length)

    def _describe(self, name: str, shape: tuple[int, ...], container: Container) -> Coded:
        assert self._published
        tensors, storage = self._files.tensors, self._published.storage(name.removesuffix(".weight"))
        if not storage or storage.scheme.weights != container.weights:
            raise _unexpected(name + container.suffix, container.dtype)
        if not (scales := next((name + suffix for suffix in container.scales if name + suffix in tensors), None)):
            is_inverse = self._published.method == "fp8" and storage.scheme.tile
            raise _lacking(name + container.scales[0 if is_inverse else -1])
        if tensors[scales].dtype not in (*FLOAT_TYPES, "U8", "F8_E8M0"):
            raise _unexpected(scales, tensors[scales].dtype)
        coded, (*experts, outputs, _) = Coded(container, storage.scheme, shape, scales, 0), shape
        heights = (storage.height, 1) if storage.scheme.tile else (1, outputs, 0)
        shapes = [(*experts, -(-outputs // height), coded.tiles) if height else () for height in heights]
        for height, fitting in zip(heights, shapes, strict=True):
            if [size for size in tensors[scales].shape if size != 1] == [size for size in fitting if size != 1]:
                return coded._replace(height=height)
        raise _misshapen(scales, tensors[scales].shape, shapes[0])

    def _expect(self, name: str, *shapes: tuple[int, ...]) -> None:
        if (shape := self._files.tensors[name].shape) not in shapes:
            raise _misshapen(name, shape, shapes[0])


def _finer(rows: range, parts: int) -> range:
    return range(rows.start * parts, rows.stop * parts)


def _lacking(name: str) -> SetupError:
    return SetupError(f"The checkpoint lacks the tensor {name}, which its config.json calls for.")


def _misshapen(name: str, shape: tuple[int, ...], wanted: tuple[int, ...]) -> SetupError:
    return SetupError(f"{name} has shape {shape}, but config.json calls for {wanted}.")


def _unexpected(name: str, dtype: str) -> SetupError:
    return SetupError(
        f"{name} is stored as {dtype}, which no quantization_config in config.json explains. Without one, it must be "
        f"{', '.join(FLOAT_TYPES)}."
    )
