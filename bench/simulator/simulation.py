"""A real scheduler between simulated users and simulated workers, in simulated time."""

import heapq
import itertools
import math
from dataclasses import dataclass
from statistics import fmean
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from podserve.api.engine_client.router import needs_remote_prefill
from podserve.bench.simulator.traffic import PAUSE_SECONDS, Turn, User
from podserve.bench.simulator.workers import SimulatedPipeline
from podserve.protos.engine_pb2 import FinishReason, OutputDetails, Outputs, Request
from podserve.protos.outputs import NO_DETAILS, output_rows
from podserve.protos.worker_pb2 import Sampling
from podserve.scheduler.scheduler import Scheduler
from podserve.scheduler.sequence import Sequence, SequenceGroup

if TYPE_CHECKING:  # It imports JAX.
    from podserve.bench.simulator.costs import CostModel


@dataclass(frozen=True)
class Figures:
    """All but `idle_under_load` cover the whole run, from time zero to the last token.

    Padding, idleness and preemptions are those of the engine that decodes.
    """

    seconds: float
    output_tokens_per_second: float
    first_token_p99_ms: float  # TTFT
    per_token_p99_ms: float  # over all the gaps between two tokens of an output
    padding: float  # the share of all DP ranks' buckets that held no token
    cache_hits: float  # the share of prompt tokens that came from the prefix cache
    idle: float  # the share of the time in which a PP stage's chips ran no step, averaged over stages
    idle_by_stage: list[float]
    idle_under_load: float  # between the last user's start and the median user's end
    preemptions: int


class Arrival(NamedTuple):
    time: float
    user: int
    turn: int


@dataclass
class OpenRequest:
    request: Request
    arrival: Arrival
    last_heard: float  # the time of its arrival, and then of its latest token
    output_tokens: int = 0


