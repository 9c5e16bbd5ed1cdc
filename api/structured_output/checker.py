"""Compiles a request's grammar before its reply begins, so that a bad one gets 400. Engines then follow it."""

import asyncio
import hashlib
import zlib
from collections import OrderedDict
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from podserve.api.errors import RequestError
from podserve.api.structured_output.params import StructuredOutputs
from podserve.common.grammar.grammar_worker import Answer
from podserve.common.grammar.processes import TOO_COMPLEX, GrammarError, GrammarProcesses
from podserve.protos.engine_pb2 import GrammarTokenizer

REMEMBERED_GRAMMARS = 4096


class CheckedGrammar(NamedTuple):
    lark: str
    structure: StructuredOutputs  # that it stands for, and whose parameter an error names


class Check:
    """One compilation, for all the requests that have its grammar meanwhile."""

    def __init__(self, processes: GrammarProcesses, lark: str) -> None:
        self.error: str | None = None
        self.done = asyncio.Event()
        self.waiters = 0
        self._processes, self._lark = processes, lark
        self._has_died = False
        self._start()

    def on_answers(self, answers: list[Answer], seconds: float) -> None:
        self.error = answers[0] if isinstance(answers[0], str) else None
        self.done.set()

    def on_death(self) -> None:
        """The first may have had another cause than the grammar."""
        if self.done.is_set():
            return
        if self._has_died:
            self.error = TOO_COMPLEX
            self.done.set()
        else:
            self._has_died = True
            self._start()

    def _start(self) -> None:
        self.process = self._processes.start(self._lark, self)
        self.process.ask([(0, [], [])])


class GrammarChecker:
    def __init__(
        self, tokenizer_json: str, end_tokens: Collection[int], share: Callable[[GrammarTokenizer], None]
    ) -> None:
        """With the first grammar, `share` gives the tokenizer to the engines, which load it while this server does."""
        self.processes: GrammarProcesses | None = None  # until then
        self._tokenizer_json, self._end_tokens, self._share = tokenizer_json, sorted(end_tokens), share
        self._starting: asyncio.Task[GrammarProcesses] | None = None
        self._threads = ThreadPoolExecutor(16, "podserve-grammar")  # Most of their time is a wait for GBNF's converter.
        self._checks: dict[bytes, Check] = {}  # by the grammar's digest
        self._passed: OrderedDict[bytes, None] = OrderedDict()  # digests, the last used at the end

    async def check(self, structure: StructuredOutputs) -> CheckedGrammar:
        """Its own grammar, or its fallback's."""
        if not self._end_tokens:
            raise structure.error("This model's tokenizer allows no structured output. It has no end token.")
        try:
            return await self._check_one(structure)
        except RequestError:
            if structure.part:
                await self._check_one(structure.part)
            if not structure.fallback:
                raise
        return await self.check(structure.fallback)

    async def in_thread[T](self, work: Callable[..., T], *arguments: Any) -> T:
        """Not in the loop's own threads, which every request needs."""
        return await asyncio.get_running_loop().run_in_executor(self._threads, work, *arguments)

    def close(self) -> None:
        if self.processes:
            self.processes.close()
            self.processes = None

    async def _check_one(self, structure: StructuredOutputs) -> CheckedGrammar:
        lark, digest = await self.in_thread(_lark_and_digest, structure)
        self._starting = self._starting or asyncio.create_task(self._start_processes())
        processes = await asyncio.shield(self._starting)
        if digest not in self._passed and (error := await self._compile(processes, lark, digest)):
            raise structure.unenforceable(GrammarError(error))
        self._passed[digest] = None
        self._passed.move_to_end(digest)
        if len(self._passed) > REMEMBERED_GRAMMARS:
            self._passed.popitem(last=False)
        return CheckedGrammar(lark, structure)

    async def _compile(self, processes: GrammarProcesses, lark: str, digest: bytes) -> str | None:
        """Returns the error, if there is one."""
        if digest not in self._checks:
            self._checks[digest] = Check(processes, lark)
        check = self._checks[digest]
        check.waiters += 1
        try:
            await check.done.wait()
        finally:
            check.waiters -= 1
            if not check.waiters:
                check.process.end()
                del self._checks[digest]
        return check.error

    async def _start_processes(self) -> GrammarProcesses:
        compressed = await self.in_thread(lambda: zlib.compress(self._tokenizer_json.encode(), 1))
        tokenizer = GrammarTokenizer(json=compressed, end_tokens=self._end_tokens)
        self._tokenizer_json = ""
        self._share(tokenizer)
        self.processes = GrammarProcesses(tokenizer)
        return self.processes


def _lark_and_digest(structure: StructuredOutputs) -> tuple[str, bytes]:
    lark = structure.lark()
    return lark, hashlib.sha256(lark.encode()).digest()
