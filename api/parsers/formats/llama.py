"""Llama 3.1 to 4. Whatever the template asks for, these models write calls in JSON, in Python or in a tag."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from podserve.api.parsers.formats.pythonic import PythonList
from podserve.api.parsers.json_tool_format import OBJECT_HEAD, CallSyntax, JsonToolFormat
from podserve.api.parsers.lark_builder import LarkBuilder
from podserve.api.parsers.patterns import GAP, TOOL_NAME, loosely
from podserve.api.parsers.state import ParserState, Step
from podserve.api.parsers.tool_format import CallRules

FUNCTION_TAG = CallSyntax(first="<function=", later="<function=", middle=">", tail="</function>")
JSON_LIST = CallSyntax(first="[", later=", ", last="]")
PYTHON_LIST = PythonList(template="", vocabulary=())
# The model may put these around calls, or around the text before them.
IGNORED_MARKERS = "<|python_start|>", "<|python_end|>"
PYTHON_HEAD = rf"{GAP}({TOOL_NAME})\("
# Where a call with no opener may begin. A bracket right after a word is an index.
UNMARKED_START = rf"{GAP}(?:\[{GAP})?{OBJECT_HEAD}|{GAP}(?<!\w)\[{PYTHON_HEAD}"


class Llama3Tools(JsonToolFormat):
    template_signs: Sequence[str] = ('"parameters": dictionary',)
    syntax = CallSyntax(first="<|python_tag|>", later="; ", key="parameters")
    variants = (FUNCTION_TAG,)
    is_opener_optional = True

    def _start_patterns(self) -> list[str]:
        return [*super()._start_patterns(), *map(loosely, IGNORED_MARKERS), UNMARKED_START]

    def _parse_within_content(self, state: ParserState) -> Step[bool]:
        if (yield from self.parse_calls(state)) or (yield from self._parse_unmarked_calls(state)):
            return True
        ignored = yield from state.take("|".join(map(loosely, IGNORED_MARKERS)))
        return bool(ignored)

    def _parse_unmarked_calls(self, state: ParserState) -> Step[bool]:
        """Whether anything was parsed. An opener may still come before them."""
        start = state.position
        yield from state.take(loosely(self.syntax.opener))
        if (yield from PYTHON_LIST.parse_calls(state)):
            return True
        if (yield from self._parse_run(state, self.syntax, "", known_tools_only=True)):
            return True
        if (yield from self._parse_run(state, JSON_LIST, JSON_LIST.first, known_tools_only=True)):
            return True
        state.position = start
        return False

    def _text_before_unmarked_call(self, rules: CallRules) -> str:
        return rules.text_before

    def _barred_anywhere(self, any_name: str) -> list[str]:
        json_call = rf'"name"\s*:\s*"({any_name})"\s*,\s*"(parameters|arguments)"\s*:'
        python_call = rf"\[\s*({any_name})\("
        return [*super()._barred_anywhere(any_name), json_call, python_call]

    def _barred_at_start(self, any_name: str) -> list[str]:
        # A model that began a call in Python could not finish it, so it must choose JSON.
        return [*super()._barred_at_start(any_name), r"\["]


class Llama4Tools(Llama3Tools):
    template_signs = ("<|python_start|>",)
    syntax = dataclasses.replace(Llama3Tools.syntax, first="<|python_start|>")


class PythonicTools(Llama3Tools):
    """The template asks for a list in Python, so a grammar does too."""

    template_signs = ("[func_name1(",)

    def parse_calls(self, state: ParserState) -> Step[bool]:
        return (yield from PYTHON_LIST.parse_calls(state)) or (yield from super().parse_calls(state))

    def calls_grammar(self, lark: LarkBuilder, rules: CallRules) -> str:
        return PYTHON_LIST.calls_grammar(lark, rules)

    def write_calls(self, calls: Sequence[tuple[str, Any]]) -> str:
        return PYTHON_LIST.write_calls(calls)

    def _barred_at_start(self, any_name: str) -> list[str]:
        return JsonToolFormat._barred_at_start(self, any_name)