def _request(turn: Turn, max_model_len: int) -> Request:
    """Truncated to fit a model with a short context."""
    max_tokens = min(turn.output_length, max_model_len // 2)
    prompt = []
    for token, length in turn.texts:
        prompt += [token] * length
    del prompt[max_model_len - max_tokens :]
    return Request(prompt=prompt, max_tokens=max_tokens, sampling=Sampling(repetition_penalty=1))


class SimulatedEngine:
    def __init__(self, scheduler: Scheduler, costs: "CostModel") -> None:
        self.scheduler = scheduler
        self.pipeline = SimulatedPipeline(costs)

    @property
    def next_result_time(self) -> float:
        return self.pipeline.results[0].time if self.pipeline.results else math.inf

    def uncached_tokens(self, request: Request) -> int:
        """The tokens of its prompt that no DP rank has."""
        sequence = Sequence(request, SequenceGroup(priority=0, turn=0), arrival=0)
        return len(request.prompt) - max(dp_rank.cached_tokens(sequence) for dp_rank in self.scheduler.dp_ranks)

    def send_steps(self, now: float) -> None:
        for step in self.scheduler.schedule_all():
            self.pipeline.send(step, now)
        if cache_operations := self.scheduler.cache_operations():
            for pull in cache_operations.pulls:
                self.pipeline.pull(pull, now)

    def process_next_result(self) -> Outputs:
        result = self.pipeline.results.pop(0).result
        for pulled in result.pulled:
            self.scheduler.end_pull(pulled)
        messages = self.scheduler.process(result).messages() if result.dp_ranks else {}
        return messages[None].outputs if messages else Outputs()


class Simulation:
    """Plays the users and the API server."""

    def __init__(self, users: list[User], engine: SimulatedEngine, prefill: SimulatedEngine | None) -> None:
        self._users = users
        self._engine = engine
        self._prefill = prefill
        self._now = 0.0
        self._arrivals = sorted(Arrival(user.start, index, turn=0) for index, user in enumerate(users))  # a heap
        self._open: dict[int, OpenRequest] = {}  # by id
        self._ids = itertools.count()
        self._ttfts: list[float] = []
        self._token_gaps: list[float] = []
        self._departures: list[float] = []
        self._prompt_tokens = 0
        self._cached_tokens = 0

    def run(self) -> None:
        engines = [self._engine, self._prefill] if self._prefill else [self._engine]
        while self._arrivals or any(engine.pipeline.results for engine in engines):
            earliest = min(engines, key=lambda engine: engine.next_result_time)
            if self._arrivals and self._arrivals[0].time <= earliest.next_result_time:
                self._submit(heapq.heappop(self._arrivals))
            else:
                self._now = earliest.next_result_time
                for request_id, _, token, details in output_rows(earliest.process_next_result()):
                    self._take_token(self._open[request_id], token, details)
            for engine in engines:
                engine.send_steps(self._now)
        if self._open:
            raise RuntimeError(f"The scheduler stopped with {len(self._open)} requests unfinished.")

    def figures(self) -> Figures:
        pipeline = self._engine.pipeline
        idle = pipeline.idle(0, self._now)
        last_start = max(user.start for user in self._users)
        median_departure = self._departures[len(self._departures) // 2]
        load_start, load_end = sorted([last_start, median_departure])
        return Figures(
            seconds=self._now,
            output_tokens_per_second=(len(self._ttfts) + len(self._token_gaps)) / self._now,
            first_token_p99_ms=1000 * float(np.percentile(self._ttfts, 99)),
            per_token_p99_ms=1000 * float(np.percentile(self._token_gaps or [0], 99)),
            padding=1 - pipeline.tokens / pipeline.padded_tokens,
            cache_hits=self._cached_tokens / self._prompt_tokens,
            idle=fmean(idle),
            idle_by_stage=idle,
            idle_under_load=fmean(pipeline.idle(load_start, load_end)),
            preemptions=self._engine.scheduler.preemptions,
        )

    def _submit(self, arrival: Arrival) -> None:
        self._now = arrival.time
        engine, capacity = self._engine, self._engine.scheduler.capacity
        request = _request(self._users[arrival.user].turns[arrival.turn], capacity.max_model_len)
        if self._prefill and needs_remote_prefill(engine.uncached_tokens(request), capacity):
            engine = self._prefill
            request.prefill_only = True
        request.id = next(self._ids)
        engine.scheduler.add(request)
        self._open[request.id] = OpenRequest(request, arrival, last_heard=self._now)
        self._prompt_tokens += len(request.prompt)

    def _take_token(self, state: OpenRequest, token: int, details: OutputDetails) -> None:
        if state.output_tokens:
            self._token_gaps.append(self._now - state.last_heard)
        else:
            self._ttfts.append(self._now - state.last_heard)
        state.last_heard = self._now
        state.output_tokens += 1
        if details is NO_DETAILS:
            return

        request = state.request
        if state.output_tokens == 1:
            self._cached_tokens += details.cached_tokens
        elif state.output_tokens == 2 and self._prefill and request.HasField("lease"):
            self._prefill.scheduler.kv_sender.end_lease(request.lease.id)
        if details.finish == FinishReason.PREFILLED:
            request.prefill_only = False
            request.output.append(token)
            if details.HasField("lease"):
                request.lease.CopyFrom(details.lease)
            self._engine.scheduler.add(request)
        elif details.finish:
            del self._open[request.id]
            self._end_turn(state.arrival)

    def _end_turn(self, arrival: Arrival) -> None:
        if arrival.turn + 1 < len(self._users[arrival.user].turns):
            heapq.heappush(self._arrivals, Arrival(self._now + PAUSE_SECONDS, arrival.user, arrival.turn + 1))
        else:
            self._departures.append(self._now)


def simulate(
    scheduler: Scheduler, costs: "CostModel", users: list[User], prefill: "CostModel | None" = None
) -> Figures:
    prefill_engine = SimulatedEngine(Scheduler(prefill.capacity), prefill) if prefill else None
    simulation = Simulation(users, SimulatedEngine(scheduler, costs), prefill_engine)
    simulation.run()
    return simulation.figures()
