"""Cache blocks in this host's memory. It keeps what its own devices had, so nothing crosses the network."""

import itertools
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
from jaxtyping import Array

from podserve.protos.worker_pb2 import Move
from podserve.worker.kv_transfer.blocks import CHUNK_BYTES, Blocks, Mover

UNDER_WAY = 256 * 2**20 // CHUNK_BYTES  # Copies, each of which takes a chunk of a device's memory until it is done.


class HostCache:
    """Only the dispatcher's thread may use it."""

    def __init__(self, blocks: Blocks, sizes: Mapping[str, int]) -> None:
        self._blocks = blocks
        self._kept = {  # The system gives them pages as they fill.
            (layer, place): [
                np.empty((sizes[mover.pool.kind], *mover.shape(index)[1:]), part.dtype)
                for index, part in enumerate(mover.pool.parts)
            ]
            for mover in blocks.movers.values()
            for layer, place in itertools.product(mover.layers, blocks.devices)
        }
        self._copier = ThreadPoolExecutor(1, "podserve-host-cache")  # One, so that a block is read after it is written.
        self._waits: deque[Callable[[], object]] = deque()

    def apply(self, move: Move) -> None:
        places = [place for place in self._blocks.devices if place // self._blocks.mesh.tp_size == move.dp_rank]
        for mover in (it for it in self._blocks.movers.values() if places and it.pool.kind == move.pool):
            for first, layer in itertools.product(range(0, len(move.blocks), mover.chunk), mover.layers):
                blocks, slots = (ids[first : first + mover.chunk] for ids in (move.blocks, move.host_blocks))
                (self._save if move.to_host else self._restore)(mover, layer, places, mover.padded(blocks), slots)
                while len(self._waits) > UNDER_WAY:
                    self._waits.popleft()()

    def close(self) -> None:
        self._copier.shutdown(cancel_futures=True)

    def _save(self, mover: Mover, layer: int, places: list[int], blocks: np.ndarray, slots: Sequence[int]) -> None:
        def keep(read: dict[int, list[Array]]) -> None:
            for place, parts in read.items():
                for kept, part in zip(self._kept[layer, place], parts, strict=True):
                    kept[slots] = np.asarray(part)[: len(slots)]

        read = {place: self._blocks.read(mover, layer, place, blocks) for place in places}
        self._waits.append(self._copier.submit(keep, read).result)

    def _restore(self, mover: Mover, layer: int, places: list[int], blocks: np.ndarray, slots: Sequence[int]) -> None:
        def fetch(place: int) -> list[Array]:
            rows = [*slots, *[slots[0]] * (mover.chunk - len(slots))]
            return jax.device_put([kept[rows] for kept in self._kept[layer, place]], self._blocks.devices[place])

        parts = dict(zip(places, self._copier.map(fetch, places), strict=True))
        done = self._blocks.install(mover, layer, blocks, parts)
        self._waits.append(lambda: jax.block_until_ready(done))
