"""Which masks the sequences with a grammar need, and which steps wait for them. The engine has them computed.

A guided sequence is scheduled like any other, before its last token is known. When that token comes back, its next mask
is asked for, while the step that needs it runs its forward pass. The workers' sampler then waits for the step's masks.

So that a slow grammar holds up nobody else, a *slow* sequence joins a step only with its mask in hand.
"""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from podserve.protos.worker_pb2 import Step, StepMasks
from podserve.scheduler.batch import ScheduledBatch
from podserve.scheduler.sequence import GuideState, Sequence, Status
from podserve.scheduler.slot_table import SlotTable


class MaskRequest(NamedTuple):
    """For the mask after a sequence's first `length` tokens, and for one more after each of the drafts that follow."""

    sequence: Sequence
    length: int
    drafts: list[int]


class GuidedRows(NamedTuple):
    dp_rank: int
    rows: range
    sequence: Sequence


class GuidedStep(NamedTuple):
    id: int
    dp_size: int
    parts: list[GuidedRows]


class Guidance:
    def __init__(self, table: SlotTable) -> None:
        self._table = table
        self._requests: list[MaskRequest] = []
        self._steps: deque[GuidedStep] = deque()  # those whose masks have not been sent

    @property
    def awaited_step(self) -> int | None:
        """The id of the oldest step whose masks have not been sent."""
        return self._steps[0].id if self._steps else None

    def take_requests(self) -> list[MaskRequest]:
        requests, self._requests = self._requests, []
        return requests

    def deliver(self, request: MaskRequest, masks: list[bytes], is_slow: bool) -> None:
        """The masks may end at a draft that the grammar forbids. `is_slow` says that they would have delayed a step."""
        guide = _guide(request.sequence)
        if request.length == len(request.sequence.tokens):
            guide.masks, guide.length = masks, request.length
            guide.is_slow = is_slow or guide.was_late

    def ready_masks(self) -> Iterator[StepMasks]:
        """Those that can be sent now."""
        while self._steps and next(_lacking(self._steps[0]), None) is None:
            yield _message(self._steps.popleft())

    def give_up_waiting(self) -> list[Sequence]:
        """Returns the sequences that the awaited step waits for, whose tokens in flight must be dropped."""
        late = list(_lacking(self._steps[0])) if self._steps else []
        for guide in map(_guide, late):
            guide.is_slow = guide.was_late = True
        return late

    def ask(self, sequence: Sequence, drafts: list[int]) -> None:
        self._requests.append(MaskRequest(sequence, len(sequence.tokens), drafts))

    def add_step(self, step: Step, batches: list[ScheduledBatch]) -> None:
        if not self._table.is_guided.any():
            return
        parts = []
        for dp_rank, batch in enumerate(batches):
            indices = self._table.index(dp_rank, 0) + np.array(batch.sampled_slots, np.int64)
            indices, first_rows, counts = np.unique(indices, return_index=True, return_counts=True)
            for position, sequence in self._table.sequences_where(indices, self._table.is_guided[indices]):
                first = first_rows.item(position)
                parts.append(GuidedRows(dp_rank, range(first, first + counts.item(position)), sequence))
                _guide(sequence).steps.append(step.id)
        if parts:
            step.guided = True
            self._steps.append(GuidedStep(step.id, len(batches), parts))

    def end_step(self, sequence: Sequence, has_grown: bool, drafts: list[int]) -> None:
        """A result has had a row for it, after which the workers have proposed these drafts."""
        _guide(sequence).steps.popleft()
        if has_grown and sequence.status is not Status.FINISHED:
            self.ask(sequence, drafts)


def _lacking(step: GuidedStep) -> Iterator[Sequence]:
    """The last first, since its masks tend to come last."""
    for _, _, sequence in reversed(step.parts):
        if _is_wanted(sequence) and not _has_masks_for(sequence, step.id):
            yield sequence


def _guide(sequence: Sequence) -> GuideState:
    assert sequence.guide
    return sequence.guide


def _is_wanted(sequence: Sequence) -> bool:
    """Whether its tokens in flight will be kept."""
    return sequence.status is not Status.FINISHED and not sequence.progress.is_discarding


def _has_masks_for(sequence: Sequence, step_id: int) -> bool:
    return _guide(sequence).steps[0] == step_id and not sequence.lacks_mask


def _message(step: GuidedStep) -> StepMasks:
    message = StepMasks(id=step.id, dp_ranks=[{}] * step.dp_size)
    numbers: dict[bytes, int] = {}
    for dp_rank, rows, sequence in step.parts:
        if _is_wanted(sequence):
            masks = _guide(sequence).masks[: len(rows)]
            message.dp_ranks[dp_rank].rows.extend(rows[: len(masks)])
            message.dp_ranks[dp_rank].masks.extend([numbers.setdefault(mask, len(numbers)) for mask in masks])
    message.masks.extend(numbers)
    return message
