"""Every message reaches the prompt, whatever its template refuses or drops."""

import functools
import json
import random
import re

import pytest

from podserve.api.anthropic.protocol import CountTokensRequest
from podserve.api.openai.protocol import ChatRequest
from podserve.api.tokenizer.chat_template import Tokenizer
from support import DATA, VOCAB_SIZE
from support.api.tools import TEMPLATES as FOLDER

EACH = "{% for m in messages %}"
END = "{% endfor %}"
CALLS = "{% for c in m.tool_calls %}{{ c.function.arguments | tojson }}{% endfor %}"
# Each has a habit of some published templates.
HABITS = {
    "last-system-only": "{{ (messages | selectattr('role', 'eq', 'system') | list or [{}])[-1].content }} "
    f"{EACH}{{{{ m.content if m.role != 'system' }}}} {CALLS}{END}",
    "no-system-and-strict-turns": f"{EACH}{{{{ raise_exception('No.') if m.role != loop.cycle('user', 'assistant') }}}}"
    f"{{{{ m.content }}}} {END}",
    "quotes-results": f"{EACH}{{{{ m.content | tojson if m.role == 'tool' else m.content }}}} {CALLS}{END}",
    "calls-or-text": f"{EACH}{{% if m.tool_calls %}}{CALLS}{{% else %}}{{{{ m.content }}}}{{% endif %}} {END}",
    "mistral-calls-or-text": f"{EACH}{{% if m.tool_calls %}}[TOOL_CALLS]{{{{ m.tool_calls | tojson }}}}"
    f"{{% else %}}{{{{ m.content }}}}{{% endif %}} {END}",
    "text-beside-the-first-call-only": f"{EACH}{{{{ m.content if not m.tool_calls or messages[:loop.index0] "
    f"| selectattr('tool_calls') | list == [] }}}} {CALLS}{END}",
    "arguments-as-items": f"{EACH}{{{{ m.content }}}} {{% for c in m.tool_calls %}}"
    f"{{{{ c.function.arguments.items() | list }}}}{END}{END}",
    "no-empty-assistant": f"{EACH}{{{{ m.content or m.tool_calls and ' ' or m.role == 'user' and ' ' "
    f"or raise_exception('Empty.') }}}} {CALLS}{END}",
    "turns-apart-from-calls": "{% for m in messages[(messages[0].role == 'system') | int :] "
    "if m.role != 'tool' and not m.tool_calls %}"
    f"{{{{ raise_exception('No.') if m.role != loop.cycle('user', 'assistant') }}}}{END}"
    f"{EACH}{{{{ m.content }}}} {CALLS}{END}",
    "needs-a-user": "{{ raise_exception('No.') if 'user' not in messages | map(attribute='role') }}"
    f"{EACH}{{{{ m.content }}}} {CALLS}{END}",
    "system-in-the-first-turn": "{% set start = (messages[0].role == 'system') | int %}{% for m in messages[start:] %}"
    f"{{{{ messages[0].content if start and loop.first }}}} {{{{ m.content }}}} {CALLS}{END}",
    "results-after-the-assistant": f"{EACH}{{{{ raise_exception('No.') if m.role == 'tool' and "
    f"(loop.first or loop.previtem.role == 'system') }}}}{{{{ m.content }}}} {CALLS}{END}",
    "channels": f"{EACH}<|start|><|channel|>{{% if m.tool_calls %}}{{{{ m.tool_calls[0].function | tojson }}}}"
    "{{ m.content if messages[loop.index:] | selectattr('role', 'eq', 'assistant') | rejectattr('tool_calls') "
    f"| list == [] }}}}{{% else %}}{{{{ m.content }}}}{{% endif %}} {END}",
}
TEMPLATES = HABITS | {path.stem: str(path) for path in sorted(FOLDER.glob("*.jinja"))}
USER = {"role": "user", "content": "Hello"}


@functools.cache
def renderer(template):
    tokenizer = Tokenizer(DATA / "tokenizer", VOCAB_SIZE, template)

    def render(messages=(USER,), **body):
        rendered = tokenizer.render(ChatRequest.parse({"messages": list(messages), **body}))
        return tokenizer.decode(tokenizer.encode_rendered(rendered))

    return render


def call(number, arguments):
    return {"id": f"call_{number}", "type": "function", "function": {"name": "get", "arguments": arguments}}


