"""Computes token masks outside the API server. It is run as a script, and imports nothing of podserve.

llguidance holds the GIL while it takes a token, bounds neither the time nor the memory of a step, and overflows its
stack on a long chain of rules. So this process loads the tokenizer once, and forks a worker for each socket that it is
sent. A worker reads lines of JSON: a grammar, then `[choice, tokens]`, to each of which it replies with a mask or an
error. With null for the tokens, it forgets the choice.
"""

import contextlib
import json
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
from collections.abc import Iterator
from pathlib import Path

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

HEADER = struct.Struct("!BQI")  # the kind of a reply, the bytes that the worker has taken, and the length of the rest
MASK, ERROR, BUSY = range(3)

STEP_SECONDS = 5  # of CPU time, to compile a grammar or to make one mask
WORKER_BYTES = 2**30
# Work that needs more CPU time than this gives way to other processes.
USUAL_COMPILE_SECONDS = 0.1
USUAL_MASK_SECONDS = 0.001
WATCH_SECONDS = 0.01


def _heap_bytes() -> int:
    """Without the pages of files, such as llguidance's code, which all workers share."""
    _, resident, shared, *_ = Path("/proc/self/statm").read_bytes().split()
    return (int(resident) - int(shared)) * resource.getpagesize()


def _niceness(slowness: float) -> int:
    """Six levels cut a thread's share of a busy CPU to a quarter, and work that is twice as slow loses that much."""
    return min(int(6 * math.log2(max(slowness, 1))), 19)


def _reply(matcher: LLMatcher) -> tuple[int, bytes]:
    bits = matcher.compute_bitmask()
    if matcher.is_error():
        return ERROR, matcher.get_error().encode()
    return MASK, zlib.compress(bits, 1)


class Worker:
    def __init__(self, connection: socket.socket, tokenizer: LLTokenizer | str) -> None:
        """`tokenizer` may be the reason why there is none."""
        self._connection = connection
        self._sending = threading.Lock()
        self._inherited_bytes, self._inherited_niceness = _heap_bytes(), os.nice(0)
        self._steps = self._serve_lines(tokenizer)
        self._thread_id, self._thread_niceness = 0, 0
        self._step_began, self._usual_seconds = 0.0, USUAL_COMPILE_SECONDS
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
        with contextlib.suppress(ConnectionError, MemoryError, json.JSONDecodeError):  # The last is a line cut short.
            for _ in self._steps:
                if self._thread_niceness > _niceness(self._recent_slowness):
                    return
        os._exit(0)

    def _serve_lines(self, tokenizer: LLTokenizer | str) -> Iterator[None]:
        """Yields after each step."""
        lines = self._connection.makefile("rb")
        grammar = LLMatcher.grammar_from_lark(json.loads(lines.readline()))
        if isinstance(tokenizer, str):
            lines.readline()
            self._send(ERROR, f"This model's tokenizer allows no structured output. {tokenizer}".encode())
            return

        self._begin_step(USUAL_COMPILE_SECONDS)
        start = LLMatcher(tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        first_reply = _reply(start)
        yield
        matchers: dict[int, LLMatcher] = {}
        for line in lines:
            choice, tokens = json.loads(line)
            self._begin_step(USUAL_MASK_SECONDS)
            if tokens is None:
                matchers.pop(choice, None)
            elif not tokens:
                self._send(*first_reply)
            else:
                if choice not in matchers:  # So one that still waits in an engine's queue takes no memory.
                    matchers[choice] = start.deep_copy()
                matchers[choice].consume_tokens(tokens)
                self._send(*_reply(matchers[choice]))
                self._recent_slowness = (self._recent_slowness + self._slowness()) / 2
            yield

    def _begin_step(self, usual_seconds: float) -> None:
        self._step_began, self._usual_seconds = time.process_time(), usual_seconds
        signal.setitimer(signal.ITIMER_VIRTUAL, STEP_SECONDS)  # Its signal ends the process.
        signal.setitimer(signal.ITIMER_PROF, WATCH_SECONDS, WATCH_SECONDS)
        self._lower_priority(self._recent_slowness)

    def _slowness(self) -> float:
        """How many times its usual CPU time this step has taken."""
        return (time.process_time() - self._step_began) / self._usual_seconds

    def _lower_priority(self, slowness: float) -> None:
        niceness = _niceness(slowness)
        if niceness > self._thread_niceness:
            self._thread_niceness = niceness
            with contextlib.suppress(OSError):  # The thread has just ended.
                os.setpriority(os.PRIO_PROCESS, self._thread_id, self._inherited_niceness + niceness)

    def _watch(self) -> None:
        """Within a long step, lower its priority and report its memory."""
        while signal.sigwait([signal.SIGPROF]):
            self._lower_priority(self._slowness())
            self._send(BUSY, b"")

    def _send(self, kind: int, data: bytes) -> None:
        header = HEADER.pack(kind, max(_heap_bytes() - self._inherited_bytes, 0), len(data))
        try:
            with self._sending:
                self._connection.sendall(header + data)
        except OSError:  # The API server has no more use for this worker.
            os._exit(0)


def serve(control: socket.socket, end_tokens: list[int]) -> None:
    """Until the API server closes the socket, or dies."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Workers leave no zombies.
    for stop in (signal.SIGINT, signal.SIGTERM):  # They may go to the whole group, while open streams still drain.
        signal.signal(stop, signal.SIG_IGN)
    tokenizer: LLTokenizer | str
    try:
        tokenizer = LLTokenizer(sys.stdin.buffer.read().decode(), eos_token=end_tokens)
    except ValueError as error:
        tokenizer = str(error)
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as connection:
            control.sendall(b"w")
            if os.fork() == 0:
                try:
                    control.close()
                    Worker(connection, tokenizer).run()
                finally:
                    os._exit(0)


if __name__ == "__main__":
    serve(socket.socket(fileno=int(sys.argv[1])), json.loads(sys.argv[2]))
