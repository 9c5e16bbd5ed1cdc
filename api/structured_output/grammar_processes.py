"""The API server's side of the processes that compute masks. `grammar_worker.py` is the other."""

import asyncio
import collections
import contextlib
import json
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor

from podserve.api.structured_output import grammar_worker
from podserve.api.structured_output.grammar_worker import BUSY, HEADER, MASK

MAX_PROCESSES = 256  # Further grammars wait for one to end.
MAX_BYTES = 2**31  # that all processes together have added to what they inherited
CHOICES_PER_PROCESS = 16  # Requests with one grammar share a process, until it has had this many.
FORK_SECONDS = 60  # The fork server answers within this, even if it must first load the tokenizer.
TOO_COMPLEX = "It is too complex: use fewer, less deeply nested or less ambiguous rules, or fewer choices."


class ProcessEndedError(Exception):
    """It crashed, was killed, or took too much time or memory."""


class GrammarError(Exception):
    """A grammar cannot be compiled or followed."""


class ForkServer:
    """Starts with the first grammar, and again if it has died."""

    def __init__(self, tokenizer_json: str, end_tokens: Collection[int]) -> None:
        self._tokenizer_json, self._end_tokens = tokenizer_json, sorted(end_tokens)
        self._thread = ThreadPoolExecutor(1, "podserve-fork")
        self._control: socket.socket | None = None

    async def fork(self) -> socket.socket:
        """A connection to a new worker."""
        return await asyncio.get_running_loop().run_in_executor(self._thread, self._fork)

    def close(self) -> None:
        """The process ends when its socket does."""
        self._thread.shutdown()
        if self._control:
            self._control.close()

    def _fork(self) -> socket.socket:
        ours, theirs = socket.socketpair()
        with theirs:
            if not self._hand_over(self._control or self._start(), theirs):
                self._hand_over(self._start(), theirs)
        return ours

    @staticmethod
    def _hand_over(control: socket.socket, connection: socket.socket) -> bool:
        """Whether the server took it. A dying one's socket still accepts messages, so only its reply tells."""
        try:
            socket.send_fds(control, [b"w"], [connection.fileno()])
            return bool(control.recv(1))
        except OSError:
            control.close()
            return False

    def _start(self) -> socket.socket:
        self._control, theirs = socket.socketpair()
        self._control.settimeout(FORK_SECONDS)
        weakref.finalize(self, self._control.close)
        with theirs:
            command = [sys.executable, "-P", grammar_worker.__file__, str(theirs.fileno()), str(self._end_tokens)]
            process = subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[theirs.fileno()])
        # This writes the tokenizer, and then waits for the process to end.
        threading.Thread(target=process.communicate, args=[self._tokenizer_json.encode()], daemon=True).start()
        return self._control


class GrammarProcess:
    """A worker with one grammar. It ends with its last choice."""

    def __init__(self, pool: "GrammarProcesses", grammar: str) -> None:
        self.memory_bytes = 0
        self.choices_seen = 0
        self.has_ended = False
        self._pool, self._open_choices = pool, 0
        self._replies: collections.deque[asyncio.Future[bytes]] = collections.deque()
        self._unsent: list[bytes] = []
        self._writer: asyncio.StreamWriter | None = None
        self._send(grammar)
        self._task = asyncio.create_task(self._run())

    def add_choice(self) -> int:
        """Returns the number by which the worker knows it."""
        self.choices_seen += 1
        self._open_choices += 1
        return self.choices_seen

    def drop_choice(self, choice: int) -> None:
        self._open_choices -= 1
        self._send([choice, None])
        if not self._open_choices:
            self.end()

    async def mask(self, choice: int, new_tokens: list[int]) -> bytes:
        if self.has_ended:
            raise ProcessEndedError
        self._send([choice, new_tokens])
        reply = asyncio.get_running_loop().create_future()
        self._replies.append(reply)
        return await reply

    def end(self) -> None:
        self.has_ended = True
        self._task.cancel()
        self._pool.forget(self)
        for reply in self._replies:
            if not reply.done():
                reply.set_exception(ProcessEndedError())

    def _send(self, message: object) -> None:
        line = json.dumps(message).encode() + b"\n"
        if not self._writer:
            self._unsent.append(line)
        elif not self._writer.is_closing():
            self._writer.write(line)

    async def _run(self) -> None:
        try:
            async with self._pool.slots:
                connection = await self._pool.fork_server.fork()
                reader, self._writer = await asyncio.open_unix_connection(sock=connection)
                self._writer.writelines(self._unsent)
                self._unsent.clear()
                with contextlib.suppress(ConnectionError, asyncio.IncompleteReadError):
                    while not self.has_ended:
                        await self._receive(reader)
        finally:
            if self._writer:
                self._writer.transport.abort()
            self.end()

    async def _receive(self, reader: asyncio.StreamReader) -> None:
        kind, memory_bytes, length = HEADER.unpack(await reader.readexactly(HEADER.size))
        data = await reader.readexactly(length)
        if kind != BUSY:
            self._resolve(self._replies.popleft(), kind, data)
        if memory_bytes > self.memory_bytes:
            self.memory_bytes = memory_bytes
            self._pool.bound_memory()

    @staticmethod
    def _resolve(reply: asyncio.Future[bytes], kind: int, data: bytes) -> None:
        if reply.done():  # Its request was cancelled.
            return
        if kind == MASK:
            reply.set_result(data)
        else:
            reply.set_exception(GrammarError(data.decode()))


class GrammarProcesses:
    def __init__(self, tokenizer_json: str, end_tokens: Collection[int]) -> None:
        self.fork_server = ForkServer(tokenizer_json, end_tokens)
        self.slots = asyncio.Semaphore(MAX_PROCESSES)
        self.running: dict[GrammarProcess, str] = {}  # with their grammars
        self._newest: dict[str, GrammarProcess] = {}

    def start(self, grammar: str) -> GrammarProcess:
        process = GrammarProcess(self, grammar)
        self.running[process] = grammar
        return process

    def share(self, grammar: str, choices: int) -> GrammarProcess:
        """One that has compiled this grammar already, if it has room."""
        process = self._newest.get(grammar)
        if not process or process.choices_seen + choices > CHOICES_PER_PROCESS:
            process = self.start(grammar)
            self._newest[grammar] = process
        return process

    def forget(self, process: GrammarProcess) -> None:
        grammar = self.running.pop(process, "")
        if self._newest.get(grammar) is process:
            del self._newest[grammar]

    def bound_memory(self) -> None:
        """End the largest until all fit."""
        while sum(process.memory_bytes for process in self.running) > MAX_BYTES:
            max(self.running, key=lambda process: process.memory_bytes).end()
