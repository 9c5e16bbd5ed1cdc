"""One host of one stage, as its engine sees it. The gRPC service wraps one, and `LLM` may hold some itself."""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

from podserve.config.settings import Settings
from podserve.protos.mailboxes import Inbox
from podserve.protos.worker_pb2 import Offer, Progress, Pulled, Ready, Step, StepResult, Trace
from podserve.worker.distributed.device import prepare_environment
from podserve.worker.distributed.rank import WorkerRank

if TYPE_CHECKING:
    from podserve.worker.startup import Started


class Worker:
    """One thread dispatches steps while another waits for their results, so the devices always have work queued."""

    started: "Started"

    def __init__(self, settings: Settings, worker_rank: WorkerRank) -> None:
        self._settings, self._worker_rank = settings, worker_rank
        self._inbox = Inbox(worker_rank.address, worker_rank.token) if worker_rank.stage else None
        self._dispatcher = ThreadPoolExecutor(1, "podserve-dispatch")
        self._collector = ThreadPoolExecutor(1, "podserve-collect")
        self._results: asyncio.Queue[Future[StepResult] | Pulled] = asyncio.Queue()
        self._exchanging: Future[Sequence[Offer]] = Future()
        self._compiles_told = 0
        self._closed = False

    async def start(
        self, report: Callable[[Progress], None], exchange: Callable[[Offer], Coroutine[Any, Any, Sequence[Offer]]]
    ) -> Ready:
        loop = self._loop = asyncio.get_running_loop()

        def check_open() -> None:
            if self._closed:
                raise InterruptedError("The worker was closed while starting.")

        def report_from_thread(progress: Progress) -> None:
            check_open()
            loop.call_soon_threadsafe(report, progress)

        def exchange_from_thread(offer: Offer) -> Sequence[Offer]:
            self._exchanging = asyncio.run_coroutine_threadsafe(exchange(offer), loop)
            check_open()
            return self._exchanging.result()

        def start() -> Ready:
            prepare_environment(self._settings)
            from podserve.worker import startup  # These import JAX.
            from podserve.worker.compilation import compiles  # These import JAX.

            self.started = startup.Startup(
                self._settings, self._worker_rank, report_from_thread, exchange_from_thread
            ).run(self._inbox, self._dispatcher)
            before = compiles.in_this_thread()
            self._compiles_after_ready = lambda: compiles.in_this_thread() - before
            return self.started.ready

        return await loop.run_in_executor(self._dispatcher, start)

    def send(self, step: bytes) -> None:
        dispatched = self._dispatcher.submit(self._dispatch, step)
        self._collector.submit(lambda: dispatched.result()()).add_done_callback(self._tell)

    async def receive(self) -> StepResult:
        """The next result that has something to tell."""
        while True:
            if isinstance(news := await self._results.get(), Pulled):
                return StepResult(pulled=[news], compiles_after_ready=self._compiles_told)
            result = news.result()
            if result.dp_ranks or result.compiles_after_ready != self._compiles_told:
                self._compiles_told = result.compiles_after_ready
                return result

    async def trace(self, seconds: float) -> Trace:
        from podserve.worker.tracing import take_trace

        def between_steps(function: Callable[[], None]) -> None:
            self._dispatcher.submit(function).result()

        return await asyncio.to_thread(
            take_trace, seconds, f"stage{self._worker_rank.stage}-host{self._worker_rank.host}", between_steps
        )

    async def close(self) -> None:
        self._closed = True
        self._exchanging.cancel()
        if self._inbox:
            self._inbox.close()
        for threads in (self._dispatcher, self._collector):
            await asyncio.to_thread(threads.shutdown, cancel_futures=True)
        with contextlib.suppress(KeyError):
            await asyncio.to_thread(vars(self).pop("started").close)

    def _tell(self, news: Future[StepResult] | Pulled) -> None:
        """From any thread. Results queue as they end, so that steps and pulls do not wait for each other."""
        if not self._closed:
            self._loop.call_soon_threadsafe(self._results.put_nowait, news)

    def _dispatch(self, serialised: bytes) -> Callable[[], StepResult]:
        step, started = Step.FromString(serialised), self.started
        if started.lending and step.HasField("leases"):
            started.lending.leases = step.leases
        for move in step.moves:
            assert started.host_cache
            started.host_cache.apply(move)
        for pull in step.pulls:
            if started.pulling:
                started.pulling.begin(pull, self._tell)
            else:
                self._tell(Pulled(id=pull.id, error="Only the workers of a decode engine pull blocks."))
        finish = started.dispatch(step, started.relay) if step.dp_ranks else list
        compiles = self._compiles_after_ready()
        return lambda: StepResult(id=step.id, dp_ranks=finish(), compiles_after_ready=compiles)
