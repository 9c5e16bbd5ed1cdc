"""Structured output. The API server has the next token's mask made, and the engine only passes that on to the sampler.

So a slow grammar delays no step, and its state outlives any engine.
"""

import asyncio
import functools
import itertools
import json
import re
import subprocess
import sys
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Any, Self

from llguidance import LLMatcher
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from podserve.api.errors import RequestError
from podserve.api.http.json_parser import parse_json
from podserve.api.structured_output.grammar_processes import (
    GrammarError,
    GrammarProcess,
    GrammarProcesses,
    ProcessEndedError,
)
from podserve.api.structured_output.json_schemas import json_rule
from podserve.config.limits import MAX_GRAMMAR_CHARACTERS

TRIAL = [sys.executable, "-P", str(Path(__file__).with_name("gbnf_converter.py"))]
LARK_START = re.compile(r"^[ \t]*(%llguidance\b|start[ \t]*:)", re.MULTILINE)

ONE_OF = "The branches of a oneOf may overlap. Write anyOf."
TOO_COMPLEX = "It is too complex: use fewer, less deeply nested or less ambiguous rules, or fewer choices."


@functools.lru_cache(maxsize=256)
def _convert(gbnf: str) -> dict[str, str]:
    """If the process dies, this raises, and so nothing is remembered."""
    return json.loads(subprocess.run(TRIAL, input=json.dumps(gbnf), capture_output=True, text=True, check=True).stdout)


def _as_lark(grammar: str) -> str:
    if LARK_START.search(grammar):
        return grammar
    for _ in range(2):  # The first death may have had another cause.
        try:
            verdict = _convert(grammar)
        except subprocess.CalledProcessError:
            continue
        if "error" in verdict:
            raise GrammarError(verdict["error"])
        return verdict["lark"]
    raise GrammarError(TOO_COMPLEX)


def _schema(schema: Any) -> Any:
    return parse_json(schema) if isinstance(schema, str) else schema


class StructuredOutputs(BaseModel):
    """What an answer must be. The names and meanings are vLLM's."""

    model_config = ConfigDict(extra="forbid")

    json_schema: Annotated[dict[str, Any] | None, BeforeValidator(_schema)] = Field(None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = Field(None, min_length=1, fail_fast=True)
    grammar: str | None = None  # Lark or GBNF
    _field: str = "structured_outputs"
    _fallback: "StructuredOutputs | None" = None
    _part: "StructuredOutputs | None" = None

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        """Pydantic would list every unknown key, and hold the GIL meanwhile."""
        if not isinstance(given, dict):
            return given
        return dict(itertools.islice(((key, value) for key, value in given.items() if value is not None), 8))

    @model_validator(mode="after")
    def _check(self) -> Self:
        if sum(value not in (None, False) for _, value in self) != 1:
            raise ValueError("Give exactly one of json, json_object, regex, choice and grammar")
        return self

    def blaming(self, field: str) -> Self:
        """Errors then name the parameter that it was made from."""
        self._field = field
        return self

    @property
    def blamed(self) -> str:
        return self._field

    def falling_back_on(self, other: "StructuredOutputs") -> Self:
        """The other is used if this one cannot be compiled."""
        self._fallback = other
        return self

    @property
    def fallback(self) -> "StructuredOutputs | None":
        return self._fallback

    def containing(self, part: "StructuredOutputs") -> Self:
        """If this one cannot be compiled, the part is tried alone, so that its errors name its own parameter."""
        self._part = part
        return self

    @property
    def part(self) -> "StructuredOutputs | None":
        return self._part

    def error(self, problem: str) -> RequestError:
        return RequestError(" ".join(problem.split())[:500], self._field)

    def refusal(self, error: GrammarError) -> RequestError:
        problem = ONE_OF if "'coerce_one_of'" in str(error) else error
        return self.error(f"This cannot be enforced. {problem}")

    def lark(self) -> str:
        """It is slow for a large schema or new GBNF, so call it through `StructuredOutputManager.aside`."""
        if len(self.model_dump_json(exclude_none=True)) > MAX_GRAMMAR_CHARACTERS:
            raise self.error(f"A schema or a grammar may have {MAX_GRAMMAR_CHARACTERS} characters at most.")
        if self.choice:  # As one terminal, since a rule may have only 2,000 branches.
            return "start: CHOICE\nCHOICE: " + " | ".join(map(json.dumps, self.choice))
        if self.regex is not None:
            return json.loads(LLMatcher.grammar_from_regex(self.regex))["grammars"][0]["lark_grammar"]
        if self.grammar is None:
            return "start: " + json_rule({"type": "object"} if self.json_schema is None else self.json_schema)
        try:
            return _as_lark(self.grammar)
        except GrammarError as error:
            raise self.refusal(error) from None


class Placement:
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

    def __init__(self, structure: StructuredOutputs, placement: Placement) -> None:
        self._structure, self._placement = structure, placement
        self._process = placement.process
        self._choice = self._process.add_choice()
        self._tokens: list[int] = []
        self._task: asyncio.Task[None] | None = None
        self._is_closed = False

    async def mask(self, new_tokens: list[int]) -> bytes:
        """Of the tokens that may come after these, in the form that `worker.proto` gives."""
        self._tokens += new_tokens
        try:
            while True:
                try:
                    return await self._process.mask(self._choice, new_tokens)
                except ProcessEndedError:
                    self._process, new_tokens = self._placement.recover(), self._tokens
                    self._choice = self._process.add_choice()
        except GrammarError as error:
            raise self._structure.refusal(error) from None

    def advance(self, tokens: list[int], then: Callable[[bytes | RequestError], None]) -> None:
        async def work() -> None:
            try:
                mask = await self.mask(tokens)
            except RequestError as error:
                then(error)
            else:
                then(mask)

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
        """With the mask of their first token."""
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

    async def aside[T](self, work: Callable[..., T], *arguments: Any) -> T:
        """Not in the loop's own threads, which every request needs."""
        return await asyncio.get_running_loop().run_in_executor(self._threads, work, *arguments)

    async def _compile(self, structure: StructuredOutputs, count: int) -> tuple[list[Guide], bytes]:
        placement = Placement(self.processes, await self.aside(structure.lark), count)
        guides = [Guide(structure, placement) for _ in range(count)]
        try:
            return guides, await guides[0].mask([])
        except BaseException:
            for guide in guides:
                guide.close()
            raise
