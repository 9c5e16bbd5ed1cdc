"""A worker's gRPC port."""

import asyncio
import gc
import logging
from collections.abc import AsyncIterator

import grpc

from ..config.errors import SetupError
from ..config.settings import Settings
from ..protos.channels import Endpoint, listen
from ..protos.worker_pb2 import StartEvent, StartRequest, Step
from ..protos.worker_pb2_grpc import WorkerServicer, add_WorkerServicer_to_server
from .local import LocalPipeline

log = logging.getLogger(__name__)


class WorkerService(WorkerServicer):
    endpoint: Endpoint

    def __init__(self, settings: Settings, host: str) -> None:
        self._pipeline = LocalPipeline(settings)
        self.server, self.endpoint = listen(host)
        add_WorkerServicer_to_server(self, self.server)

    async def Start(self, request: StartRequest, context: grpc.aio.ServicerContext) -> AsyncIterator[StartEvent]:
        await self.endpoint.authorize(context)
        events: asyncio.Queue[StartEvent] = asyncio.Queue()

        async def start() -> None:
            try:
                ready = await self._pipeline.start(lambda progress: events.put_nowait(StartEvent(progress=progress)))
                gc.freeze()  # A full collection of what is now loaded would stall steps.
                events.put_nowait(StartEvent(ready=ready))
            except SetupError as error:
                events.put_nowait(StartEvent(failure=str(error)))
            except Exception as error:
                log.exception("The worker could not start.")
                events.put_nowait(StartEvent(failure=f"The worker could not start: {error!r}"))

        starting = asyncio.create_task(start())
        while not (starting.done() and events.empty()):
            yield await events.get()

    async def Run(self, steps: AsyncIterator[Step], context: grpc.aio.ServicerContext) -> None:
        await self.endpoint.authorize(context)

        async def read() -> None:
            async for step in steps:
                self._pipeline.send(step)

        reader = asyncio.create_task(read())
        try:
            while True:
                await context.write(await self._pipeline.receive())
        finally:
            reader.cancel()
