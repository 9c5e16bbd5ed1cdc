"""The engine's real CPU time for a step, against workers in another process that reply at once."""

import asyncio
import itertools
import multiprocessing
import signal
import statistics
import time
from collections import deque
from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass
from multiprocessing.connection import Connection

import grpc

from podserve.bench.simulator.workers import fake_result
from podserve.config.pools import CacheKind
from podserve.config.settings import Settings
from podserve.protos.channels import Endpoint, listen, new_token
from podserve.protos.engine_pb2 import Request, Submission, ToEngine
from podserve.protos.worker_pb2 import Capacity, Offers, Ready, Sampling, StartEvent, Step, StepResult
from podserve.protos.worker_pb2_grpc import WorkerServicer, add_WorkerServicer_to_server
from podserve.scheduler.engine.core import Engine
from podserve.scheduler.engine.executor import WorkerGroup
from podserve.scheduler.engine.remote_worker import RemoteWorker
from podserve.scheduler.scheduler import Scheduler

STREAMS = 16
PROMPT_TOKENS = 512
OUTPUT_TOKENS = 200  # on average
ROUNDS, STEPS_PER_ROUND = 7, 50
STEPS = 200 + ROUNDS * STEPS_PER_ROUND  # The first ones admit everybody, and are not counted.
# Everything runs at once, and without PP every sequence is in every step, which is the most work for the engine.
CAPACITY = Capacity(
    dp_size=8,
    max_num_seqs=256,
    max_num_batched_tokens=2048,
    max_model_len=1024,
    block_size=64,
    blocks={CacheKind.FULL: 4096},
    token_buckets=[4, 16, 32, 64, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048],
)


@dataclass(frozen=True)
class HeadTime:
    running: int
    step_ms: float  # all the CPU time of the engine's process, gRPC's threads included
    scheduling_ms: float  # `schedule`, `process` and writing the outputs' message


class StandIn(WorkerServicer):
    def __init__(self, replies: bool) -> None:
        self._replies = replies
        self.server, self.endpoint = listen("127.0.0.1", new_token())
        add_WorkerServicer_to_server(self, self.server)

    async def Start(self, _: AsyncIterator[Offers], context: grpc.aio.ServicerContext) -> AsyncIterator[StartEvent]:
        await self.endpoint.authorize(context)
        yield StartEvent(ready=Ready(capacity=CAPACITY))

    async def Run(self, steps: AsyncIterator[Step], context: grpc.aio.ServicerContext) -> AsyncIterator[StepResult]:
        await self.endpoint.authorize(context)
        async for step in steps:
            if self._replies:
                yield fake_result(step)


def _serve(parent: Connection) -> None:
    async def serve() -> None:
        workers = [StandIn(replies=index == STREAMS - 1) for index in range(STREAMS)]
        await asyncio.gather(*(worker.server.start() for worker in workers))
        parent.send([worker.endpoint for worker in workers])
        await asyncio.to_thread(parent.poll, None)  # until the parent closes its end, or dies
        await asyncio.gather(*(worker.server.stop(grace=1) for worker in workers))

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    asyncio.run(serve())


def _request(number: int) -> Request:
    """Outputs differ in length, so that sequences end and are replaced all the time."""
    length = 1 + number * 61 % (2 * OUTPUT_TOKENS)
    return Request(
        id=number, prompt=[number] * PROMPT_TOKENS, max_tokens=length, sampling=Sampling(repetition_penalty=1)
    )


def _median_ms(clock: list[float]) -> float:
    """A step's time in the median round, given the CPU clock after each step."""
    marks = clock[-1 - ROUNDS * STEPS_PER_ROUND :: STEPS_PER_ROUND]
    return 1000 * statistics.median(end - start for start, end in itertools.pairwise(marks)) / STEPS_PER_ROUND


def _time_scheduler(running: int) -> float:
    scheduler, requests = Scheduler(CAPACITY), map(_request, itertools.count())
    results: deque[StepResult] = deque()
    clock, vacancies = [0.0], running
    for _ in range(STEPS):
        for request in itertools.islice(requests, vacancies):
            scheduler.add(request)
        vacancies = 0
        start = time.process_time()
        if len(results) == scheduler.max_in_flight:
            outputs = scheduler.process(results.popleft())
            outputs.messages()
            vacancies = len(outputs.finished)
        step = scheduler.schedule()
        clock.append(clock[-1] + time.process_time() - start)
        assert step, "Sequences that finish are replaced, so there is always work."
        results.append(fake_result(step))
    return _median_ms(clock)


async def _time_engine(endpoints: list[Endpoint], running: int) -> float:
    engine, requests = Engine(Settings(model="stand-in")), map(_request, itertools.count())
    connection = engine.connect()
    clock: list[float] = []
    task = asyncio.create_task(engine.run(WorkerGroup([RemoteWorker(endpoint) for endpoint in endpoints])))
    try:
        while len(clock) < STEPS:
            message = await connection.outbox.get()
            message.SerializeToString()  # as it would be for the API server
            if engine.failure:
                raise RuntimeError(engine.status().error)
            if message.HasField("outputs"):
                clock.append(time.process_time())
            vacancies = running - len(connection.sequences)
            if engine.starts and vacancies:
                engine.handle(connection, ToEngine(submit=Submission(requests=itertools.islice(requests, vacancies))))
    finally:
        task.cancel()
        await asyncio.wait([task])
    return _median_ms(clock)


def measure_head(counts: Iterable[int]) -> list[HeadTime]:
    """The times for each count of running sequences."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs,), daemon=True)
    process.start()
    theirs.close()
    try:
        endpoints = ours.recv()
        with asyncio.Runner() as loop:  # gRPC may still deliver to a loop after its channels have closed.
            return [
                HeadTime(running, loop.run(_time_engine(endpoints, running)), _time_scheduler(running))
                for running in counts
            ]
    finally:
        ours.close()
        process.join()
