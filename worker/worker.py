"""One host of one PP stage, as its engine sees it. The gRPC service wraps one, and `LLM` may hold some itself."""

import asyncio
import functools
import threading
from collections import deque
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

from podserve.config.settings import Settings
from podserve.protos.mailboxes import Inbox
from podserve.protos.worker_pb2 import Offer, Progress, Pulled, Ready, Step, StepMasks, StepResult, Trace
from podserve.worker.distributed.device import prepare_environment
from podserve.worker.distributed.rank import WorkerRank

if TYPE_CHECKING:
    from podserve.worker.startup import Started


class Worker:
    """One thread dispatches steps while another waits for their results, so the devices always have work queued."""

    started: "Started"

    def __init__(self, settings: Settings, worker_rank: WorkerRank) -> None:
        self._settings = settings
        self._worker_rank = worker_rank
        self._inbox = Inbox(worker_rank.address, worker_rank.token) if worker_rank.stage else None
        self._dispatcher = ThreadPoolExecutor(1, "podserve-dispatch")
        self._collector = ThreadPoolExecutor(1, "podserve-collect")
        self._results: asyncio.Queue[Future[StepResult] | Pulled] = asyncio.Queue()
        # As they came, until the dispatcher takes them:
        self._steps, self._masks = deque[bytes](), deque[bytes]()
        self._arrival = threading.Condition()
        self._exchanging: Future[Sequence[Offer]] = Future()
        self._reported: dict[str, Any] = {"compiles_after_ready": 0, "experts_read": 0}
        self._last_dispatched: Future | None = None
        self._experts_read = 0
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
            # Only now, since these import JAX, which reads the environment.
            from podserve.worker.compilation import compiles
            from podserve.worker.startup import Startup

            startup = Startup(self._settings, self._worker_rank, report_from_thread, exchange_from_thread)
            self.started = startup.run(self._inbox, self._dispatcher)
            self._has_experts = self.started.runner.state.experts_read is not None
            if self._has_experts:
                self.started.runner.count_experts_read()  # Those of the warm-up are left out.
            before = compiles.in_this_thread()
            self._compiles_after_ready = lambda: compiles.in_this_thread() - before
            return self.started.ready

        return await loop.run_in_executor(self._dispatcher, start)

    def send(self, step: bytes) -> None:
        with self._arrival:
            self._steps.append(step)
            self._arrival.notify()
            dispatched = self._last_dispatched = self._dispatcher.submit(self._dispatch)

        def count_experts() -> None:
            """On the dispatcher's thread, since the next step takes over the count's array."""
            if dispatched is self._last_dispatched:
                self._experts_read += self.started.runner.count_experts_read()

        def collect() -> StepResult:
            finish = dispatched.result()
            result = finish()
            # Only with no step behind it, which the copy from the devices would have to wait for. Nor may one slip in
            # before the count, since it could wait for masks that need this result.
            with self._arrival:
                is_counted = dispatched is self._last_dispatched and self._has_experts
                counted = self._dispatcher.submit(count_experts) if is_counted else None
            if counted:
                counted.result()
            result.experts_read = self._experts_read
            return result

        self._collector.submit(collect).add_done_callback(self._queue_result)

    def send_masks(self, masks: bytes) -> None:
        with self._arrival:
            self._masks.append(masks)
            self._arrival.notify()

    async def receive(self) -> StepResult:
        """The next result that has something to tell."""
        while True:
            ended = await self._results.get()
            if isinstance(ended, Pulled):
                return StepResult(pulled=[ended], **self._reported)
            result = ended.result()
            counts = {name: getattr(result, name) for name in self._reported}
            if result.dp_ranks or counts != self._reported:
                self._reported = counts
                return result

    async def trace(self, seconds: float) -> Trace:
        from podserve.worker.tracing import take_trace

        def between_steps(function: Callable[[], None]) -> None:
            self._dispatcher.submit(function).result()

        name = f"stage{self._worker_rank.stage}-host{self._worker_rank.host}"
        return await asyncio.to_thread(take_trace, seconds, name, between_steps)

    async def close(self) -> None:
        self._closed = True
        self._exchanging.cancel()
        with self._arrival:
            self._arrival.notify()
        if self._inbox:
            self._inbox.close()
        for threads in (self._dispatcher, self._collector):
            await asyncio.to_thread(threads.shutdown, cancel_futures=True)
        if hasattr(self, "started"):
            started = self.started
            del self.started  # so that the devices' memory is freed
            await asyncio.to_thread(started.close)

    def _queue_result(self, ended: Future[StepResult] | Pulled) -> None:
        """Safe in any thread. Results queue as they end, so that steps and pulls do not wait for each other."""
        if not self._closed:
            self._loop.call_soon_threadsafe(self._results.put_nowait, ended)

    def _wait_for_masks(self, step_id: int) -> StepMasks:
        """The next forward pass must be queued soon after they come, so its inputs are made ready meanwhile."""
        with self._arrival:
            self._arrival.wait_for(lambda: self._masks or self._steps or self._closed)
        if self._steps and not self._masks:
            self.started.runner.put_ahead(Step.FromString(self._steps[0]))
        with self._arrival:
            self._arrival.wait_for(lambda: self._masks or self._closed)
        if self._closed:
            raise InterruptedError("The worker was closed while a step waited for its masks.")
        masks = StepMasks.FromString(self._masks.popleft())
        if masks.id != step_id:
            raise RuntimeError(f"The masks of step {step_id} were due, but those of step {masks.id} came.")
        return masks

    def _dispatch(self) -> Callable[[], StepResult]:
        """Returns a function that waits for the step's result."""
        step, started = Step.FromString(self._steps.popleft()), self.started
        if started.kv_sender and step.HasField("leases"):
            started.kv_sender.leases = step.leases
        started.runner.settle(step)
        for move in step.moves:
            assert started.host_cache
            started.host_cache.apply(move)
        for pull in step.pulls:
            if started.kv_receiver:
                started.kv_receiver.begin(pull, self._queue_result)
            else:
                self._queue_result(Pulled(id=pull.id, error="Only the workers of a decode engine pull blocks."))
        wait_for_masks = functools.partial(self._wait_for_masks, step.id)
        finish = started.runner.dispatch(step, started.relay, wait_for_masks) if step.dp_ranks else None
        compiles = self._compiles_after_ready()
        return lambda: StepResult(id=step.id, dp_ranks=finish() if finish else [], compiles_after_ready=compiles)