def conversation(rng):
    """Each text holds a word of its own."""
    numbers = iter(range(100, 1000))

    def word():
        return f"word{next(numbers)}"

    messages = [{"role": rng.choice(["system", "developer"]), "content": word()} for _ in range(rng.randint(0, 2))]
    if rng.random() < 0.2:
        messages.append({"role": "assistant", "content": word()})
    for _ in range(rng.randint(1, 3)):
        messages += [{"role": "user", "content": word()} for _ in range(rng.randint(1, 2))]
        if rng.random() < 0.2:
            messages.append({"role": "system", "content": word()})
        for _ in range(rng.randint(0, 2)):
            forms = ['{"city": "%s"}', '{"city": "%s', '["%s"]']
            calls = [call(next(numbers), rng.choice(forms) % word()) for _ in range(rng.randint(1, 3))]
            messages.append({"role": "assistant", "content": rng.choice([None, word()]), "tool_calls": calls})
            results = [
                {"role": "tool", "tool_call_id": made["id"], "content": f'{{"{word()}": true}}'} for made in calls
            ]
            messages += rng.sample(results, len(results) if rng.random() < 0.8 else 0)
        for _ in range(rng.randint(0, 2)):
            messages.append({"role": "assistant", **rng.choice([{"content": word()}, {"refusal": word()}, {}])})
    return [*messages, {"role": "user", "content": word()}]


@pytest.mark.parametrize("name", TEMPLATES)
def test_every_text_of_any_history_reaches_the_prompt_once(name):
    render, rng = renderer(TEMPLATES[name]), random.Random(0)
    for round_ in range(40):
        messages = conversation(rng)
        prompt = render(messages, tools=[{"function": {"name": "get"}}] if round_ % 2 else [])
        assert sorted(re.findall(r"word\d+", prompt)) == sorted(re.findall(r"word\d+", json.dumps(messages))), messages
        assert all(message["content"] in prompt for message in messages if message["role"] == "tool")
        assert not re.search("tag[0-9a-f]{16}", prompt)


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize("dropped", [1, 2, 5])
def test_a_history_that_has_lost_its_start_reaches_the_prompt(name, dropped):
    history = [USER]
    for number in (1, 2):
        history.append({"role": "assistant", "tool_calls": [call(number, f'{{"city": "word{number}0"}}')]})
        history.append({"role": "tool", "tool_call_id": f"call_{number}", "content": f"word{number}1"})
    messages = [{"role": "system", "content": "word0"}, *history[dropped:]]
    shown = re.findall(r"word\d+", renderer(TEMPLATES[name])(messages))
    assert sorted(shown) == re.findall(r"word\d+", json.dumps(messages))


@pytest.mark.parametrize("name", ["mistral-calls-or-text", "channels", "calls-or-text"])
def test_text_beside_a_call_comes_before_it(name):
    asked = {"role": "assistant", "content": "Wait.", "tool_calls": [call(1, '{"city": "Oslo"}')]}
    result = {"role": "tool", "tool_call_id": "call_1", "content": "Rain."}
    prompt = renderer(HABITS[name])([USER, asked, result, {"role": "assistant", "content": "Wet."}, USER])
    order = re.findall(r"Wait|\[TOOL_CALLS\]|Oslo|Rain|Wet", prompt)
    opener = ["[TOOL_CALLS]"] if "mistral" in name else []
    assert order == ["Wait", *opener, "Oslo", "Rain", "Wet"]


def test_results_follow_the_order_of_their_calls_where_the_prompt_has_no_ids():
    asked = {"role": "assistant", "tool_calls": [call(1, '{"city": "Oslo"}'), call(2, '{"city": "Lima"}')]}
    results = [{"role": "tool", "tool_call_id": f"call_{n}", "content": text} for n, text in [(2, "Sun"), (1, "Rain")]]
    prompt = renderer(HABITS["calls-or-text"])([USER, asked, *results])
    assert re.findall("Oslo|Lima|Rain|Sun", prompt) == ["Oslo", "Lima", "Rain", "Sun"]


def test_results_with_images_keep_their_order_and_the_calls_follow_it():
    asked = {"role": "assistant", "tool_calls": [call(1, '{"city": "Oslo"}'), call(2, '{"city": "Lima"}')]}
    image = {"type": "image_url", "image_url": "data:,"}
    results = [
        {"role": "tool", "tool_call_id": f"call_{number}", "content": [{"type": "text", "text": text}, image]}
        for number, text in [(2, "Sun"), (1, "Rain")]
    ]
    tokenizer = Tokenizer(DATA / "tokenizer", VOCAB_SIZE, HABITS["calls-or-text"])
    prompt = tokenizer.render(ChatRequest.parse({"messages": [USER, asked, *results]}), "<image>")
    assert re.findall("Oslo|Lima|Rain|Sun", prompt) == ["Lima", "Oslo", "Sun", "Rain"]


