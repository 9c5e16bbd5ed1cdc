"""The engine: requests in, steps to the workers, tokens out. `Engine._run_steps` is its loop."""

import asyncio
import hashlib
import logging
import os
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, cast

from podserve.common.capacity import fits_queue
from podserve.common.checkpoint.fingerprint import Fingerprint
from podserve.common.grammar.processes import GrammarProcesses
from podserve.config.errors import SetupError
from podserve.config.settings import Settings
from podserve.protos.engine_pb2 import (
    EngineStatus,
    FinishReason,
    FromEngine,
    GrammarTokenizer,
    Interrupted,
    OutputDetails,
    Outputs,
    Receipt,
    Submission,
    ToEngine,
)
from podserve.protos.worker_pb2 import Ready, StepResult
from podserve.scheduler.engine import digests
from podserve.scheduler.engine.connection import Connection, HeldLease
from podserve.scheduler.engine.executor import Executor, HostLostError
from podserve.scheduler.engine.matchers import Matchers
from podserve.scheduler.outputs import StepOutputs
from podserve.scheduler.scheduler import Scheduler
from podserve.scheduler.sequence import Sequence, Status

log = logging.getLogger(__name__)

LEASE_SECONDS = 120
STEP_SECONDS = 600  # A worker that answers pings may be slow, but a step that takes this long is stuck.
STEP_CHECKS = 60  # Time is counted in checks, so that a pause of this process does not count against a step.
SHORT_STEP_SECONDS = 0.005  # A few more of these in flight add little to a new request's wait.
DRAIN_POLL_SECONDS = 0.1
CRASHES_ALONE = "This request crashed its workers three times, the last time while it ran alone."


