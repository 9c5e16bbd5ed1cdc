"""The base of the tool formats that put each argument between tags.

A string stands there as it is, with no quotes or escapes. So only the schema can tell `"2"` from `2`.
"""

import json
from collections.abc import Collection, Container
from dataclasses import dataclass
from typing import Any

from podserve.api.http.schemas import Json
from podserve.api.parsers.lark_builder import ANY_BYTES, escape_regex
from podserve.api.parsers.literals import ANY_SCALAR, IN_JSON, JSON_SCALARS, SCALARS, LiteralParser, copy_raw_string
from podserve.api.parsers.patterns import GAP, MARKER, loosely
from podserve.api.parsers.state import ParserState, Step
from podserve.api.parsers.tool_format import ToolSchema
from podserve.api.parsers.typed_tool_format import TypedToolFormat
from podserve.api.parsers.value_grammar import ValueGrammar, scalar_pattern
from podserve.api.structured_output.schema_reader import ANY_VALUE, ArgumentTypes
from podserve.api.structured_output.string_patterns import ANY_TEXT, lark_regex, string_terminal

KEY = r"[^\s<>](?:[^\n<>]{0,254}[^\s<>])?"
FIRST_CHARACTERS = {"array": r"\[", "object": r"\{", "number": "[0-9-]", "integer": "[0-9-]"}


@dataclass(frozen=True)
class ArgumentTags:
    """An argument is: `before_key`, key, `after_key`, value, `after_value`."""

    before_key: str
    after_key: str
    after_value: str


