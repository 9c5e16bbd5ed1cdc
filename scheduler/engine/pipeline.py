"""All that the engine knows about workers."""

import asyncio
import functools
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, Protocol

from podserve.config.errors import SetupError
from podserve.protos.worker_pb2 import Offer, Progress, Pulled, Ready, Step, StepResult, Trace

PHASES = ("downloading", "loading", "compiling")


class HostLostError(ConnectionError):
    """A worker is gone or frozen, for a reason that no request can have caused."""


class Pipeline(Protocol):
    async def start(self, report: Callable[[Progress], None]) -> Ready:
        """Load and compile."""

    def send(self, step: Step) -> None:
        """Queue a step, without waiting."""

    async def receive(self) -> StepResult:
        """The result of the oldest step, or of pulls. Raises when the workers fail, even with no step in flight."""

    async def trace(self, seconds: float) -> list[Trace]:
        """Record what each worker does meanwhile."""

    async def close(self) -> None: ...


class Member(Protocol):
    """One worker, in this process or in another. `worker.proto` says what it sends."""

    async def start(
        self, report: Callable[[Progress], None], exchange: Callable[[Offer], Coroutine[Any, Any, Sequence[Offer]]]
    ) -> Ready: ...

    def send(self, step: bytes) -> None: ...

    async def receive(self) -> StepResult: ...

    async def trace(self, seconds: float) -> Trace: ...

    async def close(self) -> None: ...


class WorkerGroup:
    """Workers, by stage and then by host, as one pipeline. If one fails, all have."""

    def __init__(self, members: Sequence[Member], hosts_per_stage: int = 1) -> None:
        self.members, self._hosts_per_stage = members, hosts_per_stage
        self._results: asyncio.Queue[StepResult | Exception] = asyncio.Queue()
        self._compiles = [0] * len(members)
        self._pulled: dict[int, list[Pulled]] = {}
        self._tasks: list[asyncio.Task] = []

    async def start(self, report: Callable[[Progress], None]) -> Ready:
        barrier = asyncio.Barrier(len(self.members))
        offers, progress = [Offer()] * len(self.members), dict[int, Progress]()

        async def exchange(index: int, offer: Offer) -> list[Offer]:
            offers[index] = offer
            await barrier.wait()
            all_offers = list(offers)
            await barrier.wait()  # so that none makes its next offer before all have read these
            return all_offers

        def note(index: int, news: Progress) -> None:
            progress[index] = news
            report(_slowest(list(progress.values())))

        async def start(index: int, member: Member) -> Ready:
            try:
                return await member.start(functools.partial(note, index), functools.partial(exchange, index))
            except (SetupError, ConnectionError) as error:
                raise self._blame(index, error) from None

        self._tasks = [asyncio.create_task(start(*entry)) for entry in enumerate(self.members)]
        readies = await asyncio.gather(*self._tasks)
        self._tasks = [asyncio.create_task(self._listen(*entry)) for entry in enumerate(self.members)]
        return Ready(
            capacity=readies[0].capacity,
            workers=[info for ready in readies for info in ready.workers],
            senders=[lender for ready in readies for lender in ready.senders],
        )

    def send(self, step: Step) -> None:
        serialised = step.SerializeToString()
        for member in self.members[: self._hosts_per_stage]:
            member.send(serialised)
        if later := self.members[self._hosts_per_stage :]:
            if patches := [
                it.patch for rank in step.dp_ranks for it in rank.patches
            ]:  # Only the first stage encodes them.
                for patch in patches:
                    patch.ClearField("pixels")
                serialised = step.SerializeToString()
            for member in later:
                member.send(serialised)

    async def receive(self) -> StepResult:
        if isinstance(result := await self._results.get(), Exception):
            raise result
        result.compiles_after_ready = sum(self._compiles)
        return result

    def fail(self, error: Exception) -> None:
        self._results.put_nowait(error)

    async def trace(self, seconds: float) -> list[Trace]:
        return await asyncio.gather(*(member.trace(seconds) for member in self.members))

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*(member.close() for member in self.members))

    async def _listen(self, index: int, member: Member) -> None:
        try:
            while True:
                result = await member.receive()
                self._compiles[index] = result.compiles_after_ready
                ended = [whole for part in result.pulled if (whole := self._add_pulled(part))]
                if result.dp_ranks:
                    result.ClearField("pulled")
                    self._results.put_nowait(result)
                if ended:
                    self._results.put_nowait(StepResult(pulled=ended))
        except Exception as error:
            self.fail(self._blame(index, error) if isinstance(error, ConnectionError) else error)

    def _add_pulled(self, part: Pulled) -> Pulled | None:
        """The whole pull, once every worker has ended its part."""
        (parts := self._pulled.setdefault(part.id, [])).append(part)
        if len(parts) < len(self.members):
            return None
        del self._pulled[part.id]
        return Pulled(id=part.id, bytes=sum(it.bytes for it in parts), error=max(it.error for it in parts))

    def _blame(self, index: int, error: SetupError | ConnectionError) -> Exception:
        stage, host = divmod(index, self._hosts_per_stage)
        return type(error)(f"Stage {stage}, host {host}: {error}") if len(self.members) > 1 else error


def _slowest(progress: list[Progress]) -> Progress:
    """The earliest phase that any worker is in, and the sum of those that are in it."""
    phase = min((news.phase for news in progress), key=PHASES.index)
    there = [news for news in progress if news.phase == phase]
    return Progress(phase=phase, done=sum(news.done for news in there), total=sum(news.total for news in there))
