"""The grammars of values that are not JSON, judged by llguidance and jsonschema."""

import contextlib
import json
import random
import re

import jsonschema
import numpy as np
import pytest

from podserve.api.errors import RequestError
from podserve.api.structured_output.schema_reader import KEYWORDS, TYPES
from podserve.api.tokenizer.control_tokens import unescape
from support.api.formats import parse
from support.api.templates import FORMATS, THINKING_ON, TYPED_NAMES, tool, write_calls

STRING, INTEGER, NULL = {"type": "string"}, {"type": "integer"}, {"type": "null"}
TEXTS = ["", " a", "a\n", "\n", 'it\'s "so" \\', "語🦊", "</function>", "<tool_call>", "{a:1}", "a, b)]"]


def record(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required), "additionalProperties": False}


# Schemas, each with values that follow it and values that do not.
LEAVES = [
    (STRING, [*TEXTS, "12", "null", "[1]"], []),
    (INTEGER, [0, -12], ["a", 1.5]),
    ({"type": "integer", "minimum": 3, "maximum": 40, "multipleOf": 2}, [4, 40], [2, 5, 42]),
    ({"type": "number", "exclusiveMaximum": 1}, [0.5, -3], [1]),
    ({"type": "boolean"}, [True, False], [1]),
    ({"enum": ["a", "a b", "é'\n", 2, None, True]}, ["a", "a b", 2, None, True], ["b", 3, False]),
    ({"const": {"a": [1, "x"]}}, [{"a": [1, "x"]}], [{"a": [1]}, {}]),
    ({"type": "string", "minLength": 2, "maxLength": 3}, ["語 ", "abc"], ["a", "abcd"]),
    ({"type": "string", "pattern": r"^\d+/[a-c]$|^x"}, ["12/a", "xyz"], ["12/d", "yx"]),
    ({"type": "string", "pattern": "(^a$)|b/"}, ["a", "ab/c"], ["ab"]),
    ({"type": ["string", "array"], "maxLength": 5000, "maxItems": 1}, ["a b", [None]], []),
    ({"type": "string", "format": "date"}, ["2024-02-29"], ["2023-02-29", "today"]),
    ({"anyOf": [STRING, NULL]}, [None, *TEXTS], []),
    ({"anyOf": [{"enum": ["1x", "None"]}, INTEGER]}, ["1x", "None", 1], ["x"]),
    ({"anyOf": [STRING, {"type": "integer", "minimum": 10}]}, ["a", 10], [9]),
    ({"anyOf": [STRING, {"type": "array", "items": INTEGER}]}, ["a", [1, 2]], [["a"]]),
    ({"allOf": [{"type": ["integer", "null"]}, {"type": "number", "minimum": 0}]}, [1], [None, -1, 0.5]),
    ({"type": "array", "prefixItems": [INTEGER, STRING], "items": False}, [[], [1, "a"]], [["a"], [1, "a", 1]]),
    ({"type": "array", "items": INTEGER, "minItems": 2, "maxItems": 3}, [[1, 2], [1, 2, 3]], [[1], [1] * 4]),
    ({"type": "object", "additionalProperties": INTEGER}, [{}, {"a b": 1, "c": 2}], [{"a": "x"}]),
    ({"type": "object", "propertyNames": {"pattern": "^x"}}, [{"x1": [None]}], [{"y": 1}]),
    ({"oneOf": [record("k", k={"const": "a"}), record("kn", k={"const": "b"}, n=NULL)]}, [{"k": "a"}], [{"k": "b"}]),
    ({"$ref": "#/$defs/Tree"}, [{"of": []}, {"of": [{"of": []}]}], [{"of": [{}]}]),
    ({}, [1.5, "a", {"a": [True]}], []),
]
DEFINITIONS = {"$defs": {"Tree": record(["of"], of={"type": "array", "items": {"$ref": "#/$defs/Tree"}})}}


def strict(schema):
    named = {"type": "function", "function": {"name": "f"}}
    return {"tools": [tool(schema | DEFINITIONS, strict=True)], "tool_choice": named, **THINKING_ON}


