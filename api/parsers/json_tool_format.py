"""The base of the tool formats whose arguments are a JSON object."""

import json
from collections.abc import Collection, Container, Sequence
from dataclasses import dataclass
from typing import Any

import pydantic_core
import regex

from podserve.api.parsers.lark_builder import LarkBuilder, escape_regex
from podserve.api.parsers.patterns import GAP, MARKER, TOOL_NAME, loosely, split_at_markers
from podserve.api.parsers.state import ParserState, Sink, Step
from podserve.api.parsers.tool_format import CallRules, ToolFormat
from podserve.api.structured_output.json_schemas import json_rule

_TYPE_FIELD = rf'(?:"type"{GAP}:{GAP}"function"{GAP},{GAP})?'
# A call as one object, up to its arguments and from their end.
OBJECT_HEAD = rf'\{{{GAP}{_TYPE_FIELD}"name"{GAP}:{GAP}"({TOOL_NAME})"{GAP},{GAP}"(?:arguments|parameters)"{GAP}:'
OBJECT_TAIL = rf'(?:{GAP},{GAP}"(?:id|type)"{GAP}:{GAP}"[\w-]{{0,64}}")*{GAP}\}}'


@dataclass(frozen=True)
class CallSyntax:
    """Two calls are: `first`, call, `tail`, `later`, call, `tail`, `last`.

    A call is its name, `middle` and its arguments. With no `middle`, it is a JSON object with the arguments at `key`.
    """

    first: str
    later: str = ""  # Without it, an output has one call.
    middle: str = ""
    key: str = "arguments"
    tail: str = ""
    last: str = ""
    after_name: str = ""  # a pattern for what the model puts before `middle`, which is passed over

    @property
    def opener(self) -> str:
        marker = MARKER.search(self.first)
        return marker[0] if marker else self.first

    @property
    def after_opener(self) -> str:
        return self.first.removeprefix(self.opener)

    @property
    def markers(self) -> list[str]:
        return MARKER.findall(self.first + self.middle + self.tail + self.last)

    def before_arguments(self, name: str) -> str:
        return name + self.middle if self.middle else f'{{"name": "{name}", "{self.key}": '

    @property
    def after_arguments(self) -> str:
        return self.tail if self.middle else "}" + self.tail


def copy_json_object(state: ParserState, sink: Sink, markers: Sequence[str]) -> Step[bool]:
    """Copy the object that begins here, and say whether it closed. A marker ends one that lacks a brace."""
    in_string_pattern = r'\\.|"'
    outside_pattern = "|".join(['["{}]', *map(regex.escape, markers)])
    depth, in_string = 0, False
    while found := (yield from state.copy_until(in_string_pattern if in_string else outside_pattern, sink)):
        if found[0] in markers:
            state.position = found.start()
            break
        sink(found[0])
        if found[0] == '"':
            in_string = not in_string
        elif found[0] == "{":
            depth += 1
        elif found[0] == "}":
            depth -= 1
        if depth == 0 and not in_string:
            return True
    return False


