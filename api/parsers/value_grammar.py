"""Grammars for values that follow a schema, in syntaxes other than JSON. `literals.py` parses what they allow."""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any

import regex

from podserve.api.http.schemas import Json
from podserve.api.parsers.lark_builder import LarkBuilder
from podserve.api.parsers.literals import AFTER_GEMMA_STRING, BARE_KEY, GEMMA_QUOTE, IN_JSON, SCALARS
from podserve.api.parsers.patterns import GAP
from podserve.api.structured_output.json_schemas import WHITE_SPACE, SchemaRewriter
from podserve.api.structured_output.schema_reader import (
    ANY_VALUE,
    NUMBER_KEYWORDS,
    SchemaReader,
    property_schema,
)
from podserve.api.structured_output.string_patterns import FORMAT_PATTERNS, lark_regex, lark_string, string_terminal
from podserve.config.limits import MAX_GRAMMAR_CHARACTERS

DOUBLE_QUOTE, SINGLE_QUOTE = lark_string('"'), lark_string("'")
STRING_KEYWORDS = ("enum", "pattern", "format", "minLength", "maxLength")
# Every syntax can write such a key as it is.
_WORD = r"""[^\s\x00-\x1f:=,(){}\[\]<>'"\\]"""
UNDECLARED_KEY = f"/{_WORD}( ?{_WORD}){{0,100}}/"
PYTHON_ESCAPE = r"""\\([nrtbf\\'"]|x[0-9a-fA-F]{2}|u[0-9a-cA-Ce-fE-F][0-9a-fA-F]{3}|U000[1-9a-fA-F][0-9a-fA-F]{4})"""

# From a key, a terminal for it and its value's schema, to the expression for both. The key is None if undeclared.
type Member = Callable[[str | None, str, Any], str]


def _json_scalar(schema: Json, keywords: Sequence[str]) -> str:
    own = {keyword: schema[keyword] for keyword in ("type", *keywords) if keyword in schema}
    # With white space of its own, it would get a lexer of its own, and could not be one of several branches.
    return "%json " + json.dumps(own | {"x-guidance": {"whitespace_flexible": False}})


def scalar_pattern(schema: Json, spellings: dict[str, str]) -> str | None:
    """For a plain schema of a number, a boolean or null. None if it has bounds, which are left to llguidance."""
    type_name = schema["type"]
    if type_name in ("number", "integer") and any(keyword in schema for keyword in NUMBER_KEYWORDS):
        return None
    if "enum" not in schema or type_name == "null":
        return spellings[type_name]
    texts = [json.dumps(value) for value in schema["enum"]]
    if type_name == "boolean":
        return "|".join(word for word in spellings[type_name].split("|") if IN_JSON.get(word, word) in texts)
    return "|".join(map(re.escape, texts))


