"""Turns values into JSON as they arrive, from the syntax of JSON, of Python or of Gemma 4."""

import json
import re
import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass

import regex

from podserve.api.parsers.patterns import GAP
from podserve.api.parsers.state import Cursor, Sink, Step

GEMMA_QUOTE = '<|"|>'
AFTER_GEMMA_STRING = r"[,:}\]]|<tool_call\|>"
QUOTE = rf"""['"]|{regex.escape(GEMMA_QUOTE)}"""
BARE_KEY = r"""[^\s:=,(){}\[\]<'"](?:[^\n:=,(){}\[\]<'"]{0,254}[^\s:=,(){}\[\]<'"])?"""
CLOSING_BRACKETS = {"[": "]", "(": ")", "{": "}"}

INTEGER = "-?(?:0|[1-9][0-9]*)"
NUMBER = rf"{INTEGER}(?:\.[0-9]+)?(?:[eE][+-]?[0-9]{{1,3}})?"
JSON_SCALARS = {"integer": INTEGER, "number": NUMBER, "boolean": "true|false", "null": "null"}
SCALARS = JSON_SCALARS | {"boolean": "true|false|True|False", "null": "null|None"}
ANY_SCALAR = "|".join(SCALARS.values())
IN_JSON = {"True": "true", "False": "false", "None": "null"}

ESCAPED = {"n": "\n", "r": "\r", "t": "\t", "b": "\b", "f": "\f", "\\": "\\", "'": "'", '"': '"', "/": "/", "\n": ""}
HEX_DIGITS = {"x": 2, "u": 4, "U": 8}
SURROGATES = range(0xD800, 0xE000)


def _within_json_string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


def copy_raw_string(cursor: Cursor, sink: Sink, closer: str, follows: str) -> Step[bool]:
    """Copy a string that has no escapes, without its quotes, and say whether it closed.

    It may hold its own closer, so that ends it only if the pattern `follows` comes next.
    """
    while found := (yield from cursor.copy_until(closer, lambda text: sink(_within_json_string(text)))):
        if (yield from cursor.is_before(f"{GAP}(?:{follows})")):
            return True
        sink(_within_json_string(found[0]))
    return False


def _copy_string(cursor: Cursor, sink: Sink, quote: str) -> Step[bool]:
    """Its first quote has been passed."""
    if quote == GEMMA_QUOTE:
        return (yield from copy_raw_string(cursor, sink, regex.escape(quote), AFTER_GEMMA_STRING))
    if (yield from cursor.take(quote * 2)):
        quote *= 3
    while found := (yield from cursor.copy_until(rf"\\.|{quote}", lambda text: sink(_within_json_string(text)))):
        if found[0] == quote:
            return True
        sink((yield from _parse_escape(cursor, letter=found[0][1])))
    return False


def _parse_escape(cursor: Cursor, letter: str) -> Step[str]:
    if letter not in HEX_DIGITS:
        return _within_json_string(ESCAPED.get(letter, "\\" + letter))
    digits = yield from cursor.take(f"[0-9a-fA-F]{{{HEX_DIGITS[letter]}}}")
    if not digits or int(digits[0], 16) > sys.maxunicode:
        return _within_json_string("\\" + letter + (digits[0] if digits else ""))
    code = int(digits[0], 16)
    return f"\\u{code:04x}" if code in SURROGATES else _within_json_string(chr(code))  # Half a pair is no text.


@dataclass
class _Container:
    is_object: bool
    closing: str
    has_items: bool = False
    needs_comma: bool = False