class XmlToolFormat(TypedToolFormat):
    tags: ArgumentTags
    scalars = JSON_SCALARS  # the words that are no strings, where the schema allows both

    def __init__(self, template: str, vocabulary: Container[str]) -> None:
        super().__init__(template, vocabulary)
        tags = self.tags
        self.markers = [*self.markers, *MARKER.findall(tags.before_key + tags.after_key + tags.after_value)]
        call_ends = MARKER.findall(self.syntax.tail + self.syntax.last)
        self._call_end = "|".join(map(escape_regex, call_ends))
        self._after_argument = f"{escape_regex(tags.before_key)}|{self._call_end}"
        self.arguments_start = f"{GAP}(?:{self._after_argument})"
        # Where values have lines of their own, one line break at each end belongs to the tags.
        self._has_own_lines = tags.after_value.startswith("\n")
        self._closing_tag = escape_regex(tags.after_value.strip())
        self._closer = r"\n?" + self._closing_tag if self._has_own_lines else self._closing_tag

    # Parsing

    def _parse_arguments(self, state: ParserState, name: str) -> Step[bool]:
        key_pattern = f"{loosely(self.tags.before_key)}{GAP}({KEY}){loosely(self.tags.after_key)}"
        state.add_arguments("{")
        separator = ""
        while key := (yield from state.take(key_pattern)):
            state.add_arguments(f"{separator}{json.dumps(key[1], ensure_ascii=False)}: ")
            separator = ", "
            if self._has_own_lines:
                yield from state.take("\n")
            if not (yield from self._parse_value(state, state.argument_types(name).of(key[1]))):
                return False
        is_whole = bool((yield from state.peek(f"{GAP}(?:{self._call_end})")))
        if is_whole:
            state.add_arguments("}")
        else:
            yield from state.take_last(self.arguments_start)
        return is_whole

    def _parse_value(self, state: ParserState, types: Collection[str]) -> Step[bool]:
        """Say whether it closed. What is of none of the types is a string."""
        if "string" in types:
            is_literal = yield from self._parse_if_literal(state, types)
            if is_literal:
                return True
        elif bracket := (yield from state.take(GAP + r"([\[({])")):
            yield from LiteralParser(state, state.add_arguments).parse(bracket[1], is_object=bracket[1] == "{")
            yield from state.skip_space()
            # Anything more makes the JSON invalid, but is not lost.
            return (yield from copy_raw_string(state, state.add_arguments, self._closer, self._after_argument))
        elif (yield from self._parse_scalar(state, f"{GAP}({ANY_SCALAR}){GAP}")):
            return True

        state.add_arguments('"')
        is_closed = yield from copy_raw_string(state, state.add_arguments, self._closer, self._after_argument)
        if is_closed:
            state.add_arguments('"')
        return is_closed

    def _parse_if_literal(self, state: ParserState, types: Collection[str]) -> Step[bool]:
        """Parse a value that could be a string, if all of it is a literal of another type. That waits for its end."""
        words = self._scalar_words(types)
        if words and (yield from self._parse_scalar(state, f"({words})")):
            return True
        brackets = "|".join(FIRST_CHARACTERS[name] for name in ("array", "object") if name in types)
        start = state.position
        if brackets and (bracket := (yield from state.take(brackets))):
            pieces: list[str] = []
            parser = LiteralParser(state, pieces.append, is_exact=True)
            if (yield from parser.parse(bracket[0], bracket[0] == "{")) and (yield from self._take_value_end(state)):
                state.add_arguments("".join(pieces))
                return True
        state.position = start
        return False

    def _parse_scalar(self, state: ParserState, pattern: str) -> Step[bool]:
        start = state.position
        scalar = yield from state.take(pattern + self._closer)
        if scalar and (yield from state.is_before(self.arguments_start)):
            state.add_arguments(IN_JSON.get(scalar[1], scalar[1]))
            return True
        state.position = start
        return False

    def _take_value_end(self, state: ParserState) -> Step[bool]:
        if not (yield from state.take(self._closer)):
            return False
        return (yield from state.is_before(self.arguments_start))

    def _scalar_words(self, types: Collection[str]) -> str:
        return "|".join(pattern for name, pattern in self.scalars.items() if name in types)

    # Grammar

    def _arguments_grammar(self, values: ValueGrammar, tool: ToolSchema) -> str:
        lark, types = values.lark, ArgumentTypes(tool.schema)

        def member(key: str | None, terminal: str, schema: Any) -> str:
            value = self._value_grammar(values, values.alternatives(schema), types.of(key))
            return f"{lark.literal(self.tags.before_key)} {lark.text_then(terminal, self.tags.after_key)} {value}"

        return values.arguments(member, separator="", key_pattern=KEY)

    def _value_grammar(self, values: ValueGrammar, options: list[Json], parsed_types: Collection[str]) -> str:
        """With the tag that closes the value. `parsed_types` are those that the parser will look for."""
        lark, closer = values.lark, self.tags.after_value
        barred = self._closing_tag + self.arguments_start
        if options == ANY_VALUE:
            return lark.text_until(lark_regex(ANY_TEXT), closer, barred)

        branches, strings = [], []
        # What a string may not be. The lexer never goes back, so a rule must differ from it at its first character.
        words = self._scalar_words(parsed_types)
        non_strings = [lark_regex(words)] if words else []
        ruled_types = {"array", "object"} & set(parsed_types)
        spellings = self.scalars if "string" in parsed_types else SCALARS
        for option in options:
            type_name = option["type"]
            if type_name == "string":
                strings.append(string_terminal(option))
            elif type_name in SCALARS and (pattern := scalar_pattern(option, spellings)):
                branches.append(lark.text_then(lark_regex(pattern), closer))
            else:
                branches.append(f"{values.plain_value(option)} {lark.literal(closer)}")
                ruled_types.add(type_name)
        non_strings += [f"(/{FIRST_CHARACTERS[name]}/ {ANY_BYTES})" for name in sorted(ruled_types)]
        if strings:
            exclusions = "".join(f" & ~{terminal}" for terminal in non_strings)
            branches.append(lark.text_until(f"({' | '.join(strings)}){exclusions}", closer, barred))
        return lark.rule(" | ".join(branches))

    # History

    def _write_arguments(self, arguments: Json) -> str:
        tags, written = self.tags, ""
        for key, value in arguments.items():
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            written += tags.before_key + key + tags.after_key + text + tags.after_value
        return written