class ValueGrammar:
    """The values of one tool, as JSON or Python would write them. Keys may come in any order."""

    def __init__(self, lark: LarkBuilder, parameters: Json, is_strict: bool) -> None:
        self.lark = lark
        self.reader = SchemaReader(SchemaRewriter(parameters, is_strict).result, is_strict)
        self._space = lark.terminal(f"/{WHITE_SPACE}/") + "?"
        self._undefined: list[tuple[str, Any]] = []  # rules that are named, with their schemas

    def arguments(self, member: Member, separator: str, key_pattern: str | None) -> str:
        """An expression for all of a call's arguments, without brackets."""
        options = self.reader.alternatives(self.reader.root)
        objects = [option for option in options if option["type"] == "object"]
        if not objects:
            self.reader.pass_over("No object follows the schema.")
        branches = [self._members(option, member, separator, key_pattern) for option in objects or [{}]]
        # A grammar that is too long is refused, so the rest of it is not needed.
        while self._undefined and self.lark.length <= MAX_GRAMMAR_CHARACTERS:
            name, schema = self._undefined.pop()
            self.lark.define(name, " | ".join(map(self.plain_value, self.alternatives(schema))))
        return f"({' | '.join(branches)})"

    def bare_arguments(self, assignment: str) -> str:
        """As in `a=1, b=2`."""
        member = self._bare_member(assignment)
        return f"{self._space} {self.arguments(member, self._comma(), BARE_KEY)} {self._space}"

    def alternatives(self, schema: Any) -> list[Json]:
        options = self.reader.alternatives(schema)
        if not options:
            self.reader.pass_over("No value follows the schema of a required item.")
        return options or ANY_VALUE

    def value(self, schema: Any) -> str:
        """The name of a rule, which `arguments` defines in the end. So a schema may refer to itself."""
        text = json.dumps(schema)
        scope = self if '"$ref"' in text else self.reader.is_strict  # Tools share the rules that they can.
        name, is_new = self.lark.declare((scope, text))
        if is_new:
            self._undefined.append((name, schema))
        return name

    def plain_value(self, schema: Json) -> str:
        """An expression for one of a schema's alternatives."""
        match schema["type"]:
            case "string":
                return self._string(schema)
            case "array":
                return f'"[" {self._space} {self._items(schema)} {self._space} "]"'
            case "object":
                return f'"{{" {self._space} {self._object_members(schema)} {self._space} "}}"'
        if pattern := scalar_pattern(schema, SCALARS):
            return lark_regex(pattern)
        return self.lark.rule(_json_scalar(schema, ("enum", *NUMBER_KEYWORDS)))

    def _comma(self) -> str:
        return self.lark.rule(f'"," {self._space}')

    def _string(self, schema: Json) -> str:
        # Patterns and lengths are about the characters, so only llguidance's JSON can mix those with escapes.
        in_json = schema
        if schema.get("format") in ("date", "date-time"):  # llguidance's has a leap day in every year.
            in_json = schema | {"allOf": [{"pattern": f"^{FORMAT_PATTERNS[schema['format']]}$"}]}
        in_double_quotes = self.lark.rule(_json_scalar(in_json, (*STRING_KEYWORDS, "allOf")))
        unescaped = r"[^'\\\n]"
        if any(keyword in schema for keyword in STRING_KEYWORDS):
            characters = f"({string_terminal(schema)} & /{unescaped}*/)"
        else:
            characters = f"/({unescaped}|{PYTHON_ESCAPE})*/"
        in_single_quotes = self.lark.terminal(f"{SINGLE_QUOTE} {characters} {SINGLE_QUOTE}")
        return f"({in_double_quotes} | {in_single_quotes})"

    def _items(self, schema: Json) -> str:
        prefix, rest = schema.get("prefixItems", []), schema.get("items", True)
        least, most = max(schema.get("minItems", 0), 0), schema.get("maxItems")
        if not self.reader.alternatives(rest):
            most = len(prefix) if most is None else min(most, len(prefix))
        if most is not None and most < least:
            self.reader.pass_over("No array follows the schema.")
        singles = (prefix or [rest])[:most]

        items = ""
        if most is None or most > len(singles):
            repeats = f"{max(least - len(singles), 0)},{'' if most is None else most - len(singles)}"
            items = f"({self._comma()} {self.value(rest)}){{{repeats}}}"
        for index in reversed(range(len(singles))):
            sequence = f"{self._comma() if index else ''} {self.value(singles[index])} {items}"
            items = self.lark.rule(sequence) + ("" if index < least else "?")
        return items

    def _object_members(self, schema: Json) -> str:
        def member(key: str | None, terminal: str, value_schema: Any) -> str:
            quoted = self._quoted_key(key, terminal)
            return f'{self.lark.terminal(quoted)} ":" {self._space} {self.value(value_schema)}'

        return self._members(schema, member, self._comma(), key_pattern=None)

    def _quoted_key(self, key: str | None, terminal: str) -> str:
        if key is None:
            return " | ".join(f"{quote} {terminal} {quote}" for quote in (DOUBLE_QUOTE, SINGLE_QUOTE))
        spellings = [json.dumps(key, ensure_ascii=False)]
        if not re.search(r"['\\\n]", key):
            spellings.append(f"'{key}'")
        return " | ".join(map(lark_string, spellings))

    def _bare_member(self, assignment: str) -> Member:
        def member(key: str | None, terminal: str, schema: Any) -> str:
            return f"{self.lark.text_then(terminal, assignment)} {self._space} {self.value(schema)}"

        return member

    def _members(self, schema: Json, member: Member, separator: str, key_pattern: str | None) -> str:
        """`key_pattern` matches the keys that the syntax can hold, if it cannot hold all."""
        required_keys = dict.fromkeys(schema.get("required", ()))
        declared_keys = [*(required_keys | schema.get("properties", {}))]
        required, optional = [], []
        for key in declared_keys:
            value_schema = property_schema(schema, key)
            if key_pattern and not regex.fullmatch(key_pattern, key):
                self.reader.pass_over(f"This model cannot write the key {json.dumps(key)}. Rename it.")
            elif key in required_keys:
                required.append(member(key, lark_string(key), value_schema))
            elif self.reader.alternatives(value_schema):
                optional.append(member(key, lark_string(key), value_schema))
        undeclared = [
            member(None, self.lark.terminal(keys), value_schema)
            for keys, value_schema in self._undeclared_keys(schema, declared_keys)
            if self.reader.alternatives(value_schema)
        ]
        return self.lark.in_any_order(required, optional, undeclared, separator)

    def _undeclared_keys(self, schema: Json, declared_keys: list[str]) -> list[tuple[str, Any]]:
        """Terminals for keys, each with the schema of their values."""
        keys = self.lark.terminal(UNDECLARED_KEY)
        if declared_keys:
            keys += f" & ~({' | '.join(map(lark_string, declared_keys))})"
        additional, patterns = schema.get("additionalProperties", True), schema.get("patternProperties", {})
        if not patterns:
            return [(keys, additional)]
        if declared_keys or len(patterns) > 1:
            self.reader.pass_over("An object may have one pattern in patternProperties, and then no properties.")
            return [(keys, True)]
        ((pattern, value_schema),) = patterns.items()
        matching = string_terminal({"pattern": pattern})
        return [(f"{keys} & {matching}", value_schema), (f"{keys} & ~{matching}", additional)]


class GemmaValueGrammar(ValueGrammar):
    """Keys have no quotes, and strings no escapes."""

    def _string(self, schema: Json) -> str:
        closing = f"{re.escape(GEMMA_QUOTE)}{GAP}({AFTER_GEMMA_STRING})"
        text = self.lark.text_until(string_terminal(schema), GEMMA_QUOTE, barred=closing)
        return f"{self.lark.literal(GEMMA_QUOTE)} {text}"

    def _object_members(self, schema: Json) -> str:
        return self._members(schema, self._bare_member(":"), self._comma(), BARE_KEY)