def random_object(rng, depth):
    """A schema, and a value that follows it."""
    properties, values = {}, {}
    for key in rng.sample(["a", "ab", "B", "type", "x-y", "語"], rng.randint(1, 4)):
        schema, valid, _ = rng.choice(LEAVES)
        properties[key], values[key] = schema, rng.choice(valid)
        if depth and rng.random() < 0.3:
            properties[key], values[key] = random_object(rng, depth - 1)
    required = [key for key in properties if rng.random() < 0.5]
    written = [key for key in properties if key in required or rng.random() < 0.7]
    schema = record(required, **properties) | {"additionalProperties": rng.choice([False, True, INTEGER])}
    return schema, {key: values[key] for key in rng.sample(written, len(written))}


def wander(rng, model, matcher, fragments):
    """An output that the grammar allows, of these fragments where it can be. None if it does not end."""
    tokens = []
    while not matcher.is_accepting():
        choices = (
            fragment for fragment in rng.sample(fragments, 12) if matcher.validate_tokens(fragment) == len(fragment)
        )
        chosen = next(choices, None) or [
            int(rng.choice(np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), "u1"))))
        ]
        assert matcher.consume_tokens(chosen), matcher.get_error()
        tokens += chosen
        if len(tokens) > 1500:
            return None
    return model.tokenizer.decode(tokens)


def check_random_schemas(model, name, rounds):
    rng, thought, finished = random.Random(name), FORMATS[name][2], 0
    for _ in range(rounds):
        schema, arguments = random_object(rng, depth=1)
        matcher, config = model.matcher(**strict(schema)), model.parser_config(**strict(schema))
        written = write_calls(name, [("f", arguments)])
        assert model.accepts(matcher, thought + written), (schema, written)

        pieces = re.findall(
            r"\n?</[^<>]+>\n?|<[^<>]+>|\w+|\W", unescape(written + write_calls(name, [("f", {"a": ""})]))
        )
        pieces += ["null", "None", "True", "5", "[", "]", "{", "}", '"', "'", "\\", " ", "\n", *TEXTS[1:]]
        fragments = [model.tokenizer.encode_rendered(piece) for piece in dict.fromkeys(pieces)]
        matcher.consume_tokens(model.tokenizer.encode_rendered(thought))
        for _ in range(3):
            if text := wander(rng, model, matcher.deep_copy(), fragments):
                _, content, ((_, parsed),) = parse(config, thought + text)
                assert not content, text
                checker = jsonschema.Draft202012Validator.FORMAT_CHECKER
                jsonschema.validate(json.loads(parsed), schema | DEFINITIONS, format_checker=checker)
                finished += 1
    assert finished > rounds


@pytest.mark.parametrize("name", TYPED_NAMES)
def test_valid_calls_are_allowed_and_what_is_allowed_is_valid(models, name):
    check_random_schemas(models(name), name, rounds=5)


@pytest.mark.full
@pytest.mark.parametrize("name", TYPED_NAMES)
@pytest.mark.parametrize("special", [True, False])
def test_the_same_for_many_more_schemas(models, name, special):
    check_random_schemas(models(name, special), name, rounds=60)


@pytest.mark.parametrize("name", ["glm-4.5", "qwen3-coder", "gemma-4", "pythonic"])
def test_each_keyword_is_enforced(models, name):
    model, thought = models(name), FORMATS[name][2]
    body = strict(record(**{f"k{index}": leaf[0] for index, leaf in enumerate(LEAVES)}))
    matcher, config = model.matcher(**body), model.parser_config(**body)
    for index, (schema, valid, invalid) in enumerate(LEAVES):
        for value in valid:
            text = thought + write_calls(name, [("f", {f"k{index}": value})])
            assert model.accepts(matcher, text), (schema, value)
            assert json.loads(parse(config, unescape(text))[2][0][1]) == {f"k{index}": value}
        for value in invalid:
            assert not model.accepts(matcher, thought + write_calls(name, [("f", {f"k{index}": value})])), value


