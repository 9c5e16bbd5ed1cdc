"""One rank's share of a step, as it is put together and until its result is back."""

from ..protos.worker_pb2 import RankStep
from .sequence import Sequence

LAST_SAMPLED = -1


class RankPlan:
    def __init__(self, message: RankStep, budget: int) -> None:
        self.budget = budget
        self.starved = False  # whether a running sequence found no block
        self.sequences: list[Sequence] = []
        self.sampled: list[int] = []  # indices in `sequences`
        self.scored: list[tuple[Sequence, int]] = []  # with the number of scores that each gets
        self._message = message
        self._starts: list[int] = []
        self._counts: list[int] = []
        self._tokens: list[int] = []

    def reset_slot(self, sequence: Sequence) -> None:
        sampling = sequence.request.sampling
        penalised = sampling.presence_penalty or sampling.frequency_penalty or sampling.repetition_penalty != 1
        reset = self._message.operations.add().reset
        reset.slot, reset.prompt_length = sequence.slot, sequence.prompt_length
        reset.sampling.CopyFrom(sampling)
        reset.history.extend(sequence.tokens if penalised else ())
        for pool, blocks in sequence.blocks.items():
            reset.blocks[pool].ids.extend(blocks)

    def grant_last_block(self, sequence: Sequence) -> None:
        for pool, blocks in sequence.blocks.items():
            grants = self._message.grants[pool]
            grants.slots.append(sequence.slot)
            grants.indices.append(len(blocks) - 1)
            grants.blocks.append(blocks[-1])

    def add_span(self, sequence: Sequence) -> None:
        """Take as many of the sequence's tokens as the budget allows."""
        start, unplanned = sequence.planned, sequence.unplanned
        count = min(unplanned, self.budget)
        if sequence.scores_planned < sequence.scores_wanted:
            self._score(sequence, start, start + count)
        if count == unplanned:
            self.sampled.append(len(self.sequences))
            sequence.tokens_in_flight += 1
        self.sequences.append(sequence)
        self._starts.append(start)
        self._counts.append(count)
        self._tokens += sequence.tokens[start : start + count] or [LAST_SAMPLED]
        self.budget -= count
        sequence.planned += count
        sequence.steps_in_flight += 1

    def _score(self, sequence: Sequence, start: int, end: int) -> None:
        first, end = sequence.scores_planned, min(end, sequence.scores_wanted)
        if first < end:
            targets = sequence.tokens[first + 1 : end + 1]
            self._message.scored.add(span=len(self.sequences), first=first - start, targets=targets)
            self.scored.append((sequence, end - first))
            sequence.scores_planned = end

    def seal(self) -> None:
        self._message.slots.extend([sequence.slot for sequence in self.sequences])
        self._message.starts.extend(self._starts)
        self._message.counts.extend(self._counts)
        self._message.tokens.extend(self._tokens)
        self._message.sampled.extend(self.sampled)
