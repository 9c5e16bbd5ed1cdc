"""Lists the tensors of a safetensors file, in a folder or at a URL. The safetensors library opens and checks it."""

import contextlib
import math
import re
import tempfile
from collections.abc import Iterator
from typing import NamedTuple

from safetensors import safe_open

from podserve.common.checkpoint.sources import Bucket, Folder

LONGEST_HEADER = 100_000_000  # the format's own limit


class Tensor(NamedTuple):
    name: str  # as stored
    dtype: str
    shape: tuple[int, ...]
    file: str
    start: int
    size: int  # in bytes


def list_tensors(source: Folder, file: str) -> list[Tensor]:
    """Raises `SafetensorError` for a damaged file, and `OSError` for one that cannot be read."""
    tensors = []
    end = source.size(file)
    with _local_path(source, file, end) as path, safe_open(path, "numpy") as opened:
        # The format allows no gaps, so the tensors lie end to end up to the end of the file.
        for name in reversed(opened.offset_keys()):
            stored = opened.get_slice(name)
            dtype, shape = stored.get_dtype(), tuple(stored.get_shape())
            size = math.prod(shape) * _bits(dtype) // 8
            end -= size
            tensors.append(Tensor(name, dtype, shape, file, end, size))
    return tensors


@contextlib.contextmanager
def _local_path(source: Folder, file: str, size: int) -> Iterator[str]:
    """A remote file's stand-in is a sparse file of its size, with only its header."""
    if not isinstance(source, Bucket):
        source.read(file, 0, 0)  # The library would report a file that we may not read as missing.
        yield source.locate(file)
        return
    header = source.read(file, 0, 8) if size >= 8 else b""
    length = int.from_bytes(header, "little")
    if 0 < length <= min(size - 8, LONGEST_HEADER):
        header += source.read(file, 8, 8 + length)
    with tempfile.NamedTemporaryFile(prefix="podserve-header-") as stand_in:
        stand_in.write(header)
        stand_in.truncate(size)
        yield stand_in.name


def _bits(dtype: str) -> int:
    """The first number in its name, as in BF16 or F8_E4M3. BOOL has none."""
    number = re.search(r"\d+", dtype)
    return int(number[0]) if number else 8
