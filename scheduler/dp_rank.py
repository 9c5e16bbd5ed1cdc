"""One DP rank of an engine: its slots, its KV cache, and the sequences that hold them."""

import bisect
from collections import abc

from podserve.common.capacity import max_patches
from podserve.config.pools import most_moved
from podserve.protos.engine_pb2 import DPRankStatus
from podserve.protos.worker_pb2 import Capacity, CatchUp, DPRankStep, Move
from podserve.scheduler.adapters import AdapterSlots
from podserve.scheduler.kv_cache.base import CacheManager, Hit, Keys
from podserve.scheduler.kv_cache.full import FullCacheManager
from podserve.scheduler.kv_cache.host import HostCacheManager
from podserve.scheduler.kv_cache.state import StateCacheManager
from podserve.scheduler.kv_cache.window import WindowCacheManager
from podserve.scheduler.sequence import ORDER, Allocation, Sequence
from podserve.scheduler.slot_table import SlotTable

# Those that remember more of a prompt come first.
CACHE_MANAGERS: dict[str, abc.Callable[[Capacity], CacheManager]] = {
    manager.name: manager for manager in (FullCacheManager, WindowCacheManager, StateCacheManager)
}


class DPRank:
    def __init__(
        self, index: int, capacity: Capacity, table: SlotTable, adapters: AdapterSlots, prefix_caching: bool
    ) -> None:
        self.index = index
        self.block_size = capacity.block_size
        self.max_num_batched_tokens = capacity.max_num_batched_tokens
        self.patch_tokens = capacity.patch_tokens
        self.max_patches = max_patches(capacity)
        self.adapters = adapters
        self._table = table
        self._prefix_caching = prefix_caching

        self.running: list[Sequence] = []  # by priority, then oldest first
        self.running_slots: list[int] = []  # theirs, in that order
        self.leaving: list[Sequence] = []  # those that no longer run, but whose steps are still in flight
        self.context = 0  # the sum of its sequences' extents
        self._free_slots = list(reversed(range(capacity.max_num_seqs)))

        pool_names = sorted(capacity.blocks, key=list(CACHE_MANAGERS).index)
        self.caches = [CACHE_MANAGERS[name](capacity) for name in pool_names]
        self._state_cache = next((cache for cache in self.caches if isinstance(cache, StateCacheManager)), None)
        self._has_drafts = capacity.max_draft_tokens > 0
        self.unsent_catch_ups: list[CatchUp] = []
        self.unsent_moves: list[Move] = []  # to and from host memory
        self._host_caches: dict[CacheManager, HostCacheManager] = {}
        for cache in self.caches:
            if blocks := capacity.host_blocks.get(cache.name):
                batch_size = most_moved(cache.name, self.block_size)
                self._host_caches[cache] = HostCacheManager(cache, blocks, batch_size, self.unsent_moves, index)

        self.requests_served = 0
        self.prompt_tokens_computed = 0
        self.host_cache_hits = 0  # tokens

    @property
    def free_slots(self) -> int:
        return len(self._free_slots)

    def sequence_in(self, slot: int) -> Sequence:
        return self._table.sequences[self._table.index(self.index, slot)]

    def free_tokens(self, newcomers: int) -> int:
        """How many tokens that many more sequences could have between them."""
        if len(self._free_slots) < newcomers:
            return 0
        return min([cache.free_tokens(newcomers, len(self.running)) for cache in self.caches])

    def find_hit(self, sequence: Sequence, in_host_memory_too: bool = False) -> Hit:
        """A prefix hit reaches only as far as every pool can serve it."""
        limit = sequence.skippable_tokens() // self.block_size if self._prefix_caching else 0
        keys = sequence.block_keys(0, limit, self.block_size)
        boundaries: abc.Sequence[int] = range(limit + 1)
        shared = 0
        for cache in self.caches:
            cached = self._cached_anywhere(cache) if in_host_memory_too else cache.pool
            boundaries = cache.servable(keys, boundaries, cached)
            shared = max(shared, boundaries[-1])
        return Hit(keys, boundaries[-1], shared)

    def cached_tokens(self, sequence: Sequence) -> int:
        # Every DP rank is asked, and most have nothing of a prompt. With a full pool, the first block tells that.
        first_cache = self.caches[0]
        if first_cache.name == FullCacheManager.name and len(sequence.tokens) >= self.block_size:
            (first_key,) = sequence.block_keys(0, 1, self.block_size)
            if first_key not in self._cached_anywhere(first_cache):
                return 0
        return self.find_hit(sequence, in_host_memory_too=True).boundary * self.block_size

    def can_admit(self, sequence: Sequence, hit: Hit) -> bool:
        if not self._free_slots:
            return False
        return all(cache.can_admit(sequence, hit, len(self.running)) for cache in self.caches)

    def prepare_admission(self, sequence: Sequence) -> Hit | None:
        """The hit with which a sequence can be admitted, after restoring what host memory has. None if it cannot."""
        hit = self.find_hit(sequence)
        if not self.can_admit(sequence, hit):
            return None
        if not self._restore_from_host(sequence, hit):
            return hit
        hit = self.find_hit(sequence)
        return hit if self.can_admit(sequence, hit) else None

    def admit(self, sequence: Sequence, hit: Hit) -> dict[str, list[int]]:
        """Give a sequence a slot and its first blocks. Returns the start of its block table in each pool."""
        slot = self._free_slots.pop()
        sequence.allocation = Allocation(
            slot=slot,
            adapter_slot=self.adapters.hold(sequence.request.adapter),
            extent=-(-len(sequence.tokens) // self.block_size) * self.block_size,
            published=hit.boundary,
            shared=hit.shared,
            kept=self._kept_boundaries(sequence, hit),
        )
        sequence.progress = self._table.occupy(sequence, self.index, slot, hit.boundary * self.block_size)
        self.context += sequence.allocation.extent
        position = bisect.bisect_left(self.running, sequence.order, key=ORDER)
        self.running.insert(position, sequence)
        self.running_slots.insert(position, slot)
        return {cache.name: cache.admit(sequence, hit) for cache in self.caches}

    def allocate_next_block(self, sequence: Sequence) -> bool:
        """Provide for the next token of a sequence at a boundary, if every pool can."""
        for cache in self.caches:
            if not cache.can_advance(sequence):
                return False
        for cache in self.caches:
            cache.advance(sequence)
        self._grow_past(sequence, sequence.progress.scheduled)
        return True

    def reserve(self, sequence: Sequence, start: int, end: int) -> int:
        """Provide for positions from the boundary `start` to `end`, as far as every pool can. Returns how far."""
        while start < end and all(cache.can_reserve(sequence, start // self.block_size) for cache in self.caches):
            for cache in self.caches:
                cache.reserve(sequence, start // self.block_size)
            self._grow_past(sequence, start)
            start += self.block_size
        return start

    def settle(self, sequence: Sequence) -> None:
        for cache in self.caches:
            cache.settle(sequence)

    def unfinished_snapshots(self) -> dict[int, int]:
        """By slot, the boundary at which drafts are to leave a recurrent state behind."""
        unfinished = self._state_cache.unfinished if self._state_cache else {}
        return {
            sequence.allocation.slot: snapshot.position
            for sequence, snapshot in unfinished.items()
            if snapshot.position < sequence.params.max_length
        }

    def fits_patch(self, sequence: Sequence) -> bool:
        """Whether every pool could provide for the rest of the image patch that a sequence has come to, if any."""
        patch = sequence.patch_around(sequence.progress.scheduled, self.patch_tokens)
        return not patch or all(cache.max_chunk_end(sequence) >= patch.stop for cache in self.caches)

    def allocate_chunk(self, sequence: Sequence, count: int) -> int:
        """Provide for as many of a sequence's next `count` tokens as every pool can, and return how many."""
        start = sequence.progress.scheduled
        end = start + count
        for cache in self.caches:
            end = min(end, cache.max_chunk_end(sequence))
        if patch := sequence.patch_around(end, self.patch_tokens):
            end = max(patch.start, start)
        for cache in self.caches:
            cache.allocate_chunk(sequence, end)
        return end - start

    def publish(self, sequence: Sequence) -> None:
        """Offer the sequence's full blocks to the prefix cache.

        They need only be scheduled. Steps run in order, and a layer writes the whole batch before it attends,
        so even a sequence admitted to the same step finds them filled.
        """
        first = sequence.allocation.published
        end = min(sequence.progress.scheduled, len(sequence.tokens)) // self.block_size
        if self._prefix_caching and end > first:
            keys = sequence.block_keys(first, end, self.block_size)
            for cache in self.caches:
                cache.publish(sequence, first, keys)
            sequence.allocation.published = end

    def unpublish(self, sequence: Sequence) -> None:
        for cache in self.caches:
            cache.unpublish(sequence)
        for host_cache in self._host_caches.values():
            keys = sequence.block_keys(0, len(sequence.tokens) // self.block_size, self.block_size)
            host_cache.pool.forget_keys(keys)

    def stop(self, sequence: Sequence) -> None:
        """Leave a sequence out of further steps. It keeps its slot and its blocks until it is released."""
        position = bisect.bisect_left(self.running, sequence.order, key=ORDER)
        del self.running[position]
        del self.running_slots[position]

    def release(self, sequence: Sequence) -> None:
        slot, cached = sequence.allocation.slot, sequence.allocation.published * self.block_size
        if self._has_drafts and cached:
            uncached = sequence.progress.scheduled - cached
            self.unsent_catch_ups.append(CatchUp(dp_rank=self.index, slot=slot, limit=cached, uncached=uncached))
        self.context -= sequence.allocation.extent
        for cache in self.caches:
            cache.release(sequence)
        self.adapters.release(sequence.request.adapter)
        self._free_slots.append(slot)
        self._table.vacate(self.index, slot)
        del sequence.progress

    def seal(self, message: DPRankStep) -> None:
        for cache in self.caches:
            cache.seal(message)

    def status(self) -> DPRankStatus:
        return DPRankStatus(
            running=len(self.running) + len(self.leaving),
            blocks_in_use=sum(cache.pool.in_use for cache in self.caches),
            blocks_total=sum(cache.pool.total for cache in self.caches),
            requests_served=self.requests_served,
        )

    def _grow_past(self, sequence: Sequence, boundary: int) -> None:
        if boundary == sequence.allocation.extent:
            sequence.allocation.extent += self.block_size
            sequence.group.context += self.block_size
            self.context += self.block_size

    def _cached_anywhere(self, cache: CacheManager) -> Keys:
        return self._host_caches.get(cache) or cache.pool

    def _kept_boundaries(self, sequence: Sequence, hit: Hit) -> tuple[int, ...]:
        """The last of its prompt, and the one where it forks from an earlier sequence if a pool could not serve it."""
        if not self._prefix_caching:
            return ()
        last_of_prompt = (sequence.params.prompt_length - 1) // self.block_size
        return (hit.shared, last_of_prompt) if hit.shared > hit.boundary else (last_of_prompt,)

    def _restore_from_host(self, sequence: Sequence, hit: Hit) -> bool:
        """Bring back the blocks for a longer hit, if host memory has them and the devices have room."""
        if not self._host_caches:
            return False
        longer = self.find_hit(sequence, in_host_memory_too=True)
        if longer.boundary <= hit.boundary:
            return False
        needed_keys = {}
        for cache, host_cache in self._host_caches.items():
            needed_keys[host_cache] = [longer.keys[index] for index in cache.needed(longer.boundary)]
        if not all(host_cache.can_restore(keys) for host_cache, keys in needed_keys.items()):
            return False
        for host_cache, keys in needed_keys.items():
            host_cache.restore(keys)
        self.host_cache_hits += (longer.boundary - hit.boundary) * self.block_size
        return True
