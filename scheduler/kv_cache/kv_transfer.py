"""Both ends of a prompt's move between engines. What moves is a prefix hit, so a failed move is only a miss."""

import itertools
from dataclasses import dataclass

from podserve.protos.engine_pb2 import Lease
from podserve.protos.worker_pb2 import Leases, Pull, Pulled, Step
from podserve.scheduler.dp_rank import Rank
from podserve.scheduler.kv_cache.base import Cache
from podserve.scheduler.request_queue import RequestQueue
from podserve.scheduler.sequence import Group, Sequence

Held = dict[Cache, list[int]]


def _release(held: Held) -> None:
    for cache, blocks in held.items():
        cache.pool.release(blocks)


class Lessor:
    """Holds blocks for other engines. Blocks that can be found are never written, so they can be read at any time."""

    def __init__(self, waiting: RequestQueue) -> None:
        self.leases: dict[int, Held] = {}
        self._groups: dict[int, Group] = {}  # by lease
        self._waiting = waiting
        self._next, self._has_news = 0, False

    def grant(self, rank: Rank, sequence: Sequence) -> Lease | None:
        if not (hit := rank.find(sequence)).boundary:
            return None
        lease, self._next = Lease(id=self._next, dp_rank=rank.index, boundary=hit.boundary), self._next + 1
        held = self.leases[lease.id] = {}
        for cache in rank.caches:
            held[cache] = cache.pool.match(hit.keys[index] for index in cache.needed(hit.boundary))
            cache.pool.hold(held[cache])
            lease.blocks[cache.name].ids.extend(held[cache])
        self._groups[lease.id] = sequence.group
        sequence.group.leases[lease.id] = rank.index
        self._waiting.reorder(sequence.group)
        return lease

    def end(self, lease: int) -> None:
        """Unless it has been revoked."""
        if lease not in self.leases:
            return
        _release(self.leases.pop(lease))
        group = self._groups.pop(lease)
        del group.leases[lease]
        self._waiting.reorder(group)
        self._has_news = True

    def revocable(self, sequence: Sequence) -> int | None:
        """A lease on a waiting sequence's rank that must give way to it, as a running sequence would.

        The leases of a request that waits for a decode engine could otherwise hold all the blocks until they expire.
        """
        own = sequence.group
        bar = own.priority, len(own.leases) + len(own.running) + 1
        best = None
        for lease, group in reversed(self._groups.items()):
            if group.leases[lease] == sequence.rank and (group.priority, len(group.leases)) > bar:
                best, bar = lease, (group.priority, len(group.leases))
        return best

    def seal(self, step: Step) -> None:
        """Workers must know that a lease has ended before any step reuses its blocks."""
        if self._has_news:
            step.leases.CopyFrom(Leases(next=self._next, live=self.leases))
            self._has_news = False


@dataclass
class Pulling:
    sequence: Sequence
    rank: Rank
    present: Held
    coming: dict[Cache, dict[bytes, int]]  # the block for each key


class Puller:
    """Brings into a rank's prefix cache what it lacks of a lease."""

    def __init__(self) -> None:
        self.pulls: dict[int, Pulling] = {}
        self.unsent: list[Pull] = []
        self.bytes_received = self.failures = 0
        self._ids = itertools.count()

    def is_busy_with(self, rank: Rank, sequence: Sequence) -> bool:
        """Whether a part of what it lacks is on its way for another, as for the choices of one request."""
        lacking = self._lacking(rank, sequence)
        others = (pull.coming.items() for pull in self.pulls.values() if pull.rank is rank)
        return any(not blocks.keys().isdisjoint(lacking[cache]) for each in others for cache, blocks in each)

    def can_begin(self, rank: Rank, sequence: Sequence) -> bool:
        """Only if the sequence could start now, since blocks that wait for it could be evicted."""
        present, lacking = self._present(rank, sequence), self._lacking(rank, sequence)
        return (
            rank.free_slots > sum(pull.rank is rank for pull in self.pulls.values())
            and rank.can_admit(sequence, rank.find(sequence))
            and all(cache.pool.free_beside(present[cache]) > len(lacking[cache]) for cache in rank.caches)
        )

    def begin(self, rank: Rank, sequence: Sequence) -> None:
        lease, present, lacking = sequence.request.lease, self._present(rank, sequence), self._lacking(rank, sequence)
        pull = Pull(
            id=next(self._ids), dp_rank=rank.index, lease=lease.id, source_dp_rank=lease.dp_rank, senders=lease.senders
        )
        coming = {}
        for cache in rank.caches:
            cache.pool.hold(present[cache])
            coming[cache] = {key: cache.pool.allocate() for key in lacking[cache]}
            pull.targets[cache.name].ids.extend(coming[cache].values())
            pull.sources[cache.name].ids.extend(lacking[cache].values())
        self.pulls[pull.id] = Pulling(sequence, rank, present, coming)
        self.unsent.append(pull)

    def end(self, pulled: Pulled) -> Sequence:
        pull = self.pulls.pop(pulled.id)
        self.bytes_received += pulled.bytes
        self.failures += bool(pulled.error)
        for cache, blocks in pull.coming.items():
            for key, block in () if pulled.error else blocks.items():
                cache.pool.publish(block, key)
            cache.pool.release(pull.present[cache] + list(blocks.values()))
        return pull.sequence

    @staticmethod
    def _present(rank: Rank, sequence: Sequence) -> Held:
        boundary = sequence.request.lease.boundary
        keys = sequence.keys(0, boundary, rank.block_size)
        return {cache: cache.pool.present(keys[at] for at in cache.needed(boundary)) for cache in rank.caches}

    @staticmethod
    def _lacking(rank: Rank, sequence: Sequence) -> dict[Cache, dict[bytes, int]]:
        """The lender's block for each key."""
        lease = sequence.request.lease
        keys = sequence.keys(0, lease.boundary, rank.block_size)
        lent = {it: zip(it.needed(lease.boundary), lease.blocks[it.name].ids, strict=True) for it in rank.caches}
        return {it: {keys[at]: block for at, block in pairs if keys[at] not in it.pool} for it, pairs in lent.items()}
