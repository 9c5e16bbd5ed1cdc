"""Each family's format, against its chat template: what is read, what is enforced, and what is remembered."""

import ast
import functools
import json
import random
import re

import pytest
from llguidance import LLMatcher, LLTokenizer

from podserve.api.openai.protocol import ChatRequest
from podserve.api.openai.tool_choice import constrain, expect
from podserve.api.parsers.formats import find_calls
from podserve.api.parsers.output_parser import OutputParser
from podserve.api.parsers.pythonic import arguments_as_json
from podserve.api.tokenizer.chat_template import Tokenizer
from support.api.tools import (
    CALLS,
    CITY,
    END,
    FAMILIES,
    ONE_CALL,
    TOOLS,
    USER,
    VOCAB_SIZE,
    make_checkpoint,
    read_template,
    turn,
    written,
)

ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>"
THOUGHTS = {
    "qwen3": "<think>\nHm.\n</think>\n\n",
    "qwen3-thinking": "Hm.\n</think>\n\n",
    "deepseek-r1": "Hm.\n</think>\n\n",
    "granite-3.3": "<think>Hm.</think>",
    "ministral-3": "[THINK]Hm.[/THINK]",
    "gpt-oss": ANALYSIS,
}
STRUCTURE = {"response_format": {"type": "json_schema", "json_schema": {"schema": CITY}}}
STRICT = [{"function": TOOLS[0]["function"] | {"strict": True}}]
every_family = pytest.mark.parametrize("family", FAMILIES)


class Model:
    def __init__(self, folder, family, special):
        self.family, self.truth = family, make_checkpoint(folder, family if special else None)
        self.tokenizer = Tokenizer(folder, VOCAB_SIZE, None if special else read_template(family))
        self.calls, self.thought = CALLS[: 1 if family in ONE_CALL else 2], THOUGHTS.get(family, "")
        self.lead = FINAL * (family == "gpt-oss")

    def plan(self, messages=USER, tools=TOOLS, **body):
        request = ChatRequest.parse({"messages": messages, "tools": tools, **body})
        structure = request.params().structured_outputs
        expected = expect(self.tokenizer, request, self.tokenizer.render(request), bool(structure))
        return expected, lambda: constrain(self.tokenizer, request, expected, structure)

    def read(self, text, **body):
        """It must come out the same when whole, cut at any one place, and a character at a time."""
        expected, _ = self.plan(**body)
        whole = read(expected, text, [])
        for cuts in [range(len(text) + 1), *([cut] for cut in range(len(text)))]:
            assert read(expected, text, cuts) == whole, (text, cuts)
        return whole

    def grammar(self, **body):
        """Says whether a text may be a whole answer."""
        tokenizer = LLTokenizer(self.tokenizer.as_json(), eos_token=self.truth.eos_token_id)
        fresh = LLMatcher(tokenizer, LLMatcher.grammar_from_lark(self.plan(**body)[1]().grammar), log_level=0)
        assert not fresh.is_error(), fresh.get_error()

        def accepts(text):
            matcher = fresh.deep_copy()
            return all(
                matcher.compute_logit_bias()[token] and matcher.consume_token(token)
                for token in self.truth.encode(text + END, add_special_tokens=False)
            )

        return accepts

    def write(self, calls):
        """Without the ids and other orders that templates allow, and the grammar does not."""
        if self.family == "gpt-oss":  # as in OpenAI's guide to the format
            head = "<|channel|>commentary to=functions.{} <|constrain|>json<|message|>{}"
            return "<|end|><|start|>assistant".join(head.format(*call) for call in dumped(calls))
        return re.sub(r', "id": "\w+"|\[CALL_ID\]\w+', "", written(self.truth, self.family, calls))


def read(expected, text, cuts):
    reader, reasoning, content, calls = OutputParser(expected), "", "", []
    for news in [*(reader.read(text[:cut], False) for cut in cuts), reader.read(text, True)]:
        reasoning, content = reasoning + news.reasoning, content + news.content
        for call in news.calls:
            calls += [(call.name, "")] if call.name else []
            calls[call.index] = (calls[call.index][0], calls[call.index][1] + call.arguments)
    return reasoning, content, calls


def dumped(calls):
    return [(name, json.dumps(arguments, ensure_ascii=False)) for name, arguments in calls]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return functools.cache(lambda family, special=True: Model(tmp_path_factory.mktemp("tools"), family, special))


@every_family
def test_calls_that_the_template_writes_are_read_back(models, family):
    model = models(family)
    assert model.tokenizer.calls.name == FAMILIES[family]
    text = model.thought + written(model.truth, family, model.calls)
    assert model.read(text) == ("Hm." if model.thought else "", "", dumped(model.calls))
    assert model.read(model.thought + model.lead + "a < b [c]\n")[1:] == ("a < b [c]\n", [])


