"""A draft model beside the last stage. It follows every step, with its own cache under the same block numbers."""

from collections.abc import Sequence

import numpy as np

from podserve.protos.worker_pb2 import RankResult, RankStep, Step
from podserve.worker.distributed.relay import Relay
from podserve.worker.runner.model_runner import Finish, ModelRunner

LAST_SAMPLED = -1


class Drafting:
    def __init__(self, model: ModelRunner, draft: ModelRunner, vocab_size: int) -> None:
        self._model, self._draft, self._vocab_size = model, draft, vocab_size

    def dispatch(self, step: Step, relay: Relay) -> Finish:
        self._draft.follow(list(map(_for_draft, step.dp_ranks)), self._model.state.slots.last_token)
        finish = self._model.dispatch(step, relay)
        if not any(rank.drafts for rank in step.dp_ranks):
            return finish
        # Every host has the tokens of all ranks, and so makes the same rounds.
        starts = [
            self._starts(*both) for both in zip(step.dp_ranks, np.asarray(self._model.drawn).tolist(), strict=True)
        ]
        rounds = []
        for ahead in range(max((count for rank in starts for _, _, count in rank.values()), default=0)):
            spans = [[span for span, (_, _, count) in rank.items() if count > ahead] for rank in starts]
            ranks = [_round(ahead, *each) for each in zip(step.dp_ranks, starts, spans, strict=True)]
            rounds.append((spans, self._draft.dispatch(Step(id=step.id, dp_ranks=ranks), relay)))

        def finish_with_drafts() -> list[RankResult]:
            results = finish()
            for spans, drafted in rounds:
                for result, own, drawn in zip(results, spans, drafted(), strict=False):  # One host has results.
                    for span, token in zip(own, drawn.tokens, strict=True):
                        result.drafts[span].tokens.append(token if 0 <= token < self._vocab_size else 0)
            return results

        return finish_with_drafts

    def _starts(self, rank: RankStep, drawn: Sequence[int]) -> dict[int, tuple[int, int, int]]:
        """By span: its last right token, the position of that, and how many drafts are to follow."""
        starts, sampled, size = {}, list(rank.sampled), self._draft.sizes.block_size
        ends = np.cumsum(rank.counts)
        for span, wanted in sorted(rank.drafts.items()):
            row, drafts = sampled.index(span), rank.tokens[ends[span] - sampled.count(span) + 1 : ends[span]]
            right = next((at for at, draft in enumerate(drafts) if draft != drawn[row + at]), len(drafts))
            position = rank.starts[span] + rank.counts[span] - len(drafts) + right
            if position % size and drawn[row + right] >= 0:  # At a boundary, the sequence has no block for it yet.
                starts[span] = drawn[row + right], position, min(wanted, size - 1 - position % size)
        return starts


def _for_draft(rank: RankStep) -> RankStep:
    """With the same seed, it draws what the model draws wherever the two agree. It applies no penalties."""
    own = RankStep(resets=rank.resets, grants=rank.grants, slots=rank.slots, starts=rank.starts, counts=rank.counts)
    own.tokens.extend(rank.tokens)
    for reset in own.resets:
        reset.ClearField("history")
        reset.ClearField("adapter")
        for name in ("logprobs", "presence_penalty", "frequency_penalty"):
            reset.sampling.ClearField(name)
        reset.sampling.repetition_penalty = 1
    return own


def _round(ahead: int, rank: RankStep, starts: dict[int, tuple[int, int, int]], spans: list[int]) -> RankStep:
    return RankStep(
        slots=[rank.slots[span] for span in spans],
        starts=[starts[span][1] + ahead for span in spans],
        counts=[1] * len(spans),
        tokens=[LAST_SAMPLED if ahead else starts[span][0] for span in spans],
        sampled=range(len(spans)),
    )
