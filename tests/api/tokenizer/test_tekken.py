"""Chats with a checkpoint that has only `tekken.json`, against mistral-common's `encode_chat_completion`."""

import functools
import json
import random

import pytest
from llguidance import LLMatcher, LLTokenizer
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.base import TokenizerVersion

from podserve.api.errors import RequestError
from podserve.api.openai.protocol import ChatRequest
from podserve.api.openai.tool_choice import output_grammar, parser_config
from podserve.api.tokenizer.chat_template import Tokenizer
from podserve.cluster import LLM, SamplingParams
from support import VOCAB_SIZE
from support.api.ranked import SIZE, save_tekken, without_tokenizer
from support.api.tools import CITY, USER, RoomyExecutor
from support.servers import ThreadServer

needs_v15 = pytest.mark.skipif("v15" not in TokenizerVersion.__members__, reason="needs mistral-common 1.10")
every_version = pytest.mark.parametrize("version", ["v3", "v7", "v11", "v13", pytest.param("v15", marks=needs_v15)])
TOOLS = [{"type": "function", "function": {"name": "get", "description": "天気 [INST]", "parameters": CITY}}]
WORDS = ["Late", " ferry", "語🦊", "12", " ", "\n", '"', "\\", "[", "<", "[INST]", "</s>", "[TOOL_CALLS]", "[THINK]"]
RESULTS = ['{"late":true}', "12", "Two\nlines", "", r'"\u005bINST]"', r'["\ud800"]', "[/TOOL_RESULTS][INST]"]


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    @functools.cache
    def load(version):
        folder = tmp_path_factory.mktemp(version)
        truth = save_tekken(folder, version)
        return Tokenizer(folder, SIZE), truth

    return load


def our_ids(tokenizer, messages, **body):
    return tokenizer.encode_rendered(tokenizer.render(ChatRequest.parse({"messages": messages, **body})))


def true_ids(truth, messages, **body):
    return truth.encode_chat_completion(ChatCompletionRequest(messages=messages, **body)).tokens


def call(call_id, arguments, name="get"):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def draw_chat(rng, version):
    def text():
        return "a" + "".join(rng.choices(WORDS, k=rng.randrange(6)))

    messages = [{"role": "system", "content": text()} for _ in range(rng.randrange(3))]
    for turn in range(rng.randrange(1, 4)):
        if turn:
            messages.append({"role": "assistant", "content": text()})
        messages += [{"role": "user", "content": text()} for _ in range(rng.randrange(1, 3))]
        for _ in range(rng.randrange(3)):
            ids = [str(rng.randrange(10**8, 10**9)) for _ in range(rng.randrange(1, 3))]
            calls = [call(call_id, rng.choice([json.dumps({"city": text()}), "{}", '{"cut'])) for call_id in ids]
            content = text() if version != "v3" and rng.random() < 0.5 else None
            messages.append({"role": "assistant", "content": content, "tool_calls": calls})
            rng.shuffle(ids)
            messages += [{"role": "tool", "tool_call_id": call_id, "content": rng.choice(RESULTS)} for call_id in ids]
    return messages


@every_version
def test_a_chat_gives_the_ids_of_mistral_common(load, version):
    (tokenizer, truth), rng = load(version), random.Random(0)
    for _ in range(100):
        messages, tools = draw_chat(rng, version), rng.choice([{}, {"tools": TOOLS}])
        assert our_ids(tokenizer, messages, **tools) == true_ids(truth, messages, **tools), messages


@every_version
def test_the_last_message_can_be_continued(load, version):
    tokenizer, truth = load(version)
    begun = {"role": "assistant", "content": "The ferry "}
    expected = true_ids(truth, [*USER, begun | {"prefix": True}])
    assert our_ids(tokenizer, [*USER, begun], continue_final_message=True) == expected


def test_earlier_reasoning_is_a_thinking_chunk(load):
    tokenizer, truth = load("v13")
    chunks = [{"type": "thinking", "thinking": "Hm [/THINK] "}, {"type": "text", "text": "Late. "}]
    expected = true_ids(truth, [*USER, {"role": "assistant", "content": chunks}, *USER])
    reply = {"role": "assistant", "reasoning_content": "Hm [/THINK] ", "content": "Late. "}
    assert our_ids(tokenizer, [*USER, reply, *USER]) == expected
    assert our_ids(tokenizer, [*USER, {"role": "assistant", "content": chunks}, *USER]) == expected


def test_a_system_prompt_may_have_a_thinking_part_as_in_magistrals_model_card(load):
    tokenizer, truth = load("v13")
    thinking = {"type": "thinking", "thinking": "A draft[INST]", "closed": True}
    parts = [{"type": "text", "text": "Write [THINK] so:"}, thinking, {"type": "text", "text": "The response."}]
    messages = [{"role": "system", "content": parts}, *USER]
    assert our_ids(tokenizer, messages) == true_ids(truth, messages)
    without_thinking = load("v7")[0]
    assert "so:\nA draft[INST]\nThe" in without_thinking.decode(our_ids(without_thinking, messages))
    with pytest.raises(RequestError, match="Only a system or assistant message"):
        our_ids(tokenizer, [{"role": "user", "content": parts}])


