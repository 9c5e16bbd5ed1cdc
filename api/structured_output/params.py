"""The `structured_outputs` of a request, and the grammar that it stands for."""

import itertools
import json
from typing import Annotated, Any, Self

from llguidance import LLMatcher
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from podserve.api.errors import RequestError
from podserve.api.http.json_parser import parse_json
from podserve.api.structured_output.gbnf import as_lark
from podserve.api.structured_output.json_schemas import json_rule
from podserve.common.grammar.processes import GrammarError
from podserve.config.limits import MAX_GRAMMAR_CHARACTERS

MAX_KEYS = 8  # more than there are fields
MAX_ERROR_CHARACTERS = 500


def _parsed_if_text(schema: Any) -> Any:
    return parse_json(schema) if isinstance(schema, str) else schema


class StructuredOutputs(BaseModel):
    """What an output must be. The names and meanings are vLLM's."""

    model_config = ConfigDict(extra="forbid")

    json_schema: Annotated[dict[str, Any] | None, BeforeValidator(_parsed_if_text)] = Field(None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = Field(None, min_length=1, fail_fast=True)
    grammar: str | None = None  # Lark or GBNF
    # Only the server sets these.
    _param: str = "structured_outputs"
    _fallback: "StructuredOutputs | None" = None
    _part: "StructuredOutputs | None" = None

    @model_validator(mode="before")
    @classmethod
    def _few_keys_without_nulls(cls, given: Any) -> Any:
        """Pydantic would list every unknown key, and hold the GIL meanwhile."""
        if not isinstance(given, dict):
            return given
        items = ((key, value) for key, value in given.items() if value is not None)
        return dict(itertools.islice(items, MAX_KEYS))

    @model_validator(mode="after")
    def _has_one_kind(self) -> Self:
        given = [name for name, value in self if value not in (None, False)]
        if len(given) != 1:
            raise ValueError("Give exactly one of json, json_object, regex, choice and grammar")
        return self

    def for_param(self, param: str) -> Self:
        """Errors then name the parameter that it was made from."""
        self._param = param
        return self

    @property
    def param(self) -> str:
        return self._param

    def with_fallback(self, fallback: "StructuredOutputs") -> Self:
        """That is used if this one cannot be compiled."""
        self._fallback = fallback
        return self

    @property
    def fallback(self) -> "StructuredOutputs | None":
        return self._fallback

    def with_part(self, part: "StructuredOutputs") -> Self:
        """If this one cannot be compiled, the part is tried alone, so that its errors name its own parameter."""
        self._part = part
        return self

    @property
    def part(self) -> "StructuredOutputs | None":
        return self._part

    def error(self, problem: str) -> RequestError:
        return RequestError(" ".join(problem.split())[:MAX_ERROR_CHARACTERS], self._param)

    def unenforceable(self, error: GrammarError) -> RequestError:
        problem = str(error)
        if "'coerce_one_of'" in problem:  # llguidance's errors are only text, and no client can set this option.
            problem = "The branches of a oneOf may overlap. Write anyOf."
        return self.error(f"This cannot be enforced. {problem}")

    def lark(self) -> str:
        """It is slow for a large schema or new GBNF, so call it through `GrammarChecker.in_thread`."""
        if len(self.model_dump_json(exclude_none=True)) > MAX_GRAMMAR_CHARACTERS:
            raise self.error(f"A schema or a grammar may have {MAX_GRAMMAR_CHARACTERS} characters at most.")
        if self.choice:  # As one terminal, since a rule may have only 2,000 branches.
            return "start: CHOICE\nCHOICE: " + " | ".join(map(json.dumps, self.choice))
        if self.regex is not None:
            return json.loads(LLMatcher.grammar_from_regex(self.regex))["grammars"][0]["lark_grammar"]
        if self.grammar is not None:
            try:
                return as_lark(self.grammar)
            except GrammarError as error:
                raise self.unenforceable(error) from None
        schema = {"type": "object"} if self.json_schema is None else self.json_schema
        return "start: " + json_rule(schema)
