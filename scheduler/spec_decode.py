"""Guesses at a sequence's next tokens, which an ordinary step verifies.

A draw depends only on the seed and the position. So a draft is right if it equals the token drawn before it, and the
answer is the same with or without drafts. Drafts stay inside the block of the token that they follow, and so ask
nothing of any cache.
"""

from collections import abc
from typing import Protocol

from podserve.config.options import Speculation
from podserve.protos.worker_pb2 import Capacity, RankResult, StepResult
from podserve.scheduler.batch import RankPlan
from podserve.scheduler.sequence import Sequence

WORTHWHILE = 1 / 4  # of a step's drafts. If fewer are right, the sequence pauses.
GAIN = 1 / 8  # right drafts for each sequence of a step. With fewer, the step was not worth waiting for, and all pause.
SEARCHED = 512  # tokens of a sequence in a step, on average, while nothing is found
MOST_MISSES = 6  # Each in a row doubles the pause.


class Proposer(Protocol):
    def propose(self, sequence: Sequence, count: int) -> abc.Sequence[int]:
        """At most so many tokens that may follow `sequence.tokens`."""

    def prepare(self, plan: RankPlan, count: int) -> None:
        """So many will be wanted after the span that was just added."""


class Lookup:
    """What followed the sequence's last tokens when they came before."""

    def __init__(self, lengths: range) -> None:
        self._lengths = lengths

    def propose(self, sequence: Sequence, count: int) -> abc.Sequence[int]:
        tokens, size = sequence.tokens, sequence.tokens.itemsize
        text, after = tokens.tobytes(), 0
        for length in reversed(self._lengths):  # If a short one is not there, no longer one is.
            pattern, end = text[-length * size :], len(text) - size
            while (found := text.rfind(pattern, 0, end)) > 0 and found % size:
                end = found + len(pattern) - 1
            if found < 0:
                break
            after = found // size + length
        if not after:
            sequence.drafts_from = len(tokens) + len(tokens) // SEARCHED
        return (tokens[after : after + count] * count)[:count] if after else ()  # A short period goes on repeating.

    def prepare(self, plan: RankPlan, count: int) -> None:
        pass


class FromWorkers:
    """The last stage proposes as it ends a step, where it has the hidden states and the tokens that it drew."""

    def propose(self, sequence: Sequence, count: int) -> abc.Sequence[int]:
        length, tokens = sequence.proposal
        return tokens[:count] if length == len(sequence.tokens) else ()

    def prepare(self, plan: RankPlan, count: int) -> None:
        plan.ask_for_drafts(count)


class Speculator:
    def __init__(self, settings: Speculation, capacity: Capacity) -> None:
        self._proposer: Proposer = FromWorkers() if settings.model else Lookup(settings.lengths)
        self._each, self._together = settings.num_speculative_tokens, capacity.max_draft_tokens
        self._crowd = settings.disable_by_batch_size or capacity.max_draft_tokens + 1
        self.drafted = self.accepted = 0
        self._misses = self._pause = 0  # of the whole engine; the pause is in steps

    def extend(self, plan: RankPlan, sequence: Sequence) -> None:
        """Follow the decode that was just added with drafts, if they are likely to pay."""
        running = len(plan.rank.running)
        if self._pause or running >= self._crowd:
            return
        if sequence.mask is not None or len(sequence.tokens) < sequence.drafts_from:
            return
        count = min(self._each, self._together // running, sequence.max_length - 1 - sequence.planned)
        if count <= 0:
            return
        if room := min(count, -sequence.planned % plan.rank.block_size):
            unseen = sequence.tokens_in_flight - 1  # The drafts guess these too.
            plan.add_drafts(self._proposer.propose(sequence, unseen + room)[unseen:])
        self._proposer.prepare(plan, count)

    def verify(self, plan: RankPlan, result: RankResult) -> set[int]:
        """Take back the wrong drafts. Returns the rows of the result that follow one."""
        void: set[int] = set()
        for row, drafts in plan.drafts.items():
            sequence = plan.sampled[row]
            right = next((at for at, draft in enumerate(drafts) if draft != result.tokens[row + at]), len(drafts))
            void.update(range(row + right + 1, row + len(drafts) + 1))
            sequence.planned -= len(drafts) - right
            plan.right_drafts += right
            sequence.misses = 0 if right >= WORTHWHILE * len(drafts) else min(sequence.misses + 1, MOST_MISSES)
            sequence.drafts_from = len(sequence.tokens) + 2**sequence.misses
            self.drafted, self.accepted = self.drafted + len(drafts), self.accepted + right
        return void

    def conclude(self, plans: list[RankPlan], result: StepResult) -> None:
        """Once every rank's tokens have been read, keep the workers' next drafts and judge the step's."""
        for plan, rank_result in zip(plans, result.dp_ranks, strict=True):
            for span, drafts in rank_result.drafts.items():
                sequence = plan.sequences[span]
                sequence.proposal = len(sequence.tokens), drafts.tokens[:]
        self._pause = max(self._pause - 1, 0)
        if any(plan.drafts for plan in plans):
            gain = sum(plan.right_drafts for plan in plans) / sum(len(plan.sequences) for plan in plans)
            self._misses = 0 if gain >= GAIN else min(self._misses + 1, MOST_MISSES)
            self._pause = 2**self._misses - 1
