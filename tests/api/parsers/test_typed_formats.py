"""The formats whose arguments are not JSON, and Kimi's, against their chat templates."""

import json
import random
import re

import pytest

from podserve.api.parsers.output_parser import OutputParser
from podserve.api.parsers.registry import REASONING_FORMATS, TOOL_FORMATS
from podserve.api.tokenizer.control_tokens import unescape
from support.api.formats import damage, parse
from support.api.templates import FORMATS, THINKING_ON, every_template, tool, write_calls

STRING = {"type": "string"}
EDIT = {"type": "object", "properties": {"old": STRING, "all": {"type": "boolean"}}, "required": ["old"]}
SCHEMA = {
    "type": "object",
    "properties": {
        "text": STRING,
        "zip": STRING,
        "days": {"type": "integer", "minimum": -5},
        "unit": {"enum": ["C", "F"]},
        "dry": {"type": "boolean"},
        "note": {"anyOf": [STRING, {"type": "null"}]},
        "edits": {"type": "array", "items": {"$ref": "#/$defs/Edit"}},
    },
    "required": ["text"],
    "$defs": {"Edit": EDIT},
}
TOOLS = [tool(SCHEMA, "get"), tool(None, "get.time")]
ARGUMENTS = {
    "zip": "10115",
    "text": '  語 "\\n\'\n</tool_call><think></parameter> </arg_value>)]}<|"|>\n',
    "days": -2,
    "dry": True,
    "note": None,
    "edits": [{"old": "it's\n", "all": False}],
}
CALLS = [("get", ARGUMENTS), ("get.time", {})]


def loaded(result):
    reasoning, content, calls = result
    return reasoning, content, [(name, json.loads(arguments)) for name, arguments in calls]


@every_template
def test_calls_that_the_template_writes_are_parsed_back_however_they_are_cut(models, name):
    model, (tool_parser, reasoning_parser, thought) = models(name), FORMATS[name]
    assert type(model.tokenizer.tool_format) is TOOL_FORMATS[tool_parser]
    assert type(model.tokenizer.reasoning_format) is REASONING_FORMATS.get(reasoning_parser, type(None))
    text = f"{thought}Wait.\n{unescape(write_calls(name, CALLS))}"
    result = loaded(model.parse(text, tools=TOOLS, **THINKING_ON))
    assert json.dumps(result, sort_keys=True) == json.dumps(("Hm." if thought else "", "Wait.", CALLS), sort_keys=True)


@every_template
def test_the_server_writes_calls_as_the_template_does(models, name):
    calls = [("get", {"days": 2, "edits": [], "text": " a\n"}), ("get.time", {})]
    written = models(name).tokenizer.tool_format.write_calls(calls)
    assert written.replace("'", '"') == write_calls(name, calls).replace("'", '"')


@every_template
@pytest.mark.parametrize("arguments", [{"text": "word " * 9}, {"note": "word " * 9}, {"edits": [{"old": "word " * 9}]}])
def test_a_long_string_is_sent_as_it_is_written(models, name, arguments):
    text = FORMATS[name][2] + write_calls(name, [("get", arguments)])
    parser, sent = OutputParser(models(name).parser_config(tools=TOOLS, **THINKING_ON)), ""
    for count, word in enumerate(re.finditer("word", text), 1):
        parser.feed(text[: word.end()], has_ended=False)
        sent += "".join(call.arguments for call in parser.take_delta().tool_calls)
        assert sent.count("word") == count
    parser.feed(text[: word.end()], has_ended=True)
    assert not parser.last_call_is_whole


@every_template
def test_damaged_outputs_parse_the_same_however_they_are_cut(models, name):
    rng, config = random.Random(0), models(name).parser_config(tools=TOOLS, **THINKING_ON)
    calls = [("get", {"note": "語", "days": 2, "more": [1, {"a": "b"}], "edits": [{"old": "a"}]}), ("get.time", {})]
    pieces = re.findall(r"<[^<>]+>|\w+|\W", FORMATS[name][2] + write_calls(name, calls))
    for _ in range(40):
        text = damage(rng, pieces[: rng.choice([None, rng.randrange(len(pieces))])], spares=pieces)
        whole = parse(config, text)
        assert parse(config, text, range(len(text) + 1)) == whole, text
        assert [str(whole).count(mark) for mark in "§語"] == [text.count(mark) for mark in "§語"], text


