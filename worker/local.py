"""A worker in this process, in the form of a pipeline. The gRPC service wraps one too."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING

from ..config.settings import Settings
from ..protos.worker_pb2 import Progress, Ready, Step, StepResult
from .device import start_jax

if TYPE_CHECKING:
    from .runner import Runner


class LocalPipeline:
    """One thread dispatches steps while another waits for results, so the device always has work queued."""

    runner: "Runner"

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._dispatcher = ThreadPoolExecutor(1, "podserve-dispatch")
        self._collector = ThreadPoolExecutor(1, "podserve-collect")
        self._results: asyncio.Queue[Future[StepResult]] = asyncio.Queue()
        self._closed = False

    async def start(self, report: Callable[[Progress], None]) -> Ready:
        loop = asyncio.get_running_loop()

        def relay(progress: Progress) -> None:
            if self._closed:
                raise InterruptedError("The worker was closed while starting.")
            loop.call_soon_threadsafe(report, progress)

        return await loop.run_in_executor(self._dispatcher, self._start, relay)

    def send(self, step: Step) -> None:
        dispatched = self._dispatcher.submit(self._dispatch, step)
        self._results.put_nowait(self._collector.submit(lambda: dispatched.result()()))

    async def receive(self) -> StepResult:
        return await asyncio.wrap_future(await self._results.get())

    async def close(self) -> None:
        self._closed = True
        for threads in (self._dispatcher, self._collector):
            threads.shutdown(cancel_futures=True)
        vars(self).pop("runner", None)

    def _start(self, report: Callable[[Progress], None]) -> Ready:
        device = start_jax(self._settings)
        from .startup import compiles, start_runner  # These import JAX, whose environment is now set.

        self._compiles = compiles
        self.runner, ready = start_runner(self._settings, device, report)
        return ready

    def _dispatch(self, step: Step) -> Callable[[], StepResult]:
        (rank,) = step.ranks
        result, compiles = self.runner.dispatch(rank), self._compiles.count
        return lambda: StepResult(id=step.id, ranks=[result()], compiles_after_ready=compiles)
