"""Structured output. The API server has the next token's mask made, and the engine only passes that on to the sampler.

So a slow grammar delays no step, and its state outlives any engine.
"""

import asyncio
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from podserve.api.errors import RequestError
from podserve.api.structured_output.grammar_processes import (
    TOO_COMPLEX,
    GrammarError,
    GrammarProcess,
    GrammarProcesses,
    ProcessEndedError,
)
from podserve.api.structured_output.params import StructuredOutputs


class ProcessAssignment:
    """The process in which the choices of one request follow their grammar."""

    def __init__(self, processes: GrammarProcesses, grammar: str, choices: int) -> None:
        self.process = processes.share(grammar, choices)
        self._processes, self._grammar = processes, grammar
        self._has_moved = False

    def recover(self) -> GrammarProcess:
        """A process may have ended for another request's fault, or for none. So each gets one more, to itself."""
        if self.process.has_ended:
            if self._has_moved:
                raise GrammarError(TOO_COMPLEX)
            self.process, self._has_moved = self._processes.start(self._grammar), True
        return self.process


class Guide:
    """Follows one choice through its grammar. Whoever gets one must close it."""

    def __init__(self, structure: StructuredOutputs, assignment: ProcessAssignment) -> None:
        self._structure, self._assignment = structure, assignment
        self._process = assignment.process
        self._choice = self._process.add_choice()
        self._tokens: list[int] = []
        self._task: asyncio.Task[None] | None = None
        self._is_closed = False

    async def mask(self, new_tokens: list[int]) -> bytes:
        """The mask of the tokens that may come after these, in the form that `worker.proto` gives."""
        self._tokens += new_tokens
        try:
            while True:
                try:
                    return await self._process.mask(self._choice, new_tokens)
                except ProcessEndedError:
                    self._process = self._assignment.recover()
                    new_tokens = self._tokens  # The new process knows none of them.
                    self._choice = self._process.add_choice()
        except GrammarError as error:
            raise self._structure.unenforceable(error) from None

    def advance(self, tokens: list[int], on_mask: Callable[[bytes | RequestError], None]) -> None:
        """Ask for `mask` without waiting for it."""

        async def work() -> None:
            try:
                mask = await self.mask(tokens)
            except RequestError as error:
                on_mask(error)
            else:
                on_mask(mask)

        if not self._is_closed:
            self._task = asyncio.create_task(work())

    def close(self) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        if self._task:
            self._task.cancel()
        self._process.drop_choice(self._choice)


class StructuredOutputManager:
    def __init__(self, tokenizer_json: str, end_tokens: Collection[int]) -> None:
        self.processes = GrammarProcesses(tokenizer_json, end_tokens)
        self._threads = ThreadPoolExecutor(16, "podserve-grammar")  # Most of their time is a wait for GBNF's converter.
        self._can_end = bool(end_tokens)

    async def guides(self, structure: StructuredOutputs, count: int) -> tuple[list[Guide], bytes]:
        """One for each of `count` choices, and the mask of their first token."""
        if not self._can_end:
            raise structure.error("This model's tokenizer allows no structured output. It has no end token.")
        try:
            return await self._compile(structure, count)
        except RequestError:
            if structure.part:
                (guide,), _ = await self._compile(structure.part, 1)
                guide.close()
            if not structure.fallback:
                raise
        return await self.guides(structure.fallback, count)

    async def in_thread[T](self, work: Callable[..., T], *arguments: Any) -> T:
        """Not in the loop's own threads, which every request needs."""
        return await asyncio.get_running_loop().run_in_executor(self._threads, work, *arguments)

    async def _compile(self, structure: StructuredOutputs, count: int) -> tuple[list[Guide], bytes]:
        assignment = ProcessAssignment(self.processes, await self.in_thread(structure.lark), count)
        guides = [Guide(structure, assignment) for _ in range(count)]
        try:
            return guides, await guides[0].mask([])
        except BaseException:
            for guide in guides:
                guide.close()
            raise
