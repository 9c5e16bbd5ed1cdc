"""Grammars' masks on the devices. Most come again and again, so a step sends only a row number for each."""

import zlib
from collections import OrderedDict
from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt8

from podserve.config.limits import CACHED_MASKS
from podserve.protos.worker_pb2 import MaskedRows
from podserve.worker.sampling.sampler import BARRED

STORED_AT_ONCE = 16
NO_MASK = -1


def apply_masks(
    logits: Float[Array, "rows vocab"], table: UInt8[Array, "masks bytes"], numbers: Int[Array, " rows"]
) -> Float[Array, "rows vocab"]:
    allowed = jnp.unpackbits(table[numbers], axis=1, count=logits.shape[1], bitorder="little")
    return jnp.minimum(logits, jnp.where(allowed | (numbers == NO_MASK)[:, None], jnp.inf, BARRED))


def unpack_mask(mask: bytes, width: int) -> np.ndarray:
    return np.frombuffer(zlib.decompress(mask)[:width].ljust(width, b"\0"), np.uint8)


class MaskCache:
    """Which mask is in each row of the devices' table. Every host sees the same masks, and so decides alike."""

    def __init__(self, size: int = CACHED_MASKS) -> None:
        self._size = size
        self._rows: OrderedDict[bytes, int] = OrderedDict()  # least recently used first

    def place(self, masks: list[bytes]) -> Iterator[tuple[dict[int, bytes], np.ndarray]]:
        """For each pass over the logits: the masks to store first, by row, and the row of each of `masks`.

        It takes a second pass only if a step has more distinct masks than the table has rows.
        """
        for first in range(0, max(len(masks), 1), self._size):
            new, rows = {}, np.full(len(masks), NO_MASK, np.int32)
            for index, mask in enumerate(masks[first : first + self._size], first):
                if mask not in self._rows:
                    row = len(self._rows) if len(self._rows) < self._size else self._rows.popitem(last=False)[1]
                    self._rows[mask], new[row] = row, mask
                self._rows.move_to_end(mask)
                rows[index] = self._rows[mask]
            yield new, rows


def mask_numbers(masked: MaskedRows, rows_in_table: np.ndarray, size: int) -> np.ndarray:
    """For each of a DP rank's rows of logits, its mask's row in the table."""
    numbers = np.full(size, NO_MASK, np.int32)
    numbers[masked.rows[:]] = rows_in_table[masked.masks[:]]
    return numbers
