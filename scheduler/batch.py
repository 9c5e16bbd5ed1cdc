"""One DP rank's part of a step, while it is put together and until its result is back.

A batch is ragged: it has one span of consecutive tokens for each of its sequences. Its result has a row for each token
that is sampled.
"""

import itertools
from collections import deque
from typing import NamedTuple

import numpy as np

from podserve.common.routing import Load
from podserve.protos.tokens import LAST_SAMPLED
from podserve.protos.worker_pb2 import DPRankResult, Step
from podserve.scheduler.dp_rank import DPRank
from podserve.scheduler.sequence import Sequence
from podserve.scheduler.slot_table import SlotTable


class Decodes(NamedTuple):
    """A step's decodes, in the order of their DP ranks."""

    indices: np.ndarray  # in the slot table
    draft_counts: np.ndarray
    drafts: np.ndarray  # [decodes, most drafts], as they last came back

    @classmethod
    def without_drafts(cls, indices: np.ndarray) -> "Decodes":
        return cls(indices, np.zeros_like(indices), np.zeros((len(indices), 0), np.int64))


class ScheduledBatch:
    def __init__(self, dp_rank: DPRank, step: Step, sends_history: bool = False) -> None:
        """With `sends_history`, workers get all of a new sequence's tokens, even those that are cached."""
        self.dp_rank = dp_rank
        self.step_id = step.id
        self._message = step.dp_ranks.add()
        self._sends_history = sends_history
        self.num_decodes = 0  # They are its first spans.
        self.num_tokens = 0  # They go straight into the message, since a prompt's are costly to keep as objects.
        self.num_steps = 1  # how many times it runs

        # For each span:
        self.slots: list[int] = []
        self._starts: list[int] = []
        self._counts: list[int] = []

        # For each row of the result:
        self.sampled_slots: list[int] = []
        self._sampled_spans: list[int] = []

        # What else the result will have:
        self._scored: list[tuple[Sequence, int]] = []  # with the number of log-probabilities that each gets
        self._pooled: list[Sequence] = []

        # While it is put together:
        self.prefilling: deque[Sequence] = deque()  # running sequences with more of a prompt to compute
        self.awaited_by: list[Sequence] = []  # those in the queue that chose this DP rank and could not start
        self.first_admitted: list[Sequence] = []
        self.admissions = 0  # with those that come back after preemption
        self.is_closed = False  # to the queue, because an earlier sequence needs the room
        self._deferred_tokens = 0  # of prompts that a cache cut short

    def sequence_at(self, span: int) -> Sequence:
        return self.dp_rank.sequence_in(self.slots[span])

    def load(self, cached: int) -> Load:
        """The DP rank as it will be once those that wait for it are in."""
        queued = self.num_tokens + self._deferred_tokens
        for sequence in self.prefilling:
            queued += sequence.tokens_to_prefill()
        promised = 0
        for sequence in self.awaited_by:
            queued += len(sequence.tokens) - sequence.route.expected_hit
            promised += len(sequence.tokens)
        free = self.dp_rank.free_tokens(newcomers=len(self.awaited_by) + 1)
        return Load(cached, queued, self.dp_rank.context + promised, free - promised)

    def admit(self, sequence: Sequence) -> bool:
        """Start a sequence if there is room. If not, no later one may take what room there is."""
        if sequence.lacks_mask or not self.dp_rank.adapters.admits(sequence.request.adapter):
            return False
        hit = self.dp_rank.prepare_admission(sequence)
        if hit is None:
            self.is_closed = True
            return False
        self._reset_slot(sequence, block_tables=self.dp_rank.admit(sequence, hit))

        admission, cached_tokens = sequence.admission, sequence.progress.scheduled
        if cached_tokens:
            admission.read_cached_blocks = True
        if admission.cached_tokens is None:
            admission.cached_tokens = min(cached_tokens, sequence.params.prompt_length)
            self.first_admitted.append(sequence)
        self.admissions += 1
        self.prefilling.append(sequence)
        return True

    def set_decodes(self, slots: np.ndarray, starts: np.ndarray, counts: np.ndarray, tokens: np.ndarray) -> None:
        """Begin with a span for each slot, after each of whose tokens the next is sampled. See `add_decodes`."""
        self.slots = slots.tolist()
        self._starts = starts.tolist()
        self._counts = counts.tolist()
        self._message.tokens.extend(tokens.tolist())
        self.num_decodes, self.num_tokens = len(slots), len(tokens)
        self.sampled_slots = slots.repeat(counts).tolist()
        self._sampled_spans = np.arange(len(slots)).repeat(counts).tolist()

    def add_draft_inputs(self, limits: list[int]) -> None:
        """Once it has all its spans, add what the workers need to propose and verify drafts."""
        self._message.limits.extend(limits)
        for span in range(self.num_decodes, len(self.slots)):
            tokens, end = self.sequence_at(span).tokens, self._starts[span] + self._counts[span]
            if end < len(tokens):
                self._message.next_tokens[span] = tokens[end]
        if snapshots := self.dp_rank.unfinished_snapshots():
            for span, slot in enumerate(self.slots[: self.num_decodes]):
                if slot in snapshots:
                    self._message.snapshots[span] = snapshots[slot]

    def add_prefills(self, token_budget: int) -> None:
        """Go on with prompts until the batch has so many tokens."""
        while self.prefilling and self.num_tokens < token_budget:
            sequence = self.prefilling[0]
            budget_left = token_budget - self.num_tokens
            remaining = sequence.tokens_to_prefill()
            count = min(remaining, budget_left)
            if sequence.params.patches:
                count = self._align_to_patches(sequence, count)
            count = self.dp_rank.allocate_chunk(sequence, count)
            if count == remaining or count < budget_left:  # Or else a larger budget may lengthen its chunk.
                self.prefilling.popleft()
                self._deferred_tokens += remaining - count
            if count:
                self._add_chunk(sequence, count, sample=count == remaining)

    def seal(self) -> None:
        """Complete its part of the step's message."""
        message = self._message
        self.dp_rank.seal(message)
        message.slots.extend(self.slots)
        message.starts.extend(self._starts)
        message.counts.extend(self._counts)
        message.sampled.extend(self._sampled_spans)

    def repeat(self, num_steps: int) -> None:
        """Once sealed, let its decodes run so many times."""
        self.num_steps = num_steps
        self.sampled_slots = [slot for slot in self.sampled_slots for _ in range(num_steps)]
        for span in range(len(self.slots)):
            self.sequence_at(span).progress.advance(self.step_id, tokens=num_steps - 1, sampled=num_steps - 1)

    def read_prompt_scores(self, result: DPRankResult) -> None:
        """Give each sequence its share of the prompts' log-probabilities and hidden states."""
        if self._scored:
            logprobs = iter(result.scores)
            for sequence, count in self._scored:
                sequence.prompt_scores.logprobs += itertools.islice(logprobs, count)
        if self._pooled:
            for sequence, data in zip(self._pooled, result.sums, strict=True):
                scores, chunk_sum = sequence.prompt_scores, np.frombuffer(data, "<f4")
                scores.hidden_sum = chunk_sum if scores.hidden_sum is None else scores.hidden_sum + chunk_sum

    def add_extras(self, span: int, start: int) -> None:
        """Do what else a span's tokens from `start` on call for: a prompt's scores and images, and full blocks."""
        sequence, dp_rank = self.sequence_at(span), self.dp_rank
        end, prompt_length = self._starts[span] + self._counts[span], sequence.params.prompt_length
        if start < prompt_length:
            dp_rank.prompt_tokens_computed += min(end, prompt_length) - start
            self._ask_for_prompt_scores(sequence, span)
            for patch in sequence.params.patches:
                if start < patch.start + dp_rank.patch_tokens <= end:
                    self._message.patches.add(span=span, patch=patch)
        dp_rank.publish(sequence)

    def _add_chunk(self, sequence: Sequence, count: int, sample: bool) -> None:
        """Add a sequence's next tokens. If a smaller budget cut it short in this step, its span grows."""
        slot, start = sequence.allocation.slot, sequence.progress.scheduled
        if not self.slots or self.slots[-1] != slot:
            self.slots.append(slot)
            self._starts.append(start)
            self._counts.append(0)
        span = len(self.slots) - 1
        self._counts[span] += count
        self._message.tokens.extend(sequence.tokens[start : start + count].tolist())
        self.num_tokens += count
        if sample:
            self.sampled_slots.append(slot)
            self._sampled_spans.append(span)
        sequence.progress.advance(self.step_id, tokens=count, sampled=int(sample))
        self.add_extras(span, start)

    def _align_to_patches(self, sequence: Sequence, count: int) -> int:
        """A chunk does not end inside an image patch. It may overrun the budget, which could be too small for ever."""
        dp_rank, start = self.dp_rank, sequence.progress.scheduled
        patches_left = dp_rank.max_patches - len(self._message.patches)
        end = start + count
        for patch in sequence.params.patches:
            patch_end = patch.start + dp_rank.patch_tokens
            if patch_end <= start or patch.start >= start + count:
                continue
            if not patches_left or self.num_tokens + patch_end - start > dp_rank.max_num_batched_tokens:
                return max(patch.start - start, 0)
            patches_left -= 1
            end = max(end, patch_end)
        return end - start

    def _ask_for_prompt_scores(self, sequence: Sequence, span: int) -> None:
        scores = sequence.prompt_scores
        first, end = scores.next, min(sequence.progress.scheduled, scores.end)
        if first >= end:
            return
        scores.next = end
        offset = first - self._starts[span]
        if not sequence.request.HasField("pool_from"):
            self._message.scored.add(span=span, first=offset, targets=sequence.tokens[first + 1 : end + 1])
            self._scored.append((sequence, end - first))
        elif sequence not in self._pooled[-1:]:  # Its earlier entry covers all that the span has grown by.
            self._message.pooled.add(span=span, first=offset)
            self._pooled.append(sequence)

    def _reset_slot(self, sequence: Sequence, block_tables: dict[str, list[int]]) -> None:
        sampling = sequence.request.sampling
        reset = self._message.resets.add()
        reset.slot = sequence.allocation.slot
        reset.prompt_length = sequence.params.prompt_length
        if sequence.allocation.adapter_slot is not None:
            reset.adapter_slot = sequence.allocation.adapter_slot
        reset.sampling.CopyFrom(sampling)
        has_penalties = sampling.presence_penalty or sampling.frequency_penalty or sampling.repetition_penalty != 1
        if has_penalties or self._sends_history:
            reset.history.extend(sequence.tokens)
        for pool, blocks in block_tables.items():
            reset.blocks[pool].ids.extend(blocks)


