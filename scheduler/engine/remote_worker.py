"""A worker in another process, over gRPC."""

import asyncio
import contextlib
from collections.abc import Callable

import grpc

from podserve.config.errors import SetupError
from podserve.protos.channels import Endpoint, drain, split_address
from podserve.protos.worker_pb2 import Offers, Progress, Ready, StepResult, Trace, TraceRequest
from podserve.protos.worker_pb2_grpc import WorkerStub
from podserve.scheduler.engine.executor import Exchange, HostLostError

PROBE_SECONDS = 0.5


async def _has_exited(address: str) -> bool:
    """Whether the worker's host says that nobody listens there any more.

    gRPC gives one code for a process that crashed, which a request may have caused, and for one that is frozen or cut
    off, which none can have. Only the first refuses a new connection, or drops it unanswered as it exits.
    """
    try:
        async with asyncio.timeout(PROBE_SECONDS):
            reader, writer = await asyncio.open_connection(*split_address(address))
            with contextlib.closing(writer):
                return await reader.read(1) == b""
    except ConnectionError:
        return True
    except OSError:  # No answer in time, or no route.
        return False


class RemoteWorker:
    def __init__(self, endpoint: Endpoint) -> None:
        self._address = endpoint.address
        self._metadata = endpoint.metadata
        self._channel = endpoint.channel()
        self._steps: asyncio.Queue[bytes] = asyncio.Queue()
        self._masks: asyncio.Queue[bytes] = asyncio.Queue()
        self._guide_call: grpc.aio.StreamUnaryCall | None = None  # opened by the first masks, which few workers get

    async def start(self, report: Callable[[Progress], None], exchange: Exchange) -> Ready:
        call = WorkerStub(self._channel).Start(metadata=self._metadata)
        try:
            async for event in call:
                match event.WhichOneof("event"):
                    case "progress":
                        report(event.progress)
                    case "offer":
                        await call.write(Offers(offers=await exchange(event.offer)))
                    case "failure":
                        raise SetupError(event.failure)
                    case "fault":
                        raise ConnectionError(event.fault)
                    case "ready":
                        # Not through the stub, which would serialise each step again for each worker.
                        run: grpc.aio.StreamStreamMultiCallable[bytes, StepResult] = self._channel.stream_stream(
                            "/podserve.Worker/Run", response_deserializer=StepResult.FromString
                        )
                        self._results = run(drain(self._steps), metadata=self._metadata)
                        return event.ready
        except grpc.aio.AioRpcError as error:
            raise ConnectionError(f"The worker failed while starting: {error.details()}") from None
        except asyncio.InvalidStateError:  # The stream ended while it waited for its peers.
            pass
        raise ConnectionError("The worker stopped while starting.")

    def send(self, step: bytes) -> None:
        self._steps.put_nowait(step)

    def send_masks(self, masks: bytes) -> None:
        self._masks.put_nowait(masks)
        if not self._guide_call:  # It breaks only with its channel, and `receive` then says so.
            guide: grpc.aio.StreamUnaryMultiCallable[bytes, bytes] = self._channel.stream_unary(
                "/podserve.Worker/Guide"
            )
            self._guide_call = guide(drain(self._masks), metadata=self._metadata)

    async def receive(self) -> StepResult:
        try:
            result = await self._results.read()
        except grpc.aio.AioRpcError as error:
            message = f"The worker failed: {error.details()}"
            if error.code() == grpc.StatusCode.UNAVAILABLE and not await _has_exited(self._address):
                raise HostLostError(message) from None
            raise ConnectionError(message) from None
        if not isinstance(result, StepResult):
            raise ConnectionError("The worker stopped.")
        return result

    async def trace(self, seconds: float) -> Trace:
        return await WorkerStub(self._channel).Profile(TraceRequest(seconds=seconds), metadata=self._metadata)

    async def close(self) -> None:
        await self._channel.close()
