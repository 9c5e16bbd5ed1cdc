"""Structured output. The Api works out which tokens may come next, and the engine only passes that on to the sampler.

So a slow grammar delays no step, and its state outlives any engine.
"""

import asyncio
import functools
import itertools
import json
import subprocess
import sys
import zlib
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Any, Self

from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from ..config.limits import MAX_GRAMMAR_CHARACTERS
from .errors import RequestError
from .parsing import parse_json

# With no bound, a model that is unsure may write white space until its tokens run out.
JSON_OPTIONS = {"whitespace_pattern": r"[\x20\n\t]{1,24}"}
LIMITS = LLParserLimits(verbose_errors=False)
TRIAL = [sys.executable, "-P", str(Path(__file__).with_name("grammar_trial.py"))]

ONE_OF = "The branches of a oneOf may overlap. Write anyOf."


def json_rule(schema: dict[str, Any]) -> str:
    """The right side of a Lark rule for JSON that follows the schema."""
    return "%json " + json.dumps(schema | {"x-guidance": JSON_OPTIONS})


@functools.lru_cache(maxsize=256)
def _try(grammar: str) -> dict[str, str]:
    trial = subprocess.run(TRIAL, input=json.dumps(grammar), capture_output=True, text=True)
    return json.loads(trial.stdout or '{"error": "It is too complex: use fewer or less deeply nested rules."}')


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

    def error(self, problem: str) -> RequestError:
        return RequestError(" ".join(problem.split())[:500], self._field)

    def lark(self) -> str:
        """It takes a tenth of a second or more for a new structure, so call it through `Grammars.aside`."""
        if len(self.model_dump_json(exclude_none=True)) > MAX_GRAMMAR_CHARACTERS:
            raise self.error(f"A schema or a grammar may have {MAX_GRAMMAR_CHARACTERS} characters at most.")
        if "error" in (verdict := _try(self._source())):
            problem = ONE_OF if "coerce_one_of" in verdict["error"] else verdict["error"]
            raise self.error(f"This cannot be enforced. {problem}")
        return verdict["lark"]

    def _source(self) -> str:
        if self.choice:
            return "start: " + " | ".join(map(json.dumps, self.choice))
        if self.regex is not None:
            return json.loads(LLMatcher.grammar_from_regex(self.regex))["grammars"][0]["lark_grammar"]
        if self.grammar is not None:
            return self.grammar
        return "start: " + json_rule({"type": "object"} if self.json_schema is None else self.json_schema)


class Guide:
    """Follows one choice through its grammar."""

    def __init__(self, matcher: LLMatcher, structure: StructuredOutputs, threads: ThreadPoolExecutor) -> None:
        self._matcher, self._structure, self._threads = matcher, structure, threads

    def mask(self) -> bytes:
        """Of the tokens that may come next, in the form that `worker.proto` gives."""
        bits = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            raise self._structure.error(f"This cannot be enforced. {self._matcher.get_error()}")
        return zlib.compress(bits, 1)

    def advance(self, tokens: list[int], then: Callable[[bytes | RequestError], None]) -> None:
        def work() -> bytes | RequestError:
            self._matcher.consume_tokens(tokens)
            try:
                return self.mask()
            except RequestError as error:
                return error

        asyncio.get_running_loop().run_in_executor(self._threads, work).add_done_callback(lambda it: then(it.result()))


class Grammars:
    def __init__(self, tokenizer_json: str, end_tokens: Collection[int]) -> None:
        # Apart, so that new grammars do not hold up the answers under way.
        self._compiling = ThreadPoolExecutor(2, "podserve-grammar")
        self._following = ThreadPoolExecutor(4, "podserve-mask")
        self._can_end = bool(end_tokens)
        # It holds the GIL for as long as it takes, so it is done before there are streams.
        self._tokenizer = self._compiling.submit(LLTokenizer, tokenizer_json, eos_token=sorted(end_tokens))

    async def guides(self, structure: StructuredOutputs, count: int) -> tuple[list[Guide], bytes]:
        """With the mask of their first token."""
        return await self.aside(self._compile, structure, count)

    async def aside[T](self, work: Callable[..., T], *arguments: Any) -> T:
        """Not in the loop's own threads, which every request needs."""
        return await asyncio.get_running_loop().run_in_executor(self._compiling, work, *arguments)

    def _compile(self, structure: StructuredOutputs, count: int) -> tuple[list[Guide], bytes]:
        if error := "It has no end token." if not self._can_end else self._tokenizer.exception():
            raise structure.error(f"This model's tokenizer allows no structured output. {error}")
        grammar = LLMatcher.grammar_from_lark(structure.lark())
        matcher = LLMatcher(self._tokenizer.result(), grammar, log_level=0, limits=LIMITS)
        guides = [Guide(matcher, structure, self._following)]
        mask = guides[0].mask()
        return guides + [Guide(matcher.deep_copy(), structure, self._following) for _ in range(count - 1)], mask
