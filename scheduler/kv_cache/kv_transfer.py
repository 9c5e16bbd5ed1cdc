"""The scheduler's part in moving a prompt's KV cache from a prefill engine to a decode engine.

The sender holds the blocks under a lease, and the receiver pulls them into its prefix cache. What moves is a prefix
hit, so a failed transfer is only a miss.
"""

import itertools
from dataclasses import dataclass

from podserve.protos.engine_pb2 import Lease
from podserve.protos.worker_pb2 import Leases, Pull, Pulled, Step
from podserve.scheduler.dp_rank import DPRank
from podserve.scheduler.kv_cache.base import CacheManager
from podserve.scheduler.request_queue import RequestQueue
from podserve.scheduler.sequence import Sequence, SequenceGroup

BlocksByCache = dict[CacheManager, list[int]]
KeyedBlocksByCache = dict[CacheManager, dict[bytes, int]]


@dataclass
class LeasedBlocks:
    group: SequenceGroup
    blocks: BlocksByCache


class KVSenderManager:
    """Holds blocks for other engines. Blocks in the prefix cache are never written, so they can be read at any time."""

    def __init__(self, waiting: RequestQueue) -> None:
        self.leases: dict[int, LeasedBlocks] = {}  # by id, oldest first
        self._waiting = waiting
        self._next_id = 0
        self._any_ended = False  # since the workers were last told

    def grant_lease(self, dp_rank: DPRank, sequence: Sequence) -> Lease | None:
        hit = dp_rank.find_hit(sequence)
        if not hit.boundary:
            return None
        lease = Lease(id=self._next_id, dp_rank=dp_rank.index, boundary=hit.boundary)
        self._next_id += 1
        blocks = {}
        for cache in dp_rank.caches:
            blocks[cache] = cache.pool.match(hit.keys[index] for index in cache.needed(hit.boundary))
            cache.pool.hold(blocks[cache])
            lease.blocks[cache.name].ids.extend(blocks[cache])
        self.leases[lease.id] = LeasedBlocks(sequence.group, blocks)
        sequence.group.leases[lease.id] = dp_rank.index
        self._waiting.reorder(sequence.group)
        return lease

    def end_lease(self, lease_id: int) -> None:
        leased = self.leases.pop(lease_id, None)
        if leased is None:  # It has been revoked.
            return
        for cache, blocks in leased.blocks.items():
            cache.pool.release(blocks)
        del leased.group.leases[lease_id]
        self._waiting.reorder(leased.group)
        self._any_ended = True

    def revocable_lease(self, sequence: Sequence) -> int | None:
        """A lease on a waiting sequence's DP rank that must give way to it, as a running sequence would.

        The leases of a request that waits for a decode engine could otherwise hold all the blocks until they expire.
        """
        own = sequence.group
        chosen, to_beat = None, (own.priority, len(own.leases) + len(own.running) + 1)
        for lease_id, leased in reversed(self.leases.items()):
            group = leased.group
            standing = group.priority, len(group.leases)
            if group.leases[lease_id] == sequence.route.dp_rank and standing > to_beat:
                chosen, to_beat = lease_id, standing
        return chosen

    def announce_leases(self, step: Step) -> None:
        """Workers must know that a lease has ended before any step reuses its blocks."""
        if self._any_ended:
            step.leases.CopyFrom(Leases(next=self._next_id, live=self.leases))
            self._any_ended = False


@dataclass
class PullInFlight:
    sequence: Sequence
    dp_rank: DPRank
    present: BlocksByCache  # what the DP rank already had, held so that it stays
    arriving: KeyedBlocksByCache


class KVReceiverManager:
    """Brings into a DP rank's prefix cache what it lacks of a lease."""

    def __init__(self) -> None:
        self.pulls: dict[int, PullInFlight] = {}
        self.unsent: list[Pull] = []
        self.bytes_received = 0
        self.failures = 0
        self._ids = itertools.count()

    def is_pulling_part_of(self, dp_rank: DPRank, sequence: Sequence) -> bool:
        """Whether some of what it lacks is on its way for another, as with the choices of one request."""
        missing = _missing_blocks(dp_rank, sequence)
        for pull in self._pulls_to(dp_rank):
            if any(not blocks.keys().isdisjoint(missing[cache]) for cache, blocks in pull.arriving.items()):
                return True
        return False

    def can_pull(self, dp_rank: DPRank, sequence: Sequence) -> bool:
        """Only if the sequence could start now, since blocks that wait for it could be evicted."""
        if dp_rank.free_slots <= len(self._pulls_to(dp_rank)):
            return False
        if not dp_rank.can_admit(sequence, dp_rank.find_hit(sequence)):
            return False
        present, missing = _present_blocks(dp_rank, sequence), _missing_blocks(dp_rank, sequence)
        return all(cache.pool.free_beside(present[cache]) > len(missing[cache]) for cache in dp_rank.caches)

    def start_pull(self, dp_rank: DPRank, sequence: Sequence) -> None:
        lease = sequence.request.lease
        present, missing = _present_blocks(dp_rank, sequence), _missing_blocks(dp_rank, sequence)
        pull = Pull(
            id=next(self._ids),
            dp_rank=dp_rank.index,
            lease=lease.id,
            source_dp_rank=lease.dp_rank,
            senders=lease.senders,
        )
        arriving = {}
        for cache in dp_rank.caches:
            cache.pool.hold(present[cache])
            arriving[cache] = {key: cache.pool.allocate() for key in missing[cache]}
            pull.targets[cache.name].ids.extend(arriving[cache].values())
            pull.sources[cache.name].ids.extend(missing[cache].values())
        self.pulls[pull.id] = PullInFlight(sequence, dp_rank, present, arriving)
        self.unsent.append(pull)

    def end_pull(self, pulled: Pulled) -> Sequence:
        pull = self.pulls.pop(pulled.id)
        self.bytes_received += pulled.bytes
        if pulled.error:
            self.failures += 1
        for cache, blocks in pull.arriving.items():
            if not pulled.error:
                for key, block in blocks.items():
                    cache.pool.publish(block, key)
            cache.pool.release(pull.present[cache] + list(blocks.values()))
        return pull.sequence

    def _pulls_to(self, dp_rank: DPRank) -> list[PullInFlight]:
        return [pull for pull in self.pulls.values() if pull.dp_rank is dp_rank]


def needs_remote_kv(dp_rank: DPRank, sequence: Sequence) -> bool:
    """Whether its lease would give it a longer hit than the DP rank has."""
    boundary = sequence.route.remote_boundary
    return boundary > 0 and dp_rank.find_hit(sequence).boundary < boundary


def _leased_keys(cache: CacheManager, sequence: Sequence) -> list[bytes]:
    boundary = sequence.request.lease.boundary
    keys = sequence.block_keys(0, boundary, cache.block_size)
    return [keys[index] for index in cache.needed(boundary)]


def _present_blocks(dp_rank: DPRank, sequence: Sequence) -> BlocksByCache:
    return {cache: cache.pool.present(_leased_keys(cache, sequence)) for cache in dp_rank.caches}


def _missing_blocks(dp_rank: DPRank, sequence: Sequence) -> KeyedBlocksByCache:
    """The sender's block for each key that the DP rank lacks."""
    missing = {}
    for cache in dp_rank.caches:
        leased = zip(_leased_keys(cache, sequence), sequence.request.lease.blocks[cache.name].ids, strict=True)
        missing[cache] = {key: block for key, block in leased if key not in cache.pool}
    return missing