@every_family
def test_damaged_answers_read_the_same_however_they_are_cut_and_lose_no_text(models, family):
    model, rng = models(family), random.Random(0)
    expected, _ = model.plan()
    pieces = re.findall(r"<[^<>]+>|\[/?[A-Z_]+\]|\w+|\W", model.thought + written(model.truth, family, model.calls))
    for _ in range(100):
        damaged = pieces[: rng.choice([None, rng.randrange(len(pieces))])]
        for _ in range(rng.randrange(4)):
            at = rng.randint(0, len(damaged))
            damaged[at : at + rng.randrange(2)] = rng.choice([[], ["§"], [" " * 40], [rng.choice(pieces)]])
        text = "".join(damaged)
        whole = read(expected, text, [])
        assert read(expected, text, range(len(text) + 1)) == whole, text
        if family != "gpt-oss":  # Nothing is kept of a header but its channel and its function.
            assert [str(whole).count(mark) for mark in "§語"] == [text.count(mark) for mark in "§語"], text


HERMES = '<tool_call>\n{"name": "get", "arguments": {"a": 1}}\n</tool_call>'
GET = [("get", '{"a": 1}')]
COMMENTARY = "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"


@pytest.mark.parametrize(
    ("family", "text", "result"),
    [
        ("qwen3", f"Wait.\n{HERMES}\nDone.", ("", "Wait.\nDone.", GET)),
        ("qwen3", '<tool_call>{"arguments":{"a":1},"name":"get"}</tool_call>', ("", "", GET)),
        ("qwen3", '<tool_call>{"name": "get", "arguments": "{\\"a\\": 1}"}</tool_call>', ("", "", GET)),
        ("qwen3", '<tool_call>{"name": "get_time"}</tool_call>', ("", "", [("get_time", "{}")])),
        ("qwen3", HERMES.replace("}}", "}"), ("", "", GET)),
        ("qwen3", HERMES[:48], ("", "", [("get", '{"a": 1')])),
        ("qwen3", HERMES[:24], None),
        ("qwen3", '<tool_call>{"name": "get", "city": "Oslo"}</tool_call>', None),
        ("qwen3", f"Use <tool_call> so: {HERMES}", ("", "Use <tool_call> so:", GET)),
        ("qwen3", f"<think>{HERMES}</think>a <think>", (HERMES, "a <think>", [])),
        ("qwen3", "<think>\nHm </thi", ("Hm </thi", "", [])),
        ("llama-like", '{"name": "Bob", "parameters": {}}', None),
        ("llama-like", '{"answer": 1} is it', None),
        ("llama-like", '{"type": "function", "name": "get", "parameters": {"a": 1}}', ("", "", GET)),
        (
            "llama-like",
            "<|python_tag|>" + "; ".join(['{"name": "get", "parameters": {"a": 1}}'] * 2),
            ("", "", GET * 2),
        ),
        ("llama-like", "<|python_tag|>print(1)", None),
        ("granite-3.3", '[\n  {\n    "arguments": {"a": 1},\n    "name": "get"\n  }\n]', ("", "", GET)),
        ("granite-3.3", "<think>Hm.</think><response>Yes.</response>", ("Hm.", "Yes.", [])),
        ("gpt-oss", COMMENTARY + '<|channel|>commentary to=functions.get<|message|>{"a": 1}', ("", "Wait.", GET)),
        ("gpt-oss", ANALYSIS + "<|channel|>fin", ("Hm.", "", [])),
        ("gpt-oss", "<|channel|>commentary to=functions.ge", None),
        ("gpt-oss", "<|channel|>commentary to=python<|message|>1 + 1", None),
    ],
)
def test_unusual_and_broken_answers(models, family, text, result):
    """With no result, all of the text is content."""
    assert models(family).read(text) == (result or ("", text, []))


