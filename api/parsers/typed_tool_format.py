"""The base of the tool formats whose arguments are not JSON, and are typed by the tool's schema."""

import abc
from collections.abc import Container, Sequence
from typing import Any

from podserve.api.errors import RequestError
from podserve.api.http.schemas import Json
from podserve.api.parsers.json_tool_format import CallSyntax
from podserve.api.parsers.lark_builder import LarkBuilder
from podserve.api.parsers.literals import LiteralParser
from podserve.api.parsers.patterns import GAP, MARKER, TOOL_NAME, loosely, split_at_markers
from podserve.api.parsers.state import ParserState, Step
from podserve.api.parsers.tool_format import CallRules, ToolFormat, ToolSchema
from podserve.api.parsers.value_grammar import ValueGrammar
from podserve.api.structured_output.schema_reader import SchemaError


class TypedToolFormat(ToolFormat):
    syntax: CallSyntax
    arguments_start = ""  # a pattern for what must follow the name and `middle`, or it is no call
    value_grammar = ValueGrammar

    def __init__(self, template: str, vocabulary: Container[str]) -> None:
        self.openers = [self.syntax.opener]
        self.markers = self.syntax.markers

    @abc.abstractmethod
    def _parse_arguments(self, state: ParserState, name: str) -> Step[bool]:
        """Report them as a JSON object, and say whether they came to their end."""

    @abc.abstractmethod
    def _arguments_grammar(self, values: ValueGrammar, tool: ToolSchema) -> str:
        """An expression for all between the syntax's `middle` and `tail`."""

    @abc.abstractmethod
    def _write_arguments(self, arguments: Json) -> str:
        """All between the syntax's `middle` and `tail`."""

    def parse_calls(self, state: ParserState) -> Step[bool]:
        return self._parse_run(state, self.syntax.first)

    def calls_grammar(self, lark: LarkBuilder, rules: CallRules) -> str:
        syntax = self.syntax
        arguments = {tool.name: self._arguments_rule(lark, tool) for tool in rules.tools}

        def call(lead: str, text_before: str = "") -> str:
            heads = {name: lark.text_then(text_before, lead + name + syntax.middle) for name in arguments}
            branches = " | ".join(f"{heads[name]} {rule}" for name, rule in arguments.items())
            return lark.rule(f"({branches}) {lark.literal(syntax.tail)}")

        if MARKER.match(syntax.first):
            first = f"{lark.text_then(rules.text_before, syntax.opener)} {call(syntax.after_opener)}"
        else:  # Only with the name does the opener differ from other text.
            first = call(syntax.first, rules.text_before)
        # Templates put line breaks around calls. Beside a structure, one would leave the model no choice but to call.
        if not (rules.text_before or rules.needs_opener):
            first = rf"/\n{{1,2}}/? {first}"
        later = f"{call(syntax.later)}*" if rules.is_parallel else ""
        return f'{first} {later} {lark.literal(syntax.last)} "\\n"?'

    def write_calls(self, calls: Sequence[tuple[str, Any]]) -> str:
        syntax, written = self.syntax, []
        for name, arguments in calls:
            as_object = arguments if isinstance(arguments, dict) else {"INVALID_JSON": arguments}
            written.append(name + syntax.middle + self._write_arguments(as_object) + syntax.tail)
        return syntax.first + syntax.later.join(written) + syntax.last

    def _parse_run(self, state: ParserState, lead: str, known_tools_only: bool = False) -> Step[bool]:
        """Parse calls in a row, if one begins here."""
        if not (yield from self._parse_call(state, lead, known_tools_only)):
            return False
        while (yield from self._parse_call(state, self.syntax.later, known_tools_only)):
            pass
        yield from self._take_each(state, self.syntax.last)
        yield from state.take_last(GAP)
        return True

    def _parse_call(self, state: ParserState, lead: str, known_tools_only: bool) -> Step[bool]:
        head_pattern = f"{loosely(lead)}{GAP}({TOOL_NAME}){loosely(self.syntax.middle)}"
        head = yield from state.peek(f"({head_pattern}){self.arguments_start}")
        if not head or (known_tools_only and head[2] not in state.tools):
            return False
        state.position = head.end(1)
        state.begin_call(head[2])
        state.last_call_is_whole = yield from self._parse_arguments(state, name=head[2])
        yield from self._take_each(state, self.syntax.tail)
        return True

    def _parse_bracketed(self, state: ParserState, name: str) -> Step[bool]:
        """Parse arguments in the brackets that `middle` opened."""
        types_of = state.argument_types(name).of
        return LiteralParser(state, state.add_arguments, types_of=types_of).parse(self.syntax.middle, is_object=True)

    def _take_each(self, state: ParserState, closing_tags: str) -> Step[None]:
        """The model may leave any of them out."""
        for part in split_at_markers(closing_tags):
            yield from state.take(loosely(part))

    def _arguments_rule(self, lark: LarkBuilder, tool: ToolSchema) -> str:
        try:
            return lark.rule(self._arguments_grammar(self.value_grammar(lark, tool.schema, tool.is_strict), tool))
        except SchemaError as error:
            raise RequestError(f"The schema of {tool.name} cannot be enforced. {error}"[:500], "tools") from None
