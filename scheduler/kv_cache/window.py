"""The cache of layers that attend to a sliding window.

Between steps a sequence holds the window of its latest boundary, and the block after it. So wherever it stops, it has
all that a hit at that boundary needs. A chunk holds more, for its one step, and so do drafts near a boundary.
"""

from collections import abc

from podserve.common.capacity import window_blocks
from podserve.config.pools import CacheKind
from podserve.protos.worker_pb2 import Capacity, DPRankStep
from podserve.scheduler.kv_cache.base import UNLIMITED, CacheManager, Hit, Keys
from podserve.scheduler.sequence import Sequence


class WindowCacheManager(CacheManager):
    name = CacheKind.WINDOW

    def __init__(self, capacity: Capacity) -> None:
        super().__init__(capacity)
        self._window_blocks = window_blocks(capacity)  # the most that a sequence holds between steps
        self._patch_blocks = self._blocks_for(capacity.patch_tokens)  # beyond those, while it computes an image patch
        self._first_index: dict[Sequence, int] = {}  # the index of the first block that each holds
        self._growing: set[Sequence] = set()  # those that hold less than a whole window
        self._chunked: list[Sequence] = []  # in this step

    def servable(self, keys: list[bytes], boundaries: abc.Sequence[int], cached: Keys) -> abc.Sequence[int]:
        runs = [0]  # how many blocks in a row are here, before each boundary
        for key in keys[: boundaries[-1]]:
            runs.append(runs[-1] + 1 if key in cached else 0)
        return [boundary for boundary in boundaries if boundary - runs[boundary] <= self._window_start(boundary)]

    def needed(self, boundary: int) -> range:
        return range(self._window_start(boundary), boundary)

    def free_tokens(self, newcomers: int, running: int) -> int:
        free = self.pool.free - len(self._growing)
        return UNLIMITED if free >= newcomers * self._window_blocks else free * self.block_size

    def can_admit(self, sequence: Sequence, hit: Hit, running: int) -> bool:
        # Blocks that others hold too are not freed as its window slides, so they count for nothing.
        own = self.pool.free_among(self._window_of(hit))
        most = self._window_blocks
        if sequence.params.patches:
            most += self._patch_blocks
        needed = min(own + self._blocks_for(len(sequence.tokens)) - hit.boundary, most)
        return self.pool.free - len(self._growing) >= needed

    def admit(self, sequence: Sequence, hit: Hit) -> list[int]:
        blocks = sequence.allocation.blocks[self.name] = self._window_of(hit)
        self.pool.hold(blocks)
        blocks.append(self.pool.allocate())
        self._first_index[sequence] = self._window_start(hit.boundary)
        self._note_size(sequence)
        if hit.boundary in sequence.allocation.kept:
            self._keep(sequence, hit.boundary)
        unused_entries = [0] * self._first_index[sequence]
        return unused_entries + blocks

    def can_advance(self, sequence: Sequence) -> bool:
        return self.can_reserve(sequence, sequence.progress.scheduled // self.block_size)

    def advance(self, sequence: Sequence) -> None:
        self.reserve(sequence, sequence.progress.scheduled // self.block_size)

    def can_reserve(self, sequence: Sequence, index: int) -> bool:
        self._slide(sequence)
        return index * self.block_size < self.max_chunk_end(sequence)

    def reserve(self, sequence: Sequence, index: int) -> None:
        for boundary in sequence.allocation.kept:  # Or else they would grow older than those of finished ones.
            if boundary <= sequence.allocation.published:
                self._keep(sequence, boundary)
        self._extend(sequence, (index + 1) * self.block_size)

    def settle(self, sequence: Sequence) -> None:
        self._slide(sequence)

    def max_chunk_end(self, sequence: Sequence) -> int:
        next_index = self._first_index[sequence] + len(sequence.allocation.blocks[self.name])
        return (next_index + self.pool.free) * self.block_size

    def allocate_chunk(self, sequence: Sequence, end: int) -> None:
        self._extend(sequence, end)
        self._chunked.append(sequence)

    def publish(self, sequence: Sequence, first: int, keys: list[bytes]) -> None:
        blocks = sequence.allocation.blocks[self.name]
        for offset, key in enumerate(keys, first - self._first_index[sequence]):
            if offset >= 0:  # A short window can pass a block before its last token is back.
                self.pool.publish_over_free_copy(blocks[offset], key, expendable=True)
        for boundary in sequence.allocation.kept:
            if first < boundary <= first + len(keys):
                self._keep(sequence, boundary)

    def release(self, sequence: Sequence) -> None:
        for boundary in (*sequence.allocation.kept, sequence.allocation.published):
            self._keep(sequence, boundary)
        del self._first_index[sequence]
        self._growing.discard(sequence)
        super().release(sequence)

    def seal(self, message: DPRankStep) -> None:
        while self._chunked:
            self._slide(self._chunked.pop())
        super().seal(message)

    def _window_start(self, boundary: int) -> int:
        """The index of the first block that the token after a boundary reads."""
        return max(boundary + 1 - self._window_blocks, 0)

    def _window_of(self, hit: Hit) -> list[int]:
        return self.pool.match(hit.keys[self._window_start(hit.boundary) : hit.boundary])

    def _keep(self, sequence: Sequence, boundary: int) -> None:
        self.pool.keep(sequence.block_keys(self._window_start(boundary), boundary, self.block_size))

    def _extend(self, sequence: Sequence, end: int) -> None:
        blocks = sequence.allocation.blocks[self.name]
        for index in range(self._first_index[sequence] + len(blocks), self._blocks_for(end)):
            blocks.append(self.pool.allocate())
            self._grant(sequence, index, blocks[-1])
        self._note_size(sequence)

    def _slide(self, sequence: Sequence) -> None:
        blocks = sequence.allocation.blocks[self.name]
        passed = self._window_start(sequence.progress.earliest // self.block_size) - self._first_index[sequence]
        self.pool.release(blocks[:passed])
        del blocks[:passed]
        self._first_index[sequence] += passed
        self._note_size(sequence)

    def _note_size(self, sequence: Sequence) -> None:
        if len(sequence.allocation.blocks[self.name]) < self._window_blocks:
            self._growing.add(sequence)
        else:
            self._growing.discard(sequence)