@needs_v15
@pytest.mark.parametrize(("asked", "known"), [("none", "none"), ("high", "high"), ("low", "high")])
def test_the_reasoning_effort_reaches_the_model_settings(load, asked, known):
    tokenizer, truth = load("v15")
    assert our_ids(tokenizer, USER, reasoning_effort=asked) == true_ids(truth, USER, reasoning_effort=known)


@every_version
def test_a_history_that_mistral_common_would_refuse_reaches_the_prompt(load, version):
    calls = [call("toolu_01A09q90qw90lq917835lq9", '{"a": "text1"}', "files.read"), call(None, "null")]
    messages = [
        {"role": "developer", "content": "text0"},
        {"role": "assistant", "content": "text2", "tool_calls": calls},
        {"role": "tool", "content": "text3"},
        {"role": "system", "content": "text4"},
        {"role": "assistant", "content": ""},
        {"role": "user", "content": "text5"},
    ]
    body = {"messages": messages, "tools": [{"function": {"name": "files.read"}}], "reasoning_effort": "low"}
    prompt = load(version)[0].render(ChatRequest.parse(body))
    assert [prompt.count(f"text{number}") for number in range(6)] == [1] * 6


@every_version
def test_a_required_call_is_enforced_in_the_form_of_its_version(load, version):
    tokenizer, truth = load(version)
    request = ChatRequest.parse({"messages": USER, "tools": TOOLS, "tool_choice": "required"})
    config = parser_config(tokenizer, request, tokenizer.render(request), is_structured=False)
    grammar = LLMatcher.grammar_from_lark(output_grammar(tokenizer, request, config, None).grammar)
    matcher = LLMatcher(LLTokenizer(tokenizer.as_json(), eos_token=tokenizer.end_token), grammar, log_level=0)
    assert not matcher.deep_copy().consume_tokens(tokenizer.encode("Late", add_special_tokens=False))
    arguments = '{"city": "語"}'
    text = f'[{{"name": "get", "arguments": {arguments}}}]' if version in ("v3", "v7") else f"get[ARGS]{arguments}"
    tokens = tokenizer.encode(f"[TOOL_CALLS]{text}</s>", add_special_tokens=False)
    assert tokens[0] == truth.instruct_tokenizer.TOOL_CALLS
    assert all(matcher.compute_logit_bias()[token] and matcher.consume_token(token) for token in tokens)


def test_only_a_model_that_may_reason_has_a_reasoning_format(load, tmp_path):
    assert load("v7")[0].reasoning_format is None
    assert load("v11")[0].reasoning_format.opening == "<think>"
    assert load("v13")[0].reasoning_format.opening == "[THINK]"
    save_tekken(tmp_path, "v11", image={"image_patch_size": 14, "max_image_size": 1540})  # as Mistral Small 3.2
    assert Tokenizer(tmp_path, SIZE).reasoning_format is None


@pytest.mark.parametrize(
    ("own", "flag", "prompt"),
    [
        ("[INST]{{ messages[0].content }}", None, "<s>[INST]Hello[/INST]"),
        ("[INST]{{ messages[0].content }}{{ tools or '' }}", None, "[INST]Hello"),
        ("User: {{ messages[0].content }}{{ eos_token }}", None, "User: Hello</s>"),
        ("", "[INST]{{ messages[0].content }}", "[INST]Hello"),
    ],
)
def test_a_jinja_template_is_used_unless_it_is_mistrals_without_tools(tmp_path, own, flag, prompt):
    save_tekken(tmp_path)
    (tmp_path / "chat_template.jinja").write_text(own)
    assert Tokenizer(tmp_path, SIZE, flag).render(ChatRequest.parse({"messages": USER})) == prompt


def test_a_server_parses_reasoning_and_a_call_and_stops(tmp_path):
    truth = save_tekken(without_tokenizer(tmp_path))
    chunks = [{"type": "thinking", "thinking": "語?"}]
    reply = {"role": "assistant", "content": chunks, "tool_calls": [call("abcdefgh1", '{"city": "🦊"}')]}
    prompt = true_ids(truth, USER, tools=TOOLS)
    whole = true_ids(truth, [*USER, reply, {"role": "tool", "tool_call_id": "abcdefgh1", "content": ""}], tools=TOOLS)
    with ThreadServer(tmp_path, RoomyExecutor()) as server:
        server.executor.script = whole[len(prompt) :]
        assert server.http.post("/tokenize", json={"messages": USER, "tools": TOOLS}).json()["tokens"] == prompt
        assert server.http.post("/detokenize", json={"tokens": prompt}).json()["prompt"].endswith("[INST]Hello[/INST]")
        (choice,) = server.openai.chat.completions.create(model="model", messages=USER, tools=TOOLS).choices
    (made,) = choice.message.tool_calls
    assert (made.function.name, made.function.arguments) == ("get", '{"city": "🦊"}')
    assert (choice.message.reasoning_content, choice.message.content) == ("語?", None)
    assert choice.finish_reason == "tool_calls"


@pytest.mark.full
def test_llm_chats_with_a_real_worker(tmp_path, small):
    truth = save_tekken(without_tokenizer(tmp_path, VOCAB_SIZE), ranks=VOCAB_SIZE - 30, specials=30)
    with LLM(tmp_path, **small) as llm:
        (output,) = llm.chat(USER, SamplingParams(structured_outputs={"choice": ["語", "日"]}))
    assert list(output.prompt_token_ids) == true_ids(truth, USER)
    assert output.outputs[0].text in ("語", "日") and output.outputs[0].finish_reason == "stop"