@every_template
@pytest.mark.parametrize("special", [True, False])
def test_grammars_allow_what_was_asked_and_nothing_else(models, name, special):
    """Markers may be single tokens, or be spelled."""
    model, thought = models(name, special), FORMATS[name][2]
    # A spelled marker ends a string at once.
    arguments = ARGUMENTS if special else ARGUMENTS | {"text": " a\n"}
    if FORMATS[name][0] == "kimi_k2":  # JSON keeps the order in which the model saw the keys.
        order = ["text", *sorted(ARGUMENTS)] if name == "kimi-k2.5" else SCHEMA["properties"]
        arguments = {key: arguments[key] for key in order if key in arguments}
    texts = {
        "get": write_calls(name, [("get", arguments)]),
        "time": write_calls(name, CALLS[1:]),
        "both": write_calls(name, [("get", {"text": ""}), CALLS[1]]),
        "low": write_calls(name, [("get", {"text": "a", "days": -6})]),
        "kelvin": write_calls(name, [("get", {"text": "a", "unit": "K"})]),
        "lacking": write_calls(name, [("get", {"days": 1})]),
        "nested": write_calls(name, [("get", {"text": "a", "edits": [{"all": True}]})]),
        "prose": "Hello <b> [1].",
        "prose-and-call": "Wait.\n" + write_calls(name, CALLS[1:]),
        "json": '{"a": 1}',
    }
    if name != "pythonic":  # There it is content.
        texts["unknown"] = write_calls(name, [("put", {})])
    cases = [
        ({"tool_choice": "required"}, "get time both"),
        ({"tool_choice": "required", "parallel_tool_calls": False}, "get time"),
        ({"tool_choice": {"type": "function", "function": {"name": "get"}}}, "get"),
        ({"tools": [tool(SCHEMA, "get", strict=True), TOOLS[1]]}, "get time both prose prose-and-call json"),
        ({"response_format": {"type": "json_object"}}, "get time both low kelvin lacking nested json"),
    ]
    for body, allowed in cases:
        matcher = model.matcher(**{"tools": TOOLS, **THINKING_ON, **body})
        assert {key for key, text in texts.items() if model.accepts(matcher, thought + text)} == set(allowed.split())


@every_template
def test_thinking_is_switched_in_one_way_for_every_template(models, name):
    model, (_, reasoning_parser, _) = models(name), FORMATS[name]
    has_switch = reasoning_parser not in (None, "minimax_m2") and name != "Kimi-K2-Thinking"
    for off in ({"reasoning_effort": "none"}, {"chat_template_kwargs": {"enable_thinking": False}}):
        assert (model.parser_config(**off).reasoning_format is None) == (has_switch or not reasoning_parser)
    assert bool(model.parser_config(reasoning_effort="high").reasoning_format) == bool(reasoning_parser)


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        (STRING, "null", "null"),
        (STRING, '"a"', '"a"'),
        (STRING, "\n a \n", "\n a \n"),
        ({"type": "integer"}, " 5 ", 5),
        ({"type": "integer"}, "five", "five"),
        ({"type": "number"}, "-1.5e3", -1500.0),
        ({"type": "boolean"}, "False", False),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "5", "5"),
        ({"type": ["string", "integer"]}, "5", 5),
        ({"type": ["string", "integer"]}, "5 apples", "5 apples"),
        ({"type": ["string", "integer"]}, "007", "007"),
        ({"type": ["string", "array"]}, '["a"]', ["a"]),
        ({"type": ["string", "array"]}, "[draft] Title", "[draft] Title"),
        ({"type": ["string", "array"]}, "[1] Title", "[1] Title"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"allOf": [{"$ref": "#/$defs/Zip"}]}, "10115", "10115"),
        ({"oneOf": [{"const": 1}, {"const": "a"}]}, "1", 1),
        ({"type": "object"}, "{'a': (1, None), b: True,}", {"a": [1, None], "b": True}),
        ({"type": "array"}, '["</parameter></function>", "\\ud83e\\udd8a\\/"]', ["</parameter></function>", "🦊/"]),
        ({}, '{"a": 1}', {"a": 1}),
        ({}, "[1 2]", "[1 2]"),
        ({"$ref": "#/properties/a"}, "1", 1),
        ({"type": "str", "enum": 5}, "text", "text"),
    ],
)
def test_the_schema_types_a_value_between_tags(models, schema, written, value):
    tools = [tool({"properties": {"a": schema}, "$defs": {"Zip": STRING}})]
    text = f"</think><tool_call>\n<function=f>\n<parameter=a>\n{written}\n</parameter>\n</function>\n</tool_call>"
    config = models("qwen3-coder").parser_config(tools=tools)
    assert parse(config, text) == parse(config, text, range(len(text)))
    assert repr(loaded(parse(config, text))) == repr(("", "", [("f", {"a": value})]))


