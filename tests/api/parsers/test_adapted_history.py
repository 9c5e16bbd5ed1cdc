"""What each family's template shows of earlier calls and reasoning."""

import json
import re

import pytest

from podserve.api.openai.protocol import ChatRequest
from support.api.formats import every_family
from support.api.tools import (
    CALLS,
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
