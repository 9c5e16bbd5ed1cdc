"""Computes token masks in processes of their own. It is run as a script, and imports nothing of podserve.

llguidance holds the GIL while it takes a token, bounds neither the time nor the memory of a mask, and overflows its
stack on a long chain of rules. So this process loads the tokenizer once, and forks a worker for each socket that it is
sent. A worker reads a grammar, and then lists of `Query`, to each of which it sends one `Reply`. A bare number tells
it to forget that matcher.
"""

import contextlib
import functools
import json
import marshal
import math
import os
import resource
import signal
import socket
import struct
import sys
import threading
import time
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

Query = tuple[int, list[int], list[int]]  # a matcher's number, the tokens since its last query, and drafts after them
Answer = list[bytes] | str  # a mask after the tokens and one after each draft that is allowed, or an error
# The bytes that the worker has taken, its seconds of work, and an answer for each query. None says that it is busy.
Reply = tuple[int, float, list[Answer] | None]
LENGTH = struct.Struct("!I")  # before each message

LIMIT_SECONDS = 5  # of CPU time, to compile a grammar, to take one token or to make one mask
LIMIT_SLACK_SECONDS = 0.1  # The limit is renewed only so often, since that takes a system call.
WORKER_BYTES = 2**30
# Work that needs more CPU time than this gives way to other processes.
USUAL_COMPILE_SECONDS = 0.1
USUAL_MASK_SECONDS = 0.001
WATCH_SECONDS = 0.01


def encode(message: Any) -> bytes:
    """Both ends run the same Python. `marshal` is its quickest format, and writes a repeated mask once."""
    data = marshal.dumps(message)
    return LENGTH.pack(len(data)) + data


@functools.lru_cache(maxsize=64)
def _compress(bits: bytes) -> bytes:
    """It takes longer than most masks do, and they repeat: all tokens within a string have the same one."""
    return zlib.compress(bits, 1)


