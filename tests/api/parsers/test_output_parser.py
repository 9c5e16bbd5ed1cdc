"""What is parsed of each family's outputs, against its chat template."""

import ast
import random
import re

import pytest

from podserve.api.parsers.registry import TOOL_FORMATS
from support.api.formats import ANALYSIS, HERMES, damage, dumped, every_family, parse
from support.api.tools import (
    FAMILIES,
    USER,
    written,
)


@every_family
def test_calls_that_the_template_writes_are_parsed_back(models, family):
    model = models(family)
    assert type(model.tokenizer.tool_format) is TOOL_FORMATS[FAMILIES[family]]
    text = model.thought + written(model.truth, family, model.calls)
    assert model.parse(text) == ("Hm." if model.thought else "", "", dumped(model.calls))
    assert model.parse(model.thought + model.lead + "a < b [c]\n")[1:] == ("a < b [c]\n", [])


@every_family
def test_damaged_outputs_parse_the_same_however_they_are_cut_and_lose_no_text(models, family):
    model, rng = models(family), random.Random(0)
    config = model.parser_config()
    pieces = re.findall(r"<[^<>]+>|\[/?[A-Z_]+\]|\w+|\W", model.thought + written(model.truth, family, model.calls))
    for _ in range(100):
        length = rng.choice([None, rng.randrange(len(pieces))])
        text = damage(rng, pieces[:length], spares=pieces)
        whole = parse(config, text)
        assert parse(config, text, range(len(text) + 1)) == whole, text
        if family != "gpt-oss":  # Nothing is kept of a header but its channel and its function.
            assert [str(whole).count(mark) for mark in "§語"] == [text.count(mark) for mark in "§語"], text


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
def test_unusual_and_broken_outputs(models, family, text, result):
    """With no result, all of the text is content."""
    assert models(family).parse(text) == (result or ("", text, []))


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
    ("llama-like", "[put(a=1)] [get(x) for x in y] table[get(a=1)] [get(a=b)]", None),
    ("llama-like", "[get(a='Os", ("", "", [("get", '{"a": "Os')])),
    ("llama-like", 'Like {"name": "Bob", "parameters": {}} or <function=get>.', None),
]


@pytest.mark.parametrize(("family", "text", "result"), HABITS)
def test_calls_are_parsed_in_the_forms_that_models_write(models, family, text, result):
    """With no result, all of the text is content."""
    assert models(family).parse(text) == (result or ("", text, []))


def test_mixed_and_damaged_forms_parse_the_same_however_they_are_cut(models):
    rng, configs = random.Random(0), {family: models(family).parser_config() for family, _, _ in HABITS}
    for _ in range(500):
        family, text, _ = rng.choice(HABITS)
        pieces = re.findall(r"<[^<>]+>|\w+|\W", text + rng.choice(HABITS)[1])
        text = damage(rng, pieces, spares=pieces)
        whole = parse(configs[family], text)
        assert parse(configs[family], text, range(len(text) + 1)) == whole, text
        assert family == "gpt-oss" or str(whole).count("§") == text.count("§"), text


def test_pythonic_arguments_are_what_python_reads(models):
    rng, config = random.Random(0), models("llama-like").parser_config()

    def value(depth):
        text = "".join(rng.choices("a ='\"\\\n\0(],語🦊\u200b", k=rng.randrange(6)))
        items = [value(depth - 1) for _ in range(rng.randrange(3) if depth else 0)]
        return rng.choice([text, text, None, True, -3, 2.5e-9, items, tuple(items), dict.fromkeys([text], items)])

    for _ in range(300):
        source = ", ".join(f"key{index}={value(2)!r}" for index in range(rng.randrange(3)))
        keywords = ast.parse(f"f({source})", mode="eval").body.keywords
        truth = {keyword.arg: ast.literal_eval(keyword.value) for keyword in keywords}
        assert parse(config, f"[get({source})]") == ("", "", dumped([("get", truth)]))


def test_the_prompt_decides_whether_reasoning_is_open(models):
    qwen, deepseek, text = models("qwen3"), models("deepseek-v3.1"), "Hm.</think>Yes."
    assert deepseek.parse(text) == ("", text, [])
    assert deepseek.parse(text, chat_template_kwargs={"thinking": True}) == ("Hm.", "Yes.", [])
    assert not qwen.parser_config(chat_template_kwargs={"enable_thinking": False}).reasoning_format
    for begun, result in [("<think>So", ("Hm.", "Yes.", [])), ("So", ("", text, []))]:
        messages = [*USER, {"role": "assistant", "content": begun}]
        assert qwen.parse(text, messages=messages, continue_final_message=True) == result
