"""Tool calls and reasoning through the openai SDK."""

import contextlib
import functools
import json
import re

import anthropic
import openai
import pydantic
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from support.api.templates import FORMATS, NAMES, THINKING_ON, tool, write_calls
from support.api.tools import (
    CALLS,
    CITY,
    END,
    FAMILIES,
    ONE_CALL,
    TOOLS,
    USER,
    RoomyExecutor,
    make_checkpoint,
    written,
)
from support.servers import KEY, ThreadServer

THOUGHT = "<think>\nHm.\n</think>\n\n"
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
GET = '<tool_call>\n{"name": "get", "arguments": {"city": "Oslo"}}\n</tool_call>'


class City(pydantic.BaseModel):
    city: str


@pytest.fixture(scope="module")
def serve(tmp_path_factory):
    with contextlib.ExitStack() as stack:

        @functools.cache
        def start(family, **settings):
            folder = tmp_path_factory.mktemp("tools")
            truth = make_checkpoint(folder, family)
            server = stack.enter_context(ThreadServer(folder, RoomyExecutor(), **settings))
            server.truth = truth
            return server

        yield start


def say(server, text, end=END):
    server.executor.script = server.truth.encode(text + end, add_special_tokens=False)
    return server


def summary(choice):
    message = choice.message
    calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or ()]
    assert len({call.id for call in message.tool_calls or () if call.id and call.type == "function"}) == len(calls)
    reasoning = getattr(message, "reasoning_content", None)
    assert getattr(message, "reasoning", None) == reasoning
    return reasoning, message.content, calls, choice.finish_reason


def ask(server, tools=TOOLS, **options):
    """Every choice must be the same, whole and as the SDK puts a stream together."""
    options, state = {"tools": tools, "max_tokens": 400} | options, ChatCompletionStreamState()
    whole = server.chat(USER, **options).choices
    for chunk in server.chat(USER, stream=True, **options):
        state.handle_chunk(chunk)
    streamed = state.current_completion_snapshot.choices
    assert [choice.logprobs for choice in streamed] == [choice.logprobs for choice in whole]
    assert [*map(summary, streamed), *map(summary, whole)] == [summary(whole[0])] * 2 * options.get("n", 1)
    return summary(whole[0])


@pytest.mark.parametrize(
    "family",
    [name if name in ("qwen3", "mistral-nemo") else pytest.param(name, marks=pytest.mark.full) for name in FAMILIES],
)
def test_calls_go_to_the_client_and_back(serve, family):
    server, calls = serve(family), CALLS[: 1 if family in ONE_CALL else 2]
    closing = "</think>" if family in ("qwen3-thinking", "deepseek-r1") else ""  # Their prompts open the reasoning.
    say(server, closing + written(server.truth, family, calls))
    dumped = [(name, json.dumps(arguments, ensure_ascii=False)) for name, arguments in calls]
    assert ask(server, n=2, logprobs=True) == (None, None, dumped, "tool_calls")

    message = server.chat(USER, tools=TOOLS).choices[0].message
    results = [{"role": "tool", "tool_call_id": call.id, "content": "sunny"} for call in message.tool_calls]
    reply = server.chat([*USER, message, *results], tools=TOOLS, max_tokens=1, extra_body={"return_token_ids": True})
    prompt = server.truth.decode(reply.choices[0].prompt_token_ids)
    assert dumped[0][1] in prompt and "sunny" in prompt
    assert family != "mistral-nemo" or prompt.count(message.tool_calls[0].id) == 2


@pytest.mark.parametrize(
    "name", [name if name == "gemma-4" else pytest.param(name, marks=pytest.mark.full) for name in NAMES]
)
def test_typed_calls_are_enforced_and_streamed_on_both_routes(serve, name):
    schema = {"type": "object", "properties": {"days": {"type": "integer"}, "zip": {"type": "string"}}}
    arguments, thought = {"days": 2, "zip": "10115"}, FORMATS[name][2]
    reasoning = "Hm." if thought else None
    server = say(serve(name), thought + write_calls(name, [("f", arguments)]))
    for options in ({}, {"tool_choice": "required"}):
        called = ask(server, [tool(schema)], extra_body=THINKING_ON, **options)
        assert called == (reasoning, None, [("f", json.dumps(arguments))], "tool_calls")

    body = {"model": "model", "messages": USER, "max_tokens": 400, "thinking": {"type": "adaptive"}}
    body |= {"tools": [{"name": "f", "input_schema": schema, "strict": True}], "tool_choice": {"type": "any"}}
    http = anthropic.DefaultHttpxClient(trust_env=False)
    client = anthropic.Anthropic(base_url=server.url, api_key=KEY, max_retries=0, http_client=http)
    with client, client.messages.stream(**body) as stream:
        for reply in (stream.get_final_message(), client.messages.create(**body)):
            *thoughts, use = reply.content
            assert [block.thinking for block in thoughts] == ([reasoning] if thought else [])
            assert (use.name, use.input, reply.stop_reason) == ("f", arguments, "tool_use")

    say(server, thought + write_calls(name, [("f", {"days": "two"})]))
    with pytest.raises(openai.APIStatusError, match="cannot be enforced"):  # The script writes what the mask bars.
        server.chat(tools=[tool(schema, strict=True)], max_tokens=400, extra_body=THINKING_ON)


