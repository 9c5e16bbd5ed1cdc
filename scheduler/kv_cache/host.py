"""A DP rank's second prefix cache, in its hosts' memory. Workers carry out its moves in order, ahead of a step."""

import itertools

from podserve.protos.worker_pb2 import Move
from podserve.scheduler.kv_cache.base import CacheManager
from podserve.scheduler.kv_cache.block_pool import BlockPool


class HostCacheManager:
    """Behind one pool of the devices."""

    def __init__(self, cache: CacheManager, blocks: int, batch_size: int, moves: list[Move], dp_rank: int) -> None:
        self.pool = BlockPool(blocks)
        self._device_pool = cache.pool
        self._pool_name = cache.name
        self._batch_size = batch_size  # the most blocks that are saved together
        self._moves = moves
        self._dp_rank = dp_rank
        cache.pool.host_cache = self

    def __contains__(self, key: object) -> bool:
        """Whether it is in either place."""
        return key in self._device_pool or key in self.pool

    def can_restore(self, keys: list[bytes]) -> bool:
        present = self._device_pool.present(keys)
        return self._device_pool.free_beside(present) >= len(keys) - len(present)

    def restore(self, keys: list[bytes]) -> None:
        """Afterwards they are all on the devices, like any that are cached there."""
        device_pool = self._device_pool
        missing = [key for key in keys if key not in device_pool]
        present, sources = device_pool.present(keys), self.pool.match(missing)
        device_pool.hold(present)
        self.pool.hold(sources)  # Making room saves other blocks, which must not take their place.
        targets = [device_pool.allocate() for _ in missing]
        for block, key in zip(targets, missing, strict=True):
            device_pool.publish(block, key)
        self._add_move(targets, sources, to_host=False)
        device_pool.release(present + targets)
        self.pool.release(sources)

    def save_before_eviction(self) -> None:
        """A copy of one block costs as much as one of several, so those next in line go with the first."""
        coldest = list(itertools.islice(self._device_pool.next_evictions(), self._batch_size))
        _, first_key = coldest[0]
        if first_key in self.pool:
            self.pool.keep([first_key])
            return
        unsaved = {block: key for block, key in coldest if key not in self.pool}
        sources = list(unsaved)[: self.pool.free]
        targets = [self.pool.allocate() for _ in sources]
        for source, target in zip(sources, targets, strict=True):
            self.pool.publish(target, unsaved[source])
        self.pool.release(targets[::-1])
        self._add_move(sources, targets, to_host=True)

    def _add_move(self, blocks: list[int], host_blocks: list[int], to_host: bool) -> None:
        if blocks:
            self._moves.append(
                Move(
                    dp_rank=self._dp_rank, pool=self._pool_name, to_host=to_host, blocks=blocks, host_blocks=host_blocks
                )
            )
