"""What a step's result does to its sequences."""

from podserve.protos.engine_pb2 import Output
from podserve.protos.worker_pb2 import Logprobs, StepResult
from podserve.scheduler.batch import RankPlan
from podserve.scheduler.dp_rank import Rank
from podserve.scheduler.outputs import News
from podserve.scheduler.queues import Roster
from podserve.scheduler.sequence import Sequence
from podserve.scheduler.spec_decode import Speculator
from podserve.scheduler.steady import Steady

NOT_FINITE = "The model's logits for this request were not finite."


class Reader:
    def __init__(self, roster: Roster, steady: Steady, speculator: Speculator | None) -> None:
        self._roster, self._steady, self._speculator = roster, steady, speculator

    def read(self, plans: list[RankPlan], result: StepResult) -> News:
        news, parts = News(), result.dp_ranks[:]
        if [len(part.tokens) for part in parts] != [len(plan.sampled) for plan in plans]:
            raise RuntimeError(f"The result of step {result.id} does not have the tokens that were asked for.")
        for plan, part, rows in zip(plans, parts, self._steady.read(plans, parts, news), strict=True):
            plan.read_scores(part)
            void = self._speculator.verify(plan, part) if self._speculator else ()
            tokens, logprobs = part.tokens, dict(part.logprobs) if part.logprobs else {}
            for row in rows:
                sequence = plan.sampled[row]
                sequence.tokens_in_flight -= 1
                if row not in void:
                    self._take(plan.rank, sequence, tokens[row], logprobs.get(row), news)
            self._roster.release_stopped(plan)
        self._roster.steps_back += 1
        if self._speculator:
            self._speculator.conclude(plans, result)
        return news

    def _take(self, rank: Rank, sequence: Sequence, token: int, logprobs: Logprobs | None, news: News) -> None:
        if token < 0 or (not sequence.started and sequence.has_bad_score):
            self._fail(rank, sequence, news)
        elif not sequence.ignored:
            output = news.add(sequence)
            output.token = token
            if logprobs is not None:
                output.logprobs.CopyFrom(logprobs)
            if not sequence.started:
                rank.requests_served += 1
                sequence.start(output)
            finish = sequence.append(token)
            if not len(sequence.tokens) % rank.block_size:
                rank.publish(sequence)
            if finish:
                self._finish(sequence, finish, output, news)

    def _fail(self, rank: Rank, sequence: Sequence, news: News) -> None:
        """Its logits were not finite. If another's blocks may be the cause, it starts over without them."""
        rank.unpublish(sequence)
        if sequence.ignored:
            return
        if sequence.borrowed and not sequence.retried:
            sequence.retried = sequence.ignored = True
            self._roster.preempt(sequence)
        else:
            rank.requests_served += not sequence.started
            output = news.add(sequence)
            output.error = NOT_FINITE
            self._finish(sequence, Output.ERROR, output, news)

    def _finish(self, sequence: Sequence, finish: Output.Finish, output: Output, news: News) -> None:
        output.finish = finish
        news.ended.append((sequence, output))
        self._roster.end(sequence)