class JsonToolFormat(ToolFormat):
    syntax: CallSyntax  # what the template asks for
    variants: Sequence[CallSyntax] = ()  # other ways in which these models write calls
    is_opener_optional = False  # At the start of an output, the model may leave it out.

    def __init__(self, template: str, vocabulary: Container[str]) -> None:
        self._syntaxes = [self.syntax, *self.variants]
        self.openers = list(dict.fromkeys(syntax.opener for syntax in self._syntaxes))
        self.markers = [marker for syntax in self._syntaxes for marker in syntax.markers]
        self.has_parallel_calls = bool(self.syntax.later)

    def parse_calls(self, state: ParserState) -> Step[bool]:
        for syntax in self._syntaxes:
            if (yield from self._parse_run(state, syntax, syntax.first)):
                return True
        return False

    def parse_content(self, state: ParserState) -> Step[None]:
        if self.is_opener_optional:
            yield from self._parse_run(state, self.syntax, self.syntax.after_opener, known_tools_only=True)
        yield from super().parse_content(state)

    def calls_grammar(self, lark: LarkBuilder, rules: CallRules) -> str:
        syntax = self.syntax
        arguments = {
            tool.name: lark.rule(json_rule(tool.schema, strict=tool.is_strict, lenient=not tool.is_strict))
            for tool in rules.tools
        }

        def call(lead: str, text_before: str = "") -> str:
            branches = [
                f"{self._head_grammar(lark, text_before, lead, name)} {rule}" for name, rule in arguments.items()
            ]
            return lark.rule(f"({' | '.join(branches)}) {lark.literal(syntax.after_arguments)}")

        openers = " | ".join(lark.text_then(rules.text_before, opener) for opener in self._enforceable_openers())
        first = f"({openers}) {call(syntax.after_opener)}"
        if self.is_opener_optional and not rules.needs_opener:
            first = f"({first} | {call(syntax.after_opener, self._text_before_unmarked_call(rules))})"
        later = f"{call(syntax.later)}*" if rules.is_parallel and syntax.later else ""
        return f"{first} {later} {lark.literal(syntax.last)}"

    def content_grammar(self, lark: LarkBuilder, tool_names: Collection[str]) -> str:
        any_name = "|".join(escape_regex(name) for name in sorted(tool_names))
        return lark.text_without(self._barred_anywhere(any_name), self._barred_at_start(any_name))

    def write_calls(self, calls: Sequence[tuple[str, Any]]) -> str:
        syntax = self.syntax
        written = [
            self._write_head(name, number) + json.dumps(arguments, ensure_ascii=False) + syntax.after_arguments
            for number, (name, arguments) in enumerate(calls)
        ]
        return syntax.first + syntax.later.join(written) + syntax.last

    def _head_grammar(self, lark: LarkBuilder, text_before: str, lead: str, name: str) -> str:
        """Up to the arguments. The lead and the name are one terminal, since the lexer never goes back."""
        return lark.text_then(text_before, lead + self.syntax.before_arguments(name))

    def _write_head(self, name: str, number: int) -> str:
        return self.syntax.before_arguments(name)

    def _parse_run(
        self, state: ParserState, syntax: CallSyntax, lead: str, known_tools_only: bool = False
    ) -> Step[bool]:
        """Parse calls in a row, if one begins here. Without an opener, only a tool's name tells one from other JSON."""
        if not (yield from self._parse_call(state, syntax, lead, known_tools_only)):
            return False
        while (yield from self._parse_call(state, syntax, syntax.later, known_tools_only)):
            pass
        for part in split_at_markers(syntax.last):  # The model may leave a closing tag out.
            yield from state.take(loosely(part))
        yield from state.take_last(GAP)
        return True

    def _parse_call(self, state: ParserState, syntax: CallSyntax, lead: str, known_tools_only: bool) -> Step[bool]:
        start = state.position
        head_pattern = rf"({TOOL_NAME}){syntax.after_name}{loosely(syntax.middle)}" if syntax.middle else OBJECT_HEAD
        head = yield from state.take(loosely(lead) + GAP + head_pattern + GAP + r"\{")
        if head:
            is_call = not known_tools_only or head[1] in state.tools
            if is_call:
                yield from self._stream_call(state, syntax, name=head[1])
        elif syntax.middle:
            is_call = False
        else:
            is_call = yield from self._parse_whole_object(state, syntax, lead, known_tools_only)
        if not is_call:
            state.position = start
            return False
        yield from state.take(loosely(syntax.tail))
        return True

    def _stream_call(self, state: ParserState, syntax: CallSyntax, name: str) -> Step[None]:
        state.begin_call(name)
        state.position -= 1  # The head took the brace that opens the arguments.
        state.last_call_is_whole = yield from copy_json_object(state, state.add_arguments, self._markers_of(syntax))
        if not syntax.middle:
            yield from state.take(OBJECT_TAIL)

    def _parse_whole_object(
        self, state: ParserState, syntax: CallSyntax, lead: str, known_tools_only: bool
    ) -> Step[bool]:
        """Parse a call in an unusual shape, as when its name comes last. It cannot be sent until it is whole."""
        if state.position < state.no_call_before or not (yield from state.take(loosely(lead + " {"))):
            return False
        state.position -= 1
        pieces: list[str] = []
        yield from copy_json_object(state, pieces.append, self._markers_of(syntax))
        state.no_call_before = state.position  # Or nested objects would be parsed again and again.
        try:
            call = pydantic_core.from_json("".join(pieces), allow_inf_nan=False)
        except ValueError:
            return False
        name = call.pop("name", None)
        arguments = call.pop("arguments" if "arguments" in call else "parameters", {})
        if not isinstance(name, str) or call.keys() - {"id", "type"}:
            return False
        is_name = name in state.tools if known_tools_only else regex.fullmatch(TOOL_NAME, name)
        if not is_name:
            return False
        state.begin_call(name)
        state.add_arguments(arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False))
        state.last_call_is_whole = True
        return True

    def _markers_of(self, syntax: CallSyntax) -> list[str]:
        """Those that end an unclosed object. After the usual syntax, the model may go on in any variant."""
        syntaxes = self._syntaxes if syntax is self.syntax else [syntax]
        return [marker for variant in syntaxes for marker in variant.markers]

    def _enforceable_openers(self) -> list[str]:
        """A grammar allows a variant only if nothing but its opener differs."""
        alike = [
            syntax.opener
            for syntax in self._syntaxes
            if syntax.after_opener == self.syntax.after_opener and not syntax.middle
        ]
        return alike or [self.syntax.opener]

    def _text_before_unmarked_call(self, rules: CallRules) -> str:
        return ""  # The opener is optional only at the start.

    def _barred_anywhere(self, any_name: str) -> list[str]:
        return [escape_regex(opener) for opener in self.openers]

    def _barred_at_start(self, any_name: str) -> list[str]:
        if not self.is_opener_optional:
            return []
        return [rf'\[?\s*\{{\s*"name"\s*:\s*"(({any_name})"|[^"]*"\s*,\s*"{self.syntax.key}")']
