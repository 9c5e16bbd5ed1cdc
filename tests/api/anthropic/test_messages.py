"""The Messages API, through the anthropic SDK."""

import itertools
import json
import re

import anthropic
import pydantic
import pytest

from podserve.api.http import streaming
from support import eventually
from support.api.dialogue import overhear
from support.api.talkative import CONTEXT, TEMPLATE, TRUTH, TalkativeExecutor
from support.servers import KEY, ThreadServer

HELLO = [{"role": "user", "content": "Hi"}]
SCHEMA = {"type": "object", "properties": {"x": {"enum": [1, 2]}}, "required": ["x"], "additionalProperties": False}
TOOLS = [{"name": name, "description": "Does.", "input_schema": SCHEMA} for name in ("add", "sub")]
CACHED = {"cache_control": {"type": "ephemeral"}}
EVENT = pydantic.TypeAdapter(anthropic.types.RawMessageStreamEvent)


def call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def connect(server, **key):
    http = anthropic.DefaultHttpxClient(trust_env=False)
    return anthropic.Anthropic(base_url=server.url, max_retries=0, http_client=http, **key)


@pytest.fixture(scope="module")
def _server(checkpoints):
    with ThreadServer(checkpoints["llama"], TalkativeExecutor(), chat_template=TEMPLATE) as server:
        server.anthropic = connect(server, api_key=KEY)
        yield server


@pytest.fixture
def server(_server):
    _server.executor.say("ok")
    yield _server
    _server.executor.allowed = None
    eventually(_server.idle)


def request(**options):
    return {"model": "model", "max_tokens": 200, "messages": HELLO} | options


def gist(message):
    blocks = []
    for block in message.content:
        if block.type == "tool_use":
            blocks.append((block.name, block.input))
        else:
            blocks.append((block.type, getattr(block, block.type)))
    return blocks, message.stop_reason, message.stop_sequence


def whole_and_streamed(server, **options):
    """The gist of the reply, which must be the same whole and as the SDK gathers it from a stream."""
    whole = server.anthropic.messages.create(**request(**options))
    anthropic.types.Message.model_validate(whole.to_dict())
    with server.anthropic.messages.stream(**request(**options)) as stream:
        gathered = stream.get_final_message()
    assert gist(gathered) == gist(whole)
    assert gathered.usage.output_tokens == whole.usage.output_tokens
    return gist(whole)


def events(server, **options):
    with server.http.stream("POST", "/v1/messages", json=request(stream=True, **options)) as response:
        for name, data in itertools.batched(filter(None, response.iter_lines()), 2):
            event = json.loads(data.removeprefix("data: "))
            assert name == f"event: {event['type']}"
            yield event


def prompt_of(server, monkeypatch, create, **options):
    prompts = overhear(server, monkeypatch, skip_special_tokens=False)
    create(**request(**options))
    return prompts[0]


@pytest.mark.parametrize(
    ("options", "result"),
    [
        ({}, ([("text", "ñ語 HALT!")], "end_turn", None)),
        ({"max_tokens": 2}, ([("text", "ñ")], "max_tokens", None)),
        ({"stop_sequences": ["?", "HALT"]}, ([("text", "ñ語 ")], "stop_sequence", "HALT")),
        ({"stop_sequences": ["ñ"]}, ([], "stop_sequence", "ñ")),
    ],
)
def test_text_and_why_it_ended(server, options, result):
    server.executor.say("ñ語 HALT!")
    assert whole_and_streamed(server, **options) == result


def test_an_output_may_ask_for_more_than_fits_and_ends_with_the_context(server):
    server.executor.script = [100]
    options = request(messages=[{"role": "user", "content": "z" * 540}], max_tokens=9000)
    reply = server.anthropic.messages.create(**options)
    assert reply.stop_reason == "model_context_window_exceeded"
    assert reply.usage.input_tokens + reply.usage.cache_read_input_tokens + reply.usage.output_tokens == CONTEXT


@pytest.mark.parametrize("chunks_per_second", [10**6, 0.001])
def test_thinking_text_and_calls_come_as_blocks_however_they_are_cut(server, monkeypatch, chunks_per_second):
    monkeypatch.setattr(streaming, "CHUNKS_PER_SECOND", chunks_per_second)
    server.executor.say("<think>Hm.</think>So" + call("add", '{"x": 1}') + "\n" + call("sub", "{}"))
    options = {"tools": TOOLS, "thinking": {"type": "adaptive"}}
    blocks = [("thinking", "Hm."), ("text", "So"), ("add", {"x": 1}), ("sub", {})]
    assert whole_and_streamed(server, **options) == (blocks, "tool_use", None)
    order = " ".join(
        f"{EVENT.validate_python(event).type}{event.get('index', '')}" for event in events(server, **options)
    )
    each = (f"content_block_start{i} (content_block_delta{i} )+content_block_stop{i} " for i in range(4))
    assert re.fullmatch(f"message_start {''.join(each)}message_delta message_stop", order)


