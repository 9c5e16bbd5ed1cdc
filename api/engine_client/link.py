"""The Api's end of its one stream to an engine."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Iterable

import grpc

from podserve.api.errors import RequestError
from podserve.protos.channels import Endpoint, drain
from podserve.protos.engine_pb2 import (
    Cancellation,
    EngineStatus,
    FromEngine,
    Masks,
    Output,
    Receipt,
    Request,
    StatusQuery,
    ToEngine,
)
from podserve.protos.engine_pb2_grpc import EngineStub
from podserve.protos.worker_pb2 import TraceRequest

log = logging.getLogger(__name__)

STATUS_SECONDS = 2


def _without_pixels(request: Request) -> Request:
    if not request.patches:
        return request
    bare = Request(**{field.name: value for field, value in request.ListFields() if field.name != "patches"})
    for patch in request.patches:
        bare.patches.add(start=patch.start, digest=patch.digest)
    return bare


class EngineLink:
    def __init__(
        self, on_outputs: Callable[["EngineLink", Iterable[Output]], None], on_status: Callable[["EngineLink"], None]
    ) -> None:
        self.status = EngineStatus()  # as last heard
        self.interrupted: set[int] = set()  # the requests that were running, while a failure is being handled
        self.send: Callable[[ToEngine], None] = lambda message: None
        self.endpoint: Endpoint | None = None
        self._on_outputs, self._on_status = on_outputs, on_status
        self._receipts: deque[Callable[[Receipt], None]] = deque()
        self._masks: list[Masks.Mask] = []
        self._news, self._heard = asyncio.Event(), 0

    def deliver(self, message: FromEngine) -> None:
        self._heard += 1
        match message.WhichOneof("message"):
            case "outputs":
                self._on_outputs(self, message.outputs.outputs)
            case "receipt":
                self._receipts.popleft()(message.receipt)
            case "interrupted":
                self.interrupted = set(message.interrupted.ids)
            case "status":
                self.status = message.status
                self._news.set()
                self._on_status(self)
                self.interrupted = set()

    def submit(self, requests: list[Request], accepted: bool, on_receipt: Callable[[Receipt], None]) -> None:
        """Each patch goes once, in a message of its own: to serialise them all together would stall every stream."""
        patches = {patch.digest: patch for request in requests for patch in request.patches}
        for patch in patches.values():
            message = ToEngine()
            message.patch.CopyFrom(patch)  # A constructor would serialise it and parse it again.
            self.send(message)
        message = ToEngine()
        message.submit.accepted = accepted
        for request in requests:
            message.submit.requests.add().CopyFrom(_without_pixels(request))
        self._receipts.append(on_receipt)
        self.send(message)

    def cancel(self, ids: list[int]) -> None:
        self.send(ToEngine(cancel=Cancellation(ids=ids)))

    def send_mask(self, mask: Masks.Mask) -> None:
        """Those that are ready together go in one message."""

        def flush() -> None:
            self.send(ToEngine(masks=Masks(masks=self._masks)))
            self._masks.clear()

        if not self._masks:
            asyncio.get_running_loop().call_soon(flush)
        self._masks.append(mask)

    async def fresh_status(self) -> EngineStatus:
        self._news.clear()
        heard = self._heard
        self.send(ToEngine(status=StatusQuery()))
        try:
            await asyncio.wait_for(self._news.wait(), STATUS_SECONDS)
        except TimeoutError:
            if self._heard == heard:  # Otherwise it is this Api that is behind.
                return self._unreachable("It does not answer.")
        return self.status

    async def trace(self, seconds: float) -> dict[str, bytes]:
        assert self.endpoint
        try:
            async with self.endpoint.channel() as channel:
                traces = EngineStub(channel).Profile(TraceRequest(seconds=seconds), metadata=self.endpoint.metadata)
                return {name: data async for trace in traces for name, data in trace.files.items()}
        except grpc.aio.AioRpcError as error:
            status = 409 if error.code() == grpc.StatusCode.ABORTED else 500
            raise RequestError(" ".join(str(error.details()).split()), status=status) from None

    async def converse(self, endpoint: Endpoint) -> None:
        """Over gRPC, until the stream breaks. The link is then of no more use."""
        outbox: asyncio.Queue[ToEngine] = asyncio.Queue()
        self.endpoint, self.send = endpoint, outbox.put_nowait
        try:
            async with endpoint.channel() as channel:
                async for message in EngineStub(channel).Connect(drain(outbox), metadata=endpoint.metadata):
                    self.deliver(message)
        except grpc.aio.AioRpcError as error:
            log.warning("The stream to an engine broke: %s", error.details())
        except Exception:
            log.exception("The stream to an engine broke.")
        self.deliver(FromEngine(status=self._unreachable("The connection to it broke.")))
        while self._receipts:
            self.deliver(FromEngine(receipt=Receipt(verdict=Receipt.NOT_READY)))

    def _unreachable(self, error: str) -> EngineStatus:
        return EngineStatus(state="unreachable", role=self.status.role, pid=self.status.pid, error=error)
