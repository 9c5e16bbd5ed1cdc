"""What each family's grammars allow, judged by llguidance."""

import pytest

from support.api.formats import HERMES, STRICT, STRUCTURE, parse
from support.api.tools import (
    CALLS,
    FAMILIES,
    ONE_CALL,
    TOOLS,
)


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
    assert models(family).parse(form.replace("VALUE", "[]"))[2] == [("get", '{"city": []}')]
    assert not accepts(form.replace("VALUE", "[]"))
    assert accepts(form.replace("VALUE", '"Oslo"')) == allowed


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
    }
    if family not in ONE_CALL:
        texts["both"] = writer.write(CALLS)
    cases = [
        ({"tool_choice": "required"}, "get time both"),
        ({"tool_choice": "required", "parallel_tool_calls": False}, "get time"),
        ({"tool_choice": {"type": "function", "function": {"name": "get"}}}, "get"),
        ({"tools": STRICT}, "get prose json"),
        ({"tools": [*STRICT, TOOLS[1]], "parallel_tool_calls": False}, "get time prose json"),
        (STRUCTURE, "get time both wrong json"),
    ]
    if model.thought:
        cases.append((STRUCTURE | {"tools": []}, "json"))
    for body, allowed in cases:
        accepts, wanted = model.grammar(**body), set(allowed.split()) & set(texts)
        # Beside a structure, a call must have the opener that Llama's template leaves out.
        opener = "<|python_tag|>" if family == "llama-like" and body is STRUCTURE else ""
        outputs = {name: model.thought + ("" if name == "json" else opener) + text for name, text in texts.items()}
        assert {name for name, text in outputs.items() if accepts(text)} == wanted, body
        config = model.parser_config(**body)
        for name in wanted:
            assert len(parse(config, outputs[name])[2]) == {"both": 2, "prose": 0, "json": 0}.get(name, 1)


@pytest.mark.parametrize("special", [True, False])
def test_text_may_come_before_a_guarded_call_and_reasoning_is_optional(models, special):
    model = models("qwen3", special)
    accepts = model.grammar(parallel_tool_calls=False)
    assert accepts(f"Wait.\n{HERMES}")
    assert not accepts(f"Wait.\n{HERMES}\n{HERMES}")
    accepts = model.grammar(tools=[], structured_outputs={"regex": "[0-9]+"})
    assert [accepts(text) for text in ("12", "<think>a</think>12", "<think>a", "a")] == [True, True, False, False]
    assert model.output_grammar() is None


def test_json_that_names_no_tool_is_content_under_a_grammar_too(models):
    assert models("llama-like").grammar(parallel_tool_calls=False)('{"name": "Bob", "age": 3}')