def test_text_after_a_call_waits_for_the_rest_of_the_call(server, monkeypatch):
    server.executor.say(call("add", '{"x": 1}') + "Done")
    server.executor.allowed = len(TRUTH.encode(call("add", '{"x"').split("}")[0], add_special_tokens=False))
    stream = events(server, tools=TOOLS)
    seen = [next(stream) for _ in range(3)]
    monkeypatch.setattr(streaming, "CHUNKS_PER_SECOND", 0.001)  # After one more chunk, the rest comes together.
    server.executor.allowed = None
    deltas = [(event["index"], event["delta"]) for event in [*seen, *stream] if event["type"] == "content_block_delta"]
    assert json.loads("".join(delta["partial_json"] for index, delta in deltas if index == 0)) == {"x": 1}
    assert "".join(delta["text"] for index, delta in deltas if index == 1).strip() == "Done"


def test_a_call_that_is_cut_short_or_is_not_json_is_still_an_object(server):
    server.executor.say(call("add", '{"x": 1, "y": "long"}'))
    cut = len(TRUTH.encode(call("add", '{"x": 1, "y": "l').split("}")[0], add_special_tokens=False))
    assert whole_and_streamed(server, tools=TOOLS, max_tokens=cut) == ([("add", {"x": 1})], "max_tokens", None)
    for arguments in ("{x: 1}", '{"x": 1e999}'):
        server.executor.say(call("add", arguments))
        assert server.anthropic.messages.create(**request(tools=TOOLS)).content[0].input == {"INVALID_JSON": arguments}


@pytest.mark.parametrize(
    ("choice", "said", "names"),
    [
        ({"type": "tool", "name": "sub"}, "ok", {"sub"}),
        ({"type": "any", "disable_parallel_tool_use": True}, "ok", {"add", "sub"}),
        ({"type": "auto", "disable_parallel_tool_use": True}, "\n".join([call("add", '{"x": 1}')] * 2), {"add"}),
    ],
)
def test_tool_choice_is_enforced(server, choice, said, names):
    server.executor.say(said)
    reply = server.anthropic.messages.create(**request(tools=TOOLS, tool_choice=choice, max_tokens=CONTEXT))
    (block,) = reply.content
    assert block.name in names and block.input in ({"x": 1}, {"x": 2}) and reply.stop_reason == "tool_use"


def test_tool_choice_none_gives_only_text(server):
    said = call("add", "{}")
    server.executor.say(said)
    assert whole_and_streamed(server, tools=TOOLS, tool_choice={"type": "none"}) == ([("text", said)], "end_turn", None)


def test_an_output_format_is_enforced(server):
    class Answer(pydantic.BaseModel):
        sure: bool

    assert isinstance(server.anthropic.messages.parse(**request(), output_format=Answer).parsed_output, Answer)


def test_a_reply_can_be_sent_back_and_every_block_reaches_the_prompt(server, monkeypatch):
    server.executor.say("<think>Hm.</think>So" + call("add", '{"x": 1}'))
    options = {"tools": TOOLS[:1], "thinking": {"type": "adaptive"}, "system": [{"type": "text", "text": "s"}] * 2}
    reply = server.anthropic.messages.create(**request(**options))
    used = reply.content[-1].id
    result = {"type": "tool_result", "tool_use_id": used}
    options["messages"] = [
        *HELLO * 2,
        {"role": "assistant", "content": reply.content},
        {"role": "user", "content": [result | {"content": "2"}, result | {"is_error": True}]},
        {"role": "user", "content": [{"type": "text", "text": "And?"}]},
    ]
    turns = [
        "system:s\ns",
        "user:Hi\nHi",
        'assistant:<think>Hm.</think>So<tool_call>{"name": "add", "arguments": {"x": 1}}</tool_call>',
        f"tool{used}:2",
        f"tool{used}:Error: ",
        "user:And?",
    ]
    tool = json.dumps({"name": "add", "description": "Does.", "parameters": SCHEMA})
    prompt = prompt_of(server, monkeypatch, server.anthropic.messages.create, **options)
    assert prompt == f"<s>{tool}" + "".join(f"<|user|>{turn}<|end|>" for turn in turns) + "<|user|>assistant:"
    count = server.anthropic.messages.count_tokens(model="model", **options)
    assert count.input_tokens == len(TRUTH.encode(prompt, add_special_tokens=False))


@pytest.mark.parametrize(("begun", "ending"), [("It is", "assistant:It is"), ("", "assistant:<think></think>")])
def test_a_last_message_from_the_assistant_is_continued(server, monkeypatch, begun, ending):
    messages = [*HELLO, {"role": "assistant", "content": begun}]
    assert whole_and_streamed(server, messages=messages) == ([("text", "ok")], "end_turn", None)
    prompt = prompt_of(server, monkeypatch, server.anthropic.messages.create, messages=messages)
    assert prompt == f"<s><|user|>user:Hi<|end|><|user|>{ending}"


