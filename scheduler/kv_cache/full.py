"""The cache of layers that attend to everything: a sequence holds a block for each of its tokens."""

from collections import abc

from podserve.config.pools import CacheKind
from podserve.scheduler.kv_cache.base import CacheManager, Hit, Keys
from podserve.scheduler.sequence import Sequence


class FullCacheManager(CacheManager):
    name = CacheKind.FULL

    def servable(self, keys: list[bytes], boundaries: abc.Sequence[int], cached: Keys) -> abc.Sequence[int]:
        for index, key in enumerate(keys):
            if key not in cached:
                return boundaries[: index + 1]  # It is asked first, so none is missing.
        return boundaries

    def needed(self, boundary: int) -> range:
        return range(boundary)

    def free_tokens(self, newcomers: int, running: int) -> int:
        return (self.pool.free - running) * self.block_size

    def can_admit(self, sequence: Sequence, hit: Hit, running: int) -> bool:
        # A spare block for each running sequence keeps a newcomer from being preempted straight away.
        needed = self._blocks_for(len(sequence.tokens)) - hit.boundary + running
        return self.pool.free_beside(self.pool.match(hit.keys[: hit.boundary])) >= needed

    def admit(self, sequence: Sequence, hit: Hit) -> list[int]:
        blocks = sequence.allocation.blocks[self.name] = self.pool.match(hit.keys[: hit.boundary])
        self.pool.hold(blocks)
        blocks += [self.pool.allocate() for _ in range(hit.boundary, self._blocks_for(len(sequence.tokens)))]
        return blocks

    def can_advance(self, sequence: Sequence) -> bool:
        return self.can_reserve(sequence, sequence.progress.scheduled // self.block_size)

    def advance(self, sequence: Sequence) -> None:
        self.reserve(sequence, sequence.progress.scheduled // self.block_size)

    def can_reserve(self, sequence: Sequence, index: int) -> bool:
        return bool(self.pool.free) or index < len(sequence.allocation.blocks[self.name])

    def reserve(self, sequence: Sequence, index: int) -> None:
        blocks = sequence.allocation.blocks[self.name]
        if index == len(blocks):
            blocks.append(self.pool.allocate())
            self._grant(sequence, index, blocks[-1])

    def publish(self, sequence: Sequence, first: int, keys: list[bytes]) -> None:
        blocks = sequence.allocation.blocks[self.name]
        for index, key in enumerate(keys, first):
            if index < sequence.allocation.shared:
                self.pool.publish_over_free_copy(blocks[index], key)
            else:
                self.pool.publish(blocks[index], key)

    def unpublish(self, sequence: Sequence) -> None:
        for block in sequence.allocation.blocks[self.name]:
            self.pool.forget(block)