def test_kimis_ids_go_on_counting_from_the_history(serve):
    server = say(serve("kimi-k2.5"), "</think>" + write_calls("kimi-k2.5", CALLS))
    messages = list(USER)
    for _ in range(2):
        message = server.chat(messages, tools=TOOLS, max_tokens=400).choices[0].message
        messages += [message, *({"role": "tool", "tool_call_id": call.id} for call in message.tool_calls)]
    assert [call.id for call in message.tool_calls] == ["functions.get:2", "functions.get_time:3"]


def test_anthropics_ids_never_repeat_and_have_only_its_characters(serve):
    server = say(serve("kimi-k2.5"), write_calls("kimi-k2.5", CALLS))
    body = {"messages": USER, "max_tokens": 400, "tools": [{"name": "get", "input_schema": CITY}]}
    ids = {use["id"] for _ in range(2) for use in server.http.post("/v1/messages", json=body).json()["content"]}
    assert len(ids) == 4 and all(re.fullmatch(r"[\w-]+", call_id) for call_id in ids)


def test_reasoning_text_and_a_call(serve):
    server = say(serve("qwen3"), f"{THOUGHT}Wait.\n{GET}")
    called = ("Hm.", "Wait.", [("get", '{"city": "Oslo"}')], "tool_calls")
    assert ask(server) == ask(server, parallel_tool_calls=False) == called
    assert ask(server, max_tokens=3) == ("H", "", [], "length")
    assert ask(server, stop="</tool_call>") == called
    assert ask(server, max_tokens=len(server.executor.script) - 7)[2:] == ([("get", '{"city": "Osl')], "length")
    raw = server.complete(max_tokens=200, extra_body={"skip_special_tokens": False}).choices[0].text
    assert raw == f"{THOUGHT}Wait.\n{GET}"


def test_granite_calls_with_a_spelled_marker(serve):
    server = say(serve("granite-3.3"), '<tool_call>[{"name": "get", "arguments": {"city": "Oslo"}}]')
    called = (None, None, [("get", '{"city": "Oslo"}')], "tool_calls")
    assert ask(server) == ask(server, tool_choice="required") == ask(server, parallel_tool_calls=False) == called


@pytest.mark.full
def test_the_real_granite_calls_a_tool():
    weather = function("get_weather", description="Get the current weather in a city.", parameters=CITY)
    shapes = {"max_model_len": 512, "max_num_seqs": 4, "max_num_batched_tokens": 64, "num_blocks": 64}
    with ThreadServer("ibm-granite/granite-3.1-1b-a400m-instruct", **shapes) as server:
        for city, choice in [("Oslo", "auto"), ("Lima", "auto"), ("Paris", "required")]:
            messages = [{"role": "user", "content": f"What is the weather in {city}?"}]
            reply = server.chat(messages, tools=[weather], tool_choice=choice, temperature=0, max_tokens=60)
            _, content, ((name, arguments),), reason = summary(reply.choices[0])
            assert (content, name, json.loads(arguments), reason) == (None, "get_weather", {"city": city}, "tool_calls")


def test_with_tool_choice_none_the_model_sees_no_tools(serve):
    server = say(serve("qwen3"), "Yes.")
    assert ask(server) == ask(server, tool_choice="none") == (None, "Yes.", [], "stop")
    assert server.chat(tools=TOOLS, tool_choice="none").usage.prompt_tokens == server.chat().usage.prompt_tokens


def test_a_required_call_is_enforced(serve):
    server = say(serve("qwen3"), THOUGHT + GET)
    assert ask(server, tool_choice="required")[3] == "tool_calls"
    with pytest.raises(openai.APIStatusError, match="cannot be enforced"):
        server.chat(tools=TOOLS, tool_choice={"type": "function", "function": {"name": "get_time"}})


def test_the_sdk_parses_strict_calls_and_structures_after_reasoning(serve):
    server, tools = serve("qwen3"), [openai.pydantic_function_tool(City, name="get")]
    parse = functools.partial(server.openai.chat.completions.parse, model="model", messages=USER, response_format=City)
    say(server, THOUGHT + GET)
    assert parse(tools=tools).choices[0].message.tool_calls[0].function.parsed_arguments == City(city="Oslo")
    say(server, THOUGHT + '{"city": "Oslo"}')
    for message in (parse().choices[0].message, parse(tools=tools).choices[0].message):
        assert (message.reasoning_content, message.parsed) == ("Hm.", City(city="Oslo"))


