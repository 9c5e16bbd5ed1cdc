"""KV cache blocks in this host's memory. It keeps what its own devices had, so nothing crosses the network."""

import itertools
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
from jaxtyping import Array

from podserve.protos.worker_pb2 import Move
from podserve.worker.kv_transfer.blocks import CHUNK_BYTES, Blocks, Mover

MAX_COPIES_IN_FLIGHT = 256 * 2**20 // CHUNK_BYTES  # Each takes a chunk of a device's memory until it is done.


class HostCache:
    """Only the dispatcher's thread may use it."""

    def __init__(self, blocks: Blocks, sizes: Mapping[str, int]) -> None:
        self._blocks = blocks
        # By layer and place, an array for each part of the cache. The system gives them pages as they fill.
        self._kept: dict[tuple[int, int], list[np.ndarray]] = {}
        for mover in blocks.movers:
            for layer, place in itertools.product(mover.layers, blocks.devices):
                self._kept[layer, place] = [
                    np.empty((sizes[mover.group.kind], *mover.shape(index)[1:]), part.dtype)
                    for index, part in enumerate(mover.group.parts)
                ]
        self._copier = ThreadPoolExecutor(1, "podserve-host-cache")  # One, so that a block is read after it is written.
        self._waits: deque[Callable[[], object]] = deque()

    def apply(self, move: Move) -> None:
        places = self._blocks.places_of(move.dp_rank)
        if not places:
            return
        copy = self._save if move.to_host else self._restore
        for mover in self._blocks.movers:
            if mover.group.kind != move.pool:
                continue
            for first, layer in itertools.product(range(0, len(move.blocks), mover.chunk), mover.layers):
                chunk = slice(first, first + mover.chunk)
                copy(mover, layer, places, mover.padded(move.blocks[chunk]), move.host_blocks[chunk])
                while len(self._waits) > MAX_COPIES_IN_FLIGHT:
                    self._waits.popleft()()

    def close(self) -> None:
        self._copier.shutdown(cancel_futures=True)

    def _save(
        self, mover: Mover, layer: int, places: list[int], blocks: np.ndarray, host_blocks: Sequence[int]
    ) -> None:
        def keep(read: dict[int, list[Array]]) -> None:
            for place, parts in read.items():
                for kept, part in zip(self._kept[layer, place], parts, strict=True):
                    kept[host_blocks] = np.asarray(part)[: len(host_blocks)]

        read = {place: self._blocks.read(mover, layer, place, blocks) for place in places}
        self._waits.append(self._copier.submit(keep, read).result)

    def _restore(
        self, mover: Mover, layer: int, places: list[int], blocks: np.ndarray, host_blocks: Sequence[int]
    ) -> None:
        def fetch(place: int) -> list[Array]:
            rows = [*host_blocks, *[host_blocks[0]] * (mover.chunk - len(host_blocks))]
            return jax.device_put([kept[rows] for kept in self._kept[layer, place]], self._blocks.devices[place])

        parts = dict(zip(places, self._copier.map(fetch, places), strict=True))
        done = self._blocks.install(mover, layer, blocks, parts)
        self._waits.append(lambda: jax.block_until_ready(done))