class Engine:
    def __init__(
        self, settings: Settings, role: str = "both", will_retry: Callable[[Exception], bool] | None = None
    ) -> None:
        """`will_retry` says whether the engine's owner will run it again after a failure."""
        self.settings = settings
        self.files = Fingerprint()  # of the checkpoint's files, which may change under their name
        self.starts = 0  # that have ended with a ready engine
        self.failure: Exception | None = None
        self.executor: Executor | None = None  # set while the engine is ready or draining
        self._scheduler: Scheduler | None = None  # likewise
        self._matchers: Matchers  # of the last scheduler
        self._grammar_processes: dict[bytes, GrammarProcesses] = {}  # by the digest of a connection's tokenizer
        self._step_began = 0.0  # of the oldest in flight
        self._will_retry = will_retry
        self._connections: set[Connection] = set()
        self._has_work = asyncio.Event()
        self._last_results = deque[tuple[float, int]](maxlen=3)  # when each came, and its `num_steps`
        self._identity = EngineStatus(role=role, pid=os.getpid(), model=settings.model)  # what outlasts a restart
        self._status = EngineStatus(state="starting")  # the rest

    async def run(self, executor: Executor) -> None:
        """Start the workers, and drive them until they fail or this task is cancelled."""
        try:
            self.failure = None
            self._identify_files()
            self._set_state("starting")
            ready = await executor.start(lambda progress: self._set_state("starting", progress=progress))
            # What moves between engines is a prefix hit. If told to, the API server keeps requests from sharing one.
            prefix_caching = self.settings.enable_prefix_caching or self._identity.role != "both"
            scheduler = Scheduler(ready.capacity, prefix_caching, self.settings.speculative_config)
            self._scheduler, self.executor = scheduler, executor
            self._matchers = Matchers(scheduler, self._has_work.set, self._fail_grammar)
            self.starts += 1
            weights = digests.weights_digest(self._identity, ready)
            self._set_state("ready", capacity=ready.capacity, workers=ready.workers, weights=weights)
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(_watch_for_stuck_step(scheduler))
                tasks.create_task(self._matchers.watch())
                await self._run_steps(scheduler, executor, ready, tasks)
        except ExceptionGroup as errors:
            self.fail(errors.exceptions[0])
        except Exception as error:
            self.fail(error)
        finally:
            if self._scheduler:  # It was cancelled.
                self._matchers.close()
            await executor.close()

    async def _run_steps(
        self, scheduler: Scheduler, executor: Executor, ready: Ready, tasks: asyncio.TaskGroup
    ) -> None:
        next_result = tasks.create_task(self._receive_result(executor))
        while True:
            # Receive: `handle` has given requests to the scheduler, or a result or masks have come.
            await self._has_work.wait()
            self._has_work.clear()
            if scheduler is not self._scheduler:  # It has drained.
                return

            # Process.
            if next_result.done():
                self._process(scheduler, next_result.result(), ready)
                next_result = tasks.create_task(self._receive_result(executor))
            self._exchange_masks(scheduler, executor)

            # Schedule and forward. Nothing waits for a step here, so the workers have the next before they end one.
            for step in scheduler.schedule_all():
                executor.send(step)
                self._record_step(scheduler)
            if cache_operations := scheduler.cache_operations():
                executor.send(cache_operations)
            self._exchange_masks(scheduler, executor)

    def connect(self) -> Connection:
        """The caller gives an API server's messages to `handle`, and delivers those in the connection's outbox."""
        connection = Connection()
        self._connections.add(connection)
        connection.send(FromEngine(status=self.status()))
        return connection

    def disconnect(self, connection: Connection) -> None:
        self._connections.discard(connection)
        self._cancel(connection, [*connection.sequences, *connection.leases])
        self._close_unused_grammar_processes()

    def handle(self, connection: Connection, message: ToEngine) -> None:
        match message.WhichOneof("message"):
            case "patch":
                connection.keep_pixels(message.patch)
            case "submit":
                connection.restore_pixels(message.submit)
                connection.send(FromEngine(receipt=self._submit(connection, message.submit)))
            case "cancel":
                self._cancel(connection, message.cancel.ids)
            case "tokenizer":
                connection.grammar_processes = self._processes_for(message.tokenizer)
            case "grammar":
                connection.grammars[message.grammar.slot] = message.grammar.lark
            case "status":
                connection.send(FromEngine(status=self.status()))

    def status(self) -> EngineStatus:
        status = EngineStatus()
        status.MergeFrom(self._identity)
        status.MergeFrom(self._status)
        if self._scheduler:
            _add_scheduler_figures(status, self._scheduler)
        return status

    def wait_for_capacity(self, missing: str) -> None:
        """Say what the cluster lacks, until `run` is called."""
        self._identify_files()
        self._set_state("waiting_for_capacity", error=missing)

    def fail(self, error: Exception) -> None:
        self.failure = error
        is_expected = isinstance(error, SetupError | ConnectionError)
        if not is_expected:
            log.error("The engine failed.", exc_info=error)
        crashed = False
        if self._scheduler and not isinstance(error, HostLostError):
            crashed = True
            if culprit := self._scheduler.suspect_in_flight:
                _send_error(culprit, CRASHES_ALONE)
        self._send_interrupted()
        self._identity.failures += 1
        will_retry = self._will_retry(error) if self._will_retry else False
        self._stop("failed", error=str(error) if is_expected else repr(error), crashed=crashed, will_retry=will_retry)

    async def drain(self, seconds: float) -> None:
        """Take no new requests, and return when none is left, however long that takes.

        After `seconds`, each API server moves those with which a ready engine can go on. To let go of the others, in
        the hope that a successor will have their weights, could lose them.
        """
        scheduler, deadline = self._scheduler, time.monotonic() + seconds
        if scheduler:
            self._status.state = "draining"
            self._status.overdue = seconds <= 0
            self._send_status()
        while scheduler and scheduler is self._scheduler:
            was_busy = self._is_busy()
            await asyncio.sleep(DRAIN_POLL_SECONDS)
            if not (was_busy or self._is_busy()):  # Twice, since a request may be on its way back here.
                break
            if scheduler is self._scheduler and not self._status.overdue and time.monotonic() >= deadline:
                self._status.overdue = True
                self._send_status()
        self._stop("stopped")

    def _submit(self, connection: Connection, submission: Submission) -> Receipt:
        scheduler, requests = self._scheduler, submission.requests
        if not scheduler or (self._status.state == "draining" and not submission.accepted):
            return Receipt(verdict=Receipt.NOT_READY)
        for request in requests:
            if reason := scheduler.validation_error(request):
                return Receipt(verdict=Receipt.INVALID, reason=reason)
            if request.guided and not (connection.grammar_processes and request.grammar_slot in connection.grammars):
                return Receipt(verdict=Receipt.INVALID, reason="The engine was not sent its grammar and tokenizer.")
        waiting = scheduler.waiting
        fits = fits_queue(len(requests), len(waiting), len(waiting.groups), self.settings.max_queued_requests)
        if not fits and not submission.accepted:
            return Receipt(verdict=Receipt.QUEUE_FULL)

        self._cancel(connection, [request.id for request in requests])  # An earlier attempt may have come late.
        sequences = [scheduler.add(request, connection) for request in requests]
        for request, sequence in zip(requests, sequences, strict=True):
            sequence.admission.queued_at = time.monotonic()
            connection.sequences[request.id] = sequence
            if request.guided and connection.grammar_processes:
                self._matchers.add(sequence, connection.grammar_processes, connection.grammars[request.grammar_slot])
        self._has_work.set()
        return Receipt(verdict=Receipt.QUEUED)

    def _cancel(self, connection: Connection, request_ids: Iterable[int]) -> None:
        """End the sequences and the leases of these requests, where there are any."""
        if not self._scheduler:
            return
        for request_id in request_ids:
            if sequence := connection.sequences.pop(request_id, None):
                self._scheduler.cancel(sequence)
                self._matchers.remove(sequence)
            if lease := connection.leases.pop(request_id, None):
                lease.expiry.cancel()
                self._scheduler.kv_sender.end_lease(lease.id)
        self._has_work.set()

    def _processes_for(self, tokenizer: GrammarTokenizer) -> GrammarProcesses:
        """API servers share them, unless a redeploy has changed the tokenizer."""
        digest = hashlib.sha256(tokenizer.SerializeToString()).digest()
        if digest not in self._grammar_processes:
            self._grammar_processes[digest] = GrammarProcesses(tokenizer)
        return self._grammar_processes[digest]

    def _close_unused_grammar_processes(self) -> None:
        used = {connection.grammar_processes for connection in self._connections}
        for digest, processes in list(self._grammar_processes.items()):
            if processes not in used:
                if self._scheduler:
                    self._matchers.close_idle()
                del self._grammar_processes[digest]
                processes.close()

    def _exchange_masks(self, scheduler: Scheduler, executor: Executor) -> None:
        self._matchers.ask()
        for masks in scheduler.guidance.ready_masks():
            executor.send_masks(masks)

    def _fail_grammar(self, sequence: Sequence, error: str) -> None:
        _send_error(sequence, error, grammar_failed=True)
        self._cancel(cast(Connection, sequence.client), [sequence.params.id])

    async def _receive_result(self, executor: Executor) -> StepResult:
        result = await executor.receive()
        self._has_work.set()
        return result

    def _process(self, scheduler: Scheduler, result: StepResult, ready: Ready) -> None:
        self._status.compiles_after_ready = result.compiles_after_ready
        self._status.experts_read = result.experts_read
        for pulled in result.pulled:
            if pulled.error:
                log.warning("A prompt's KV cache did not come, so this engine computes it: %s", pulled.error)
            scheduler.end_pull(pulled)
        if result.dp_ranks:
            now, num_steps = time.monotonic(), scheduler.in_flight[0].num_steps
            outputs = scheduler.process(result, now=now)
            self._matchers.ask()  # before all else, since the next step's sampler waits for these
            self._send_outputs(outputs, ready)
            self._matchers.time_step((now - self._step_began) / num_steps)
            self._step_began = now
            self._last_results.append((now, num_steps))
            scheduler.steps_are_short = self._steps_are_short(scheduler)

    def _steps_are_short(self, scheduler: Scheduler) -> bool:
        """By the last two intervals between results, since one may be short only because its first result was late."""
        if not scheduler.in_flight:
            self._last_results.clear()
        if len(self._last_results) < 3:
            return False
        times, num_steps = zip(*self._last_results, strict=True)
        return times[-1] - times[0] < sum(num_steps[1:]) * SHORT_STEP_SECONDS

    def _send_outputs(self, outputs: StepOutputs, ready: Ready) -> None:
        for sequence, details in outputs.finished:
            connection, request_id = cast(Connection, sequence.client), sequence.params.id
            del connection.sequences[request_id]
            self._matchers.remove(sequence)
            if details.HasField("lease"):
                details.lease.senders.extend(ready.senders)
                expiry = asyncio.get_running_loop().call_later(LEASE_SECONDS, self._cancel, connection, [request_id])
                connection.leases[request_id] = HeldLease(details.lease.id, expiry)
        for client, message in outputs.messages().items():
            cast(Connection, client).send(message)

    def _record_step(self, scheduler: Scheduler) -> None:
        """Count the one that has just been scheduled."""
        batches, num_steps = scheduler.in_flight[-1].batches, scheduler.in_flight[-1].num_steps
        if len(scheduler.in_flight) == 1:
            self._step_began = time.monotonic()
        for batch in batches:
            for sequence in batch.first_admitted:
                sequence.admission.admitted_at = time.monotonic()
        sizes = [batch.num_tokens for batch in batches]
        largest = max(sizes)
        bucket = next((bucket for bucket in scheduler.capacity.token_buckets if bucket >= largest), largest)
        self._status.steps += num_steps
        self._status.step_tokens += num_steps * sum(sizes)
        self._status.padding_tokens += num_steps * (bucket * len(sizes) - sum(sizes))

    def _identify_files(self) -> None:
        self._identity.model_digest = digests.model_digest(self.settings, self.files)
        self._identity.adapter_digests.clear()
        self._identity.adapter_digests.update(digests.adapter_digests(self.files))

    def _is_busy(self) -> bool:
        """A lease only spares another engine some work, so it does not hold up one that is overdue."""
        if any(connection.sequences for connection in self._connections):
            return True
        return not self._status.overdue and any(connection.leases for connection in self._connections)

    def _send_interrupted(self) -> None:
        """Tell each API server which of its requests could have caused a failure."""
        interrupted = {}
        for connection in self._connections:
            sequences = connection.sequences.values()
            interrupted[connection] = [
                sequence.params.id for sequence in sequences if sequence.status != Status.WAITING
            ]
        if not any(interrupted.values()):  # Then one that waits may be the cause, and must not come back for ever.
            interrupted = {connection: list(connection.sequences) for connection in self._connections}
        for connection, request_ids in interrupted.items():
            if request_ids:
                connection.send(FromEngine(interrupted=Interrupted(ids=request_ids)))

    def _send_status(self) -> None:
        for connection in self._connections:
            connection.send(FromEngine(status=self.status()))

    def _set_state(self, state: str, **fields: Any) -> None:
        self._status = EngineStatus(state=state, **fields)
        self._send_status()

    def _stop(self, state: str, **fields: Any) -> None:
        for connection in self._connections:
            self._cancel(connection, list(connection.leases))
            connection.sequences.clear()
        if self._scheduler:
            self._matchers.close()
        self._scheduler = self.executor = None
        self._set_state(state, **fields)


