"""Has child processes compute the masks that `scheduler/guidance.py` asks for, while a forward pass runs.

Sequences with the same grammar share processes, a few to each, so that it is compiled seldom and a step's masks are
made in parallel. If a shared process is slow, or dies, each of its requests gets one to itself. A matcher moves by
taking its sequence's output again.
"""

import asyncio
import statistics
from collections import defaultdict, deque
from collections.abc import Callable

from podserve.common.grammar.grammar_worker import Answer
from podserve.common.grammar.processes import TOO_COMPLEX, GrammarProcesses
from podserve.config.timeouts import timeout
from podserve.scheduler.engine.matcher_process import Matcher, MatcherProcess, ProcessKey
from podserve.scheduler.guidance import MaskRequest
from podserve.scheduler.scheduler import Scheduler
from podserve.scheduler.sequence import Sequence, Status

SEQUENCES_PER_PROCESS = 8  # A usual mask takes 10 to 100 microseconds.
PROCESSES_PER_REQUEST = 8  # A request with more choices than these hold puts more in each.
MAX_SEQUENCES_SEEN = 256  # Then a process takes no more, and its memory is freed when they have ended.
# Agents send the same grammar again and again, so a few small processes outlast their last sequence.
MAX_IDLE_PROCESSES = 8
MAX_IDLE_BYTES = 2**26
IDLE_SECONDS = timeout("IDLE_GRAMMAR", 60)

LATE_SECONDS = timeout("LATE_MASK", 0.05)  # A step waits so long for its masks, or for LATE_STEPS if that is longer.
LATE_STEPS = 2
LATE_CHECKS = 5  # The wait is counted in checks, so that a pause of this process does not count against a grammar.
STALL_SECONDS = timeout("STALLED_GRAMMAR", 0.25)  # without a reply, after which a shared process is split
# So many slow replies do the same. By then no step in flight needs a mask that the move would make late.
SLOW_REPLIES = 3
FIRST_STEP_SECONDS = 0.005  # until one has been timed
STEPS_TIMED = 9