OBJECT = '{"name": "get", "arguments": {"a": 1}}'
BARE = '{"name": "get", "parameters": {"a": 1}}'
TIME = [("get_time", "{}")]
HABITS = [
    ("granite-3.3", f"<tool_call>[{OBJECT}]", ("", "", GET)),
    ("granite-3.3", f"Wait.\n<tool_call>[{OBJECT}, {OBJECT}]</tool_call>", ("", "Wait.", GET * 2)),
    ("granite-3.3", HERMES, ("", "", GET)),
    ("granite-3.3", "Use <tool_call>[1].", None),
    ("qwen3", f"<tool_call>[{OBJECT}, {OBJECT}]\n</tool_call>", ("", "", GET * 2)),
    ("qwen3", f"<think>Hm.\n{HERMES}\n{HERMES}\n", ("Hm.", "", GET * 2)),
    ("qwen3", '<think>Hm.<tool_call>{"arguments": {"a": 1}, "name": "get"}', ("Hm.", "", GET)),
    ("qwen3", f"<think>Try {HERMES} or\n{HERMES}", (f"Try {HERMES} or", "", GET)),
    ("qwen3", f"<think>Try {HERMES} or", (f"Try {HERMES} or", "", [])),
    ("qwen3", f"<think>Try {HERMES[:48]}", (f"Try {HERMES[:48]}", "", [])),
    ("qwen3", f"<think>Try {HERMES[:48]}</think>No.", (f"Try {HERMES[:48]}", "No.", [])),
    ("qwen3-thinking", f"Hm.\n{HERMES}", ("Hm.", "", GET)),
    ("ministral-3", '[THINK]Hm.[TOOL_CALLS]get[ARGS]{"a": 1}', ("Hm.", "", GET)),
    ("gpt-oss", '<|channel|>commentary to=get <|constrain|>json<|message|>{"a": 1}', ("", "", GET)),
    ("gpt-oss", ANALYSIS + ' to=get<|channel|>commentary json<|message|>{"a": 1}', ("Hm.", "", GET)),
    ("llama-4-like", f"<|python_start|>Wait.<|python_end|>{BARE}{BARE}", ("", "Wait.", GET * 2)),
    ("llama-4-like", f"<|python_start|>{BARE}<|python_end|>", ("", "", GET)),
    ("llama-4-like", "<|python_start|>[get(a=1), get_time()]<|python_end|>", ("", "", GET + TIME)),
    ("llama-like", f"Wait.\n\n{BARE}\n{BARE}", ("", "Wait.", GET * 2)),
    ("llama-like", 'Wait. {"type": "function", "name": "get", "parameters": {"a": 1}} Done.', ("", "Wait. Done.", GET)),
    ("llama-like", f"[{BARE}, {BARE}]", ("", "", GET * 2)),
    ("llama-like", "[get(city='Oslo')]", ("", "", [("get", '{"city": "Oslo"}')])),
    ("llama-like", "Wait.\n[\n  get(a=1),\n  get_time(),\n]\n", ("", "Wait.", GET + TIME)),
    ("llama-like", "<|python_tag|>[get(a=1)]", ("", "", GET)),
    (
        "llama-like",
        "[get(a='''it's)\n''', b='', c=true)]",
        ("", "", [("get", '{"a": "it\'s)\\n", "b": "", "c": true}')]),
    ),
    ("llama-like", "[get(a=1), put(a=1)]", ("", ", put(a=1)]", GET)),
    ("llama-like", 'Wait.<function=get>{"a": 1}</function><function=get_time>{}</function>', ("", "Wait.", GET + TIME)),
    ("llama-like", "[put(a=1)] [get(x) for x in y] table[get(a=1)] [get(a=b)] [get(a='Os", None),
    ("llama-like", 'Like {"name": "Bob", "parameters": {}} or <function=get>.', None),
]


@pytest.mark.parametrize(("family", "text", "result"), HABITS)
def test_calls_are_read_in_the_forms_that_models_write(models, family, text, result):
    """With no result, all of the text is content."""
    assert models(family).read(text) == (result or ("", text, []))


def test_mixed_and_damaged_forms_read_the_same_however_they_are_cut(models):
    rng, expected = random.Random(0), {family: models(family).plan()[0] for family, _, _ in HABITS}
    for _ in range(500):
        family, text, _ = rng.choice(HABITS)
        pieces = re.findall(r"<[^<>]+>|\w+|\W", text + rng.choice(HABITS)[1])
        for _ in range(rng.randrange(4)):
            at = rng.randint(0, len(pieces))
            pieces[at : at + rng.randrange(2)] = rng.choice([[], ["§"], [" " * 40], [rng.choice(pieces)]])
        text = "".join(pieces)
        whole = read(expected[family], text, [])
        assert read(expected[family], text, range(len(text) + 1)) == whole, text
        assert family == "gpt-oss" or str(whole).count("§") == text.count("§"), text


def test_pythonic_arguments_are_what_python_reads():
    rng = random.Random(0)

    def value(depth):
        text = "".join(rng.choices("a ='\"\\\n\0(],語🦊\u200b", k=rng.randrange(6)))
        items = [value(depth - 1) for _ in range(rng.randrange(3) if depth else 0)]
        return rng.choice([text, text, None, True, -3, 2.5e-9, items, tuple(items), dict.fromkeys([text], items)])

    for _ in range(300):
        source = ", ".join(f"key{index}={value(2)!r}" for index in range(rng.randrange(3)))
        keywords = ast.parse(f"f({source})", mode="eval").body.keywords
        truth = {keyword.arg: ast.literal_eval(keyword.value) for keyword in keywords}
        assert arguments_as_json(source) == json.dumps(truth, ensure_ascii=False)


