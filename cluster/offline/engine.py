"""The server's own frontend and engine in this process, with no Ray."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from concurrent.futures import Future
from typing import Any

import tenacity

from podserve.api.errors import RequestError
from podserve.api.frontend import Frontend
from podserve.api.generation import Generation
from podserve.api.http.json_writer import materialize
from podserve.api.http.schemas import Json, without_nulls
from podserve.api.http.streaming import RETRY_SECONDS, run_to_end
from podserve.api.memory_budget import MEMORY_FULL
from podserve.api.openai.serving import prepare_chat, prepare_completion
from podserve.cluster.offline.workers import local_workers
from podserve.common.checkpoint.checkpoint import Checkpoint
from podserve.config.errors import SetupError
from podserve.config.settings import Settings
from podserve.protos.channels import drain
from podserve.protos.engine_pb2 import EngineStatus
from podserve.scheduler.engine.core import Engine
from podserve.worker.preflight import check_servable


def _is_memory_full(error: BaseException) -> bool:
    """That is the fault of the other requests, so it passes."""
    return isinstance(error, RequestError) and error.code == MEMORY_FULL


class LocalEngine:
    """An engine and its frontend, on an event loop in a thread of their own."""

    def __init__(self, settings: Settings, watch: Callable[[EngineStatus], None] = lambda status: None) -> None:
        if settings.address or settings.tpu:
            raise SetupError("--address and --tpu place a server on a Ray cluster. Use `podserve serve`.")
        if settings.engines > 1 or settings.max_engines or settings.prefill_engines:
            raise SetupError("Several engines need Ray Serve. Use `podserve serve`.")
        checkpoint = Checkpoint(settings)
        check_servable(checkpoint)
        self.frontend = Frontend(checkpoint.pinned)
        self.link = self.frontend.dispatcher.fleet.add()
        self.executor = local_workers(checkpoint.pinned)
        # The queue's bound protects a server from its clients. Here, work waits for its turn instead.
        self._queue_slots = asyncio.Semaphore(settings.max_queued_requests)
        self._engine = Engine(checkpoint.pinned.model_copy(update={"max_queued_requests": 2**31}))
        self._stop = asyncio.Event()
        started: Future[EngineStatus] = Future()
        self._thread = threading.Thread(target=asyncio.run, args=[self._run(watch, started)], daemon=True)
        self._thread.start()
        try:
            status = started.result()
            if status.error:
                raise SetupError(status.error)
        except BaseException:
            self.close()
            raise

    def call[T](self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        if not self._thread.is_alive():
            coroutine.close()
            raise RuntimeError("This engine has been closed.")
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def within_budget[T](self, work: Callable[..., Awaitable[T]], *arguments: Any) -> T:
        """`work` gets an account of its own, before the arguments. What it returns is the caller's memory."""

        async def run() -> T:
            with self.frontend.budget.account() as account:
                return await work(account, *arguments)

        return self.call(run()).result()

    def submit(self, generation: Generation) -> Future[None]:
        """Cancelling the future cancels the work."""

        async def run() -> None:
            async with self._queue_slots:
                await generation.run()

        return self.call(run())

    def respond(self, body: Json, chat: bool, defaults: Mapping[str, Any]) -> Future[Json]:
        """What the server would reply to this body of a chat or a completion request."""

        @tenacity.retry(retry=tenacity.retry_if_exception(_is_memory_full), wait=tenacity.wait_fixed(RETRY_SECONDS))
        async def attempt() -> Json:
            prepare = prepare_chat if chat else prepare_completion
            with self.frontend.budget.account() as account:
                reply = await prepare(self.frontend, account, {**defaults, **without_nulls(body), "stream": False})
                await run_to_end(reply.generation, account)
                return materialize(reply.whole())

        async def run() -> Json:
            async with self._queue_slots:
                return await attempt()

        return self.call(run())

    def close(self) -> None:
        if self._thread.is_alive():
            self._loop.call_soon_threadsafe(self._stop.set)
            self._thread.join()

    async def _run(self, watch: Callable[[EngineStatus], None], started: Future[EngineStatus]) -> None:
        connection = self._engine.connect()

        async def deliver_to_engine() -> None:
            async for message in drain(self.link.outbox):
                self._engine.handle(connection, message)

        async def deliver_to_frontend() -> None:
            async for message in drain(connection.outbox):
                try:
                    self.frontend.dispatcher.receive(self.link, message)
                except Exception as error:  # Or else every request would wait for ever.
                    self.executor.fail(error)
                if message.HasField("status") and not started.done():
                    watch(message.status)
                    if message.status.state in ("ready", "failed"):
                        started.set_result(message.status)

        self._loop = asyncio.get_running_loop()
        self._deliveries = [asyncio.create_task(deliver_to_engine()), asyncio.create_task(deliver_to_frontend())]
        running = asyncio.create_task(self._engine.run(self.executor))
        await self._stop.wait()
        if not self._engine.failure:  # Then it is already closing its workers.
            running.cancel()
        await asyncio.wait([running])
        self._engine.disconnect(connection)
        self.frontend.grammars.close()
