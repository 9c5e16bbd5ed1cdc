"""Steady sequences: those that decode inside a block in every step, and yield nothing but a token.

Nearly all are such, and to visit each would be most of the scheduler's work. So their progress is kept in arrays, with
a place for each slot of each rank. A `Sequence` is out of date while it is here, so it is removed before anything else
is done with it.
"""

import bisect
import itertools
from collections import Counter, abc

import numpy as np

from podserve.protos.worker_pb2 import Capacity, RankResult
from podserve.scheduler.batch import RankPlan
from podserve.scheduler.outputs import News
from podserve.scheduler.sequence import LAST_SAMPLED, Sequence, State

CROWD = 112  # Fewer sequences are quicker one by one.
VACANT = -1


class Steady:
    def __init__(self, capacity: Capacity) -> None:
        self._size, self._slots = capacity.block_size, capacity.max_num_seqs
        self._ranks: list[dict[Sequence, int]] = [{} for _ in range(capacity.dp_size)]  # with their slots
        self._by_place: dict[int, Sequence] = {}
        self._stop_tokens: Counter[int] = Counter()  # of all that are here
        places = capacity.dp_size * self._slots
        self._table = np.zeros((7, places), np.int64)
        self._planned, self._length, self._last_step, self._until, self._id, self._attempt, self._prompt = self._table
        self._until[:] = VACANT
        self._tokens = np.zeros((places, self._size), np.intc)  # the new ones, by their position in the block
        self._owners = np.full(places, None)

    def others(self, plan: RankPlan) -> list[Sequence]:
        """The rank's running sequences that are not here, in its order."""
        return list(itertools.filterfalse(self._ranks[plan.rank.index].__contains__, plan.rank.running))

    def remove(self, sequence: Sequence) -> None:
        """Bring a sequence up to date and let it go, if it is here."""
        if self._ranks[sequence.rank].pop(sequence, None) is None:
            return
        del self._by_place[place := self._place(sequence)]
        sequence.planned, length, sequence.last_step = self._table[:3, place].tolist()
        sequence.tokens_in_flight = sequence.planned + 1 - length
        new = self._tokens[place, len(sequence.tokens) % self._size : length % self._size]
        sequence.tokens.frombytes(new.tobytes())
        self._until[place], self._owners[place] = VACANT, None
        for token in sequence.stop_tokens:
            self._stop_tokens[token] -= 1
            if not self._stop_tokens[token]:
                del self._stop_tokens[token]

    def remove_due(self) -> None:
        """Let those go whose next decode is not steady."""
        if self._by_place:
            for place in np.flatnonzero(self._planned == self._until).tolist():
                self.remove(self._by_place[place])

    def decode(self, plans: list[RankPlan]) -> None:
        """Add a decode for each to plans that have only the others' decodes. Those others then join if they can."""
        others = [sequence for plan in plans for sequence in plan.sequences if sequence.state is State.RUNNING]
        if self._by_place:
            places = self._places([members.values() for members in self._ranks])
            starts = self._planned[places]
            tokens = np.where(starts < self._length[places], self._tokens[places, starts % self._size], LAST_SAMPLED)
            self._planned[places], self._last_step[places] = starts + 1, plans[0].step
            parts = itertools.pairwise(itertools.accumulate(map(len, self._ranks), initial=0))
            for plan, members, (first, end) in zip(plans, self._ranks, parts, strict=True):
                plan.take_decodes(members, starts[first:end].tolist(), tokens[first:end].tolist())
        if len(others) + len(self._by_place) >= CROWD:
            for sequence in others:
                self._offer(sequence)

    def read(self, plans: list[RankPlan], results: list[RankResult], news: News) -> abc.Sequence[abc.Iterable[int]]:
        """Take their ordinary tokens from a step's results. Returns each rank's other rows, which it lets go."""
        if not self._by_place:
            return [range(len(plan.sampled)) for plan in plans]
        places = self._places([plan.sampled_slots for plan in plans])
        drawn = np.concatenate([np.asarray(result.tokens, np.intc) for result in results])
        taken = (self._length[places] + 1 < self._until[places]) & (drawn >= 0)
        for token in self._stop_tokens.keys() & drawn.tolist():
            taken &= drawn != token
        places, drawn = places[taken], drawn[taken]
        length = self._length[places]
        self._tokens[places, length % self._size], self._length[places] = drawn, length + 1
        sequences = itertools.compress(itertools.chain(*(plan.sampled for plan in plans)), taken.tobytes())
        fields = self._id[places], self._attempt[places], length - self._prompt[places], drawn
        news.add_plain(sequences, self._owners[places], np.array(fields))
        firsts, others = [0, *itertools.accumulate(len(plan.sampled) for plan in plans)], [list[int]() for _ in plans]
        for row in np.flatnonzero(~taken).tolist():
            rank = bisect.bisect(firsts, row) - 1
            others[rank].append(row - firsts[rank])
            self.remove(plans[rank].sampled[row - firsts[rank]])
        return others

    def _offer(self, sequence: Sequence) -> None:
        # A new block needs the caches, and an answer's last decode ends it.
        until, length = min(sequence.extent, sequence.max_length - 2), len(sequence.tokens)
        if sequence.planned < until and length >= sequence.extent - self._size and sequence.is_plain:
            place, progress = self._place(sequence), (sequence.planned, length, sequence.last_step, until)
            self._ranks[sequence.rank][sequence] = sequence.slot
            self._by_place[place], self._owners[place] = sequence, sequence.owner
            self._table[:, place] = *progress, sequence.id, sequence.attempt, sequence.prompt_length
            for token in sequence.stop_tokens:
                self._stop_tokens[token] += 1

    def _place(self, sequence: Sequence) -> int:
        return sequence.rank * self._slots + sequence.slot

    def _places(self, slots: abc.Sequence[abc.Collection[int]]) -> np.ndarray:
        """Of some slots of each rank."""
        firsts = np.arange(len(slots)) * self._slots
        return firsts.repeat([len(each) for each in slots]) + np.fromiter(itertools.chain(*slots), np.intp)
