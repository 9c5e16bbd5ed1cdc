"""The sequences that wait, in an order that shares the engine among requests."""

import bisect
import heapq
import itertools
import math
from collections.abc import Iterator
from operator import attrgetter
from typing import NamedTuple

from podserve.protos.worker_pb2 import Capacity
from podserve.scheduler.sequence import Group, Sequence, State

_position = attrgetter("position")


class Claim(NamedTuple):
    """A waiting sequence's right to the room of running ones."""

    sequence: Sequence
    share: float  # that its request would have with it; 0 for a request that has nothing yet


class RequestQueue:
    """Requests go by priority, then by how little they hold, then in turns. Within one, the oldest sequence goes."""

    def __init__(self, capacity: Capacity) -> None:
        self.groups: list[Group] = []  # those with a sequence that waits, in order
        self._slots = capacity.dp_size * capacity.max_num_seqs
        # In the other pools all sequences hold about as much, so their slots stand for it.
        self._tokens = capacity.dp_size * capacity.blocks.get("full", math.inf) * capacity.block_size
        self._length = 0
        self._turns = itertools.count()

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Sequence]:
        return (sequence for group in self.groups for sequence in group.waiting)

    def next_turn(self) -> int:
        return next(self._turns)

    def share(self, group: Group, sequences: int = 0, tokens: int = 0) -> float:
        """Of the engine's slots or of its KV cache, whichever is more, if a request held that much more."""
        held = len(group.running) + len(group.leases) + sequences
        return max(held / self._slots, (group.context + tokens) / self._tokens)

    def add(self, sequence: Sequence) -> None:
        group = sequence.group
        self._unlist(group)
        bisect.insort(group.waiting, sequence)
        self._length += 1
        self._list(group)

    def remove(self, sequence: Sequence) -> None:
        """The rest of its request goes behind the others that hold as much."""
        group = sequence.group
        self._unlist(group)
        del group.waiting[bisect.bisect_left(group.waiting, sequence)]
        self._length -= 1
        if group.waiting:
            group.turn = self.next_turn()
            self._list(group)

    def reorder(self, group: Group) -> None:
        """After a change in what a request holds."""
        self._unlist(group)
        self._list(group)

    def in_order(self, step: int) -> Iterator[Sequence]:
        """The caller may start each sequence that it gets, which moves that one's request further back."""
        place = 0
        passed: dict[Group, int] = {}  # how many of a request's sequences could not start
        while place < len(self.groups):
            group = self.groups[place]
            index = passed.get(group, 0)
            if index == len(group.waiting) or group.is_held_back(step):
                place += 1
                continue
            sequence = group.waiting[index]
            yield sequence
            if sequence.state is State.WAITING:
                passed[group] = index + 1

    def claims(self, step: int, count: int) -> list[Claim]:
        """Those of the sequences that would start next, if there were room for so many."""
        eligible = (group for group in self.groups if not group.is_held_back(step))
        merged = heapq.merge(*map(self._claims_of, itertools.islice(eligible, count)))
        return [claim for _, claim in itertools.islice(merged, count)]

    def _claims_of(self, group: Group) -> Iterator[tuple[tuple[int, float, int], Claim]]:
        before, tokens = self.share(group), 0
        for sequences, sequence in enumerate(group.waiting, 1):
            tokens += len(sequence.tokens)
            after = self.share(group, sequences, tokens)
            yield (group.priority, before, group.turn), Claim(sequence, after if before else 0)
            before = after

    def _list(self, group: Group) -> None:
        if group.waiting:
            group.position = group.priority, self.share(group), group.turn
            bisect.insort(self.groups, group, key=_position)

    def _unlist(self, group: Group) -> None:
        if group.waiting:
            del self.groups[bisect.bisect_left(self.groups, group.position, key=_position)]
