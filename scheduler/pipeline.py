"""All that the engine knows about workers, and its form over gRPC."""

import asyncio
from collections.abc import Callable
from typing import Protocol

import grpc

from ..config.errors import SetupError
from ..protos.channels import Endpoint, drain
from ..protos.worker_pb2 import Progress, Ready, StartRequest, Step, StepResult
from ..protos.worker_pb2_grpc import WorkerStub


class Pipeline(Protocol):
    async def start(self, report: Callable[[Progress], None]) -> Ready:
        """Load and compile."""

    def send(self, step: Step) -> None:
        """Queue a step, without waiting."""

    async def receive(self) -> StepResult:
        """The result of the oldest step. Raises when the workers fail, even with no step in flight."""

    async def close(self) -> None: ...


class GrpcPipeline:
    def __init__(self, worker: Endpoint) -> None:
        self._worker = worker
        self._channel = worker.channel()
        self._steps: asyncio.Queue[Step] = asyncio.Queue()

    async def start(self, report: Callable[[Progress], None]) -> Ready:
        stub = WorkerStub(self._channel)
        try:
            async for event in stub.Start(StartRequest(), metadata=self._worker.metadata):
                if event.HasField("failure"):
                    raise SetupError(event.failure)
                if event.HasField("ready"):
                    self._results = stub.Run(drain(self._steps), metadata=self._worker.metadata)
                    return event.ready
                report(event.progress)
        except grpc.aio.AioRpcError as error:
            raise ConnectionError(f"The worker failed while starting: {error.details()}") from None
        raise ConnectionError("The worker stopped while starting.")

    def send(self, step: Step) -> None:
        self._steps.put_nowait(step)

    async def receive(self) -> StepResult:
        try:
            result = await self._results.read()
        except grpc.aio.AioRpcError as error:
            raise ConnectionError(f"The worker failed: {error.details()}") from None
        if not isinstance(result, StepResult):
            raise ConnectionError("The worker stopped.")
        return result

    async def close(self) -> None:
        await self._channel.close()
