"""Schemas as pydantic, zod and MCP servers emit them. pydantic and jsonschema judge what the grammar lets through."""

import decimal
import enum
import json
import sys
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from llguidance import LLMatcher, LLTokenizer

from podserve.api.structured_output.json_schemas import json_rule
from podserve.api.structured_output.params import StructuredOutputs
from support import DATA

TOKENIZER = LLTokenizer((DATA / "tokenizer" / "tokenizer.json").read_text("utf-8"), eos_token=4)


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = 9


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"
    friend: "Pet | None" = None


class Colour(enum.StrEnum):
    RED = "red"
    PALE = "pale (blue)"


class Keywords(pydantic.BaseModel):
    format: int
    title: int
    uniqueItems: int


Pet = Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]


def accepts(lark, text):
    matcher = LLMatcher(TOKENIZER, LLMatcher.grammar_from_lark(lark), log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher.consume_tokens(TOKENIZER.tokenize_str(text)) and matcher.is_accepting()


@pytest.mark.parametrize(
    ("kind", "good", "bad"),
    [
        (Path, "a/b", 1),
        (pydantic.UUID4, "1b4e28ba-2fa1-41d2-883f-0016d3cca427", 1),
        (pydantic.SecretStr, "a", 1),
        (pydantic.IPvAnyAddress, "10.0.0.1", []),
        (pydantic.Json[list[int]], "[1]", 1),
        (bytes, "a", 1),
        (set[int], [1, 2], ["a"]),
        (tuple[int, str], [1, "a"], [1]),
        (decimal.Decimal, "1.5", []),
        (Annotated[decimal.Decimal, pydantic.Field(max_digits=5, decimal_places=2)], "1.5", []),
        (dict[Colour, int], {"pale (blue)": 1}, {"green": 1}),
        (dict[Literal["a", "b"], int], {"a": 1}, {"a": "x"}),
        (dict[Annotated[str, pydantic.Field(max_length=3)], int], {"a": 1}, {"a": "x"}),
        (Pet, {"kind": "dog", "friend": {"kind": "cat"}}, {"lives": 1}),
        (list[Pet], [{"kind": "cat", "lives": 1}], [{"kind": "dog", "friend": {}}]),
        (Keywords, {"format": 1, "title": 2, "uniqueItems": 3}, {"format": "a", "title": 2, "uniqueItems": 3}),
    ],
)
def test_pydantics_schemas_are_enforced(kind, good, bad):
    adapter = pydantic.TypeAdapter(kind)
    adapter.validate_json(json.dumps(good))
    with pytest.raises(pydantic.ValidationError):
        adapter.validate_json(json.dumps(bad))
    schema = adapter.json_schema()
    lark = StructuredOutputs(json=schema).lark()
    assert accepts(lark, json.dumps(good))
    assert not accepts(lark, json.dumps(bad))
    assert schema == adapter.json_schema()


def record(names):
    return {"type": "object", "propertyNames": names, "additionalProperties": {"type": "integer"}}


def string(pattern):
    return {"type": "string", "pattern": pattern}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (record({"type": "string"}), {"a": 1}, {"a": "b"}),
        (record(string("^x")), {"xa": 1}, {"a": 1}),
        (record(string("^(?!x)")), {"a": 1}, {"a": "b"}),
        (record({"type": "string", "enum": ["a", "b"]}) | {"required": ["a", "b"]}, {"a": 1, "b": 2}, {"a": 1}),
        (string(r"^(?!\.)[a-z.]+@[a-z]+\.org$"), "a.b@c.org", "a.b@c.com"),
        (string(r"^(?=.*(\d|[)]))(?<!x)[(?=\w]{2}\b$"), "=1", "=12"),
        (string(r"^(a|b)\1$"), "aa", 1),
        ({"anyOf": [{"not": {}}, {"type": "string"}]}, "a", 1),
        ({"oneOf": [{"type": "integer", "maximum": 5}, {"type": "integer", "multipleOf": 2}]}, 3, 7),
        ({"type": "number", "minimum": 0, "maximum": sys.float_info.max}, 1.5, -1),
        ({"type": "array", "uniqueItems": False}, [1, 1], 1),
        ({"properties": {"a": {"type": "null"}, "b": {}}, "minProperties": 1}, {"b": 1}, {"a": 1}),
        ({"type": "object", "unevaluatedProperties": False}, {}, 1),
    ],
)
def test_other_generators_schemas_are_enforced(schema, good, bad):
    validator, lark = jsonschema.Draft202012Validator(schema), StructuredOutputs(json=schema).lark()
    assert validator.is_valid(good) and accepts(lark, json.dumps(good))
    assert not validator.is_valid(bad) and not accepts(lark, json.dumps(bad))


@pytest.mark.parametrize(
    ("kind", "is_taken"), [(Path, True), (Pet, True), (dict[Colour, int], True), (set[int], False)]
)
def test_a_strict_schema_is_enforced_whole_or_refused(kind, is_taken):
    lark = "start: " + json_rule(pydantic.TypeAdapter(kind).json_schema(), strict=True)
    assert (not LLMatcher.validate_grammar(LLMatcher.grammar_from_lark(lark))) == is_taken
