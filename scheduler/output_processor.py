"""What a step's result does to its sequences.

The result has a row for each sampled token, DP rank after DP rank. All rows are taken together, as arrays. The few at
which something else happens (a first token, a full block, an end) are then visited one by one.
"""

import numpy as np

from podserve.protos.engine_pb2 import FinishReason, OutputDetails
from podserve.protos.tokens import FAILED, REJECTED
from podserve.protos.worker_pb2 import DPRankResult, StepResult
from podserve.scheduler.batch import ScheduledBatch
from podserve.scheduler.dp_rank import DPRank
from podserve.scheduler.guidance import Guidance
from podserve.scheduler.lifecycle import Lifecycle
from podserve.scheduler.outputs import StepOutputs
from podserve.scheduler.sequence import Sequence
from podserve.scheduler.slot_table import SlotTable
from podserve.scheduler.spec_decode.speculator import Speculator

NOT_FINITE = "The model's logits for this request were not finite."


class OutputProcessor:
    def __init__(
        self,
        table: SlotTable,
        dp_ranks: list[DPRank],
        lifecycle: Lifecycle,
        guidance: Guidance,
        speculator: Speculator | None,
    ) -> None:
        self._table = table
        self._dp_ranks = dp_ranks
        self._lifecycle = lifecycle
        self._guidance = guidance
        self._speculator = speculator

    def process(self, batches: list[ScheduledBatch], result: StepResult) -> StepOutputs:
        table, results = self._table, result.dp_ranks[:]
        if [len(part.tokens) for part in results] != [len(batch.sampled_slots) for batch in batches]:
            raise RuntimeError(f"The result of step {result.id} does not have the tokens that were asked for.")
        indices = table.indices([batch.sampled_slots for batch in batches])
        tokens = np.concatenate([np.asarray(part.tokens, np.int32) for part in results])
        positions = table.length[indices]  # of each token in its sequence
        self._read_prompt_scores(batches, results, indices, tokens)
        has_failed = tokens == FAILED
        is_kept = (tokens >= 0) & ~table.is_discarding[indices]
        is_stop = table.are_stop_tokens(indices, tokens)
        depths = _depths(indices)
        if depths.any():
            positions += depths
            is_kept &= ~_follows_end(is_stop | has_failed, depths)
        if self._speculator:
            self._speculator.take_result(batches, results, indices, depths, is_rejected=tokens == REJECTED)
        np.subtract.at(table.in_flight, indices, 1)
        table.append_tokens(indices[is_kept], tokens[is_kept])
        outputs = StepOutputs(table, indices, tokens, is_sent=is_kept.copy())
        _add_logprobs(outputs, results)

        is_first = positions == table.submitted_length[indices]
        in_block = (positions + 1) % self._dp_ranks[0].block_size
        is_last = (positions + 1 >= table.max_length[indices]) | is_stop
        for row, sequence in table.sequences_where(indices, is_kept & is_first):
            self._start(sequence, outputs.details[row])
        for _, sequence in table.sequences_where(indices, is_kept & (in_block == 0)):
            self._dp_rank_of(sequence).publish(sequence)
        if self._speculator:  # With two tokens in a block, one of them has been computed.
            for _, sequence in table.sequences_where(indices, is_kept & (in_block == 2 % self._dp_ranks[0].block_size)):
                self._dp_rank_of(sequence).settle(sequence)
        for row, sequence in table.sequences_where(indices, is_kept & is_last):
            self._finish(sequence, _finish_reason(sequence), outputs, row)
        for row, sequence in table.sequences_where(indices, has_failed):
            self._fail(sequence, outputs, row)
        for row, sequence in table.sequences_where(indices, table.is_guided[indices] & (depths == 0)):
            drafts = self._speculator.last_drafts(indices[row]) if self._speculator else []
            self._guidance.end_step(sequence, is_kept.item(row), drafts)

        self._lifecycle.end_step(batches)
        return outputs

    def _read_prompt_scores(
        self, batches: list[ScheduledBatch], results: list[DPRankResult], indices: np.ndarray, tokens: np.ndarray
    ) -> None:
        """A first token fails if any log-probability of its prompt is not finite."""
        for batch, result in zip(batches, results, strict=True):
            batch.read_prompt_scores(result)
        table = self._table
        for row, sequence in table.sequences_where(indices, table.length[indices] == table.submitted_length[indices]):
            if not sequence.prompt_scores.are_finite():
                tokens[row] = FAILED

    def _start(self, sequence: Sequence, details: OutputDetails) -> None:
        """Fill in what comes with the first token."""
        admission, scores = sequence.admission, sequence.prompt_scores
        details.cached_tokens = admission.cached_tokens or 0
        details.queue_seconds = admission.admitted_at - admission.queued_at
        if scores.logprobs:
            details.prompt_logprobs.extend(scores.logprobs)
            scores.logprobs.clear()
        if scores.hidden_sum is not None:
            details.embedding = (scores.hidden_sum / (scores.end - sequence.request.pool_from)).tobytes()
        self._dp_rank_of(sequence).requests_served += 1

    def _finish(self, sequence: Sequence, reason: FinishReason, outputs: StepOutputs, row: int) -> None:
        details = outputs.details[row]
        details.finish = reason
        outputs.finished.append((sequence, details))
        self._lifecycle.finish(sequence)

    def _fail(self, sequence: Sequence, outputs: StepOutputs, row: int) -> None:
        """Its logits were not finite.

        A NaN spreads to the earlier tokens of its chunk, so the cause may be another's blocks in the prefix cache.
        A sequence that has read any therefore starts over once, without them.
        """
        dp_rank, admission = self._dp_rank_of(sequence), sequence.admission
        dp_rank.unpublish(sequence)
        if sequence.progress.is_discarding:
            return
        if admission.read_cached_blocks and admission.may_use_prefix_cache:
            admission.may_use_prefix_cache = False
            self._lifecycle.start_over(sequence)
            return
        if not sequence.has_started:
            dp_rank.requests_served += 1
        outputs.is_sent[row] = True
        outputs.tokens[row] = 0
        outputs.details[row] = OutputDetails(error=NOT_FINITE)
        self._finish(sequence, FinishReason.ERROR, outputs, row)

    def _dp_rank_of(self, sequence: Sequence) -> DPRank:
        return self._dp_ranks[sequence.route.dp_rank]


def _depths(indices: np.ndarray) -> np.ndarray:
    """How many rows of its sequence come before each. Drafts and repeated steps give it several, one after another."""
    rows = np.arange(len(indices))
    is_first = np.diff(indices, prepend=-1) != 0
    return rows - np.maximum.accumulate(rows * is_first)


def _follows_end(is_end: np.ndarray, depths: np.ndarray) -> np.ndarray:
    """For each row, whether its sequence has ended in an earlier one."""
    ends_before = is_end.cumsum() - is_end
    return ends_before > ends_before[np.arange(len(depths)) - depths]


def _add_logprobs(outputs: StepOutputs, results: list[DPRankResult]) -> None:
    first_row = 0
    for result in results:
        if result.logprobs:
            for row, logprobs in result.logprobs.items():
                outputs.details[first_row + row].logprobs.CopyFrom(logprobs)
        first_row += len(result.tokens)


def _finish_reason(sequence: Sequence) -> FinishReason:
    if sequence.tokens[-1] in sequence.params.stop_tokens:
        return FinishReason.STOP
    if sequence.output_length == sequence.request.max_tokens:
        return FinishReason.LENGTH
    return FinishReason.PREFILLED