def _send_error(sequence: Sequence, error: str, grammar_failed: bool = False) -> None:
    details = OutputDetails(finish=FinishReason.ERROR, error=error, grammar_failed=grammar_failed)
    outputs = Outputs(ids=[sequence.params.id], attempts=[sequence.params.attempt], tokens=[0], details={0: details})
    cast(Connection, sequence.client).send(FromEngine(outputs=outputs))


def _add_scheduler_figures(status: EngineStatus, scheduler: Scheduler) -> None:
    status.waiting = len(scheduler.waiting) + len(scheduler.kv_receiver.pulls)
    status.preemptions = scheduler.preemptions
    status.prompt_tokens_computed = scheduler.prompt_tokens_computed
    status.kv_bytes_received = scheduler.kv_receiver.bytes_received
    status.failed_pulls = scheduler.kv_receiver.failures
    status.host_cache_hits = sum(dp_rank.host_cache_hits for dp_rank in scheduler.dp_ranks)
    status.ranks.extend(dp_rank.status() for dp_rank in scheduler.dp_ranks)
    if scheduler.speculator:
        status.draft_tokens = scheduler.speculator.drafted
        status.accepted_draft_tokens = scheduler.speculator.accepted


async def _watch_for_stuck_step(scheduler: Scheduler) -> None:
    watched_id, checks = None, 0
    while checks < STEP_CHECKS:
        await asyncio.sleep(STEP_SECONDS / STEP_CHECKS)
        oldest_id = scheduler.in_flight[0].id if scheduler.in_flight else None
        if oldest_id is not None and oldest_id == watched_id:
            checks += 1
        else:
            watched_id, checks = oldest_id, 0
    raise ConnectionError(f"A step has not ended in {STEP_SECONDS} s.")
