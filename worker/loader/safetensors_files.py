"""The tensors of safetensors files, in a folder or at a URL.

The safetensors library opens and checks each file. Its readers cannot serve a host that needs a slice of each tensor:
they take only local paths, have no FP8 for NumPy, and either read a whole tensor for any part of it or map the file,
which kills the process if the file is cut short meanwhile. So rows are read here, by byte range.
"""

import contextlib
import math
import re
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import Executor
from typing import NamedTuple

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from podserve.common.checkpoint.checkpoint import WEIGHTS, WEIGHTS_INDEX
from podserve.common.checkpoint.sources import Bucket, Folder
from podserve.common.checkpoint.tensor_names import plain_name
from podserve.config.errors import SetupError

FLOAT_TYPES = {"BF16": np.dtype(ml_dtypes.bfloat16), "F16": np.dtype(np.float16), "F32": np.dtype(np.float32)}
CODE_TYPES = {"F8_E4M3": ml_dtypes.float8_e4m3fn, "F8_E8M0": np.uint8, "U8": np.uint8, "I8": np.int8, "I32": np.int32}
TYPES = FLOAT_TYPES | {name: np.dtype(type_) for name, type_ in CODE_TYPES.items()}
LONGEST_HEADER = 100_000_000  # the format's own limit


class Tensor(NamedTuple):
    file: str
    dtype: str
    shape: tuple[int, ...]
    start: int
    size: int  # in bytes


class SafetensorsFiles:
    def __init__(self, source: Folder, files: list[str], threads: Executor) -> None:
        self._source = source
        self._lock = threading.Lock()
        self.bytes_read = 0  # of tensors, without the headers
        self.tensors: dict[str, Tensor] = {}  # by plain name
        for tensors in threads.map(self._open, files):
            self.tensors |= tensors

    def read_rows(self, name: str, rows: range, length: int) -> np.ndarray:
        """Some rows of the tensor, seen as rows of this length. Safe to call from many threads."""
        tensor = self.tensors[name]
        row_bytes = length * TYPES[tensor.dtype].itemsize
        data = self._source.read(
            tensor.file, tensor.start + rows.start * row_bytes, tensor.start + rows.stop * row_bytes
        )
        if len(data) != len(rows) * row_bytes:
            raise self._damaged(tensor.file, f"it ends within {name}")
        with self._lock:
            self.bytes_read += len(data)
        return np.frombuffer(data, TYPES[tensor.dtype]).reshape(len(rows), length)

    def _open(self, file: str) -> dict[str, Tensor]:
        tensors = {}
        try:
            end = self._source.size(file)
            with self._local_path(file, end) as path, safe_open(path, "numpy") as opened:
                # The format allows no gaps, so the tensors lie end to end up to the end of the file.
                for name in reversed(opened.offset_keys()):
                    stored = opened.get_slice(name)
                    dtype, shape = stored.get_dtype(), tuple(stored.get_shape())
                    size = math.prod(shape) * _bits(dtype) // 8
                    end -= size
                    tensors[plain_name(name)] = Tensor(file, dtype, shape, end, size)
        except SafetensorError as error:
            raise self._damaged(file, str(error)) from None
        except FileNotFoundError:
            raise self._missing(file) from None
        except OSError as error:
            raise SetupError(f"Cannot read {self._source.locate(file)}: {error.strerror or error}.") from None
        return tensors

    @contextlib.contextmanager
    def _local_path(self, file: str, size: int) -> Iterator[str]:
        """A remote file's stand-in is a sparse file of its size, with only its header."""
        if not isinstance(self._source, Bucket):
            self._source.read(file, 0, 0)  # The library would report a file that we may not read as missing.
            yield self._source.locate(file)
            return
        header = self._source.read(file, 0, 8) if size >= 8 else b""
        length = int.from_bytes(header, "little")
        if 0 < length <= min(size - 8, LONGEST_HEADER):
            header += self._source.read(file, 8, 8 + length)
        with tempfile.NamedTemporaryFile(prefix="podserve-header-") as stand_in:
            stand_in.write(header)
            stand_in.truncate(size)
            yield stand_in.name

    def _damaged(self, file: str, sign: str) -> SetupError:
        return SetupError(f"{self._source.locate(file)} is truncated or damaged ({sign}). Download it again.")

    def _missing(self, file: str) -> SetupError:
        if file == WEIGHTS:
            return SetupError(
                f"{self._source.locate(file)} is missing. Pickled weights (.bin, .pt) are never loaded: convert them "
                "to safetensors."
            )
        return SetupError(f"{self._source.locate(file)} is missing, though {WEIGHTS_INDEX} lists it.")


def _bits(dtype: str) -> int:
    """The first number in its name, as in BF16 or F8_E4M3. BOOL has none."""
    number = re.search(r"\d+", dtype)
    return int(number[0]) if number else 8
