"""Reads rows of tensors from safetensors files, wherever those are, by byte ranges."""

import json
import math
import threading
from concurrent.futures import Executor
from typing import NamedTuple

import ml_dtypes
import numpy as np

from podserve.common.checkpoint.checkpoint import WEIGHTS, WEIGHTS_INDEX
from podserve.common.checkpoint.sources import Folder
from podserve.config.errors import SetupError
from podserve.config.names import plain_name

FLOAT_TYPES = {"BF16": np.dtype(ml_dtypes.bfloat16), "F16": np.dtype(np.float16), "F32": np.dtype(np.float32)}
CODE_TYPES = {"F8_E4M3": ml_dtypes.float8_e4m3fn, "F8_E8M0": np.uint8, "U8": np.uint8, "I8": np.int8, "I32": np.int32}
TYPES = FLOAT_TYPES | {name: np.dtype(type_) for name, type_ in CODE_TYPES.items()}
LONGEST_HEADER = 100_000_000  # the format's own limit


class Tensor(NamedTuple):
    file: str
    dtype: str
    shape: tuple[int, ...]
    start: int
    end: int


class TensorFiles:
    def __init__(self, source: Folder, files: list[str], threads: Executor) -> None:
        self._source = source
        self._lock = threading.Lock()
        self.bytes_read = 0  # of tensors, without the headers
        self.tensors = {name: tensor for found in threads.map(self._list, files) for name, tensor in found.items()}

    def read_rows(self, name: str, rows: range, length: int) -> np.ndarray:
        """Of the tensor seen as rows of this length. Safe to call from many threads."""
        tensor = self.tensors[name]
        row_bytes = length * TYPES[tensor.dtype].itemsize
        data = self._source.read(tensor.file, *(tensor.start + row * row_bytes for row in (rows.start, rows.stop)))
        if len(data) != len(rows) * row_bytes:
            raise self._damaged(tensor.file, f"it ends within {name}")
        with self._lock:
            self.bytes_read += len(data)
        return np.frombuffer(data, TYPES[tensor.dtype]).reshape(len(rows), length)

    def _list(self, file: str) -> dict[str, Tensor]:
        try:
            size = self._source.size(file)
            first = 8 + int.from_bytes(self._source.read(file, 0, 8), "little") if size >= 8 else 8
            if not 8 < first <= min(size, LONGEST_HEADER):
                raise self._damaged(file, "it has no header")
            header = self._source.read(file, 8, first)
        except FileNotFoundError:
            raise self._missing(file) from None
        except OSError as error:
            raise SetupError(f"Cannot read {self._source.locate(file)}: {error.strerror}.") from None
        try:
            tensors = {
                plain_name(name): Tensor(
                    file, entry["dtype"], tuple(entry["shape"]), *(first + at for at in entry["data_offsets"])
                )
                for name, entry in json.loads(header).items()
                if name != "__metadata__"
            }
        except (ValueError, KeyError, TypeError, AttributeError):
            raise self._damaged(file, "its header cannot be read") from None
        for name, (_, dtype, shape, start, end) in tensors.items():
            if end > size or (dtype in TYPES and end - start != math.prod(shape) * TYPES[dtype].itemsize):
                raise self._damaged(file, f"{name} is not whole")
        return tensors

    def _damaged(self, file: str, sign: str) -> SetupError:
        return SetupError(f"{self._source.locate(file)} is truncated or damaged ({sign}). Download it again.")

    def _missing(self, file: str) -> SetupError:
        if file == WEIGHTS:
            return SetupError(
                f"{self._source.locate(file)} is missing. Pickled weights (.bin, .pt) are never loaded: convert them "
                "to safetensors."
            )
        return SetupError(f"{self._source.locate(file)} is missing, though {WEIGHTS_INDEX} lists it.")