DAYS = [("get", '{"days": 2}')]
XML = "<function=get><parameter=days>2</parameter></function>"


@pytest.mark.parametrize(
    ("name", "text", "result"),
    [
        ("qwen3-coder", f"Wait.\n{XML}\n</tool_call>", ("", "Wait.", DAYS)),
        ("qwen3-coder", f"<tool_call>{XML}</tool_call> Done.", ("", " Done.", DAYS)),
        ("qwen3-coder", f"<tool_call>{XML.removesuffix('</function>')}</tool_call>", ("", "", DAYS)),
        ("qwen3-coder", f"<tool_call>{XML[:-5]}", ("", "", [("get", '{"days": 2')])),
        ("qwen3-coder", XML.replace("get", "put"), None),
        ("qwen3-coder", "<tool_call>\n<function=ge", None),
        ("glm-4.5", "<tool_call>get<arg_key>days</arg_key><arg_value>2</arg_value></tool_call>", ("", "", DAYS)),
        (
            "glm-4.7",
            "<tool_call>get<arg_key>note</arg_key><arg_value>None</arg_value></tool_call>",
            ("", "", [("get", '{"note": "None"}')]),
        ),
        ("glm-4.7", "Write <tool_call>get and stop.", None),
        ("gemma-4", '<|tool_call>call:get{days:<|"|>2<|"|>}<tool_call|>', ("", "", DAYS)),
        ("gemma-4", '<|tool_call>call:get{"days": 2,}', ("", "", DAYS)),
        ("gemma-4", "<|tool_call>call:get{zip:10115}<tool_call|>", ("", "", [("get", '{"zip": "10115"}')])),
        ("olmo-3", "<function_calls>get(days=2)\nget(days=2)", ("", "", DAYS * 2)),
        ("olmo-3", "Call get(days=2).", None),
        (
            "kimi-k2.5",
            '<|tool_calls_section_begin|><|tool_call_begin|>get:7<|tool_call_argument_begin|>{"days": 2}',
            ("", "", DAYS),
        ),
        ("phi-4-mini", '<|tool_call|>[{"name": "get", "arguments": {"days": 2}}]<|/tool_call|>', ("", "", DAYS)),
        ("phi-4-mini", 'functools[{"name": "get", "arguments": {"days": 2}}]', ("", "", DAYS)),
        ("phi-4-mini", '[{"name": "get", "arguments": {"days": 2}}]', ("", "", DAYS)),
    ],
)
def test_unusual_and_broken_outputs(models, name, text, result):
    """With no result, all of the text is content."""
    assert models(name).parse(text, tools=TOOLS, reasoning_effort="none") == (result or ("", text, []))


def test_a_call_in_reasoning_counts_only_if_it_ends_the_output(models):
    model, call = models("qwen3-coder"), f"<tool_call>{XML}</tool_call>"
    assert model.parse(f"Hm.{call}", tools=TOOLS) == ("Hm.", "", DAYS)
    assert model.parse(f"Try {call}</think>No.", tools=TOOLS) == (f"Try {call}", "No.", [])
