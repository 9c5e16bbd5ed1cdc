"""The cache of layers that attend to a sliding window.

Between steps a sequence holds the window of its latest boundary, and the block after it. So wherever it stops, it has
all that a hit at that boundary needs. A chunk holds more, for its one step.
"""

from collections import abc

from podserve.common.capacity import window_blocks
from podserve.protos.worker_pb2 import Capacity, RankStep
from podserve.scheduler.kv_cache.base import UNLIMITED, Cache, Hit, Keys
from podserve.scheduler.sequence import Sequence


class WindowCache(Cache):
    name = "window"

    def __init__(self, capacity: Capacity) -> None:
        super().__init__(capacity)
        self._most = window_blocks(capacity)  # that a sequence holds between steps
        self._patch = self._blocks_for(capacity.patch_tokens)  # that it holds beyond those to compute a patch
        self._first: dict[Sequence, int] = {}  # the index of the first block that each holds
        self._growing: set[Sequence] = set()  # those that hold fewer than the most
        self._chunked: list[Sequence] = []  # in this step

    def servable(self, keys: list[bytes], boundaries: abc.Sequence[int], cached: Keys) -> abc.Sequence[int]:
        runs = [0]  # how many blocks in a row are here, before each boundary
        for key in keys[: boundaries[-1]]:
            runs.append(runs[-1] + 1 if key in cached else 0)
        return [boundary for boundary in boundaries if boundary - runs[boundary] <= self._start(boundary)]

    def needed(self, boundary: int) -> range:
        return range(self._start(boundary), boundary)

    def room(self, newcomers: int, running: int) -> int:
        free = self.pool.free - len(self._growing)
        return UNLIMITED if free >= newcomers * self._most else free * self.block_size

    def can_admit(self, sequence: Sequence, hit: Hit, running: int) -> bool:
        # Blocks that others hold too are not freed as its window slides, so they count for nothing.
        own = self.pool.free_among(self._window_of(hit))
        most = self._most + self._patch * bool(sequence.patches)
        needed = min(own + self._blocks_for(len(sequence.tokens)) - hit.boundary, most)
        return self.pool.free - len(self._growing) >= needed

    def admit(self, sequence: Sequence, hit: Hit) -> list[int]:
        blocks = sequence.blocks[self.name] = self._window_of(hit)
        self.pool.hold(blocks)
        blocks.append(self.pool.allocate())
        self._first[sequence] = self._start(hit.boundary)
        self._note_size(sequence)
        if hit.boundary in sequence.kept:
            self._keep(sequence, hit.boundary)
        return [0] * self._first[sequence] + blocks

    def can_advance(self, sequence: Sequence) -> bool:
        self._slide(sequence)
        return sequence.planned < self.reach(sequence)

    def advance(self, sequence: Sequence) -> None:
        for boundary in sequence.kept:  # Or else they would grow older than those of ended sequences.
            if boundary <= sequence.published:
                self._keep(sequence, boundary)
        self._extend(sequence, sequence.planned + 1)

    def reach(self, sequence: Sequence) -> int:
        return (self._first[sequence] + len(sequence.blocks[self.name]) + self.pool.free) * self.block_size

    def cover(self, sequence: Sequence, end: int) -> None:
        self._extend(sequence, end)
        self._chunked.append(sequence)

    def publish(self, sequence: Sequence, first: int, keys: list[bytes]) -> None:
        blocks = sequence.blocks[self.name]
        for place, key in enumerate(keys, first - self._first[sequence]):
            if place >= 0:  # A short window can pass a block before its last token is back.
                self.pool.supplant(blocks[place], key, expendable=True)
        for boundary in sequence.kept:
            if first < boundary <= first + len(keys):
                self._keep(sequence, boundary)

    def release(self, sequence: Sequence) -> None:
        for boundary in (*sequence.kept, sequence.published):
            self._keep(sequence, boundary)
        del self._first[sequence]
        self._growing.discard(sequence)
        super().release(sequence)

    def seal(self, message: RankStep) -> None:
        while self._chunked:
            self._slide(self._chunked.pop())
        super().seal(message)

    def _start(self, boundary: int) -> int:
        """The index of the first block that the token after a boundary reads."""
        return max(boundary + 1 - self._most, 0)

    def _window_of(self, hit: Hit) -> list[int]:
        return self.pool.match(hit.keys[self._start(hit.boundary) : hit.boundary])

    def _keep(self, sequence: Sequence, boundary: int) -> None:
        self.pool.keep(sequence.keys(self._start(boundary), boundary, self.block_size))

    def _extend(self, sequence: Sequence, end: int) -> None:
        blocks = sequence.blocks[self.name]
        for index in range(self._first[sequence] + len(blocks), self._blocks_for(end)):
            blocks.append(self.pool.allocate())
            self._grants.append((sequence.slot, index, blocks[-1]))
        self._note_size(sequence)

    def _slide(self, sequence: Sequence) -> None:
        blocks = sequence.blocks[self.name]
        passed = self._start(sequence.planned // self.block_size) - self._first[sequence]
        self.pool.release(blocks[:passed])
        del blocks[:passed]
        self._first[sequence] += passed
        self._note_size(sequence)

    def _note_size(self, sequence: Sequence) -> None:
        if len(sequence.blocks[self.name]) < self._most:
            self._growing.add(sequence)
        else:
            self._growing.discard(sequence)
