"""Where each sequence is: in the queue, running on a rank, or leaving one."""

import bisect
import itertools

from podserve.protos.engine_pb2 import Request
from podserve.scheduler.batch import RankPlan
from podserve.scheduler.dp_rank import Rank
from podserve.scheduler.request_queue import RequestQueue
from podserve.scheduler.sequence import ORDER, Group, Sequence, State
from podserve.scheduler.steady import Steady


class Roster:
    def __init__(self, ranks: list[Rank], steady: Steady, waiting: RequestQueue) -> None:
        self.waiting = waiting
        self.running_several: set[Group] = set()
        self.steps_back = 0
        self._ranks, self._steady = ranks, steady
        self._groups: dict[tuple[object, int], Group] = {}  # by owner and id
        self._arrivals = itertools.count()

    def add(self, request: Request, owner: object) -> Sequence:
        key = (owner, request.group) if request.HasField("group") else None
        group = self._groups.get(key) if key else None
        if group is None:
            group = Group(request.priority, self.waiting.next_turn(), key)
            if key:
                self._groups[key] = group
        group.live += 1
        sequence = Sequence(request, next(self._arrivals), owner, group)
        self.waiting.add(sequence)
        return sequence

    def is_in_flight(self, sequence: Sequence) -> bool:
        return sequence.last_step >= self.steps_back

    def queue(self, sequence: Sequence) -> None:
        sequence.state = State.WAITING
        self.waiting.add(sequence)

    def start(self, sequence: Sequence) -> None:
        """A rank has admitted it."""
        group = sequence.group
        bisect.insort(group.running, sequence)
        group.context += sequence.extent
        if len(group.running) > 1:
            self.running_several.add(group)
        self.waiting.remove(sequence)

    def preempt(self, sequence: Sequence) -> None:
        self._stop(sequence, State.PREEMPTED)

    def end(self, sequence: Sequence) -> None:
        group = sequence.group
        if sequence.state is not State.ENDED:
            group.live -= 1
            if group.key and not group.live:
                del self._groups[group.key]
        sequence.ignored = True
        self._stop(sequence, State.ENDED)

    def release_stopped(self, plan: RankPlan) -> None:
        """Those that waited only for the step whose result has just been read."""
        stopped = [sequence for sequence in plan.rank.leaving if sequence.last_step == plan.step]
        if len(stopped) > 1:  # Each search of the step is slow.
            stopped.sort(key=plan.sequences.index)
        for sequence in stopped:
            plan.rank.leaving.remove(sequence)
            self._release(sequence)

    def _stop(self, sequence: Sequence, state: State) -> None:
        previous, sequence.state = sequence.state, state
        if previous is State.WAITING:
            self.waiting.remove(sequence)
        elif previous is State.RUNNING:
            rank = self._ranks[sequence.rank]
            self._steady.remove(sequence)
            del rank.running[bisect.bisect_left(rank.running, sequence.order, key=ORDER)]
            self._leave_group(sequence)
            if self.is_in_flight(sequence):  # That step may still write to its blocks and its slot.
                rank.leaving.append(sequence)
            else:
                self._release(sequence)

    def _leave_group(self, sequence: Sequence) -> None:
        group = sequence.group
        del group.running[bisect.bisect_left(group.running, sequence.order, key=ORDER)]
        group.context -= sequence.extent
        if len(group.running) == 1:
            self.running_several.remove(group)
        if group.waiting:
            self.waiting.reorder(group)

    def _release(self, sequence: Sequence) -> None:
        self._ranks[sequence.rank].release(sequence)
        if sequence.state is State.PREEMPTED:
            if sequence.ignored and not sequence.started:
                sequence.begin_scores()
                sequence.cached_tokens = 0
            sequence.ignored = False
            self.queue(sequence)
