"""A real scheduler between simulated users and simulated workers, in simulated time."""

import heapq
import math
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from podserve.api.engine_client.router import is_long
from podserve.bench.simulator.costs import CostModel
from podserve.bench.simulator.traffic import PAUSE_SECONDS, Turn, User
from podserve.bench.simulator.workers import SimulatedPipeline
from podserve.protos.engine_pb2 import Output, Request
from podserve.protos.worker_pb2 import Sampling
from podserve.scheduler.scheduler import Scheduler
from podserve.scheduler.sequence import Sequence


@dataclass(frozen=True)
class Figures:
    """All but `idle_under_load` cover the whole run, from time zero to the last token.

    Padding, idleness and preemptions are those of the engine that answers.
    """

    seconds: float
    output_tokens_per_second: float
    first_token_p99_ms: float
    per_token_p99_ms: float  # over all the gaps between two tokens of an answer
    padding: float  # the share of all ranks' buckets that held no token
    cache_hits: float  # the share of prompt tokens that came from the prefix cache
    idle: float  # the share of the time in which a stage's chips ran no step, averaged over stages
    idle_by_stage: list[float]
    idle_under_load: float  # between the last user's start and the median user's end
    preemptions: int


def _request(turn: Turn, longest: int) -> Request:
    """Cut to fit a model with a short context."""
    prompt, max_tokens = [], min(turn.answer, longest // 2)
    for token, length in turn.texts:
        prompt += [token] * length
    return Request(
        prompt=prompt[: longest - max_tokens], max_tokens=max_tokens, sampling=Sampling(repetition_penalty=1)
    )


class SimulatedEngine:
    def __init__(self, scheduler: Scheduler, costs: CostModel) -> None:
        self.scheduler, self.pipeline = scheduler, SimulatedPipeline(costs)

    @property
    def due(self) -> float:
        return self.pipeline.results[0][0] if self.pipeline.results else math.inf

    def lacks(self, request: Request) -> int:
        """The tokens of its prompt that no rank has."""
        sequence = Sequence(request, 0)
        return len(request.prompt) - max(rank.cached_tokens(sequence) for rank in self.scheduler.ranks)

    def send(self, now: float) -> None:
        for step in self.scheduler.steps():
            self.pipeline.send(step, now)
        if chores := self.scheduler.chores():
            for pull in chores.pulls:
                self.pipeline.pull(pull, now)

    def receive(self) -> list[tuple[Sequence, Output]]:
        _, result = self.pipeline.results.pop(0)
        for pulled in result.pulled:
            self.scheduler.end_pull(pulled)
        return list(self.scheduler.complete(result)) if result.dp_ranks else []


class Run:
    """Plays the users and the Api."""

    def __init__(self, users: list[User], engine: SimulatedEngine, prefill: SimulatedEngine | None) -> None:
        self._users, self._engine, self._prefill = users, engine, prefill
        self._arrivals = sorted((user.start, index, 0) for index, user in enumerate(users))
        self._open: dict[Sequence, tuple[float, int, int]] = {}  # with when it last had news, its user and its turn
        self._waits, self._gaps, self._departures = (list[float]() for _ in range(3))
        self._now, self._prompt_tokens, self._cached_tokens = 0.0, 0, 0

    def play(self) -> None:
        engines = list(filter(None, (self._engine, self._prefill)))
        while (first := min(engines, key=lambda it: it.due)).pipeline.results or self._arrivals:
            if self._arrivals and self._arrivals[0][0] <= first.due:
                self._arrive()
            else:
                self._now = first.due
                for sequence, output in first.receive():
                    self._take(sequence, output)
            for engine in engines:
                engine.send(self._now)
        if self._open:
            raise RuntimeError(f"The scheduler stopped with {len(self._open)} requests unanswered.")

    def figures(self) -> Figures:
        pipeline, departures = self._engine.pipeline, self._departures
        idle = pipeline.idle(0, self._now)
        loaded = sorted([max(user.start for user in self._users), departures[len(departures) // 2]])
        return Figures(
            seconds=self._now,
            output_tokens_per_second=(len(self._waits) + len(self._gaps)) / self._now,
            first_token_p99_ms=1000 * float(np.percentile(self._waits, 99)),
            per_token_p99_ms=1000 * float(np.percentile(self._gaps or [0], 99)),
            padding=1 - pipeline.tokens / pipeline.padded_tokens,
            cache_hits=self._cached_tokens / self._prompt_tokens,
            idle=fmean(idle),
            idle_by_stage=idle,
            idle_under_load=fmean(pipeline.idle(*loaded)),
            preemptions=self._engine.scheduler.preemptions,
        )

    def _arrive(self) -> None:
        self._now, user, turn = arrival = heapq.heappop(self._arrivals)
        engine, capacity = self._engine, self._engine.scheduler.capacity
        request = _request(self._users[user].turns[turn], capacity.max_model_len)
        if self._prefill and is_long(engine.lacks(request), capacity):
            engine, request.hand_over = self._prefill, True
        self._open[engine.scheduler.add(request)] = arrival
        self._prompt_tokens += len(request.prompt)

    def _take(self, sequence: Sequence, output: Output) -> None:
        (before, user, turn), request = self._open.pop(sequence), sequence.request
        (self._gaps if output.position else self._waits).append(self._now - before)
        self._cached_tokens += 0 if output.position else output.cached_tokens
        if self._prefill and output.position == 1 and request.lease.boundary:
            self._prefill.scheduler.lessor.end(request.lease.id)
        if output.finish == Output.HANDED_OVER:
            request.MergeFrom(Request(output=[output.token], lease=output.lease))
            request.hand_over = False
            self._open[self._engine.scheduler.add(request)] = self._now, user, turn
        elif not output.finish:
            self._open[sequence] = self._now, user, turn
        elif turn + 1 < len(self._users[user].turns):
            heapq.heappush(self._arrivals, (self._now + PAUSE_SECONDS, user, turn + 1))
        else:
            self._departures.append(self._now)


def simulate(scheduler: Scheduler, costs: CostModel, users: list[User], prefill: CostModel | None = None) -> Figures:
    lender = SimulatedEngine(Scheduler(prefill.capacity), prefill) if prefill else None
    run = Run(users, SimulatedEngine(scheduler, costs), lender)
    run.play()
    return run.figures()