@pytest.mark.parametrize(
    ("kind", "valid", "invalid"),
    [
        ("date-time", "2000-02-29T23:59:59.5+01:00", "1900-02-29T23:59:59Z"),
        ("time", "08:30:00Z", "24:00:00Z"),
        ("duration", "P1DT2H", "P1H"),
        ("email", "a.b+c@x.org", "a@"),
        ("hostname", "a-b.org", "-a.org"),
        ("ipv4", "10.0.0.255", "10.0.0.256"),
        ("ipv6", "fe80::1:2", "1::2::3"),
        ("uuid", "123e4567-e89b-12d3-a456-426614174000", "123e4567"),
        ("uri", "https://x.org/a%20b?c=1#d", "x.org/a b"),
    ],
)
def test_a_format_is_enforced_on_a_string_without_quotes(models, kind, valid, invalid):
    accepts = models("glm-4.5").grammar(**strict(record(a={"type": "string", "format": kind})))
    assert [accepts(write_calls("glm-4.5", [("f", {"a": text})])) for text in (valid, invalid)] == [True, False]


@pytest.mark.parametrize("required", [3, 66])
def test_an_object_may_have_more_keys_than_a_rule_has_bits(models, required):
    keys = [f"k{index}" for index in range(70)]
    accepts = models("olmo-3").grammar(**strict(record(keys[:required], **dict.fromkeys(keys, INTEGER))))
    written = [keys, keys[:required], keys[: required - 1], keys[:1] + keys]
    texts = [f"<function_calls>f({', '.join(f'{key}=1' for key in own)})</function_calls>" for own in written]
    assert list(map(accepts, texts)) == [True, True, False, False]


DOUBLING = {
    "$defs": {f"D{n}": {"anyOf": [{"$ref": f"#/properties/a/$defs/D{n + 1}"}] * 2} for n in range(14)} | {"D14": {}}
}


@pytest.mark.parametrize(
    ("key", "schema", "cause"),
    [
        ("a", {"uniqueItems": True}, "Leave uniqueItems out"),
        ("a", {"type": "text"}, "is no type"),
        ("a", {"minLength": "2"}, "minLength is invalid"),
        ("a", {"$ref": "#/$defs/missing"}, "leads to nothing"),
        ("a", {"oneOf": [INTEGER, {"type": "number"}]}, "Write anyOf"),
        ("a", {"allOf": [{"pattern": "a"}, {"pattern": "b"}]}, "only one pattern"),
        ("a", {"$ref": "#/properties/a/$defs/D0", **DOUBLING}, "too many references"),
        ("a", False, "No value follows"),
        ("a>", STRING, "Rename it"),
    ],
)
def test_what_cannot_be_enforced_is_refused_only_if_it_is_strict(models, key, schema, cause):
    model, parameters = models("glm-4.5"), {"properties": {key: schema}, "required": [key]}
    with pytest.raises(RequestError, match=f"tools: The schema of f cannot be enforced.*{cause}"):
        model.output_grammar(**strict(parameters))
    assert model.grammar(tools=[tool(parameters)], tool_choice="required")(write_calls("glm-4.5", [("f", {"a": 1})]))


@pytest.mark.parametrize("name", ["qwen3-coder", "gemma-4", "kimi-k2.5"])
def test_no_schema_breaks_the_prompt_the_grammar_or_the_parser(models, name):
    model, rng = models(name), random.Random(0)
    keywords = [*KEYWORDS, "$defs", "description", "default", "not", "a"]

    def junk(depth):
        if not depth or rng.random() < 0.25:
            return rng.choice([None, True, False, -1, 2, 0.5, "#", "#/properties/a", "a", "(", *TYPES])
        items = [junk(depth - 1) for _ in range(rng.randrange(4))]
        return items if rng.random() < 0.25 else dict(zip(rng.choices(keywords, k=3), items, strict=False))

    text = FORMATS[name][2] + write_calls(name, [("f", {"a": [1]})])
    for _ in range(100):
        parameters = {"properties": {"a": junk(4)}, "required": ["a"], rng.choice(keywords): junk(3)}
        body = {"tools": [tool(parameters)], "tool_choice": "required", **THINKING_ON}
        assert model.output_grammar(**body).fallback
        assert len(parse(model.parser_config(**body), text)[2]) == 1
        with contextlib.suppress(RequestError):
            model.output_grammar(**body | {"tools": [tool(parameters, strict=True)]})
