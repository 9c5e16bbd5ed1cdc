"""Workers that compute nothing, and take the time that the cost model gives."""

import bisect
from collections import defaultdict
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from podserve.bench.simulator.traffic import OUTPUT_TOKEN
from podserve.protos.worker_pb2 import DPRankResult, Pull, Pulled, Step, StepResult

if TYPE_CHECKING:  # It imports JAX.
    from podserve.bench.simulator.costs import CostModel

# Measured, the first three over loopback and the last beside an H200.
MESSAGE_SECONDS = 0.175e-3  # one way
GRPC_BYTES_PER_SECOND = 0.6e9
SOCKET_BYTES_PER_SECOND = 2.7e9
DISPATCH_SECONDS_PER_LAYER = 0.08e-3


class TimedResult(NamedTuple):
    time: float  # at which it reaches the engine
    result: StepResult


def fake_result(step: Step) -> StepResult:
    results = [DPRankResult(tokens=[OUTPUT_TOKEN] * len(batch.sampled)) for batch in step.dp_ranks]
    return StepResult(id=step.id, dp_ranks=results)


class SimulatedPipeline:
    """A step passes through wires, hosts and chips. Each of them takes one step at a time, in order."""

    def __init__(self, costs: "CostModel") -> None:
        self.results: list[TimedResult] = []  # earliest first
        self._busy: list[list[tuple[float, float]]] = [[] for _ in costs.stages]  # by stage: start and end
        self.tokens = self.padded_tokens = 0
        self._costs = costs
        self._free_at: dict[tuple[str, int], float] = defaultdict(float)

    def send(self, step: Step, time: float) -> None:
        costs = self._costs
        wire, activations = costs.sending_seconds(step), costs.activation_seconds(step)
        for index, (stage, seconds) in enumerate(zip(costs.stages, costs.device_seconds(step), strict=True)):
            time = self._use(("wire", index), time, activations if index else wire) + MESSAGE_SECONDS
            time = self._use(("host", index), time, DISPATCH_SECONDS_PER_LAYER * len(stage.layers))
            time = self._use(("chips", index), time, seconds)
            self._busy[index].append((time - seconds, time))
        self._reply(time, fake_result(step))
        self.tokens += sum(len(batch.tokens) for batch in step.dp_ranks)
        self.padded_tokens += costs.bucket(step) * len(step.dp_ranks)

    def pull(self, pull: Pull, time: float) -> None:
        time = self._use(("pulls", pull.dp_rank), time + 2 * MESSAGE_SECONDS, self._costs.pulling_seconds(pull))
        self._reply(time, StepResult(pulled=[Pulled(id=pull.id)]))

    def idle(self, start: float, end: float) -> list[float]:
        """For each stage, the share of that time in which its chips ran no step."""
        busy = np.diff(np.clip(self._busy, start, end)).sum(axis=(1, 2))
        return (1 - busy / (end - start)).clip(min=0).tolist()

    def _reply(self, time: float, result: StepResult) -> None:
        arrival = time + result.ByteSize() / GRPC_BYTES_PER_SECOND + MESSAGE_SECONDS
        bisect.insort(self.results, TimedResult(arrival, result), key=lambda timed: timed.time)

    def _use(self, resource: tuple[str, int], time: float, seconds: float) -> float:
        """Occupy it for so long, from `time` or from when it is free. Returns when that ends."""
        self._free_at[resource] = max(time, self._free_at[resource]) + seconds
        return self._free_at[resource]
