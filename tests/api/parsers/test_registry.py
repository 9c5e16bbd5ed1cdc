"""Finding a model's formats, and adding one."""

import json
import re

import pytest

from podserve.api.parsers.output_parser import ParserConfig
from podserve.api.parsers.patterns import GAP, TOOL_NAME, loosely
from podserve.api.parsers.registry import TOOL_FORMATS, find_reasoning_format, find_tool_format
from podserve.api.parsers.tool_format import ToolFormat
from podserve.api.tokenizer.chat_template import Tokenizer
from podserve.config.errors import SetupError
from support.api.formats import Model, parse
from support.api.tools import END, USER, VOCAB_SIZE, RoomyExecutor, make_checkpoint, read_template
from support.servers import ThreadServer


def test_a_format_is_not_guessed():
    assert find_tool_format("", ["<tool_call>"]) is None


def test_a_named_format_overrides_the_template():
    assert type(find_tool_format(read_template("qwen3"), [], "granite")) is TOOL_FORMATS["granite"]
    assert find_reasoning_format(read_template("qwen3"), name="seed_oss").opening == "<seed:think>"


@pytest.mark.parametrize(
    ("vocabulary", "written"),
    [([], '[TOOL_CALLS][{"name": "f", "arguments": {}}]'), (["[ARGS]"], "[TOOL_CALLS]f[ARGS]{}")],
)
def test_the_vocabulary_tells_a_dialect_that_the_template_does_not(vocabulary, written):
    assert find_tool_format("", vocabulary, "mistral").write_calls([("f", {})]) == written


def test_an_unknown_name_is_refused_with_those_that_there_are():
    with pytest.raises(SetupError, match=r"--tool-call-parser hermez.*hermes.*mistral"):
        find_tool_format("", [], "hermez")


def test_an_unknown_reasoning_parser_gets_a_notice_and_detection(caplog):
    assert find_reasoning_format(read_template("qwen3"), name="nano_v3").opening == "<think>"
    assert re.search(r"--reasoning-parser nano_v3 .*gemma4.*qwen3", caplog.text)


def test_a_named_reasoning_format_keeps_the_dialect_of_the_template():
    config = ParserConfig(find_reasoning_format(read_template("granite-3.3"), name="deepseek_r1"))
    assert parse(config, "<think>Hm.</think><response>Yes.</response>") == ("Hm.", "Yes.", [])


@pytest.mark.parametrize(
    ("asked", "thought"),
    [
        (
            "Write your thoughts after 'Here is my thought process:'",
            "Here is my thought process:\nHm.\n\nHere is my response:\n",
        ),
        ("Your name is Phi, an AI math expert developed by Microsoft.", "<think>\nHm.\n</think>\n\n"),
    ],
    ids=["granite-3.2", "phi-4-mini-reasoning"],
)
def test_reasoning_is_detected_in_models_that_have_no_tokens_for_it(tmp_path, asked, thought):
    model = Model(tmp_path, "granite-4", special=False)
    model.tokenizer = Tokenizer(tmp_path, VOCAB_SIZE, asked + "{{ messages }}")
    assert model.parse(thought + "Here is one.", tools=[]) == ("Hm.", "Here is one.", [])
    assert model.parse("Here is one.", tools=[]) == ("", "Here is one.", [])
    accepts = model.grammar(tools=[], response_format={"type": "json_object"})
    assert [accepts(text) for text in (thought + "{}", "{}", thought + "No.")] == [True, True, False]


class KeyValueTools(ToolFormat):
    """A made-up format without JSON, whose values only the schema can type: `<use>name key=value;</use>`."""

    template_signs = ("<use>",)
    openers = ("<use>",)
    markers = "<use>", "</use>"
    has_parallel_calls = False

    def parse_calls(self, state):
        head = yield from state.take(rf"{loosely('<use>')}({TOOL_NAME}) ")
        if not head:
            return False
        state.begin_call(head[1])
        properties, arguments = state.tools[head[1]]["properties"], {}
        while pair := (yield from state.take(rf"{GAP}(\w+)=(\w+);")):
            key, value = pair.groups()
            arguments[key] = value if properties[key]["type"] == "string" else json.loads(value)
        state.add_arguments(json.dumps(arguments))
        state.last_call_is_whole = bool((yield from state.take("</use>")))
        return True

    def calls_grammar(self, lark, rules):
        (tool,) = rules.tools
        pairs = " ".join(f'{lark.literal(key + "=")} /[0-9]+/ ";"' for key in tool.schema.get("properties", {}))
        return f"{lark.literal(f'<use>{tool.name} ')} {pairs} {lark.literal('</use>')}"

    def write_calls(self, calls):
        ((name, arguments),) = calls
        return f"<use>{name} " + "".join(f"{key}={value};" for key, value in arguments.items()) + "</use>"


def test_a_new_format_is_one_class_and_one_line_of_the_registry(tmp_path, monkeypatch):
    monkeypatch.setitem(TOOL_FORMATS, "key_value", KeyValueTools)
    template = "Call with <use>. {{ tools }}{% for message in messages %}{{ message.content }}|{% endfor %}"
    schema = {"properties": {"zip": {"type": "string"}, "days": {"type": "integer"}}}
    tools = [{"type": "function", "function": {"name": "get", "parameters": schema}}]
    written, typed = "<use>get zip=10115;days=2;</use>", '{"zip": "10115", "days": 2}'
    truth = make_checkpoint(tmp_path)
    with ThreadServer(tmp_path, RoomyExecutor(), chat_template=template) as server:
        server.executor.script = truth.encode(written + END, add_special_tokens=False)
        for tool_choice in ("auto", "required"):
            (choice,) = server.chat(USER, tools=tools, tool_choice=tool_choice).choices
            (call,) = choice.message.tool_calls
            assert (call.function.name, call.function.arguments, choice.finish_reason) == ("get", typed, "tool_calls")

        reply = server.chat([*USER, choice.message, *USER], max_tokens=1, extra_body={"return_token_ids": True})
        assert f"|{written}|" in truth.decode(reply.choices[0].prompt_token_ids)

    config = ParserConfig(tool_format=server.frontend.tokenizer.tool_format, tools={"get": schema})
    text = f"Wait.{written}"
    assert parse(config, text, cuts=range(len(text))) == ("", "Wait.", [("get", typed)])
