"""Gemma 4. A call is `call:name{key:value}`, and a string lies between two tokens, with no escapes."""

import json
from collections.abc import Container
from typing import Any

from podserve.api.http.schemas import Json
from podserve.api.parsers.json_tool_format import CallSyntax
from podserve.api.parsers.literals import GEMMA_QUOTE
from podserve.api.parsers.reasoning_format import ReasoningFormat
from podserve.api.parsers.state import ParserState, Step
from podserve.api.parsers.tool_format import ToolSchema
from podserve.api.parsers.typed_tool_format import TypedToolFormat
from podserve.api.parsers.value_grammar import GemmaValueGrammar, ValueGrammar
from podserve.api.structured_output.json_schemas import resolve_reference
from podserve.api.tokenizer.control_tokens import SEPARATOR

# The template takes a property with one of these names for a keyword, and leaves it out.
KEYWORDS = ("description", "type", "properties", "required", "nullable")
# It leaves these out too, with the schemas in them. The model would not know what such a value is.
UNSHOWN_KEYWORDS = ("anyOf", "oneOf", "allOf", "additionalProperties", "prefixItems")
MAX_GROWTH = 4  # times a schema's length, since each reference becomes a copy
MAX_INLINED_DEPTH = 8


class Gemma4Tools(TypedToolFormat):
    template_signs = ("<|tool_call>",)
    syntax = CallSyntax(first="<|tool_call>call:", later="<|tool_call>call:", middle="{", tail="<tool_call|>")
    end_markers = "<|tool_response>", "<turn|>"
    value_grammar = GemmaValueGrammar
    preamble_anchor = "<|tool_call>"  # The template puts that text after the results, and then ends the turn.

    def __init__(self, template: str, vocabulary: Container[str]) -> None:
        super().__init__(template, vocabulary)
        self.markers = [*self.markers, GEMMA_QUOTE]

    def adapt_tool(self, function: Json) -> None:
        if "parameters" in function:
            # Without a type, the template leaves a brace open.
            function["parameters"] = _Declaration(function["parameters"]).result | {"type": "object"}

    def _parse_arguments(self, state: ParserState, name: str) -> Step[bool]:
        return self._parse_bracketed(state, name)

    def _arguments_grammar(self, values: ValueGrammar, tool: ToolSchema) -> str:
        return values.bare_arguments(":") + ' "}"'

    def _write_arguments(self, arguments: Json) -> str:
        return _write_value(arguments).removeprefix("{")


class Gemma4Reasoning(ReasoningFormat):
    signs = ("<|channel>",)
    opening = "<|channel>thought"
    closing = "<channel|>"


def _write_value(value: Any) -> str:
    if isinstance(value, str):
        return GEMMA_QUOTE + value + GEMMA_QUOTE
    if isinstance(value, list):
        return f"[{','.join(map(_write_value, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_write_value(item)}" for key, item in value.items()) + "}"
    return json.dumps(value)


class _Declaration:
    """A schema as the template can show it. That knows no `$ref` or `anyOf`, which pydantic writes all the time."""

    def __init__(self, root: Json) -> None:
        self._root = root
        self._room = MAX_GROWTH * len(json.dumps(root))
        self.result: Json = self._rewrite(root, depth=0)

    def _rewrite(self, given: Any, depth: int) -> Any:
        if not isinstance(given, dict):
            return given
        schema = self._inline(self._without_union(given), depth)
        if "const" in schema:
            schema["enum"] = [schema.pop("const")]
        if isinstance(schema.get("properties"), dict):
            schema["properties"] = {
                # Encoding drops the separator again.
                key + SEPARATOR if key in KEYWORDS else key: self._rewrite(value, depth + 1)
                for key, value in schema["properties"].items()
            }
        elif "properties" in schema or schema.get("type") == "object":
            schema["properties"] = {}  # Or the template would take its other keywords for properties.
        if "items" in schema:
            schema["items"] = self._rewrite(schema["items"], depth + 1)
        unshown = {key: schema.pop(key) for key in UNSHOWN_KEYWORDS if isinstance(schema.get(key), dict | list)}
        if unshown:
            as_json = json.dumps(self._inline_all(unshown, depth), ensure_ascii=False)
            schema["description"] = f"{schema.get('description') or ''} {as_json}".lstrip()
        return schema

    def _inline_all(self, value: Any, depth: int) -> Any:
        if isinstance(value, list):
            return [self._inline_all(item, depth) for item in value]
        if isinstance(value, dict):
            return {key: self._inline_all(item, depth + 1) for key, item in self._inline(value, depth).items()}
        return value

    def _inline(self, schema: Json, depth: int) -> Json:
        if "$ref" not in schema or self._room <= 0 or depth > MAX_INLINED_DEPTH:
            return schema
        target = resolve_reference(self._root, schema)
        self._room -= len(json.dumps(target))
        own = {keyword: value for keyword, value in schema.items() if keyword != "$ref"}
        return self._without_union(target) | own

    def _without_union(self, given: Json) -> Json:
        """A copy, in which a union of one type and null is that type."""
        schema = dict(given)
        keyword, nothing = ("type", "null") if isinstance(given.get("type"), list) else ("anyOf", {"type": "null"})
        branches = given.get(keyword)
        if not isinstance(branches, list):
            return schema
        others = [branch for branch in branches if branch != nothing]
        if len(others) != 1:
            return schema
        del schema[keyword]
        only = others[0] if isinstance(others[0], dict) else {"type": others[0]}
        return only | schema | {"nullable": len(branches) > 1}
