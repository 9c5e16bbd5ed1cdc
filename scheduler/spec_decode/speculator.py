"""Speculative decoding: the workers propose drafts at the end of a step, and the sequence's next step verifies them.

A sampled token depends only on the seed and the position. So a draft is accepted if it equals the token sampled before
it, and the output is the same with or without drafts.

The next step is scheduled before it is known how many were accepted. So it is placed, and gets its blocks, as if all
were, and the workers move it back. Drafts preempt nobody: a sequence that finds no block for them goes without.
"""

from collections import deque
from typing import NamedTuple

import numpy as np

from podserve.config.options import Speculation
from podserve.config.pools import CacheKind
from podserve.protos.tokens import NO_DRAFT
from podserve.protos.worker_pb2 import Capacity, Commit, DPRankResult, Step
from podserve.scheduler.batch import Decodes, ScheduledBatch
from podserve.scheduler.dp_rank import DPRank
from podserve.scheduler.slot_table import SlotTable
from podserve.scheduler.spec_decode.policy import DraftPolicy, StepKind


class StepDrafts(NamedTuple):
    proposed: int  # for each decode
    kind: StepKind | None  # None if it has prompts, and so its time says nothing about drafts


class Speculator:
    def __init__(self, settings: Speculation, capacity: Capacity, table: SlotTable, dp_ranks: list[DPRank]) -> None:
        self.drafted = 0
        self.accepted = 0
        self.num_drafts = 0  # for each decode of the latest step
        self._settings, self._capacity, self._table, self._dp_ranks = settings, capacity, table, dp_ranks
        self._policy = DraftPolicy()
        self._steps: deque[StepDrafts] = deque()  # in flight
        self._sends_commits = capacity.pp_size > 1 and CacheKind.STATE in capacity.blocks
        self._commits: list[Commit] = []

        # More columns of the slot table:
        size, most = len(table.length), settings.num_speculative_tokens
        self._proposed = np.zeros(size, np.int64)  # how many drafts its latest step proposes
        self._returned = np.zeros(size, np.int64)  # and how many its latest result had
        self._drafts = np.zeros((size, most), np.int64)  # those

    def reserve(self, indices: np.ndarray) -> np.ndarray:
        """Choose the number of drafts for a step with these decodes, and give them blocks. Returns which can go on.

        One that is left without a block for its next token must wait until it is known where it is.
        """
        table, block_size = self._table, self._capacity.block_size
        self.num_drafts = self._choose_count(indices)
        scheduled, is_uncertain = table.scheduled[indices], table.drafts_in_flight[indices] > 0
        ends = scheduled + is_uncertain
        if self.num_drafts:  # A draft model runs ahead of the span by as many tokens as it proposes.
            ends = np.minimum(scheduled + 1 + self._wanted(indices) + self.num_drafts, table.max_length[indices])
        provided = self._provided(indices)
        for position, sequence in table.sequences_where(indices, ends > provided):
            dp_rank, start = self._dp_ranks[sequence.route.dp_rank], provided.item(position)
            table.reserved[indices[position]] = dp_rank.reserve(sequence, start, ends.item(position))
        return ~is_uncertain | (scheduled % block_size > 0) | (scheduled < table.reserved[indices])

    def add_drafts(self, indices: np.ndarray) -> Decodes:
        """For the step's decodes, each of which has a block for its first token."""
        table = self._table
        ends = np.minimum(self._provided(indices, ahead=1), table.max_length[indices] - 1)
        counts = np.minimum(self._wanted(indices), ends - table.scheduled[indices] - 1)
        return Decodes(indices, counts, self._drafts[indices])

    def seal(self, step: Step, batches: list[ScheduledBatch]) -> None:
        table, decodes = self._table, max(batch.num_decodes for batch in batches)
        step.num_drafts = self.num_drafts if decodes else 0
        self._proposed[table.indices([batch.slots for batch in batches])] = 0
        for dp_rank, batch in enumerate(batches):
            indices = table.index(dp_rank, 0) + np.array(batch.slots[: batch.num_decodes], np.int64)
            self._proposed[indices] = step.num_drafts
            batch.add_draft_inputs(limits=np.minimum(self._provided(indices), table.max_length[indices]).tolist())
        kind = None
        if all(len(batch.slots) == batch.num_decodes for batch in batches):
            verifies = any(batch.num_tokens > batch.num_decodes for batch in batches)
            kind = StepKind(decodes, step.num_drafts if verifies else 0)
        self._steps.append(StepDrafts(step.num_drafts, kind))

    def take_result(
        self,
        batches: list[ScheduledBatch],
        results: list[DPRankResult],
        indices: np.ndarray,
        depths: np.ndarray,
        is_rejected: np.ndarray,
    ) -> None:
        """Before its tokens are appended. The arrays have each row's entry in the table, and the drafts before it."""
        is_draft = depths > 0
        if is_draft.any():
            if self._sends_commits:
                self._note_commits(indices, is_draft, is_rejected)
            np.subtract.at(self._table.drafts_in_flight, indices[is_draft], 1)
            np.subtract.at(self._table.scheduled, indices[is_rejected], 1)
            accepted = int((is_draft & ~is_rejected).sum())
            self.drafted += int(is_draft.sum())
            self.accepted += accepted
            first_rejected = int((is_rejected[1:] & ~is_rejected[:-1]).sum())
            share = (depths == 1).sum() / sum(batch.num_decodes for batch in batches)
            self._policy.record_acceptance(accepted, first_rejected, share)

        self._returned[indices] = 0
        if proposed := self._steps[0].proposed:
            decodes = self._table.indices([batch.slots[: batch.num_decodes] for batch in batches])
            drafts = np.concatenate([np.asarray(result.drafts, np.int64) for result in results])
            self._drafts[decodes, :proposed] = drafts.reshape(-1, proposed)
            self._returned[decodes] = proposed

    def end_step(self, now: float | None) -> None:
        kind = self._steps.popleft().kind
        if now is not None:
            self._policy.record_time(kind, now)

    def last_drafts(self, index: int) -> list[int]:
        """Those of an entry's latest result, as its next step may verify them."""
        return np.maximum(self._drafts[index, : self._returned[index]], 0).tolist()

    def take_commits(self) -> list[Commit]:
        commits, self._commits = self._commits, []
        return commits

    def _choose_count(self, indices: np.ndarray) -> int:
        if not len(indices):
            return 0
        settings = self._settings
        decodes = int(np.bincount(indices // self._table.slots_per_dp_rank).max())
        running = max(len(dp_rank.running) for dp_rank in self._dp_ranks)
        if settings.disable_by_batch_size and running >= settings.disable_by_batch_size:
            return 0
        most = min(settings.num_speculative_tokens, self._capacity.max_draft_tokens // decodes)
        return self._policy.choose(decodes, most) if settings.adaptive else most

    def _wanted(self, indices: np.ndarray) -> np.ndarray:
        """How many drafts each would verify. If the n-gram lookup has just found none, it is unlikely to now."""
        has_none = (self._returned[indices] > 0) & (self._drafts[indices, 0] == NO_DRAFT)
        is_new = self._table.last_step[indices] < 0  # The columns are still those of the slot's last sequence.
        return np.where(has_none | is_new, 0, np.minimum(self._proposed[indices], self.num_drafts))

    def _provided(self, indices: np.ndarray, ahead: int = 0) -> np.ndarray:
        """The boundary up to which each has blocks, given that it has them for so many tokens beyond the scheduled."""
        table, block_size = self._table, self._capacity.block_size
        return np.maximum(-(-(table.scheduled[indices] + ahead) // block_size) * block_size, table.reserved[indices])

    def _note_commits(self, indices: np.ndarray, is_draft: np.ndarray, is_rejected: np.ndarray) -> None:
        table, snapshots = self._table, [dp_rank.unfinished_snapshots() for dp_rank in self._dp_ranks]
        counts = np.bincount(indices[~is_rejected])
        for index in np.unique(indices[is_draft]).tolist():
            dp_rank, slot = divmod(index, table.slots_per_dp_rank)
            start = table.scheduled[index] - table.in_flight[index]  # A pipeline has no other step for it.
            snapshot = snapshots[dp_rank].get(slot, 0)
            self._commits.append(
                Commit(dp_rank=dp_rank, slot=slot, start=start, count=counts[index], snapshot=snapshot)
            )
