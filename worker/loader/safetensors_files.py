"""The tensors of safetensors files, in a folder or at a URL.

The safetensors library opens and checks each file. Its readers cannot serve a host that needs a slice of each tensor:
they take only local paths, have no FP8 for NumPy, and either read a whole tensor for any part of it or map the file,
which kills the process if the file is cut short meanwhile. So rows are read here, by byte range.
"""

import math
import threading
from concurrent.futures import Executor

import ml_dtypes
import numpy as np
from safetensors import SafetensorError

from podserve.common.checkpoint.checkpoint import WEIGHTS, WEIGHTS_INDEX
from podserve.common.checkpoint.sources import Folder
from podserve.common.checkpoint.tensor_list import Tensor, list_tensors
from podserve.common.checkpoint.tensor_names import plain_name
from podserve.config.errors import SetupError

FLOAT_TYPES = {"BF16": np.dtype(ml_dtypes.bfloat16), "F16": np.dtype(np.float16), "F32": np.dtype(np.float32)}
CODE_TYPES = {"F8_E4M3": ml_dtypes.float8_e4m3fn, "F8_E8M0": np.uint8, "U8": np.uint8, "I8": np.int8, "I32": np.int32}
INDEX_TYPES = {"I32": np.int32, "I64": np.int64}
TYPES = FLOAT_TYPES | {name: np.dtype(type_) for name, type_ in (CODE_TYPES | INDEX_TYPES).items()}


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

    def read(self, name: str) -> np.ndarray:
        shape = self.tensors[name].shape
        return self.read_rows(name, range(1), math.prod(shape)).reshape(shape)

    def _open(self, file: str) -> dict[str, Tensor]:
        try:
            return {plain_name(tensor.name): tensor for tensor in list_tensors(self._source, file)}
        except SafetensorError as error:
            raise self._damaged(file, str(error)) from None
        except FileNotFoundError:
            raise self._missing(file) from None
        except OSError as error:
            raise SetupError(f"Cannot read {self._source.locate(file)}: {error.strerror or error}.") from None

    def _damaged(self, file: str, sign: str) -> SetupError:
        return SetupError(f"{self._source.locate(file)} is truncated or damaged ({sign}). Download it again.")

    def _missing(self, file: str) -> SetupError:
        if file == WEIGHTS:
            return SetupError(
                f"{self._source.locate(file)} is missing. Pickled weights (.bin, .pt) are never loaded: convert them "
                "to safetensors."
            )
        return SetupError(f"{self._source.locate(file)} is missing, though {WEIGHTS_INDEX} lists it.")
