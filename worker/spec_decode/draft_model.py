"""A draft model beside the last stage. It follows every step, with its own cache under the same block numbers."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from podserve.protos.tokens import LAST_SAMPLED, accepted_drafts
from podserve.protos.worker_pb2 import DPRankResult, DPRankStep, Step
from podserve.worker.distributed.relay import Relay
from podserve.worker.runner.model_runner import Finish, ModelRunner


class Proposal(NamedTuple):
    """Where the drafts for one span begin."""

    token: int  # the last one that the model accepted or sampled
    position: int  # of that token
    length: int


class DraftModelProposer:
    def __init__(self, model: ModelRunner, draft: ModelRunner, vocab_size: int) -> None:
        self._model, self._draft, self._vocab_size = model, draft, vocab_size

    def dispatch(self, step: Step, relay: Relay) -> Finish:
        """Runs the step on both models, and then the draft model alone, in a round for each draft token."""
        self._draft.follow([_for_draft_model(batch) for batch in step.dp_ranks], self._model.state.slots.last_token)
        finish = self._model.dispatch(step, relay)
        if not any(batch.drafts for batch in step.dp_ranks):
            return finish
        # Every host has the tokens of all DP ranks, and so makes the same rounds.
        sampled = np.asarray(self._model.drawn).tolist()
        proposals = [self._proposals(batch, tokens) for batch, tokens in zip(step.dp_ranks, sampled, strict=True)]
        lengths = [proposal.length for by_span in proposals for proposal in by_span.values()]
        rounds = []
        for number in range(max(lengths, default=0)):
            going = [_longer_than(number, by_span) for by_span in proposals]
            batches = [_round(number, batch, by_span) for batch, by_span in zip(step.dp_ranks, going, strict=True)]
            rounds.append((going, self._draft.dispatch(Step(id=step.id, dp_ranks=batches), relay)))

        def finish_with_drafts() -> list[DPRankResult]:
            results = finish()
            for going, finish_round in rounds:
                # Only the host that replies has results.
                for result, spans, drafted in zip(results, going, finish_round(), strict=False):
                    for span, token in zip(spans, drafted.tokens, strict=True):
                        result.drafts[span].tokens.append(token if 0 <= token < self._vocab_size else 0)
            return results

        return finish_with_drafts

    def _proposals(self, batch: DPRankStep, sampled: Sequence[int]) -> dict[int, Proposal]:
        """Each span's proposal. Drafts stay within a block, since the sequence does not have the next one yet."""
        proposals, block_size = {}, self._draft.sizes.block_size
        span_of_row, span_ends = list(batch.sampled), np.cumsum(batch.counts)
        for span, wanted in sorted(batch.drafts.items()):
            first_row, num_drafts = span_of_row.index(span), span_of_row.count(span) - 1
            drafts = batch.tokens[span_ends[span] - num_drafts : span_ends[span]]
            accepted = accepted_drafts(drafts, sampled[first_row:])
            token = sampled[first_row + accepted]
            position = batch.starts[span] + batch.counts[span] - num_drafts + accepted
            if position % block_size and token >= 0:
                proposals[span] = Proposal(token, position, min(wanted, block_size - 1 - position % block_size))
        return proposals


def _for_draft_model(batch: DPRankStep) -> DPRankStep:
    """With the same seed, it draws what the model draws wherever the two agree. It applies no penalties."""
    own = DPRankStep(
        resets=batch.resets,
        grants=batch.grants,
        slots=batch.slots,
        starts=batch.starts,
        counts=batch.counts,
        tokens=batch.tokens,
    )
    for reset in own.resets:
        reset.ClearField("history")
        reset.ClearField("adapter")
        for name in ("logprobs", "presence_penalty", "frequency_penalty"):
            reset.sampling.ClearField(name)
        reset.sampling.repetition_penalty = 1
    return own


def _longer_than(length: int, proposals: dict[int, Proposal]) -> dict[int, Proposal]:
    return {span: proposal for span, proposal in proposals.items() if proposal.length > length}


def _round(number: int, batch: DPRankStep, proposals: dict[int, Proposal]) -> DPRankStep:
    return DPRankStep(
        slots=[batch.slots[span] for span in proposals],
        starts=[proposal.position + number for proposal in proposals.values()],
        counts=[1] * len(proposals),
        tokens=[LAST_SAMPLED if number else proposal.token for proposal in proposals.values()],
        sampled=range(len(proposals)),
    )
