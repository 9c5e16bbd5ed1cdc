"""Speculative decoding: drafts of a sequence's next tokens, which an ordinary step verifies.

A sampled token depends only on the seed and the position. So a draft is accepted if it equals the token sampled before
it, and the output is the same with or without drafts. Drafts stay inside the block of the token that they follow, and
so ask nothing of any cache.
"""

import itertools
from array import array
from collections import abc
from typing import Protocol

import numpy as np

from podserve.config.options import Speculation
from podserve.protos.tokens import accepted_drafts
from podserve.protos.worker_pb2 import Capacity, DPRankResult
from podserve.scheduler.batch import ScheduledBatch
from podserve.scheduler.sequence import Sequence

MIN_ACCEPTANCE = 1 / 4  # of a sequence's drafts in a step. Below it, the sequence pauses.
# Accepted drafts for each sequence of a step. Below it the step was not worth its wait, and all pause.
MIN_GAIN = 1 / 8
SEARCHED_PER_STEP = 512  # tokens of a sequence, on average, while no n-gram is found
MAX_MISSES = 6  # Each in a row doubles the pause.


class Proposer(Protocol):
    def propose(self, sequence: Sequence, count: int) -> abc.Sequence[int]:
        """At most so many tokens that may follow `sequence.tokens`."""

    def prepare(self, batch: ScheduledBatch, span: int, count: int) -> None:
        """So many will be wanted after that span."""


def _find_earlier(data: bytes, size: int, length: int) -> int | None:
    """Where the last `length` tokens came last before. `data` is the bytes of tokens of that size."""
    pattern = data[-length * size :]
    found = data.rfind(pattern, 0, len(data) - size)
    while found > 0 and found % size:  # This match begins inside a token.
        found = data.rfind(pattern, 0, found + len(pattern) - 1)
    return None if found < 0 else found // size


class NgramProposer:
    """Proposes what followed the sequence's last tokens when they came before."""

    def __init__(self, lengths: range) -> None:
        self._lengths = lengths  # longest first

    def propose(self, sequence: Sequence, count: int) -> abc.Sequence[int]:
        tokens = sequence.tokens
        start = self._continuation(tokens)
        if start is None:
            sequence.drafts.paused_until_length = len(tokens) + len(tokens) // SEARCHED_PER_STEP
            return ()
        repeated = tokens[start : start + count] * count  # A short period goes on repeating.
        return repeated[:count]

    def prepare(self, batch: ScheduledBatch, span: int, count: int) -> None:
        pass

    def _continuation(self, tokens: array) -> int | None:
        """The position after the longest match."""
        data, start = tokens.tobytes(), None
        for length in reversed(self._lengths):
            found = _find_earlier(data, tokens.itemsize, length)
            if found is None:  # Then no longer one is there.
                break
            start = found + length
        return start


class WorkerProposer:
    """The last PP stage proposes as it ends a step, where it has the hidden states and the sampled tokens."""

    def propose(self, sequence: Sequence, count: int) -> abc.Sequence[int]:
        drafts = sequence.drafts
        return drafts.tokens[:count] if drafts.follows_length == len(sequence.tokens) else ()

    def prepare(self, batch: ScheduledBatch, span: int, count: int) -> None:
        batch.ask_for_drafts(span, count)


class Speculator:
    def __init__(self, settings: Speculation, capacity: Capacity) -> None:
        self.drafted = 0
        self.accepted = 0
        self._proposer: Proposer = WorkerProposer() if settings.model else NgramProposer(settings.lengths)
        self._max_per_sequence = settings.num_speculative_tokens
        self._max_per_batch = capacity.max_draft_tokens
        self._disabling_batch_size = settings.disable_by_batch_size or capacity.max_draft_tokens + 1
        self._accepted_in_step = 0
        self._misses = 0  # steps in a row that gained too little
        self._paused_steps = 0

    def add_drafts(self, batch: ScheduledBatch) -> None:
        """Follow a batch's decodes with drafts, where they are likely to pay."""
        running = len(batch.dp_rank.running)
        if self._paused_steps or running >= self._disabling_batch_size:
            return
        for span in range(len(batch.slots)):
            sequence = batch.sequence_at(span)
            if sequence.mask is not None or len(sequence.tokens) < sequence.drafts.paused_until_length:
                continue
            scheduled = sequence.progress.scheduled
            tokens_left = sequence.params.max_length - 1 - scheduled
            count = min(self._max_per_sequence, self._max_per_batch // running, tokens_left)
            if count <= 0:
                continue
            left_in_block = -scheduled % batch.dp_rank.block_size
            if left_in_block:
                unseen = sequence.progress.in_flight - 1  # The proposer must guess these too.
                proposed = self._proposer.propose(sequence, unseen + min(count, left_in_block))
                batch.add_drafts(span, proposed[unseen:])
            self._proposer.prepare(batch, span, count)

    def verify(self, batches: list[ScheduledBatch], tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Take back the rejected drafts, given a step's sampled tokens.

        Returns for each row whether all the drafts before it were accepted, and how many those are.
        """
        is_accepted, drafts_before = np.ones(len(tokens), bool), np.zeros(len(tokens), np.int64)
        first_row = 0
        for batch in batches:
            for row, drafts in batch.drafts.items():
                rows = slice(first_row + row, first_row + row + len(drafts) + 1)
                sequence = batch.dp_rank.sequence_in(batch.sampled_slots[row])
                accepted = self._verify_sequence(sequence, drafts, tokens[rows].tolist())
                drafts_before[rows] = np.arange(len(drafts) + 1)
                is_accepted[rows] = drafts_before[rows] <= accepted
            first_row += len(batch.sampled_slots)
        return is_accepted, drafts_before

    def conclude_step(self, batches: list[ScheduledBatch], results: list[DPRankResult]) -> None:
        """Once the step's tokens have been appended, keep the workers' next drafts and judge the step's."""
        for batch, result in zip(batches, results, strict=True):
            for span, drafts in result.drafts.items():
                sequence = batch.sequence_at(span)
                sequence.drafts.tokens = drafts.tokens[:]
                sequence.drafts.follows_length = len(sequence.tokens)
        self._paused_steps = max(self._paused_steps - 1, 0)
        if any(batch.drafts for batch in batches):
            gain = self._accepted_in_step / sum(len(batch.slots) for batch in batches)
            self._misses = 0 if gain >= MIN_GAIN else min(self._misses + 1, MAX_MISSES)
            self._paused_steps = 2**self._misses - 1
        self._accepted_in_step = 0

    def _verify_sequence(self, sequence: Sequence, drafts: list[int], sampled: list[int]) -> int:
        """Returns how many drafts are accepted. A stop token is not, since nothing may follow it."""
        before_stop = itertools.takewhile(lambda draft: draft not in sequence.params.stop_tokens, drafts)
        accepted = accepted_drafts(list(before_stop), sampled)
        sequence.progress.take_back(len(drafts) - accepted)

        state = sequence.drafts
        state.misses = 0 if accepted >= MIN_ACCEPTANCE * len(drafts) else min(state.misses + 1, MAX_MISSES)
        state.paused_until_length = len(sequence.tokens) + 2**state.misses
        self.drafted += len(drafts)
        self.accepted += accepted
        self._accepted_in_step += accepted
        return accepted