class Matchers:
    def __init__(self, scheduler: Scheduler, wake: Callable[[], None], fail: Callable[[Sequence, str], None]) -> None:
        """`wake` is called when a step may have all its masks. `fail` must end a sequence, and `remove` it."""
        self.step_seconds = FIRST_STEP_SECONDS  # the recent median
        self._step_times = deque[float](maxlen=STEPS_TIMED)
        self._scheduler, self._wake, self._fail = scheduler, wake, fail
        self._matchers: dict[Sequence, Matcher] = {}
        self._processes: dict[ProcessKey, list[MatcherProcess]] = defaultdict(list)
        self._idle: dict[MatcherProcess, asyncio.TimerHandle] = {}  # with their ends, oldest first
        self._has_matchers = asyncio.Event()

    def add(self, sequence: Sequence, pool: GrammarProcesses, lark: str) -> None:
        """Its process starts now, since a compilation would make a running sequence's mask late."""
        self._place(sequence, ProcessKey(pool, lark))
        self._has_matchers.set()

    def remove(self, sequence: Sequence) -> None:
        """It has ended. It need not be guided."""
        matcher = self._matchers.pop(sequence, None)
        if matcher:
            matcher.process.remove(matcher)
            if not matcher.process.members:
                self._retire(matcher.process)

    def ask(self) -> None:
        """For the masks that the scheduler has come to need, with one message to each process."""
        asked: dict[MatcherProcess, None] = {}  # in order
        for request in self._scheduler.guidance.take_requests():
            if matcher := self._matchers.get(request.sequence):
                matcher.process.queue(matcher, request)
                asked[matcher.process] = None
        for process in asked:
            process.flush()

    def time_step(self, seconds: float) -> None:
        self._step_times.append(seconds)
        if self._matchers:
            self.step_seconds = statistics.median_low(self._step_times)

    def deliver(self, process: MatcherProcess, answered: list[tuple[MaskRequest, Answer]]) -> None:
        guidance, is_slow = self._scheduler.guidance, process.is_slow
        for request, answer in answered:
            if isinstance(answer, str):
                self._fail(request.sequence, answer)
            else:
                guidance.deliver(request, answer, is_slow)
        if process.slow_replies >= SLOW_REPLIES and process.has_several_requests:
            self._split(process)
        self._wake()

    def replace(self, process: MatcherProcess) -> None:
        """It may have died for another request's fault, or for none. So each sequence gets one more."""
        for matcher in list(process.members.values()):
            if matcher.has_lost_process:
                self._fail(matcher.sequence, TOO_COMPLEX)
            matcher.has_lost_process = True
        self._split(process)

    async def watch(self) -> None:
        """Go on without masks that are late, and free the sequences that wait behind another's."""
        watched_id, checks = None, 0
        while await self._has_matchers.wait():
            await asyncio.sleep(max(LATE_SECONDS, LATE_STEPS * self.step_seconds) / LATE_CHECKS)
            held_id = self._held_step()
            checks = checks + 1 if held_id is not None and held_id == watched_id else 0
            watched_id = held_id
            if checks == LATE_CHECKS:
                self._scheduler.skip_late_masks()
                self._wake()
            self._split_stalled()
            if not self._matchers:
                self._has_matchers.clear()

    def close_idle(self) -> None:
        for process in list(self._idle):
            self._end(process)

    def close(self) -> None:
        for process in self._all_processes():
            self._end(process)
        self._matchers.clear()

    def _held_step(self) -> int | None:
        """The id of the oldest step in flight, if it lacks masks."""
        in_flight, awaited = self._scheduler.in_flight, self._scheduler.guidance.awaited_step
        return awaited if in_flight and in_flight[0].id == awaited else None

    def _all_processes(self) -> list[MatcherProcess]:
        return [process for processes in self._processes.values() for process in processes]

    def _place(self, sequence: Sequence, key: ProcessKey) -> Matcher:
        process = self._process_with_room(sequence, key)
        if not process:
            # If all processes were held by queued sequences, running ones could never make way for them.
            process = MatcherProcess(key, self, is_urgent=sequence.status is not Status.WAITING)
            self._processes[key].append(process)
        elif process in self._idle:
            self._idle.pop(process).cancel()
        matcher = self._matchers[sequence] = process.add(sequence)
        return matcher

    def _process_with_room(self, sequence: Sequence, key: ProcessKey) -> MatcherProcess | None:
        size = max(SEQUENCES_PER_PROCESS, sequence.group.unfinished / PROCESSES_PER_REQUEST)
        for process in self._processes[key]:
            has_room = len(process.members) < size and process.sequences_seen < MAX_SEQUENCES_SEEN
            would_hold_up = process.is_slow or process.busy_seconds() > STALL_SECONDS
            if has_room and (key.owner or not would_hold_up):
                return process
        return None

    def _split_stalled(self) -> None:
        for process in self._all_processes():
            if process.busy_seconds() > STALL_SECONDS and process.has_several_requests:
                self._split(process)

    def _split(self, process: MatcherProcess) -> None:
        """Nobody knows which of its requests is at fault, so all move."""
        self._unlist(process)
        successors = set()
        for old in process.members.values():
            matcher = self._place(old.sequence, process.key._replace(owner=old.sequence.group))
            matcher.has_lost_process = old.has_lost_process
            if old.awaited:
                matcher.process.queue(matcher, old.awaited)
            successors.add(matcher.process)
        process.child.end()
        for successor in successors:
            successor.distrust(self.step_seconds)
            successor.flush()

    def _retire(self, process: MatcherProcess) -> None:
        """Its last sequence has ended."""
        is_reusable = not process.key.owner and process.sequences_seen < MAX_SEQUENCES_SEEN
        is_cheap = not process.is_slow and process.child.memory_bytes <= MAX_IDLE_BYTES
        if not (is_reusable and is_cheap) or process.has_queries:
            self._end(process)
            return
        self._idle[process] = asyncio.get_running_loop().call_later(IDLE_SECONDS, self._end, process)
        if len(self._idle) > MAX_IDLE_PROCESSES:
            self._end(next(iter(self._idle)))

    def _end(self, process: MatcherProcess) -> None:
        self._unlist(process)
        process.child.end()

    def _unlist(self, process: MatcherProcess) -> None:
        if process in self._idle:
            self._idle.pop(process).cancel()
        others = [other for other in self._processes.pop(process.key, []) if other is not process]
        if others:
            self._processes[process.key] = others
