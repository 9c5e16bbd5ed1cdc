"""The loop around the scheduler: requests in, steps to the pipeline, tokens out."""

import asyncio
import hashlib
import logging
import os
import time
from collections.abc import Callable, Iterable
from typing import Any, cast

from podserve.common.capacity import fits_queue
from podserve.common.checkpoint.fingerprint import Fingerprint
from podserve.config.errors import SetupError
from podserve.config.settings import Settings
from podserve.protos.engine_pb2 import (
    EngineStatus,
    FromEngine,
    Interrupted,
    Output,
    Outputs,
    Receipt,
    Submission,
    ToEngine,
)
from podserve.protos.worker_pb2 import Ready
from podserve.scheduler.batch import RankPlan
from podserve.scheduler.engine.pipeline import HostLostError, Pipeline
from podserve.scheduler.outputs import News
from podserve.scheduler.scheduler import Scheduler
from podserve.scheduler.sequence import Sequence, State

log = logging.getLogger(__name__)

LEASE_SECONDS = 120
STEP_SECONDS = 600  # A worker that answers pings may be slow, but a step that takes this long is stuck.
STEP_LOOKS = 60
DRAIN_POLL_SECONDS = 0.1
CRASHES_ALONE = "This request crashed its workers three times, the last time while it ran alone."


class Connection:
    """One Api replica, and the requests that came from it."""

    def __init__(self, send: Callable[[FromEngine], None]) -> None:
        self.send = send
        self.sequences: dict[int, Sequence] = {}
        self.leases: dict[int, tuple[int, asyncio.TimerHandle]] = {}  # by request, with their expiry
        self.pixels: dict[bytes, bytes] = {}  # by digest, for its next submission


def _restore_pixels(connection: Connection, submission: Submission) -> None:
    for request in submission.requests:
        for patch in request.patches:
            patch.pixels = connection.pixels[patch.digest]
    connection.pixels.clear()


def _digest(facts: str) -> str:
    return hashlib.sha256(facts.encode()).hexdigest()[:16]


def _model_digest(settings: Settings, files: Fingerprint) -> str:
    facts = settings.model_dump_json(include={"model", "revision", "quantization"})
    facts += repr([settings.load_format == "dummy" and (settings.seed or 0), settings.kv_cache_dtype == "auto"])
    return _digest(facts + files.model)


def _weights_digest(identity: EngineStatus, ready: Ready) -> str:
    """Of all that decides what a cache holds."""
    adapters, dtypes = sorted(identity.adapter_digests.items()), sorted({worker.dtype for worker in ready.workers})
    return _digest(repr([identity.model_digest, adapters, dtypes, ready.capacity.block_size]))