def _allows(bits: bytes, token: int) -> bool:
    return 0 <= token < 8 * len(bits) and bool(bits[token // 8] >> token % 8 & 1)


def _niceness(slowness: float) -> int:
    """Six levels cut a thread's share of a busy CPU to a quarter, and work that is twice as slow loses that much."""
    return min(int(6 * math.log2(max(slowness, 1))), 19)


class CompiledGrammar:
    """With a matcher for each sequence that has begun. One that still waits in a queue takes no memory."""

    def __init__(self, tokenizer: LLTokenizer, end_tokens: list[int], lark: str, on_token: Callable[[], None]) -> None:
        grammar = LLMatcher.grammar_from_lark(lark)
        self._start = LLMatcher(tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        self._first_bits = self._start.compute_bitmask()
        self._end_tokens = end_tokens
        self._on_token = on_token
        self._matchers: dict[int, LLMatcher] = {}
        self._can_roll_back: bool | None = None

    def forget(self, number: int) -> None:
        self._matchers.pop(number, None)

    def answer(self, number: int, tokens: list[int], drafts: list[int]) -> Answer:
        if number not in self._matchers:
            if not tokens and not drafts:
                return self._start.get_error() or [_compress(self._first_bits)]
            self._matchers[number] = self._start.deep_copy()
        matcher = self._matchers[number]
        for token in tokens:
            self._on_token()
            matcher.consume_token(token)

        masks = [matcher.compute_bitmask()]
        ahead = matcher
        for draft in drafts:
            if not _allows(masks[-1], draft) or draft in self._end_tokens:
                break
            if ahead is matcher and not self._rolls_back(matcher, draft):
                ahead = matcher.deep_copy()
            self._on_token()
            ahead.consume_token(draft)
            masks.append(ahead.compute_bitmask())
        if ahead is matcher and len(masks) > 1:
            matcher.rollback(len(masks) - 1)
        # An error after a draft counts too: the draft may be accepted, and its row would then have no mask.
        return ahead.get_error() or [_compress(bits) for bits in masks]

    def _rolls_back(self, matcher: LLMatcher, allowed_token: int) -> bool:
        """That is much quicker than a copy. Grammars with `stop=` or `max_tokens=` cannot, and only a trial tells."""
        if self._can_roll_back is None:
            trial = matcher.deep_copy()
            self._can_roll_back = trial.consume_token(allowed_token) and trial.rollback(1)
        return self._can_roll_back


class Worker:
    """A *job* is a compilation, or the answers to one list of queries."""

    def __init__(self, connection: socket.socket, tokenizer: LLTokenizer | str, end_tokens: list[int]) -> None:
        """`tokenizer` may be the reason why there is none."""
        self._connection = connection
        self._sending = threading.Lock()
        self._statm = os.open("/proc/self/statm", os.O_RDONLY)
        self._inherited_bytes, self._inherited_niceness = self._heap_bytes(), os.nice(0)
        self._jobs = self._serve(tokenizer, end_tokens)
        self._thread_id, self._thread_niceness = 0, 0
        self._job_began, self._usual_seconds = 0.0, USUAL_COMPILE_SECONDS
        self._limit_renewed = 0.0
        self._recent_slowness = 0.0

    def run(self) -> None:
        memory_limit = self._inherited_bytes + WORKER_BYTES
        resource.setrlimit(resource.RLIMIT_DATA, (memory_limit, memory_limit))
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPROF])
        threading.Thread(target=self._watch, daemon=True).start()
        while True:  # A thread cannot take its priority back, so a new one goes on when the work gets quicker.
            thread = threading.Thread(target=self._work)
            thread.start()
            thread.join()

    def _work(self) -> None:
        self._thread_id, self._thread_niceness = threading.get_native_id(), 0
        try:
            for _ in self._jobs:
                if self._thread_niceness > _niceness(self._recent_slowness):
                    return
        except (ConnectionError, MemoryError, EOFError):  # The last is a message cut short.
            pass
        os._exit(0)

    def _messages(self) -> Iterator[Any]:
        stream = self._connection.makefile("rb")
        while len(header := stream.read(LENGTH.size)) == LENGTH.size:
            yield marshal.loads(stream.read(*LENGTH.unpack(header)))

    def _serve(self, tokenizer: LLTokenizer | str, end_tokens: list[int]) -> Iterator[None]:
        """Yields after each job."""
        messages = self._messages()
        lark = next(messages, "")
        if isinstance(tokenizer, str):
            error = f"This model's tokenizer allows no structured output. {tokenizer}"
            for queries in messages:
                if isinstance(queries, list):
                    self._send(0, [error] * len(queries))
            return

        self._prepare_for_job()
        grammar = CompiledGrammar(tokenizer, end_tokens, lark, self._renew_limit)
        yield
        self._prepare_for_job()
        for message in messages:
            if isinstance(message, int):
                grammar.forget(message)
                continue
            began = time.perf_counter()
            self._usual_seconds = USUAL_MASK_SECONDS * sum(1 + len(drafts) for _, _, drafts in message)
            answers = [grammar.answer(*query) for query in message]
            # The wall clock counts waits for a CPU, and some sandboxes count CPU time in whole ticks.
            self._send(min(time.perf_counter() - began, time.process_time() - self._job_began), answers)
            self._recent_slowness = (self._recent_slowness + self._slowness()) / 2
            yield
            self._prepare_for_job()

    def _prepare_for_job(self) -> None:
        """Before it comes, since a step waits for it then. Timers of CPU time stand still meanwhile."""
        self._job_began = time.process_time()
        self._renew_limit()
        signal.setitimer(signal.ITIMER_PROF, WATCH_SECONDS, WATCH_SECONDS)
        self._lower_priority(self._recent_slowness)

    def _renew_limit(self) -> None:
        now = time.monotonic()
        if now > self._limit_renewed + LIMIT_SLACK_SECONDS:
            self._limit_renewed = now
            signal.setitimer(signal.ITIMER_VIRTUAL, LIMIT_SECONDS)  # Its signal ends the process.

    def _slowness(self) -> float:
        """How many times its usual CPU time this job has taken."""
        return (time.process_time() - self._job_began) / self._usual_seconds

    def _lower_priority(self, slowness: float) -> None:
        niceness = _niceness(slowness)
        if niceness > self._thread_niceness:
            self._thread_niceness = niceness
            with contextlib.suppress(OSError):  # The thread has just ended.
                os.setpriority(os.PRIO_PROCESS, self._thread_id, self._inherited_niceness + niceness)

    def _watch(self) -> None:
        """Within a long job, lower its priority and report its memory."""
        while signal.sigwait([signal.SIGPROF]):
            self._lower_priority(self._slowness())
            self._send(0, None)

    def _heap_bytes(self) -> int:
        """Without the pages of files, such as llguidance's code, which all workers share."""
        _, resident, shared, *_ = os.pread(self._statm, 256, 0).split()
        return (int(resident) - int(shared)) * resource.getpagesize()

    def _send(self, seconds: float, answers: list[Answer] | None) -> None:
        reply: Reply = self._heap_bytes() - self._inherited_bytes, seconds, answers
        try:
            with self._sending:
                self._connection.sendall(encode(reply))
        except OSError:  # Its owner has no more use for this worker.
            os._exit(0)


def serve(control: socket.socket, end_tokens: list[int]) -> None:
    """Until its parent closes the socket, or dies."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Workers leave no zombies.
    for stop in (signal.SIGINT, signal.SIGTERM):  # They may go to the whole group, while open streams still drain.
        signal.signal(stop, signal.SIG_IGN)
    tokenizer: LLTokenizer | str
    try:
        tokenizer = LLTokenizer(zlib.decompress(sys.stdin.buffer.read()).decode(), eos_token=end_tokens)
    except (ValueError, zlib.error) as error:
        tokenizer = str(error)
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as connection:
            control.sendall(b"w")
            if os.fork() == 0:
                try:
                    control.close()
                    Worker(connection, tokenizer, end_tokens).run()
                finally:
                    os._exit(0)


if __name__ == "__main__":
    with contextlib.suppress(ConnectionError):
        serve(socket.socket(fileno=int(sys.argv[1])), json.loads(sys.argv[2]))
