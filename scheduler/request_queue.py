"""The sequences that wait, in an order that shares the engine among requests."""

import bisect
import heapq
import itertools
import math
from collections.abc import Iterator
from operator import attrgetter
from typing import NamedTuple

from podserve.config.pools import CacheKind
from podserve.protos.worker_pb2 import Capacity
from podserve.scheduler.sequence import Sequence, SequenceGroup, Status

QUEUE_POSITION = attrgetter("queue_position")


class Claim(NamedTuple):
    """A waiting sequence's right to preempt running ones."""

    sequence: Sequence
    share: float  # that its request would have with it; 0 for a request that has nothing yet


class RequestQueue:
    """Requests go by priority, then by how little they hold, then in turns. Within one, the oldest sequence goes."""

    def __init__(self, capacity: Capacity) -> None:
        self.groups: list[SequenceGroup] = []  # those with a sequence that waits, in order
        self._total_slots = capacity.dp_size * capacity.max_num_seqs
        # In the other pools all sequences hold about as much, so their slots stand for it.
        self._total_tokens = capacity.dp_size * capacity.blocks.get(CacheKind.FULL, math.inf) * capacity.block_size
        self._length = 0
        self._turns = itertools.count()

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Sequence]:
        for group in self.groups:
            yield from group.waiting

    def next_turn(self) -> int:
        return next(self._turns)

    def share(self, group: SequenceGroup, more_sequences: int = 0, more_tokens: int = 0) -> float:
        """What a request would hold of the engine's slots or of its KV cache, whichever is more."""
        slots = len(group.running) + len(group.leases) + more_sequences
        tokens = group.context + more_tokens
        return max(slots / self._total_slots, tokens / self._total_tokens)

    def add(self, sequence: Sequence) -> None:
        group = sequence.group
        self._take_out(group)
        bisect.insort(group.waiting, sequence)
        self._length += 1
        self._put_in(group)

    def remove(self, sequence: Sequence) -> None:
        """The rest of its request goes behind the others that hold as much."""
        group = sequence.group
        self._take_out(group)
        del group.waiting[bisect.bisect_left(group.waiting, sequence)]
        self._length -= 1
        if group.waiting:
            group.turn = self.next_turn()
            self._put_in(group)

    def reorder(self, group: SequenceGroup) -> None:
        """After a change in what a request holds."""
        self._take_out(group)
        self._put_in(group)

    def in_order(self, step: int) -> Iterator[Sequence]:
        """The caller may start each sequence that it gets, which moves that one's request further back."""
        position = 0
        passed_over: dict[SequenceGroup, int] = {}  # how many of a request's sequences could not start
        while position < len(self.groups):
            group = self.groups[position]
            index = passed_over.get(group, 0)
            if index == len(group.waiting) or group.is_held_back(step):
                position += 1
                continue
            sequence = group.waiting[index]
            yield sequence
            if sequence.status is Status.WAITING:
                passed_over[group] = index + 1

    def claims(self, step: int, count: int) -> list[Claim]:
        """Those of the sequences that would start next, if there were room for so many."""
        eligible = (group for group in self.groups if not group.is_held_back(step))
        by_group = [self._claims_of(group) for group in itertools.islice(eligible, count)]
        return [claim for _, claim in itertools.islice(heapq.merge(*by_group), count)]

    def _claims_of(self, group: SequenceGroup) -> Iterator[tuple[tuple[int, float, int], Claim]]:
        """Each with the position in the queue that its request would have by then."""
        share_before, tokens = self.share(group), 0
        for count, sequence in enumerate(group.waiting, 1):
            tokens += len(sequence.tokens)
            share_after = self.share(group, count, tokens)
            claim = Claim(sequence, share_after if share_before else 0)
            yield (group.priority, share_before, group.turn), claim
            share_before = share_after

    def _put_in(self, group: SequenceGroup) -> None:
        if group.waiting:
            group.queue_position = group.priority, self.share(group), group.turn
            bisect.insort(self.groups, group, key=QUEUE_POSITION)

    def _take_out(self, group: SequenceGroup) -> None:
        if group.waiting:
            del self.groups[bisect.bisect_left(self.groups, group.queue_position, key=QUEUE_POSITION)]
