"""A rank's second prefix cache, in the memory of its hosts. Workers carry out its moves in order, ahead of a step."""

import itertools
from collections.abc import Iterable

from podserve.protos.worker_pb2 import Move
from podserve.scheduler.kv_cache.base import Cache
from podserve.scheduler.kv_cache.block_pool import BlockPool


class HostCache:
    """Behind one pool."""

    def __init__(self, cache: Cache, blocks: int, together: int, moves: list[Move], rank: int) -> None:
        self.pool, self._device, self._together = BlockPool(blocks), cache.pool, together
        self._moves, self._rank, self._name = moves, rank, cache.name
        cache.pool.before_eviction = self._save

    def __contains__(self, key: object) -> bool:
        """In either place."""
        return key in self._device or key in self.pool

    def can_restore(self, keys: list[bytes]) -> bool:
        present = self._device.present(keys)
        return self._device.free_beside(present) >= len(keys) - len(present)

    def restore(self, keys: list[bytes]) -> None:
        """Afterwards they are all on the device, like any that are cached there."""
        lacking = [key for key in keys if key not in self._device]
        present, sources = self._device.present(keys), self.pool.match(lacking)
        self._device.hold(present)
        self.pool.hold(sources)  # Making room saves other blocks, which must not take their place.
        targets = [self._device.allocate() for _ in lacking]
        for block, key in zip(targets, lacking, strict=True):
            self._device.publish(block, key)
        self._add_move(False, targets, sources)
        self._device.release(present + targets)
        self.pool.release(sources)

    def _save(self, coldest: Iterable[tuple[int, bytes]]) -> None:
        """A copy of one block costs as much as one of several, so those next in line go with the first."""
        (block, key), *others = itertools.islice(coldest, self._together)
        if key in self.pool:
            self.pool.keep([key])
            return
        unsaved = dict([(block, key), *(it for it in others if it[1] not in self.pool)])
        blocks = list(unsaved)[: self.pool.free]
        targets = [self.pool.allocate() for _ in blocks]
        for block, target in zip(blocks, targets, strict=True):
            self.pool.publish(target, unsaved[block])
        self.pool.release(targets[::-1])
        self._add_move(True, blocks, targets)

    def _add_move(self, to_host: bool, blocks: list[int], host_blocks: list[int]) -> None:
        if blocks:
            move = Move(dp_rank=self._rank, pool=self._name, to_host=to_host, blocks=blocks, host_blocks=host_blocks)
            self._moves.append(move)
