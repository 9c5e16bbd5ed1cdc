"""The cache of recurrent layers, where a block is one whole state.

A span reads the block at the index of the token before it, and writes the one at the index of its last token.
Granting the same block again updates the state in place. Granting another leaves the old one behind as a snapshot,
which is published only then, or when its sequence stops. So nothing that can be found is ever written.

With drafts, the other block is granted before the sequence reaches the boundary. The old one is then an *unfinished*
snapshot, until results show that the sequence has passed.
"""

from collections import abc
from dataclasses import dataclass
from typing import NamedTuple

from podserve.config.pools import CacheKind
from podserve.protos.worker_pb2 import Capacity, DPRankStep
from podserve.scheduler.kv_cache.base import UNLIMITED, CacheManager, Hit, Keys
from podserve.scheduler.sequence import Sequence


class UnfinishedSnapshot(NamedTuple):
    position: int
    block: int


@dataclass
class SequenceState:
    """Where a sequence is with its state and its snapshots."""

    table_index: int  # of the last entry in the block table
    decided_at: int  # the last position at which it was decided whether to leave a snapshot
    chunk_ends: list[int]  # the positions ahead at which a chunk must end, the nearest last
    decode_snapshot: bytes = b""  # the key of its last snapshot in decode


class StateCacheManager(CacheManager):
    """A sequence holds the block that it writes, and before that any snapshot that its next span reads."""

    name = CacheKind.STATE

    def __init__(self, capacity: Capacity) -> None:
        super().__init__(capacity)
        self.unfinished: dict[Sequence, UnfinishedSnapshot] = {}
        self._states: dict[Sequence, SequenceState] = {}
        self._users: dict[bytes, set[Sequence]] = {}  # of each snapshot that only sequences in decode have a use for
        self._moving: list[Sequence] = []  # those that may enter another block in this step
        self._being_written: set[bytes] = set()  # snapshots that this step writes

    def servable(self, keys: list[bytes], boundaries: abc.Sequence[int], cached: Keys) -> abc.Sequence[int]:
        return [boundary for boundary in boundaries if not boundary or keys[boundary - 1] in cached]

    def needed(self, boundary: int) -> range:
        return range(max(boundary - 1, 0), boundary)

    def free_tokens(self, newcomers: int, running: int) -> int:
        return UNLIMITED if self.pool.free >= newcomers else 0

    def can_admit(self, sequence: Sequence, hit: Hit, running: int) -> bool:
        # Only a later step can read a state, and one step's wait lets a request's choices compute one prompt.
        return bool(self.pool.free) and self._being_written.isdisjoint(hit.keys[hit.boundary :])

    def admit(self, sequence: Sequence, hit: Hit) -> list[int]:
        boundaries = set(sequence.allocation.kept)
        if boundaries:  # One that resumes has its latest boundary in decode among the tokens that it must compute.
            boundaries.add((len(sequence.tokens) - 1) // self.block_size)
        ahead = sorted((boundary for boundary in boundaries if boundary > hit.boundary), reverse=True)
        chunk_ends = [boundary * self.block_size for boundary in ahead]
        self._states[sequence] = SequenceState(
            table_index=hit.boundary - 1, decided_at=sequence.progress.scheduled, chunk_ends=chunk_ends
        )
        if not hit.boundary:
            sequence.allocation.blocks[self.name] = [self.pool.allocate()]
            return []
        key = hit.keys[hit.boundary - 1]
        self._users.pop(key, None)
        blocks = sequence.allocation.blocks[self.name] = self.pool.match([key])
        self.pool.hold(blocks)
        if self.pool.free:
            blocks.append(self.pool.allocate())
        else:  # The snapshot was the last free block, so nobody else reads it.
            self.pool.forget(blocks[0])
        unused_entries = [0] * (hit.boundary - 1)
        return unused_entries + blocks[:1]

    def can_advance(self, sequence: Sequence) -> bool:
        return True

    def advance(self, sequence: Sequence) -> None:
        chunk_ends = self._states[sequence].chunk_ends
        if chunk_ends and chunk_ends[-1] == sequence.progress.scheduled:
            chunk_ends.pop()
        self._touch_kept_snapshots(sequence)
        key = self._snapshot_key(sequence, sequence.progress.scheduled)
        if key and self.pool.free:
            blocks = sequence.allocation.blocks[self.name]
            self.pool.publish(blocks[-1], key)
            blocks.append(self.pool.allocate())
        self._moving.append(sequence)

    def can_reserve(self, sequence: Sequence, index: int) -> bool:
        """Not while it has a snapshot of its prompt to make, or one that its next span has yet to leave."""
        return not self._states[sequence].chunk_ends and len(sequence.allocation.blocks[self.name]) == 1

    def reserve(self, sequence: Sequence, index: int) -> None:
        state, blocks = self._states[sequence], sequence.allocation.blocks[self.name]
        self._touch_kept_snapshots(sequence)
        if sequence.allocation.kept and self.pool.free and sequence not in self.unfinished:
            self.unfinished[sequence] = UnfinishedSnapshot(index * self.block_size, blocks[0])
            blocks[0] = self.pool.allocate()
        state.table_index = index
        self._grant(sequence, index, blocks[0])

    def settle(self, sequence: Sequence) -> None:
        # At the boundary itself, its next span would still have to read the snapshot.
        if sequence in self.unfinished and len(sequence.tokens) - 1 > self.unfinished[sequence].position:
            self._finish_snapshot(sequence)

    def max_chunk_end(self, sequence: Sequence) -> int:
        chunk_ends = self._states[sequence].chunk_ends
        return chunk_ends[-1] if chunk_ends else UNLIMITED

    def allocate_chunk(self, sequence: Sequence, end: int) -> None:
        self._moving.append(sequence)
        if end == self.max_chunk_end(sequence):
            self._being_written.add(self._key(sequence, end // self.block_size))

    def unpublish(self, sequence: Sequence) -> None:
        self._states[sequence].decided_at = sequence.progress.scheduled  # so that it leaves no snapshot as it stops
        if sequence in self.unfinished:
            self.unfinished[sequence] = self.unfinished[sequence]._replace(position=UNLIMITED)  # It never gets there.
        super().unpublish(sequence)

    def release(self, sequence: Sequence) -> None:
        self._touch_kept_snapshots(sequence)
        position = sequence.progress.scheduled
        is_in_own_block = sequence not in self.unfinished or position > self.unfinished[sequence].position
        is_decided = position == self._states[sequence].decided_at
        if sequence in self.unfinished:
            self._finish_snapshot(sequence)
        if is_in_own_block and not is_decided and (key := self._snapshot_key(sequence, position)):
            self.pool.publish(sequence.allocation.blocks[self.name][-1], key)
        snapshot = self._states.pop(sequence).decode_snapshot
        self._users.pop(snapshot, None)
        self.pool.keep([snapshot])
        self._moving = [other for other in self._moving if other is not sequence]
        super().release(sequence)

    def seal(self, message: DPRankStep) -> None:
        for sequence in self._moving:
            state, blocks = self._states[sequence], sequence.allocation.blocks[self.name]
            index = (sequence.progress.scheduled - 1) // self.block_size
            if index > state.table_index:
                state.table_index = index
                self._grant(sequence, index, blocks[-1])
                self.pool.release(blocks[:-1])
                del blocks[:-1]
        self._moving.clear()
        self._being_written.clear()
        super().seal(message)

    def _key(self, sequence: Sequence, boundary: int) -> bytes:
        return sequence.block_keys(boundary - 1, boundary, self.block_size)[0]

    def _touch_kept_snapshots(self, sequence: Sequence) -> None:
        """Or else, during a long output, its prompt's snapshot would grow older than those of finished sequences."""
        self.pool.keep(self._key(sequence, boundary) for boundary in sequence.allocation.kept if boundary)

    def _finish_snapshot(self, sequence: Sequence) -> None:
        position, block = self.unfinished.pop(sequence)
        if position <= sequence.progress.earliest and (key := self._snapshot_key(sequence, position)):
            self.pool.publish(block, key)
        self.pool.release([block])

    def _snapshot_key(self, sequence: Sequence, position: int) -> bytes | None:
        """The key under which to leave the sequence's state at a position, if it is wanted and no snapshot has it."""
        state = self._states[sequence]
        boundary, inside = divmod(position, self.block_size)
        if inside or position == state.decided_at:
            return None
        state.decided_at = position
        kept = sequence.allocation.kept
        in_decode = sequence.params.prompt_length <= position <= len(sequence.tokens)
        if not kept or not (in_decode or boundary in kept):
            return None
        self._drop_decode_snapshot(sequence)
        key = self._key(sequence, boundary)
        if boundary in kept:
            self._users.pop(key, None)
        elif key in self._users or key not in self.pool:
            self._users.setdefault(key, set()).add(sequence)
            state.decode_snapshot = key
        self.pool.keep([key])
        return None if key in self.pool else key

    def _drop_decode_snapshot(self, sequence: Sequence) -> None:
        """Drop the sequence's last snapshot in decode, unless another has a use for it."""
        snapshot = self._states[sequence].decode_snapshot
        if users := self._users.get(snapshot):
            users.discard(sequence)
            if not users:
                del self._users[snapshot]
                self.pool.forget_keys([snapshot])
