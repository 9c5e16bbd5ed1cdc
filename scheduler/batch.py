"""One rank's share of a step, as it is put together and until its result is back."""

import itertools
from collections import abc, deque

import numpy as np

from podserve.common.routing import Load
from podserve.protos.worker_pb2 import RankResult, Step
from podserve.scheduler.dp_rank import Rank
from podserve.scheduler.sequence import LAST_SAMPLED, Sequence, State


class RankPlan:
    def __init__(self, rank: Rank, step: Step, largest: int) -> None:
        self.rank, self.step, self._largest = rank, step.id, largest
        self.sequences: list[Sequence] = []
        self.tokens: list[int] = []
        self.sampled: list[Sequence] = []  # for each row of the result
        self._scored: list[tuple[Sequence, int]] = []  # with the number of scores that each gets
        self._pooled: list[Sequence] = []
        self.drafts: dict[int, list[int]] = {}  # by the index in `sampled` that verifies the first
        self.right_drafts = 0
        self.prefilling: deque[Sequence] = deque()  # those with more of a prompt to compute
        self.awaited_by: list[Sequence] = []  # those in the queue that chose this rank and could not start
        self.newcomers: list[Sequence] = []  # those that were admitted for the first time
        self.closed = False  # to newcomers, because an earlier sequence needs the room
        self._message = step.dp_ranks.add()
        self._deferred = 0  # tokens of prompts that a cache cut short
        self.sampled_slots: list[int] = []
        self._sampled_spans: list[int] = []
        self._slots: list[int] = []
        self._starts: list[int] = []
        self._counts: list[int] = []

    @property
    def speculates(self) -> bool:
        """Whether some sequence's next span depends on more of the result than a token."""
        return bool(self.drafts or self._message.drafts)

    @property
    def admissions(self) -> int:
        return len(self._message.resets)

    def load(self, cached: int) -> Load:
        """The rank as it will be once those that wait for it are in."""
        queued, promised = len(self.tokens) + self._deferred, 0
        for sequence in self.prefilling:
            queued += sequence.unplanned
        for sequence in self.awaited_by:
            queued += len(sequence.tokens) - sequence.expected_hit
            promised += len(sequence.tokens)
        return Load(cached, queued, self.rank.context + promised, self.rank.room(len(self.awaited_by) + 1) - promised)

    def admit(self, sequence: Sequence) -> bool:
        """Start a sequence if there is room. If not, no later one may take what room there is."""
        if sequence.mask == b"":
            return False
        hit = self.rank.find(sequence)
        if self.rank.can_admit(sequence, hit):
            hit = self.rank.recall(sequence, hit)
        if not self.rank.can_admit(sequence, hit):
            self.closed = True
            return False
        tables = self.rank.admit(sequence, hit)
        sequence.state, sequence.lent = State.RUNNING, 0
        sequence.borrowed |= sequence.planned > 0
        if sequence.cached_tokens is None:
            sequence.cached_tokens = min(sequence.planned, sequence.prompt_length)
            self.newcomers.append(sequence)
        self._reset_slot(sequence, tables)
        self.prefilling.append(sequence)
        return True

    def _reset_slot(self, sequence: Sequence, tables: dict[str, list[int]]) -> None:
        sampling = sequence.request.sampling
        penalised = sampling.presence_penalty or sampling.frequency_penalty or sampling.repetition_penalty != 1
        reset = self._message.resets.add()
        reset.slot, reset.prompt_length = sequence.slot, sequence.prompt_length
        reset.adapter = sequence.request.adapter
        reset.sampling.CopyFrom(sampling)
        reset.history.extend(sequence.tokens if penalised else ())
        for pool, blocks in tables.items():
            reset.blocks[pool].ids.extend(blocks)

    def fill(self, budget: int) -> None:
        """Go on with prompts until the step has `budget` tokens."""
        while self.prefilling and (left := budget - len(self.tokens)) > 0:
            sequence = self.prefilling[0]
            unplanned = sequence.unplanned
            count = min(unplanned, left)
            count = self.rank.cover(sequence, self._whole_patches(sequence, count) if sequence.patches else count)
            if count == unplanned or count < left:
                self.prefilling.popleft()
                self._deferred += unplanned - count
            if count:
                self.take(sequence, count, sample=count == unplanned)

    def _whole_patches(self, sequence: Sequence, count: int) -> int:
        """A patch may overrun the budget, which could otherwise be too small for it for ever."""
        start, size = sequence.planned, self.rank.patch_tokens
        room, end = self.rank.most_patches - len(self._message.patches), start + count
        for patch in (
            patch for patch in sequence.patches if start < patch.start + size and patch.start < start + count
        ):
            if not room or len(self.tokens) + patch.start + size - start > self._largest:
                return max(patch.start - start, 0)
            room, end = room - 1, max(end, patch.start + size)
        return end - start

    def take(self, sequence: Sequence, count: int, sample: bool) -> None:
        """Add a sequence's next tokens. If a smaller budget cut it short, its span grows."""
        start, end = sequence.planned, sequence.planned + count
        if self.sequences and self.sequences[-1] is sequence:
            self._counts[-1] += count
        else:
            self.sequences.append(sequence)
            self._slots.append(sequence.slot)
            self._starts.append(start)
            self._counts.append(count)
            sequence.last_step = self.step
        self.tokens += sequence.tokens[start:end] or [LAST_SAMPLED]
        sequence.planned = end
        if sample:
            if sequence.mask:
                self._message.masks[len(self.sampled)] = sequence.mask
            self.sampled.append(sequence)
            self.sampled_slots.append(sequence.slot)
            self._sampled_spans.append(len(self.sequences) - 1)
            sequence.tokens_in_flight += 1
        if start < sequence.prompt_length:
            self.rank.prompt_tokens_computed += min(end, sequence.prompt_length) - start
            self._score(sequence)
            for patch in sequence.patches:
                if start < patch.start + self.rank.patch_tokens <= end:
                    self._message.patches.add(span=len(self.sequences) - 1, patch=patch)
        if end // self.rank.block_size > sequence.published:
            self.rank.publish(sequence)

    def take_decodes(self, slots: dict[Sequence, int], starts: list[int], tokens: list[int]) -> None:
        """Add decodes of sequences whose progress the caller keeps."""
        self._sampled_spans += range(len(self.sequences), len(self.sequences) + len(slots))
        self.sampled += slots
        self.sampled_slots += slots.values()
        self.sequences += slots
        self._slots += slots.values()
        self._starts += starts
        self._counts += [1] * len(slots)
        self.tokens += tokens

    def add_drafts(self, drafts: abc.Sequence[int]) -> None:
        """To the span that was just added."""
        if drafts:
            self.drafts[len(self.sampled) - 1] = list(drafts)
            self.tokens += drafts
            self.sampled += self.sampled[-1:] * len(drafts)
            self.sampled_slots += self.sampled_slots[-1:] * len(drafts)
            self._sampled_spans += self._sampled_spans[-1:] * len(drafts)
            self._counts[-1] += len(drafts)
            self.sequences[-1].planned += len(drafts)
            self.sequences[-1].tokens_in_flight += len(drafts)

    def ask_for_drafts(self, count: int) -> None:
        self._message.drafts[len(self.sequences) - 1] = count

    def _score(self, sequence: Sequence) -> None:
        first, end = sequence.scores_planned, min(sequence.planned, sequence.scores_wanted)
        if first >= end:
            return
        span, sequence.scores_planned = len(self.sequences) - 1, end
        if not sequence.request.HasField("pool_from"):
            targets = sequence.tokens[first + 1 : end + 1]
            self._message.scored.add(span=span, first=first - self._starts[-1], targets=targets)
            self._scored.append((sequence, end - first))
        elif self._pooled[-1:] != [sequence]:  # It covers all that the span grows by.
            self._message.pooled.add(span=span, first=first - self._starts[-1])
            self._pooled.append(sequence)

    def seal(self) -> None:
        self.rank.seal(self._message)
        self._message.slots.extend(self._slots)
        self._message.starts.extend(self._starts)
        self._message.counts.extend(self._counts)
        self._message.tokens.extend(self.tokens)
        self._message.sampled.extend(self._sampled_spans)

    def read_scores(self, result: RankResult) -> None:
        """Give each sequence its share of the prompts' log-probabilities and hidden states."""
        if self._scored:
            scores = iter(result.scores)
            for sequence, count in self._scored:
                sequence.scores += itertools.islice(scores, count)
        if self._pooled:
            for sequence, summed in zip(self._pooled, result.sums, strict=True):
                sequence.sums = sequence.sums + np.frombuffer(summed, "<f4")