class Engine:
    def __init__(
        self, settings: Settings, role: str = "both", retries: Callable[[Exception], bool] | None = None
    ) -> None:
        """`retries` says whether the engine's owner will run it again after a failure."""
        self.settings, self._retries = settings, retries
        self._identity = EngineStatus(role=role, pid=os.getpid(), model=settings.model)
        self._scheduler: Scheduler | None = None  # set while the engine is ready or draining
        self._connections: set[Connection] = set()
        self._work = asyncio.Event()
        self.failure: Exception | None = None
        self.pipeline: Pipeline | None = None  # set with the scheduler
        self.files = Fingerprint()  # of the checkpoint's files, which may change under their name
        self.starts = 0  # that have ended with a ready engine
        self._announce("starting")

    async def run(self, pipeline: Pipeline) -> None:
        """Start the pipeline, and drive it until it fails or this task is cancelled."""
        try:
            self.failure = None
            self._identify_files()
            self._announce("starting")
            ready = await pipeline.start(lambda progress: self._announce("starting", progress=progress))
            # What moves between engines is a prefix hit. The Api keeps requests from sharing one, if it is told to.
            caching = self.settings.enable_prefix_caching or self._identity.role != "both"
            self._scheduler = Scheduler(ready.capacity, caching, self.settings.speculative_config)
            self.pipeline, self.starts = pipeline, self.starts + 1
            weights = _weights_digest(self._identity, ready)
            self._announce("ready", capacity=ready.capacity, workers=ready.workers, weights=weights)
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._send_steps(self._scheduler, pipeline))
                tasks.create_task(self._receive_results(self._scheduler, pipeline, ready))
                tasks.create_task(_watch_steps(self._scheduler))
        except Exception as error:
            self.fail(error.exceptions[0] if isinstance(error, ExceptionGroup) else error)
        finally:
            await pipeline.close()

    def wait_for_capacity(self, missing: str) -> None:
        """Say what the cluster lacks, until `run` is called."""
        self._identify_files()
        self._announce("waiting_for_capacity", error=missing)

    def fail(self, error: Exception) -> None:
        self.failure, expected = error, isinstance(error, SetupError | ConnectionError)
        if not expected:
            log.error("The engine failed.", exc_info=error)
        crashed = self._scheduler is not None and not isinstance(error, HostLostError)
        if crashed and self._scheduler and (culprit := self._scheduler.running_alone):
            verdict = Output(id=culprit.id, attempt=culprit.attempt, finish=Output.ERROR, error=CRASHES_ALONE)
            cast(Connection, culprit.owner).send(FromEngine(outputs=Outputs(outputs=[verdict])))
        self._tell_interrupted()
        self._identity.failures += 1
        will_retry = bool(self._retries and self._retries(error))
        self._stop("failed", error=str(error) if expected else repr(error), crashed=crashed, will_retry=will_retry)

    async def drain(self, seconds: float) -> None:
        """Take no new requests, and return when none is left, however long that takes.

        After `seconds`, each Api moves those with which a ready engine can go on. To let go of the others, in the hope
        that a successor will have their weights, could lose them.
        """
        scheduler, deadline = self._scheduler, time.monotonic() + seconds
        if scheduler:
            self._status.state, self._status.overdue = "draining", seconds <= 0
            self._tell_status()
        while scheduler and scheduler is self._scheduler:
            was_busy = self._is_busy()
            await asyncio.sleep(DRAIN_POLL_SECONDS)
            if not (was_busy or self._is_busy()):  # Twice, since a request may be on its way back here.
                break
            if scheduler is self._scheduler and not self._status.overdue and time.monotonic() >= deadline:
                self._status.overdue = True
                self._tell_status()
        self._stop("stopped")

    def connect(self, send: Callable[[FromEngine], None]) -> Connection:
        connection = Connection(send)
        self._connections.add(connection)
        send(FromEngine(status=self.status()))
        return connection

    def disconnect(self, connection: Connection) -> None:
        self._connections.discard(connection)
        self._cancel(connection, [*connection.sequences, *connection.leases])

    def handle(self, connection: Connection, message: ToEngine) -> None:
        match message.WhichOneof("message"):
            case "patch":
                connection.pixels[message.patch.digest] = message.patch.pixels
            case "submit":
                _restore_pixels(connection, message.submit)
                connection.send(FromEngine(receipt=self._submit(connection, message.submit)))
            case "cancel":
                self._cancel(connection, list(message.cancel.ids))
            case "masks":
                for mask in message.masks.masks:
                    sequence = connection.sequences.get(mask.id)
                    if sequence and mask.position == len(sequence.tokens) - sequence.prompt_length:
                        sequence.mask = mask.mask
                self._work.set()
            case "status":
                connection.send(FromEngine(status=self.status()))

    def status(self) -> EngineStatus:
        status = EngineStatus()
        for part in (self._identity, self._status):
            status.MergeFrom(part)
        if scheduler := self._scheduler:
            puller = scheduler.puller
            status.waiting, status.preemptions = len(scheduler.waiting) + len(puller.pulls), scheduler.preemptions
            status.prompt_tokens_computed = scheduler.prompt_tokens_computed
            status.kv_bytes_received, status.failed_pulls = puller.bytes_received, puller.failures
            status.host_cache_hits = sum(rank.host_cache_hits for rank in scheduler.ranks)
            if speculator := scheduler.speculator:
                status.draft_tokens, status.accepted_draft_tokens = speculator.drafted, speculator.accepted
            status.ranks.extend(rank.status() for rank in scheduler.ranks)
        return status

    def _identify_files(self) -> None:
        self._identity.model_digest = _model_digest(self.settings, self.files)
        self._identity.adapter_digests.clear()
        self._identity.adapter_digests.update({name: _digest(files) for name, files in self.files.adapters.items()})

    def _is_busy(self) -> bool:
        """A lease only spares another engine some work, so it does not hold up one that is overdue."""
        if any(connection.sequences for connection in self._connections):
            return True
        return not self._status.overdue and any(connection.leases for connection in self._connections)

    def _tell_interrupted(self) -> None:
        running = {
            connection: [
                sequence.id for sequence in connection.sequences.values() if sequence.state is not State.WAITING
            ]
            for connection in self._connections
        }
        if not any(running.values()):  # Then one that waits may be the cause, and must not come back for ever.
            running = {connection: list(connection.sequences) for connection in self._connections}
        for connection, ids in running.items():
            if ids:
                connection.send(FromEngine(interrupted=Interrupted(ids=ids)))

    def _announce(self, state: str, **fields: Any) -> None:
        self._status = EngineStatus(state=state, **fields)
        self._tell_status()

    def _tell_status(self) -> None:
        for connection in self._connections:
            connection.send(FromEngine(status=self.status()))

    def _stop(self, state: str, **fields: Any) -> None:
        for connection in self._connections:
            self._cancel(connection, list(connection.leases))
            connection.sequences.clear()
        self._scheduler = self.pipeline = None
        self._announce(state, **fields)

    def _submit(self, connection: Connection, submission: Submission) -> Receipt:
        scheduler = self._scheduler
        if not scheduler or (self._status.state == "draining" and not submission.accepted):
            return Receipt(verdict=Receipt.NOT_READY)
        for request in submission.requests:
            if reason := scheduler.validation_error(request):
                return Receipt(verdict=Receipt.INVALID, reason=reason)
        waiting, limit = scheduler.waiting, self.settings.max_queued_requests
        if not (submission.accepted or fits_queue(len(submission.requests), len(waiting), len(waiting.groups), limit)):
            return Receipt(verdict=Receipt.QUEUE_FULL)
        self._cancel(connection, [request.id for request in submission.requests])  # An earlier attempt may come late.
        for request in submission.requests:
            sequence = connection.sequences[request.id] = scheduler.add(request, connection)
            sequence.queued_at = time.monotonic()
        self._work.set()
        return Receipt(verdict=Receipt.QUEUED)

    def _cancel(self, connection: Connection, ids: list[int]) -> None:
        for request_id in ids:
            if (sequence := connection.sequences.pop(request_id, None)) and self._scheduler:
                self._scheduler.cancel(sequence)
            if (lent := connection.leases.pop(request_id, None)) and self._scheduler:
                lease, expiry = lent
                expiry.cancel()
                self._scheduler.lessor.end(lease)
        self._work.set()

    async def _send_steps(self, scheduler: Scheduler, pipeline: Pipeline) -> None:
        while await self._work.wait():
            self._work.clear()
            for step in scheduler.steps():
                pipeline.send(step)
                self._count(scheduler.in_flight[-1][1], scheduler.capacity.token_buckets)
            if chores := scheduler.chores():
                pipeline.send(chores)

    def _count(self, plans: list[RankPlan], buckets: Iterable[int]) -> None:
        for sequence in (sequence for plan in plans for sequence in plan.newcomers):
            sequence.admitted_at = time.monotonic()
        tokens = [len(plan.tokens) for plan in plans]
        bucket = next((size for size in buckets if size >= max(tokens)), max(tokens))
        self._status.steps += 1
        self._status.step_tokens += sum(tokens)
        self._status.padding_tokens += bucket * len(tokens) - sum(tokens)

    async def _receive_results(self, scheduler: Scheduler, pipeline: Pipeline, ready: Ready) -> None:
        while (result := await pipeline.receive()) and scheduler is self._scheduler:
            self._status.compiles_after_ready = result.compiles_after_ready
            self._work.set()
            for pulled in result.pulled:
                if pulled.error:
                    log.warning("A prompt's cache did not come, so this engine computes it: %s", pulled.error)
                scheduler.end_pull(pulled)
            if result.dp_ranks:
                self._deliver(scheduler.complete(result), ready)

    def _deliver(self, news: News, ready: Ready) -> None:
        for sequence, output in news.ended:
            connection = cast(Connection, sequence.owner)
            del connection.sequences[output.id]
            if output.HasField("lease"):
                output.lease.senders.extend(ready.senders)
                expiry = asyncio.get_running_loop().call_later(LEASE_SECONDS, self._cancel, connection, [output.id])
                connection.leases[output.id] = output.lease.id, expiry
        for owner, message in news.messages.items():
            cast(Connection, owner).send(message)


async def _watch_steps(scheduler: Scheduler) -> None:
    watched, looks = None, 0
    while looks < STEP_LOOKS:
        await asyncio.sleep(STEP_SECONDS / STEP_LOOKS)
        oldest = scheduler.in_flight[0][0] if scheduler.in_flight else None
        watched, looks = oldest, looks + 1 if oldest is not None and oldest == watched else 0
    raise ConnectionError(f"A step has not ended in {STEP_SECONDS} s.")
