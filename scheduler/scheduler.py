"""Decides what each step computes. Plain state in, messages out: there is no I/O here.

Decodes come first, then prompts that are under way, then the queue, each oldest first. When blocks run out
the youngest sequence gives way, so the oldest always advances and nothing starves.
"""

import bisect
import itertools
import math
from collections import deque
from collections.abc import Iterator

from ..protos.engine_pb2 import Output, Request
from ..protos.worker_pb2 import Capacity, Logprobs, RankResult, Step, StepResult
from .plan import RankPlan
from .rank import Rank
from .sequence import Sequence, State

NOT_FINITE = "The model's logits for this request were not finite."


class Scheduler:
    def __init__(self, capacity: Capacity, prefix_caching: bool = True) -> None:
        self.capacity = capacity
        self.ranks = [Rank(index, capacity, prefix_caching) for index in range(capacity.ranks)]
        self.waiting: list[Sequence] = []  # oldest first
        self.in_flight: deque[tuple[int, list[RankPlan]]] = deque()
        self.prompt_tokens_computed = 0
        self.preemptions = 0
        self._arrivals = itertools.count()
        self._step_ids = itertools.count()

    def objection(self, request: Request) -> str | None:
        """Why a request could never run, if it could not. Once queued, it would block all behind it."""
        capacity = self.capacity
        longest = min(capacity.max_model_len, min(capacity.blocks.values()) * capacity.block_size) + 1
        if not request.prompt or request.max_tokens <= len(request.output):
            return "A request needs a prompt, and at least one token to produce."
        if len(request.prompt) + request.max_tokens > longest:  # The last token is never fed back.
            return f"The prompt and the answer may have {longest} tokens at most."
        return None

    def add(self, request: Request, owner: object = None) -> Sequence:
        self.waiting.append(Sequence(request, next(self._arrivals), owner))
        return self.waiting[-1]

    def cancel(self, sequence: Sequence) -> None:
        self._stop(sequence, State.ENDED)

    def plan(self) -> Step | None:
        """The next step, or None if there is nothing to do until a result or a request comes."""
        step = Step()
        plans = [RankPlan(step.ranks.add(), self.capacity.max_num_batched_tokens) for _ in self.ranks]
        for rank, plan in zip(self.ranks, plans, strict=True):
            self._continue_running(rank, plan)
        while self.waiting and self._admit_oldest(plans):
            pass
        if not any(plan.sequences for plan in plans):
            return None
        for plan in plans:
            plan.seal()
        step.id = next(self._step_ids)
        self.in_flight.append((step.id, plans))
        return step

    def complete(self, result: StepResult) -> list[tuple[Sequence, Output]]:
        """Take the result of the oldest step in flight."""
        step_id, plans = self.in_flight.popleft()
        if result.id != step_id:
            raise RuntimeError(f"Step {step_id} was due, but the result of step {result.id} came.")
        outputs: list[tuple[Sequence, Output]] = []
        for rank, plan, rank_result in zip(self.ranks, plans, result.ranks, strict=True):
            outputs += self._read_result(rank, plan, rank_result)
            for sequence in plan.sequences:
                sequence.steps_in_flight -= 1
                if sequence.state is not State.RUNNING:
                    self._release_when_idle(sequence)
        return outputs

    def _continue_running(self, rank: Rank, plan: RankPlan) -> None:
        prefilling = []
        # Preemption shortens the list from its end, which the loop has not yet reached.
        for sequence in rank.running:
            unplanned = sequence.unplanned
            if unplanned > 1:
                prefilling.append(sequence)
            elif unplanned and (not rank.is_full(sequence) or self._grow(rank, plan, sequence)):
                self._add_span(rank, plan, sequence)
        for sequence in prefilling:
            if plan.budget:
                self._add_span(rank, plan, sequence)

    def _grow(self, rank: Rank, plan: RankPlan, sequence: Sequence) -> bool:
        while not rank.grow(sequence):
            plan.starved = True
            if rank.leaving:  # Their blocks come free within a step or two.
                return False
            youngest = rank.running[-1]
            self.preemptions += 1
            self._stop(youngest, State.PREEMPTED)
            if youngest is sequence:
                return False
        plan.grant_last_block(sequence)
        return True

    def _admit_oldest(self, plans: list[RankPlan]) -> bool:
        sequence = self.waiting[0]
        open_ranks = [rank for rank in self.ranks if plans[rank.index].budget and not plans[rank.index].starved]
        prefixes = {rank: rank.cached_prefix(sequence) for rank in open_ranks}
        candidates = [rank for rank in open_ranks if rank.has_room(sequence, prefixes[rank])]
        if not candidates:
            return False
        rank = max(candidates, key=lambda rank: (rank.tokens_in(prefixes[rank]), -len(rank.running)))
        rank.admit(self.waiting.pop(0), prefixes[rank])
        sequence.state = State.RUNNING
        sequence.borrowed |= sequence.planned > 0
        if sequence.cached_tokens is None:
            sequence.cached_tokens = min(sequence.planned, sequence.prompt_length)
        plans[rank.index].reset_slot(sequence)
        self._add_span(rank, plans[rank.index], sequence)
        return True

    def _add_span(self, rank: Rank, plan: RankPlan, sequence: Sequence) -> None:
        start = sequence.planned
        plan.add_span(sequence)
        if start < sequence.prompt_length:
            self.prompt_tokens_computed += min(sequence.planned, sequence.prompt_length) - start
        rank.publish(sequence)

    def _read_result(self, rank: Rank, plan: RankPlan, result: RankResult) -> Iterator[tuple[Sequence, Output]]:
        scores = iter(result.scores)
        for sequence, count in plan.scored:
            sequence.scores += itertools.islice(scores, count)
        for index, (span, token) in enumerate(zip(plan.sampled, result.tokens, strict=True)):
            sequence = plan.sequences[span]
            sequence.tokens_in_flight -= 1
            failed = token < 0 or not all(math.isfinite(score.logprob) for score in sequence.scores)
            if failed:
                rank.unpublish(sequence)
                if sequence.borrowed and not sequence.retried and sequence.state is not State.ENDED:
                    sequence.retried = sequence.spoiled = True
                    self._stop(sequence, State.PREEMPTED)
            if sequence.state is State.ENDED or sequence.spoiled:
                continue
            rank.requests_served += not sequence.started
            output = self._output(sequence, None if failed else token, result.logprobs.get(index))
            if not failed:
                rank.publish(sequence)
            if output.finish:
                self._stop(sequence, State.ENDED)
            yield sequence, output

    @staticmethod
    def _output(sequence: Sequence, token: int | None, logprobs: Logprobs | None) -> Output:
        request, position = sequence.request, len(sequence.tokens) - sequence.prompt_length
        output = Output(id=request.id, attempt=request.attempt, position=position, token=token, logprobs=logprobs)
        if token is None:
            output.finish, output.error = Output.ERROR, NOT_FINITE
            return output
        sequence.tokens.append(token)
        if not sequence.started:
            output.cached_tokens = sequence.cached_tokens or 0
            output.prompt_logprobs.extend(sequence.scores)
            sequence.started, sequence.scores = True, []
        if token in sequence.stop_tokens:
            output.finish = Output.STOP
        elif len(sequence.tokens) == sequence.max_length:
            output.finish = Output.LENGTH
        return output

    def _stop(self, sequence: Sequence, state: State) -> None:
        previous, sequence.state = sequence.state, state
        if previous is State.WAITING:
            del self.waiting[bisect.bisect_left(self.waiting, sequence)]
        elif previous is State.RUNNING:
            rank = self.ranks[sequence.rank]
            rank.running.remove(sequence)
            rank.leaving += 1
            self._release_when_idle(sequence)

    def _release_when_idle(self, sequence: Sequence) -> None:
        if sequence.steps_in_flight:
            return  # A step in flight may still write to its blocks and its slot.
        rank = self.ranks[sequence.rank]
        rank.leaving -= 1
        rank.release(sequence)
        if sequence.spoiled and not sequence.started:
            sequence.scores, sequence.scores_planned, sequence.cached_tokens = [], 0, 0
        sequence.spoiled = False
        if sequence.state is State.PREEMPTED:
            sequence.state = State.WAITING
            bisect.insort(self.waiting, sequence)
