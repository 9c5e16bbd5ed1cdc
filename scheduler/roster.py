"""Where each sequence is: in the queue, running on a rank, or leaving one."""

import bisect

from .plan import RankPlan
from .rank import Rank
from .sequence import Sequence, State
from .steady import Steady


class Roster:
    def __init__(self, ranks: list[Rank], steady: Steady) -> None:
        self.waiting: list[Sequence] = []  # oldest first
        self.steps_back = 0
        self._ranks, self._steady = ranks, steady

    def is_in_flight(self, sequence: Sequence) -> bool:
        return sequence.last_step >= self.steps_back

    def queue(self, sequence: Sequence) -> None:
        sequence.state = State.WAITING
        bisect.insort(self.waiting, sequence)

    def preempt(self, sequence: Sequence) -> None:
        self._stop(sequence, State.PREEMPTED)

    def end(self, sequence: Sequence) -> None:
        sequence.ignored = True
        self._stop(sequence, State.ENDED)

    def release_stopped(self, plan: RankPlan) -> None:
        """Those that waited only for the step whose result has just been read."""
        for sequence in sorted((it for it in plan.rank.leaving if it.last_step == plan.step), key=plan.sequences.index):
            plan.rank.leaving.remove(sequence)
            self._release(sequence)

    def _stop(self, sequence: Sequence, state: State) -> None:
        previous, sequence.state = sequence.state, state
        if previous is State.WAITING:
            del self.waiting[bisect.bisect_left(self.waiting, sequence)]
        elif previous is State.RUNNING:
            rank = self._ranks[sequence.rank]
            self._steady.remove(sequence)
            del rank.running[bisect.bisect_left(rank.running, sequence)]
            if self.is_in_flight(sequence):  # That step may still write to its blocks and its slot.
                rank.leaving.append(sequence)
            else:
                self._release(sequence)

    def _release(self, sequence: Sequence) -> None:
        self._ranks[sequence.rank].release(sequence)
        if sequence.state is State.PREEMPTED:
            if sequence.ignored and not sequence.started:
                sequence.begin_scores()
                sequence.cached_tokens = 0
            sequence.ignored = False
            self.queue(sequence)
