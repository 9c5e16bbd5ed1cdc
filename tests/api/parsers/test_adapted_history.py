"""What each family's template shows of earlier calls and reasoning."""

import json
import re
from typing import Literal

import pydantic
import pytest

from podserve.api.openai.protocol import ChatRequest
from podserve.api.tokenizer.chat_template import Tokenizer
from support import DATA, VOCAB_SIZE
from support.api.formats import every_family
from support.api.templates import FORMATS, NAMES, every_template, tool, write_calls
from support.api.tools import (
    CALLS,
    CITY,
    MARKERS,
    ONE_CALL,
    TOOLS,
    USER,
    turn,
)


@every_family
def test_a_history_from_another_service_reaches_the_prompt(models, family):
    ids = ["call_abc", "toolu_01A09q90qw90lq917835lq9"]
    results = [
        {"role": "tool", "tool_call_id": id, "content": [{"type": "text", "text": text}]}
        for id, text in zip(ids, ["sunny", "noon"], strict=True)
    ]
    asked = turn([("get", {"city": "Oslo"}), ("get", {"city": "Lima"})], ids, json.dumps)
    request = ChatRequest.parse({"messages": [*USER, asked | {"content": None}, *results[::-1]], "tools": TOOLS})
    prompt = models(family).tokenizer.render(request)
    assert all(text in prompt for text in ('{"city": "Oslo"}', '{"city": "Lima"}', "sunny", "noon"))
    if family in ONE_CALL:
        assert re.findall("Oslo|Lima|sunny|noon", prompt) == ["Lima", "noon", "Oslo", "sunny"]
    if family == "mistral-nemo":
        first, second, *answered = re.findall(r'id": "([a-zA-Z0-9]{9})"', prompt)
        assert answered == [second, first] and first != second


@every_family
@pytest.mark.parametrize("roles", ["sdu", "uasu", "suct", "uctu", "uu"])
def test_every_text_of_an_agents_history_reaches_the_prompt(models, family, roles):
    names = {"s": "system", "d": "developer", "u": "user", "a": "assistant", "t": "tool"}
    texts = {place: f"text{place}" for place, role in enumerate(roles) if role in names}
    messages = [
        {"role": names[role], "content": texts[place], "tool_call_id": "abcdefgh1"}
        if role in names
        else turn(CALLS[:1])
        for place, role in enumerate(roles)
    ]
    prompt = models(family).tokenizer.render(ChatRequest.parse({"messages": messages, "tools": TOOLS}))
    assert [prompt.count(text) for text in texts.values()] == [1] * len(texts)


@pytest.mark.parametrize("key", ["reasoning", "reasoning_content"])
@pytest.mark.parametrize("family", ["qwen3", "ministral-3", "gpt-oss"])
def test_the_reasoning_behind_a_call_reaches_the_prompt(models, family, key):
    asked = turn(CALLS[:1]) | {key: "Hm.", "content": "Wait."}
    messages = [*USER, asked, {"role": "tool", "tool_call_id": "abcdefgh1", "content": "sunny"}]
    prompt = models(family).tokenizer.render(ChatRequest.parse({"messages": messages}))
    assert re.search(r"(<think>\n|\[THINK\]|analysis<\|message\|>)Hm\.\s*(</think>|\[/THINK\])?\s*Wait\.", prompt)


def test_reasoning_effort_reaches_a_template_that_has_it(models):
    request = ChatRequest.parse({"messages": USER, "reasoning_effort": "low"})
    assert "Reasoning: low" in models("gpt-oss").tokenizer.render(request)
    off = ChatRequest.parse({"messages": USER, "reasoning_effort": "none"})
    assert ["</think>" in models("qwen3").tokenizer.render(given) for given in (request, off)] == [False, True]


def render(model, messages=USER, tools=TOOLS, **body):
    prompt = model.tokenizer.render(ChatRequest.parse({"messages": messages, "tools": tools, **body}))
    return model.tokenizer.decode(model.tokenizer.encode_rendered(prompt))


def result(call_id, content):
    return {"role": "tool", "tool_call_id": call_id, "content": content}


@every_template
def test_a_reply_goes_back_into_the_prompt_as_the_model_wrote_it(models, name):
    calls = [("get", {"city": "Oslo", "days": [1]}), ("get_time", {})]
    asked = turn(calls, form=json.dumps) | {"content": "Wait."}
    prompt = render(models(name), [*USER, asked, result("abcdefgh2", "Noon"), result("abcdefgh1", "Rain")])
    assert write_calls(name, calls) in prompt
    if FORMATS[name][0] != "kimi_k2":  # There the ids say which is which.
        assert re.findall("Wait|Oslo|Rain|Noon", prompt) == ["Wait", "Oslo", "Rain", "Noon"]


@every_template
def test_a_result_without_its_call_reaches_the_prompt(models, name):
    assert "Rain" in render(models(name), [*USER, {"role": "assistant", "content": "So."}, result("a", "Rain")])


