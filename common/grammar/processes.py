"""The owner's side of the processes that compute masks. `grammar_worker.py` is the other."""

import asyncio
import logging
import marshal
from collections import deque
from typing import Protocol, cast

from podserve.common.grammar.fork_server import ForkServer
from podserve.common.grammar.grammar_worker import LENGTH, Answer, Query, Reply, encode
from podserve.protos.engine_pb2 import GrammarTokenizer

log = logging.getLogger(__name__)

MAX_PROCESSES = 256  # Further ones wait for one to end.
MAX_BYTES = 2**31  # that all processes together have added to what they inherited
TOO_COMPLEX = "It is too complex: use fewer, less deeply nested or less ambiguous rules, or fewer choices."


class GrammarError(Exception):
    """A grammar cannot be compiled or followed."""


class Listener(Protocol):
    def on_answers(self, answers: list[Answer], seconds: float) -> None:
        """To the oldest list of queries, with the work that they took."""

    def on_death(self) -> None:
        """The process crashed, was killed, or took too much time or memory."""


class GrammarProcess(asyncio.Protocol):
    """A worker with one grammar. Steps wait for its replies, so no task or future stands between them and their use."""

    def __init__(self, pool: "GrammarProcesses", lark: str, listener: Listener) -> None:
        self.memory_bytes = 0
        self._pool, self._listener = pool, listener
        self._unsent = [encode(lark)]
        self._received = bytearray()
        self._connecting: asyncio.Task[None] | None = None
        self._transport: asyncio.Transport | None = None
        self._has_ended = False

    def launch(self) -> None:
        self._connecting = asyncio.create_task(self._connect())

    def ask(self, queries: list[Query]) -> None:
        self._send(encode(queries))

    def forget(self, matcher: int) -> None:
        self._send(encode(matcher))

    def end(self) -> None:
        """The listener hears no more."""
        if self._has_ended:
            return
        self._has_ended = True
        if self._connecting:
            self._connecting.cancel()
        if self._transport:
            self._transport.abort()
        self._pool.remove(self)

    def die(self) -> None:
        if not self._has_ended:
            self._listener.on_death()  # First, so that a replacement can have its place.
            self.end()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._send(b"".join(self._unsent))
        self._unsent.clear()

    def connection_lost(self, error: Exception | None) -> None:
        self.die()

    def data_received(self, data: bytes) -> None:
        received = self._received
        received += data
        while len(received) >= LENGTH.size and not self._has_ended:
            end = LENGTH.size + LENGTH.unpack_from(received)[0]
            if len(received) < end:
                break
            reply = marshal.loads(received[LENGTH.size : end])
            del received[:end]
            self._on_reply(reply)

    async def _connect(self) -> None:
        try:
            connection = await self._pool.fork_server.fork()
            await asyncio.get_running_loop().create_unix_connection(lambda: self, sock=connection)
        except OSError as error:
            log.warning("A process for a grammar could not start: %s", error)
            self.die()

    def _send(self, data: bytes) -> None:
        if not self._transport:
            self._unsent.append(data)
        elif not self._transport.is_closing():
            self._transport.write(data)

    def _on_reply(self, reply: Reply) -> None:
        memory_bytes, seconds, answers = reply
        has_grown = memory_bytes > self.memory_bytes
        self.memory_bytes = memory_bytes
        if answers is not None:
            self._listener.on_answers(answers, seconds)
        if has_grown:
            self._pool.bound_memory()


class GrammarProcesses:
    """All that have one tokenizer."""

    def __init__(self, tokenizer: GrammarTokenizer) -> None:
        self.fork_server = ForkServer(tokenizer)
        self.running: set[GrammarProcess] = set()
        self._waiting: deque[GrammarProcess] = deque()

    def start(self, lark: str, listener: Listener, is_urgent: bool = False) -> GrammarProcess:
        """It takes queries at once. If there are too many processes, an urgent one is the next to be launched."""
        process = GrammarProcess(self, lark, listener)
        if is_urgent:
            self._waiting.appendleft(process)
        else:
            self._waiting.append(process)
        self._launch_waiting()
        return process

    def remove(self, process: GrammarProcess) -> None:
        if process in self.running:
            self.running.remove(process)
            self._launch_waiting()
        else:
            self._waiting.remove(process)

    def bound_memory(self) -> None:
        """End the largest until all fit."""
        while sum(process.memory_bytes for process in self.running) > MAX_BYTES:
            max(self.running, key=lambda process: process.memory_bytes).die()

    def close(self) -> None:
        for process in [*self._waiting, *self.running]:
            process.end()
        self.fork_server.close()

    def _launch_waiting(self) -> None:
        while self._waiting and len(self.running) < MAX_PROCESSES:
            process = self._waiting.popleft()
            self.running.add(process)
            process.launch()
