"""Llama 3.1 to 4. Whatever the template asks for, these models write calls in JSON, in Python or in a tag."""

import dataclasses
from collections.abc import Sequence

from podserve.api.parsers.formats.python_literals import arguments_as_json
from podserve.api.parsers.json_tool_format import OBJECT_HEAD, CallSyntax, JsonToolFormat
from podserve.api.parsers.patterns import GAP, TOOL_NAME, loosely
from podserve.api.parsers.state import ParserState, Step, discard
from podserve.api.parsers.tool_format import CallRules

FUNCTION_TAG = CallSyntax(first="<function=", later="<function=", middle=">", tail="</function>")
JSON_LIST = CallSyntax(first="[", later=", ", last="]")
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
        if (yield from _parse_python_calls(state)):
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
    template_signs = ("[func_name1(",)


def _parse_python_calls(state: ParserState) -> Step[bool]:
    """Parse `[name(key=value), ...]`. A call is sent only once whole, and is content unless it has literals."""
    start = state.position
    lead = r"\["
    while head := (yield from state.take(GAP + lead + PYTHON_HEAD)):
        if head[1] not in state.tools:
            state.position = head.start()
            break
        is_closed = yield from _skip_to_closing_parenthesis(state)
        arguments = arguments_as_json(state.text[head.end() : state.position - 1]) if is_closed else None
        if arguments is None:
            state.add_content(state.text[head.start() : state.position])
            return True
        state.begin_call(head[1])
        state.add_arguments(arguments)
        state.last_call_is_whole = True
        lead = ","
    if state.position == start:
        return False
    yield from state.take(rf"{GAP}(?:,{GAP})?\]")
    yield from state.take_last(GAP)
    return True


def _skip_to_closing_parenthesis(state: ParserState) -> Step[bool]:
    """Pass over Python up to the parenthesis that closes an open one, and say whether it came."""
    depth = 1
    while found := (yield from state.copy_until("[()'\"]", discard)):
        if found[0] == "(":
            depth += 1
        elif found[0] == ")":
            depth -= 1
        else:
            yield from _skip_string(state, quote=found[0])
        if depth == 0:
            return True
    return False


def _skip_string(state: ParserState, quote: str) -> Step[None]:
    """Its first quote has been passed."""
    if (yield from state.take(quote * 2)):
        quote *= 3
    while found := (yield from state.copy_until(rf"\\.|{quote}", discard)):
        if found[0] == quote:
            return