@pytest.mark.parametrize("given", ["", None, "same"])
def test_calls_need_no_ids_of_their_own(given):
    calls = [call(1, f'{{"city": "{city}"}}') | {"id": given} for city in ("Oslo", "Lima")]
    result = {"role": "tool", "tool_call_id": given, "content": "Rain"}
    for after in ([USER], [result, USER], [result, result]):
        prompt = renderer(HABITS["calls-or-text"])([USER, {"role": "assistant", "tool_calls": calls}, *after])
        assert re.findall("Oslo|Lima|Rain", prompt) == ["Oslo", "Lima", *["Rain"] * after.count(result)]


@pytest.mark.parametrize("arguments", ["null", "", " ", None])
def test_a_call_without_arguments_has_an_empty_object(arguments):
    prompt = renderer(HABITS["calls-or-text"])([USER, {"role": "assistant", "tool_calls": [call(1, arguments)]}])
    assert prompt.split() == ["Hello", "{}"]


def test_options_for_the_server_are_not_shown_to_the_model():
    render, schema = renderer("{{ tools | tojson }}"), {"type": "object", "properties": {"strict": {}}}
    options = {"strict": True, "defer_loading": True, "cache_control": {"type": "ephemeral"}}
    guided = schema | {"x-guidance": {"lenient": True}}
    shown = [{"type": "function", "function": {"name": "get", "parameters": schema}}]
    assert json.loads(render(tools=[{"function": {"name": "get", "parameters": guided, **options}}])) == shown
    search = {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}
    tools = [search, {"name": "get", "input_schema": schema, "eager_input_streaming": True, **options}]
    assert json.loads(render(**CountTokensRequest.parse({"messages": [USER], "tools": tools}).to_openai())) == shown


def test_a_default_that_a_template_adds_to_a_string_need_not_be_one():
    template = "<|channel|>{% for p in tools[0].function.parameters.properties.values() %}{{ ';' + p.default }}" + END
    properties = {"a": {"type": "integer", "enum": [1, 2], "default": 1}, "b": {"oneOf": [{}], "default": None}}
    tools = [{"function": {"name": "get", "parameters": {"properties": properties}}}]
    assert renderer(template)(tools=tools) == "<|channel|>;1;null"


@pytest.mark.parametrize("switch", ["enable_thinking", "thinking"])
def test_reasoning_effort_works_a_templates_switch(switch):
    render = renderer(f"{{{{ {switch} }}}}")
    assert [render(reasoning_effort=effort) for effort in (None, "none", "high")] == ["", "False", "True"]
    assert render(reasoning_effort="none", chat_template_kwargs={switch: True}) == "True"
    assert renderer("{{ messages[0].content }}")(reasoning_effort="high") == "Hello"


def test_thinking_is_switched_where_a_template_takes_only_two_efforts():
    refusal = "{{ raise_exception('No.') if effort not in ('none', 'high') }}"
    render = renderer("{% set effort = reasoning_effort or 'none' %}" + refusal + "{{ effort }}")
    assert [render(reasoning_effort=effort) for effort in (None, "none", "low", "max")] == ["none"] * 2 + ["high"] * 2
    for thinking, effort in [("adaptive", "high"), ("disabled", "none")]:
        request = CountTokensRequest.parse({"messages": [USER], "thinking": {"type": thinking}})
        assert render(**request.to_openai()) == effort


def test_an_effort_between_two_of_a_templates_becomes_the_higher():
    refusal = "{{ raise_exception('No.') if effort not in ('low', 'medium', 'xhigh') }}"
    render = renderer("{% set effort = reasoning_effort or 'xhigh' %}" + refusal + "{{ effort }}")
    shown = [render(reasoning_effort=effort) for effort in ("minimal", "medium", "high", "max")]
    assert shown == ["low", "medium", "xhigh", "xhigh"]


def test_a_history_that_began_with_anthropic_reaches_the_prompt():
    text = [{"type": "text", "text": "word1"}]
    page = {"type": "web_search_result", "title": "word2", "encrypted_content": "secret"}
    answer = [
        {"type": "redacted_thinking", "data": "secret"},
        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "word3"}},
        {"type": "web_search_tool_result", "tool_use_id": "s", "content": [page]},
        {"type": "tool_use", "id": "t", "name": "find", "input": {}},
    ]
    found = [
        {"type": "tool_reference", "tool_name": "word4"},
        {"type": "search_result", "source": "word5", "title": "word6", "content": text},
        {"type": "document", "source": {"type": "content", "content": "word7"}, "context": "word8"},
    ]
    result = {"type": "tool_result", "tool_use_id": "t", "content": found}
    messages = [USER, {"role": "assistant", "content": answer}, {"role": "user", "content": [result]}]
    prompt = renderer(HABITS["quotes-results"])(**CountTokensRequest.parse({"messages": messages}).to_openai())
    assert sorted(re.findall(r"word\d|secret", prompt)) == [f"word{number}" for number in range(1, 9)]
