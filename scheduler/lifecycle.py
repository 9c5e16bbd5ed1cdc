"""Where each sequence is: waiting, running on a DP rank, or leaving one. Every change of status is made here."""

import bisect
import itertools

from podserve.protos.engine_pb2 import Request
from podserve.scheduler.batch import ScheduledBatch
from podserve.scheduler.dp_rank import DPRank
from podserve.scheduler.request_queue import RequestQueue
from podserve.scheduler.sequence import ORDER, PromptScores, Sequence, SequenceGroup, Status


class Lifecycle:
    def __init__(self, dp_ranks: list[DPRank], waiting: RequestQueue) -> None:
        self.waiting = waiting
        self.groups_running_several: set[SequenceGroup] = set()
        self._steps_returned = 0
        self._dp_ranks = dp_ranks
        self._groups: dict[tuple[object, int], SequenceGroup] = {}  # by client and id
        self._arrivals = itertools.count()

    def is_in_flight(self, sequence: Sequence) -> bool:
        return sequence.progress.last_step >= self._steps_returned

    def add(self, request: Request, client: object) -> Sequence:
        group = self._group_of(request, client)
        group.unfinished += 1
        sequence = Sequence(request, group, next(self._arrivals), client)
        self.waiting.add(sequence)
        return sequence

    def wait_for_remote_kv(self, sequence: Sequence) -> None:
        self.waiting.remove(sequence)
        sequence.status = Status.WAITING_FOR_REMOTE_KV
        sequence.route.remote_boundary = 0

    def requeue(self, sequence: Sequence) -> None:
        sequence.status = Status.WAITING
        self.waiting.add(sequence)

    def start(self, sequence: Sequence) -> None:
        """A DP rank has admitted it."""
        sequence.status = Status.RUNNING
        sequence.route.remote_boundary = 0
        group = sequence.group
        bisect.insort(group.running, sequence)
        group.context += sequence.allocation.extent
        if len(group.running) > 1:
            self.groups_running_several.add(group)
        self.waiting.remove(sequence)

    def preempt(self, sequence: Sequence) -> None:
        self._stop(sequence, Status.PREEMPTED)

    def start_over(self, sequence: Sequence) -> None:
        """Preempt it, and drop all that it has computed but not yet sent."""
        sequence.progress.discard_in_flight()
        self.preempt(sequence)

    def finish(self, sequence: Sequence) -> None:
        group = sequence.group
        if sequence.status is not Status.FINISHED:
            group.unfinished -= 1
            if group.key and not group.unfinished:
                del self._groups[group.key]
        if sequence.status in (Status.RUNNING, Status.PREEMPTED):
            sequence.progress.discard_in_flight()
        self._stop(sequence, Status.FINISHED)

    def end_step(self, batches: list[ScheduledBatch]) -> None:
        """Its result has been read, so release the sequences that waited only for that."""
        for batch in batches:
            if batch.dp_rank.leaving:
                self._release_stopped(batch)
        self._steps_returned += 1

    def _release_stopped(self, batch: ScheduledBatch) -> None:
        leaving = batch.dp_rank.leaving
        stopped = [sequence for sequence in leaving if sequence.progress.last_step == batch.step_id]
        if len(stopped) > 1:  # Each search of the batch is slow.
            stopped.sort(key=lambda sequence: batch.slots.index(sequence.allocation.slot))
        for sequence in stopped:
            leaving.remove(sequence)
            self._release(sequence)

    def _group_of(self, request: Request, client: object) -> SequenceGroup:
        if not request.HasField("group"):
            return SequenceGroup(request.priority, self.waiting.next_turn())
        key = client, request.group
        if key not in self._groups:
            self._groups[key] = SequenceGroup(request.priority, self.waiting.next_turn(), key)
        return self._groups[key]

    def _stop(self, sequence: Sequence, status: Status) -> None:
        previous = sequence.status
        sequence.status = status
        if previous is Status.WAITING:
            self.waiting.remove(sequence)
        elif previous is Status.RUNNING:
            dp_rank = self._dp_ranks[sequence.route.dp_rank]
            dp_rank.stop(sequence)
            self._leave_group(sequence)
            if self.is_in_flight(sequence):  # That step may still write to its blocks and its slot.
                dp_rank.leaving.append(sequence)
            else:
                self._release(sequence)

    def _leave_group(self, sequence: Sequence) -> None:
        group = sequence.group
        del group.running[bisect.bisect_left(group.running, sequence.order, key=ORDER)]
        group.context -= sequence.allocation.extent
        if len(group.running) == 1:
            self.groups_running_several.remove(group)
        if group.waiting:
            self.waiting.reorder(group)

    def _release(self, sequence: Sequence) -> None:
        is_preempted = sequence.status is Status.PREEMPTED
        if is_preempted and sequence.progress.is_discarding and not sequence.has_started:  # It starts over.
            sequence.prompt_scores = PromptScores.of(sequence.request)
            sequence.admission.cached_tokens = 0
        self._dp_ranks[sequence.route.dp_rank].release(sequence)
        if is_preempted:
            self.requeue(sequence)