def add_decodes(batches: list[ScheduledBatch], table: SlotTable, decodes: Decodes) -> None:
    """Begin empty batches with the last token of each decode, and its drafts."""
    indices, counts = decodes.indices, 1 + decodes.draft_counts
    starts = table.scheduled[indices]
    is_known = table.in_flight[indices] == 0
    tokens: np.ndarray = np.full(len(indices), LAST_SAMPLED)
    tokens[is_known] = [own_tokens[-1] for own_tokens in table.tokens[indices[is_known]].tolist()]
    if decodes.draft_counts.any():
        tokens = np.column_stack([tokens, np.where(is_known[:, None], decodes.drafts, LAST_SAMPLED)])
        tokens = tokens[np.arange(tokens.shape[1]) < counts[:, None]]
        table.drafts_in_flight[indices] += decodes.draft_counts
    table.scheduled[indices] += counts
    table.in_flight[indices] += counts
    table.last_step[indices] = batches[0].step_id

    dp_ranks, slots = np.divmod(indices, table.slots_per_dp_rank)
    bounds = dp_ranks.searchsorted(np.arange(len(batches) + 1)).tolist()
    first_token = 0
    for batch, (first, end) in zip(batches, itertools.pairwise(bounds), strict=True):
        if first < end:
            own_tokens = tokens[first_token : first_token + counts[first:end].sum()]
            batch.set_decodes(slots[first:end], starts[first:end], counts[first:end], own_tokens)
            first_token += len(own_tokens)

    fills_block = is_known & ((starts + 1) % batches[0].dp_rank.block_size == 0)
    for position in np.flatnonzero(fills_block | (starts < table.prompt_length[indices])).tolist():
        dp_rank = dp_ranks.item(position)
        batches[dp_rank].add_extras(position - bounds[dp_rank], starts.item(position))