def test_what_a_coding_agent_sends_is_served(server, monkeypatch):
    note = {"type": "text", "text": "x-anthropic-billing-header: cch=1;"}
    prompt = prompt_of(
        server,
        monkeypatch,
        connect(server, auth_token=KEY).beta.messages.create,
        betas=["interleaved-thinking-2025-05-14"],
        system=[note, {"type": "text", "text": "s"} | CACHED],
        messages=[{"role": "user", "content": [{"type": "text", "text": "Hi"} | CACHED]}],
        tools=[TOOLS[0] | CACHED | {"eager_input_streaming": True}],
        metadata={"user_id": "someone"},
        max_tokens=8000,
        thinking={"type": "enabled", "budget_tokens": 7999},
        context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        output_config={"effort": "medium"},
        extra_body={"temperature": 0.5, "top_k": 7, "top_p": 0.25},
    )
    assert prompt.endswith("<|user|>system:s<|end|><|user|>user:Hi<|end|><|user|>assistant:medium")
    sampled = {
        (reset.sampling.temperature, reset.sampling.top_k, reset.sampling.top_p)
        for reset in server.executor.resets.values()
    }
    assert (0.5, 7, 0.25) in sampled


def test_usage_tells_cached_tokens_from_the_rest(server):
    messages = [{"role": "user", "content": "A text that no other test has."}]
    total = server.anthropic.messages.count_tokens(model="model", messages=messages).input_tokens
    server.anthropic.messages.create(**request(messages=messages))
    whole = server.anthropic.messages.create(**request(messages=messages)).usage.to_dict()
    start, *_, end, _ = events(server, messages=messages)
    for usage in (whole, start["message"]["usage"], end["usage"]):
        assert usage["cache_read_input_tokens"] == (total - 1) // 4 * 4 == total - usage["input_tokens"]


def test_a_prompt_past_the_context_can_be_counted_but_not_completed(server):
    messages = [{"role": "user", "content": "z" * 1000}]
    assert server.anthropic.messages.count_tokens(model="model", messages=messages).input_tokens > 1000
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        server.anthropic.messages.create(**request(messages=messages))


def test_an_idle_stream_starts_and_then_pings(server, monkeypatch):
    monkeypatch.setattr(streaming, "KEEP_ALIVE_SECONDS", 0.01)
    server.executor.allowed = 0
    with server.anthropic.messages.stream(**request()) as through_sdk:
        raw = events(server)
        assert [next(raw)["type"] for _ in range(3)] == ["message_start", "ping", "ping"]
        server.executor.allowed = None
        assert through_sdk.get_final_text() == "ok"
    assert "message_start" not in [event["type"] for event in raw]


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"max_tokens": None}, "max_tokens"),
        ({"messages": [{"role": "user", "content": [{"type": "image", "source": {}}]}]}, "image.source"),
        ({"messages": [{"role": "user", "content": [{"type": "thinking", "thinking": "a"}]}]}, "'thinking'"),
        ({"messages": [{"role": "assistant", "content": [{"type": "thinking", "thinking": "a"}]}]}, "end with text"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools[0].type"),
        ({"tools": [TOOLS[0] | {"name": "a b"}]}, "tools[0].name"),
        ({"tools": [TOOLS[0] | {"input_examples": [{}]}]}, "input_examples"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool", "name": "mul"}}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool"}}, "tool_choice"),
        ({"thinking": {"type": "enabled", "budget_tokens": -1}}, "thinking.budget_tokens"),
        ({"context_management": {"edits": [{"type": "clear_tool_uses_20250919"}]}}, "context_management"),
        ({"output_config": {"format": {"type": "json_schema", "schema": {"type": "?"}}}}, "output_config.format"),
        ({"stop_sequences": ["a"] * 33}, "stop_sequences"),
        ({"temperature": -1}, "temperature"),
        ({"mcp_servers": []}, "mcp_servers"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_what_would_change_the_output_and_is_lacking_is_refused(server, options, said):
    with pytest.raises(anthropic.BadRequestError) as refusal:
        server.anthropic.messages.create(**request(stream=True), extra_body=options)
    error = anthropic.types.ErrorResponse.model_validate(refusal.value.body).error
    assert error.type == "invalid_request_error" and said in error.message


def test_other_errors_have_anthropics_shape_too(server):
    def error_type(ask):
        with pytest.raises(anthropic.APIStatusError) as refusal:
            ask()
        return anthropic.types.ErrorResponse.model_validate(refusal.value.body).error.type

    messages = server.anthropic.messages
    assert error_type(lambda: connect(server, api_key="wrong").messages.create(**request())) == "authentication_error"
    assert error_type(lambda: messages.create(**request(model="other"))) == "not_found_error"
    assert error_type(lambda: messages.count_tokens(model="other", messages=HELLO)) == "not_found_error"
    assert error_type(messages.batches.list) == "not_found_error"
    server.executor.script = [100, 100, -1]
    assert error_type(lambda: messages.create(**request())) == "api_error"
    assert error_type(lambda: list(messages.create(**request(stream=True)))) == "api_error"
