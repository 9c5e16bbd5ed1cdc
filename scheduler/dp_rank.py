"""One data-parallel slice of an engine: its slots, its caches, and the sequences that hold them."""

import bisect
from collections import abc

from podserve.common.capacity import most_patches
from podserve.config.pools import most_moved
from podserve.protos.engine_pb2 import RankStatus
from podserve.protos.worker_pb2 import Capacity, Move, RankStep
from podserve.scheduler.kv_cache.base import Cache, Hit, Keys
from podserve.scheduler.kv_cache.full import FullCache
from podserve.scheduler.kv_cache.host import HostCache
from podserve.scheduler.kv_cache.state import StateCache
from podserve.scheduler.kv_cache.window import WindowCache
from podserve.scheduler.sequence import ORDER, Sequence

# Those that remember more of a prompt come first.
KINDS: dict[str, abc.Callable[[Capacity], Cache]] = {kind.name: kind for kind in (FullCache, WindowCache, StateCache)}


class Rank:
    def __init__(self, index: int, capacity: Capacity, prefix_caching: bool) -> None:
        self.index = index
        self.block_size = capacity.block_size
        self.caches = [KINDS[name](capacity) for name in sorted(capacity.blocks, key=list(KINDS).index)]
        self.running: list[Sequence] = []  # by priority, then oldest first
        self.leaving: list[Sequence] = []  # those that no longer run, but whose steps are still in flight
        self.context = 0  # the sum of its sequences' extents
        self.requests_served = self.prompt_tokens_computed = 0
        self._free_slots = list(reversed(range(capacity.max_num_seqs)))
        self._prefix_caching, self.patch_tokens = prefix_caching, capacity.patch_tokens
        self.most_patches = most_patches(capacity)
        self.moves: list[Move] = []  # that the workers have yet to hear of
        self.host_cache_hits = 0  # tokens
        self._hosts = {
            cache: HostCache(cache, blocks, most_moved(cache.name, self.block_size), self.moves, index)
            for cache in self.caches
            if (blocks := capacity.host_blocks.get(cache.name))
        }
        self._full_keys: Keys | None = None  # of the full pool, in host memory too
        if "full" in capacity.blocks:
            self._full_keys = self._hosts.get(self.caches[0]) or self.caches[0].pool

    @property
    def free_slots(self) -> int:
        return len(self._free_slots)

    def find(self, sequence: Sequence, on_hosts_too: bool = False) -> Hit:
        """A hit reaches only as far as every pool can serve it."""
        limit = sequence.skippable // self.block_size if self._prefix_caching else 0
        keys = sequence.keys(0, limit, self.block_size)
        boundaries: abc.Sequence[int] = range(limit + 1)
        shared = 0
        for cache in self.caches:
            boundaries = cache.servable(keys, boundaries, (on_hosts_too and self._hosts.get(cache)) or cache.pool)
            shared = max(shared, boundaries[-1])
        return Hit(keys, boundaries[-1], shared)

    def cached_tokens(self, sequence: Sequence) -> int:
        # Every rank is asked, and most have nothing of a prompt, which the first block is enough to tell.
        if self._full_keys is not None and len(sequence.tokens) >= self.block_size:
            first = sequence.keys(0, 1, self.block_size)[0]
            if first not in self._full_keys:
                return 0
        return self.find(sequence, on_hosts_too=True).boundary * self.block_size

    def recall(self, sequence: Sequence, hit: Hit) -> Hit:
        """Lengthen a hit by what host memory has."""
        if not self._hosts or (far := self.find(sequence, on_hosts_too=True)).boundary <= hit.boundary:
            return hit
        needed = {host: [far.keys[at] for at in cache.needed(far.boundary)] for cache, host in self._hosts.items()}
        if not all(host.can_restore(keys) for host, keys in needed.items()):
            return hit
        for host, keys in needed.items():
            host.restore(keys)
        self.host_cache_hits += (far.boundary - hit.boundary) * self.block_size
        return self.find(sequence)

    def room(self, newcomers: int) -> int:
        """How many tokens that many more sequences could have between them."""
        if len(self._free_slots) < newcomers:
            return 0
        return min([cache.room(newcomers, len(self.running)) for cache in self.caches])

    def can_admit(self, sequence: Sequence, hit: Hit) -> bool:
        return bool(self._free_slots) and all(
            cache.can_admit(sequence, hit, len(self.running)) for cache in self.caches
        )

    def admit(self, sequence: Sequence, hit: Hit) -> dict[str, list[int]]:
        """Give a sequence a slot and its first blocks. Returns the start of its block table in each pool."""
        sequence.slot = self._free_slots.pop()
        sequence.planned = hit.boundary * self.block_size
        sequence.published, sequence.shared = hit.boundary, hit.shared
        if self._prefix_caching:
            fork = [hit.shared] if hit.shared > hit.boundary else []
            sequence.kept = (*fork, (sequence.prompt_length - 1) // self.block_size)
        sequence.extent = -(-len(sequence.tokens) // self.block_size) * self.block_size
        self.context += sequence.extent
        bisect.insort(self.running, sequence, key=ORDER)
        return {cache.name: cache.admit(sequence, hit) for cache in self.caches}

    def advance(self, sequence: Sequence) -> bool:
        """Provide for the next token of a sequence at a boundary, if every pool can."""
        for cache in self.caches:
            if not cache.can_advance(sequence):
                return False
        for cache in self.caches:
            cache.advance(sequence)
        if sequence.planned == sequence.extent:
            sequence.extent += self.block_size
            self.context += self.block_size
            sequence.group.context += self.block_size
        return True

    def fits_patch(self, sequence: Sequence) -> bool:
        """Whether every pool could provide for the rest of the patch that a sequence has come to, if any."""
        patch = sequence.patch_around(sequence.planned, self.patch_tokens)
        return not patch or all(cache.reach(sequence) >= patch.stop for cache in self.caches)

    def cover(self, sequence: Sequence, count: int) -> int:
        """Provide for as many of a sequence's next `count` tokens as every pool can, and return how many."""
        end = sequence.planned + count
        for cache in self.caches:
            end = min(end, cache.reach(sequence))
        if patch := sequence.patch_around(end, self.patch_tokens):
            end = max(patch.start, sequence.planned)
        for cache in self.caches:
            cache.cover(sequence, end)
        return end - sequence.planned

    def publish(self, sequence: Sequence) -> None:
        """Offer the sequence's full blocks to the prefix cache.

        They need only be planned. Steps run in order, and a layer writes the whole batch before it attends,
        so even a sequence admitted to the same step finds them filled.
        """
        first, end = sequence.published, min(sequence.planned, len(sequence.tokens)) // self.block_size
        if self._prefix_caching and end > first:
            keys = sequence.keys(first, end, self.block_size)
            for cache in self.caches:
                cache.publish(sequence, first, keys)
            sequence.published = end

    def unpublish(self, sequence: Sequence) -> None:
        for cache in self.caches:
            cache.unpublish(sequence)
        for host in self._hosts.values():
            host.pool.forget_keys(sequence.keys(0, len(sequence.tokens) // self.block_size, self.block_size))

    def release(self, sequence: Sequence) -> None:
        self.context -= sequence.extent
        for cache in self.caches:
            cache.release(sequence)
        self._free_slots.append(sequence.slot)

    def seal(self, message: RankStep) -> None:
        for cache in self.caches:
            cache.seal(message)

    def status(self) -> RankStatus:
        return RankStatus(
            running=len(self.running) + len(self.leaving),
            blocks_in_use=sum(cache.pool.in_use for cache in self.caches),
            blocks_total=sum(cache.pool.total for cache in self.caches),
            requests_served=self.requests_served,
        )