class LiteralParser:
    """Parses one list or object. It mends slips, such as a missing comma or a word without quotes, unless `is_exact`.

    `types_of` gives the types that a key of the outermost object may have. A scalar of another type is converted.
    """

    def __init__(
        self,
        cursor: Cursor,
        sink: Sink,
        is_exact: bool = False,
        types_of: Callable[[str], Collection[str]] | None = None,
    ) -> None:
        self._cursor = cursor
        self._sink = sink
        self._is_exact = is_exact
        self._types_of = types_of
        self._containers: list[_Container] = []  # the open ones. Recursion would limit their depth.

    def parse(self, bracket: str, is_object: bool) -> Step[bool]:
        """Its bracket has been passed. Say whether it closed, and if not, stop before what could not be parsed."""
        self._open(bracket, is_object)
        while self._containers:
            container = self._containers[-1]
            yield from self._cursor.skip_space()
            if (yield from self._cursor.take(regex.escape(container.closing))):
                self._sink("}" if container.is_object else "]")
                self._containers.pop()
            elif container.needs_comma and (yield from self._cursor.take(",")):
                container.needs_comma = False
            elif (container.needs_comma and self._is_exact) or not (yield from self._parse_item(container)):
                return False
        return True

    def _open(self, bracket: str, is_object: bool) -> None:
        self._sink("{" if is_object else "[")
        self._containers.append(_Container(is_object, CLOSING_BRACKETS[bracket]))

    def _parse_item(self, container: _Container) -> Step[bool]:
        lead = ", " if container.has_items else ""
        container.has_items = container.needs_comma = True
        if not container.is_object:
            return (yield from self._parse_value(lead, types=None))
        start = self._cursor.position
        key = yield from self._parse_key()
        if key is None or not (yield from self._cursor.take(f"{GAP}[:=]")):
            self._cursor.position = start
            return False
        self._sink(f'{lead}"{key}": ')
        yield from self._cursor.skip_space()
        is_outermost = len(self._containers) == 1
        types = self._types_of(json.loads(f'"{key}"')) if self._types_of and is_outermost else None
        return (yield from self._parse_value("", types))

    def _parse_key(self) -> Step[str | None]:
        """As JSON has it between its quotes."""
        if quote := (yield from self._cursor.take(QUOTE)):
            pieces: list[str] = []
            is_closed = yield from _copy_string(self._cursor, pieces.append, quote[0])
            return "".join(pieces) if is_closed else None
        bare = None if self._is_exact else (yield from self._cursor.take(f"({BARE_KEY}){GAP}[:=]"))
        if not bare:
            return None
        self._cursor.position = bare.end(1)
        return _within_json_string(bare[1])

    def _parse_value(self, lead: str, types: Collection[str] | None) -> Step[bool]:
        cursor = self._cursor
        if bracket := (yield from cursor.take(r"[\[({]")):
            self._sink(lead)
            self._open(bracket[0], is_object=bracket[0] == "{")
            return True
        quote = yield from cursor.take(QUOTE)
        if not quote:
            return (yield from self._parse_bare_value(lead, types))
        if types and "string" not in types:
            scalar = yield from cursor.take(f"({ANY_SCALAR}){regex.escape(quote[0])}")
            if scalar:
                self._sink(lead + IN_JSON.get(scalar[1], scalar[1]))
                return True
        self._sink(lead + '"')
        is_closed = yield from _copy_string(cursor, self._sink, quote[0])
        if is_closed:
            self._sink('"')
        return is_closed

    def _parse_bare_value(self, lead: str, types: Collection[str] | None) -> Step[bool]:
        start = self._cursor.position
        pieces: list[str] = []
        end = yield from self._cursor.copy_until(r"""[\n,(){}\[\]<'"]""", pieces.append)
        word = "".join(pieces).rstrip()
        is_scalar = bool(re.fullmatch(ANY_SCALAR, word))
        is_cut_off = end is not None and end[0] in "({['\""
        if not word or is_cut_off or (self._is_exact and not is_scalar):
            self._cursor.position = start
            return False
        self._cursor.position = start + len(word)
        value = IN_JSON.get(word, word)
        wants_string = types is not None and set(types) <= {"string", "null"} and value != "null"
        self._sink(lead + (value if is_scalar and not wants_string else json.dumps(word, ensure_ascii=False)))
        return True