@pytest.mark.parametrize("name", [*NAMES, "deepseek-r1", "phi-4-mini", "olmo-3-think"])
def test_markers_in_tools_calls_and_results_stay_text(models, name):
    tokenizer = models(name).tokenizer

    def control_tokens(text):
        schema = {"properties": {text: {"type": "array", "items": {"$ref": "#/$defs/think"}, "description": text}}}
        messages = [*USER, turn([("get", {text: text, "b": [text]})], [text]), result(text, text)]
        request = ChatRequest.parse({"messages": messages, "tools": [tool(schema, description=text)]})
        tokens = tokenizer.encode_rendered(tokenizer.render(request))
        return [token for token in tokens if token in tokenizer.special_tokens]

    assert control_tokens("".join(MARKERS)) == control_tokens("a")


@pytest.mark.parametrize("family", ["deepseek-r1", "deepseek-v3.1", "phi-4-mini", "olmo-3-think"])
@pytest.mark.parametrize("system", [[], [{"role": "system", "content": "Be brief."}]])
def test_tools_reach_a_template_that_ignores_them(models, family, system):
    model = models(family)
    prompt = render(model, [*system, *USER, turn([("get", {"city": "Oslo"})]), result("abcdefgh1", "Rain")])
    shown = re.findall(r"Be brief|Weather\.|get_time|Hello|Oslo|Rain", prompt)
    assert shown == ["Be brief"] * len(system) + ["Weather.", "get_time", "Hello", "Oslo", "Rain"]
    assert json.dumps(CITY) in prompt and model.tokenizer.shows_tools
    assert "Weather" not in render(model, tools=[])
    assert family != "olmo-3-think" or '<function_calls>get(city="Oslo")</function_calls></s><environment>' in prompt


@pytest.mark.parametrize("ids", [["call_a", "toolu_b"], ["functions.get:7", "functions.get:0"], [None, None]])
def test_kimi_sees_ids_that_name_the_function_and_count_the_calls(models, ids):
    round_ = [turn(CALLS, ids), *(result(call_id, "Rain") for call_id in ids)]
    shown = re.findall(r"functions\.(\w+:\d)", render(models("kimi-k2.5"), [*USER, *round_, *round_]))
    assert shown == ["get:0", "get_time:1"] * 2 + ["get:2", "get_time:3"] * 2


def test_kimis_results_carry_their_ids_where_the_template_would_queue_them():
    template = """{% set tool_response_queue = namespace(ids=[]) %}{% set tool_call_counter = namespace(value=0) %}
    {% for message in messages %}{% for call in message.tool_calls %}{% set formatted_id = call.id %}
    <|tool_calls_section_begin|>{{ formatted_id }}{{ call.function.arguments }}
    {% set _ = tool_response_queue.ids.append(formatted_id) %}{% endfor %}
    {% if message.role == "tool" %}{{ tool_response_queue.ids.pop(0) if tool_response_queue.ids else
    'functions.' + message.get('name', 'unknown') + ':' + (tool_call_counter.value | string) }}{% endif %}
    {{ message.content }}{% endfor %}"""
    messages = [*USER, turn(CALLS), result("abcdefgh2", "Noon"), turn(CALLS[:1]), result("abcdefgh1", "Rain")]
    prompt = Tokenizer(DATA / "tokenizer", VOCAB_SIZE, template).render(ChatRequest.parse({"messages": messages}))
    shown = re.findall(r"\w+:\d|Noon|Rain", prompt)
    assert shown == ["get:0", "get_time:1", "get_time:1", "Noon", "get:2", "get:2", "Rain"]


class Stop(pydantic.BaseModel):
    """A quay."""

    type: Literal["ferry", "bus"]
    minutes: int = pydantic.Field(5, ge=0)


class Trip(pydantic.BaseModel):
    stops: list[Stop] = pydantic.Field(description="In order.", min_length=1)
    last: Stop | None = None


def test_kimi_k2_5_sees_tools_as_typescript(models):
    declared = """# Tools

## functions
namespace functions {
// A quay.
interface Stop {
  type: "ferry" | "bus",
  // minimum: 0
  // Default: 5
  minutes?: number
}
// Plans.
type plan = (_: {
  // In order.
  // minItems: 1
  stops: Array<Stop>,
  last?: Stop | null
}) => any;
type get_time = (_: {}) => any;
}
"""
    tools = [tool(Trip.model_json_schema(), "plan", description="Plans."), TOOLS[1]]
    assert render(models("kimi-k2.5"), tools=tools).startswith(declared)


def test_gemma_sees_the_properties_that_its_template_would_hide(models):
    prompt = render(models("gemma-4"), tools=[tool(Trip.model_json_schema())])
    assert "last:object(type:string()minutes:integer())" in prompt


@pytest.mark.parametrize("name", ["gemma-4", "kimi-k2.5"])
@pytest.mark.parametrize("keyword", ["$defs", "definitions"])
def test_the_model_sees_into_unions_and_records(models, name, keyword):
    reference = {"$ref": f"#/{keyword}/Place"}
    for value in ({"anyOf": [reference, {"type": "string"}]}, {"type": "object", "additionalProperties": reference}):
        schema = {"properties": {"to": value}, keyword: {"Place": CITY}}
        assert "city" in render(models(name), tools=[tool(schema)])