@pytest.mark.parametrize(
    ("family", "form", "allowed"),
    [
        ("granite-3.3", '<tool_call>[{"name": "get", "arguments": {"city": VALUE}}]', True),
        ("granite-3.3", 'Wait. <tool_call>[{"name": "get", "arguments": {"city": VALUE}}]', True),
        ("llama-like", 'Wait.\n{"name": "get", "parameters": {"city": VALUE}}', True),
        ("llama-4-like", '<|python_start|>{"name": "get", "parameters": {"city": VALUE}}', True),
        ("llama-like", "Wait. [get(city=VALUE)]", False),
        ("llama-like", 'Wait. <function=get>{"city": VALUE}</function>', False),
    ],
)
def test_no_form_of_call_gets_round_a_strict_schema(models, family, form, allowed):
    accepts = models(family).grammar(tools=STRICT)
    assert models(family).read(form.replace("VALUE", "1"))[2] == [("get", '{"city": 1}')]
    assert not accepts(form.replace("VALUE", "1"))
    assert accepts(form.replace("VALUE", '"Oslo"')) == allowed


def test_the_prompt_decides_whether_reasoning_is_open(models):
    qwen, deepseek, text = models("qwen3"), models("deepseek-v3.1"), "Hm.</think>Yes."
    assert deepseek.read(text) == ("", text, [])
    assert deepseek.read(text, chat_template_kwargs={"thinking": True}) == ("Hm.", "Yes.", [])
    assert not qwen.plan(chat_template_kwargs={"enable_thinking": False})[0].thinking
    for begun, result in [("<think>So", ("Hm.", "Yes.", [])), ("So", ("", text, []))]:
        messages = [*USER, {"role": "assistant", "content": begun}]
        assert qwen.read(text, messages=messages, continue_final_message=True) == result


@pytest.mark.parametrize(
    ("family", "special"), [*((family, True) for family in FAMILIES), ("qwen3", False), ("ministral-3", False)]
)
def test_grammars_allow_what_was_asked_and_nothing_else(models, family, special):
    """ControlTokens may be single tokens, or be spelled."""
    model, writer = models(family, special), models(family)
    texts = {
        "get": writer.write(CALLS[:1]),
        "time": writer.write(CALLS[1:]),
        "wrong": writer.write([("get", {"city": 1})]),
        "unknown": writer.write([("put", {})]),
        "prose": model.lead + "Hello <b>.",
        "json": model.lead + '{"city": "<"}',
    } | ({} if family in ONE_CALL else {"both": writer.write(CALLS)})
    for body, allowed in [
        ({"tool_choice": "required"}, "get time both"),
        ({"tool_choice": "required", "parallel_tool_calls": False}, "get time"),
        ({"tool_choice": {"type": "function", "function": {"name": "get"}}}, "get"),
        ({"tools": STRICT}, "get prose json"),
        ({"tools": [*STRICT, TOOLS[1]], "parallel_tool_calls": False}, "get time prose json"),
        (STRUCTURE, "get time both wrong json"),
        *[(STRUCTURE | {"tools": []}, "json")] * bool(model.thought),
    ]:
        accepts, wanted = model.grammar(**body), set(allowed.split()) & set(texts)
        marker = "<|python_tag|>" * (family == "llama-like" and body is STRUCTURE)
        answers = {name: model.thought + marker * (name != "json") + text for name, text in texts.items()}
        assert {name for name, text in answers.items() if accepts(text)} == wanted, body
        expected, _ = model.plan(**body)
        for name in wanted:
            assert len(read(expected, answers[name], [])[2]) == {"both": 2, "prose": 0, "json": 0}.get(name, 1)


@pytest.mark.parametrize("special", [True, False])
def test_text_may_come_before_a_guarded_call_and_reasoning_is_optional(models, special):
    model = models("qwen3", special)
    accepts = model.grammar(parallel_tool_calls=False)
    assert accepts(f"Wait.\n{HERMES}")
    assert not accepts(f"Wait.\n{HERMES}\n{HERMES}")
    accepts = model.grammar(tools=[], structured_outputs={"regex": "[0-9]+"})
    assert [accepts(text) for text in ("12", "<think>a</think>12", "<think>a", "a")] == [True, True, False, False]
    assert model.plan()[1]() is None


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


def test_json_that_names_no_tool_is_content_under_a_grammar_too(models):
    assert models("llama-like").grammar(parallel_tool_calls=False)('{"name": "Bob", "age": 3}')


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


def test_a_format_is_not_guessed_and_can_be_named():
    assert find_calls(read_template("qwen3-coder"), ["<tool_call>"], "auto") is None
    assert find_calls("", ["<tool_call>"], "auto") is None
    assert find_calls(read_template("qwen3"), [], "granite").name == "granite"
    assert [find_calls("", tokens, "mistral").middle for tokens in ([], ["[ARGS]"])] == ["", "[ARGS]"]
