"""The cache of recurrent layers, where a block is one whole state.

A span reads the block at the index of the token before it, and writes the one at the index of its last token.
Granting the same block again updates the state in place. Granting another leaves the old one behind as a snapshot,
which is published only then, or when its sequence stops. So nothing that can be found is ever written.
"""

from collections import abc
from dataclasses import dataclass

from podserve.protos.worker_pb2 import Capacity, RankStep
from podserve.scheduler.kv_cache.base import UNLIMITED, Cache, Hit, Keys
from podserve.scheduler.sequence import Sequence


@dataclass
class Progress:
    index: int  # of the last entry in the block table
    settled: int  # the last position at which it was decided whether to leave a snapshot
    cuts: list[int]  # the positions ahead at which a chunk must end, the nearest last
    latest: bytes = b""  # the key of its last snapshot in decode


class StateCache(Cache):
    """A sequence holds the block that it writes, and before that any snapshot that its next span reads."""

    name = "state"

    def __init__(self, capacity: Capacity) -> None:
        super().__init__(capacity)
        self._progress: dict[Sequence, Progress] = {}
        self._claims: dict[bytes, set[Sequence]] = {}  # on the snapshots that only sequences in decode have a use for
        self._moved: list[Sequence] = []  # those that may enter another block in this step
        self._due: set[bytes] = set()  # snapshots that this step writes

    def servable(self, keys: list[bytes], boundaries: abc.Sequence[int], cached: Keys) -> abc.Sequence[int]:
        return [boundary for boundary in boundaries if not boundary or keys[boundary - 1] in cached]

    def needed(self, boundary: int) -> range:
        return range(boundary)[-1:]

    def room(self, newcomers: int, running: int) -> int:
        return UNLIMITED if self.pool.free >= newcomers else 0

    def can_admit(self, sequence: Sequence, hit: Hit, running: int) -> bool:
        # Only a later step can read a state, and one step's wait lets a request's choices compute one prompt.
        return bool(self.pool.free) and self._due.isdisjoint(hit.keys[hit.boundary :])

    def admit(self, sequence: Sequence, hit: Hit) -> list[int]:
        # One that resumes has its latest boundary in decode among the tokens that it must compute.
        boundaries = {*sequence.kept, (len(sequence.tokens) - 1) // self.block_size} if sequence.kept else set()
        cuts = sorted((boundary * self.block_size for boundary in boundaries if boundary > hit.boundary), reverse=True)
        self._progress[sequence] = Progress(index=hit.boundary - 1, settled=sequence.planned, cuts=cuts)
        if not hit.boundary:
            sequence.blocks[self.name] = [self.pool.allocate()]
            return []
        key = hit.keys[hit.boundary - 1]
        self._claims.pop(key, None)
        blocks = sequence.blocks[self.name] = self.pool.match([key])
        self.pool.hold(blocks)
        if self.pool.free:
            blocks.append(self.pool.allocate())
        else:  # The snapshot was the last free block, so nobody else reads it.
            self.pool.forget(blocks[0])
        return [0] * (hit.boundary - 1) + blocks[:1]

    def can_advance(self, sequence: Sequence) -> bool:
        return True

    def advance(self, sequence: Sequence) -> None:
        cuts = self._progress[sequence].cuts
        if cuts and cuts[-1] == sequence.planned:
            cuts.pop()
        self._refresh(sequence)
        if (key := self._settle(sequence)) and self.pool.free:
            blocks = sequence.blocks[self.name]
            self.pool.publish(blocks[-1], key)
            blocks.append(self.pool.allocate())
        self._moved.append(sequence)

    def reach(self, sequence: Sequence) -> int:
        cuts = self._progress[sequence].cuts
        return cuts[-1] if cuts else UNLIMITED

    def cover(self, sequence: Sequence, end: int) -> None:
        self._moved.append(sequence)
        if end == self.reach(sequence):
            self._due.add(self._key(sequence, end // self.block_size))

    def unpublish(self, sequence: Sequence) -> None:
        self._progress[sequence].settled = sequence.planned  # so that it leaves no snapshot as it stops
        super().unpublish(sequence)

    def release(self, sequence: Sequence) -> None:
        self._refresh(sequence)
        if key := self._settle(sequence):
            self.pool.publish(sequence.blocks[self.name][-1], key)
        latest = self._progress.pop(sequence).latest
        self._claims.pop(latest, None)
        self.pool.keep([latest])
        self._moved = [other for other in self._moved if other is not sequence]
        super().release(sequence)

    def seal(self, message: RankStep) -> None:
        for sequence in self._moved:
            progress, blocks = self._progress[sequence], sequence.blocks[self.name]
            if (index := (sequence.planned - 1) // self.block_size) > progress.index:
                progress.index = index
                self._grants.append((sequence.slot, index, blocks[-1]))
                self.pool.release(blocks[:-1])
                del blocks[:-1]
        self._moved.clear()
        self._due.clear()
        super().seal(message)

    def _key(self, sequence: Sequence, boundary: int) -> bytes:
        return sequence.keys(boundary - 1, boundary, self.block_size)[0]

    def _refresh(self, sequence: Sequence) -> None:
        """Or else, during a long answer, its prompt's snapshot would grow older than those of ended sequences."""
        self.pool.keep(self._key(sequence, boundary) for boundary in sequence.kept if boundary)

    def _settle(self, sequence: Sequence) -> bytes | None:
        """The key under which to leave the sequence's state, if it is wanted and no snapshot has it."""
        progress, position = self._progress[sequence], sequence.planned
        boundary, inside = divmod(position, self.block_size)
        if inside or position == progress.settled:
            return None
        progress.settled = position
        in_decode = bool(sequence.kept) and sequence.prompt_length <= position <= len(sequence.tokens)
        if not in_decode and boundary not in sequence.kept:
            return None
        self._supersede(sequence)
        key = self._key(sequence, boundary)
        if boundary in sequence.kept:
            self._claims.pop(key, None)
        elif key in self._claims or key not in self.pool:
            self._claims.setdefault(key, set()).add(sequence)
            progress.latest = key
        self.pool.keep([key])
        return None if key in self.pool else key

    def _supersede(self, sequence: Sequence) -> None:
        """Drop the sequence's last snapshot in decode, unless another has a use for it."""
        latest = self._progress[sequence].latest
        if claims := self._claims.get(latest):
            claims.discard(sequence)
            if not claims:
                del self._claims[latest]
                self.pool.forget_keys([latest])