def test_gpt_oss_ends_at_its_call_and_puts_content_in_its_final_channel(serve):
    call = '<|channel|>commentary to=functions.get <|constrain|>json<|message|>{"city": "Oslo"}'
    server = say(serve("gpt-oss"), ANALYSIS + call, end="<|call|>!")
    called = ("Hm.", None, [("get", '{"city": "Oslo"}')], "tool_calls")
    assert ask(server) == ask(server, tool_choice="required") == called
    say(server, ANALYSIS + "<|channel|>final<|message|>{}")
    assert ask(server, tools=[], response_format={"type": "json_object"}) == ("Hm.", "{}", [], "stop")


@pytest.mark.parametrize("structured", [False, True])
def test_a_thinking_budget_closes_the_reasoning(serve, structured):
    """The script goes by position, so the closing marker takes the place of the `!`."""
    server = say(serve("qwen3"), '<think>abcd!{"city": "Oslo"}')
    body = {"messages": USER, "max_tokens": 100, "thinking": {"type": "enabled", "budget_tokens": 5}}
    schema = {"output_config": {"format": {"type": "json_schema", "schema": City.model_json_schema()}}}
    reply = server.http.post("/v1/messages", json=body | (schema if structured else {})).json()
    assert [block[block["type"]] for block in reply["content"]] == ["abcd", '{"city": "Oslo"}']
    say(server, "<think>a</think>bcdefg")
    assert server.http.post("/v1/messages", json=body).json()["content"][1]["text"] == "bcdefg"


def function(name="f", **fields):
    return {"type": "function", "function": {"name": name, **fields}}


UNIQUE = {"properties": {"a": {"type": "array", "uniqueItems": True}}}


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"tools": [function(), function()]}, "tools"),
        ({"tools": [function('a"b')]}, "tools[0].function.name"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type"),
        ({"tools": [function(parameters=UNIQUE, strict=True)]}, "tools"),
        ({"tools": TOOLS, "tool_choice": function()}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": "any"}, "tool_choice"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": "required", "ignore_eos": True}, "ignore_eos"),
        ({"structured_outputs": {"regex": "("}}, "structured_outputs"),
        ({"structured_outputs": {"regex": "("}, "tools": [function(strict=True)]}, "structured_outputs"),
        ({"reasoning_effort": "huge"}, "reasoning_effort"),
        ({"tools": [function(input_schema=UNIQUE)]}, "tools[0].function"),
        ({"tools": [function() | {"strict": True}]}, "tools[0]"),
        ({"response_format": {"type": "json_object", "schema": UNIQUE}}, "response_format"),
        ({"response_format": {"type": "json_schema", "json_schema": UNIQUE}}, "response_format.json_schema"),
        ({"messages": [{"role": "assistant", "function_call": {"name": "f"}}]}, "messages[0].function_call"),
        ({"continue_final_message": True, "response_format": {"type": "json_object"}}, "messages"),
    ],
)
def test_what_cannot_be_honoured_is_refused(serve, body, param):
    reply = serve("qwen3").http.post("/v1/chat/completions", json={"messages": USER, **body})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)


@pytest.mark.parametrize(
    "city", [{"uniqueItems": True}, {"pattern": r"^(?!\.)[A-Za-z.]+$"}, {"type": "text"}, {"$ref": "#/$defs/missing"}]
)
def test_a_schema_that_is_not_strict_is_never_refused(serve, city):
    server, tools = say(serve("qwen3"), GET), [function("get", parameters={"properties": {"city": city}})]
    assert ask(server, tools, tool_choice="required")[3] == "tool_calls"


def test_the_rest_of_a_pattern_with_a_look_around_is_enforced(serve):
    parameters = {"properties": {"city": {"pattern": r"^(?!\.)[a-z.]+@[a-z]+\.org$"}}}
    server, tools = serve("qwen3"), [function("get", parameters=parameters)]
    assert ask(say(server, GET.replace("Oslo", "a@b.org")), tools, tool_choice="required")[3] == "tool_calls"
    with pytest.raises(openai.APIStatusError, match="cannot be enforced"):  # The script writes what the mask bars.
        say(server, GET).chat(tools=tools, tool_choice="required")


def test_tools_are_refused_for_a_model_that_would_not_use_them(serve, scripted):
    with pytest.raises(openai.BadRequestError, match="--tool-call-parser"):
        scripted.chat(tools=TOOLS)
    with pytest.raises(openai.BadRequestError, match="--chat-template"):
        serve(None, chat_template="<tool_call>{{ messages }}").chat(tools=TOOLS)


def test_a_named_format_and_markers_that_are_not_tokens(serve):
    flags = {"tool_call_parser": "hermes", "enable_auto_tool_choice": True, "reasoning_parser": "qwen3"}
    server = say(serve(None, chat_template="{{ tools }}", **flags), GET)
    assert ask(server, tool_choice="required")[2] == [("get", '{"city": "Oslo"}')]
