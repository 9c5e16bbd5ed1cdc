"""Structured output, judged by jsonschema and by Python's regular expressions."""

import contextlib
import json
import os
import re
import socket
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai
import psutil
import pydantic
import pytest

from podserve.api.errors import RequestError
from podserve.api.structured_output import gbnf, grammar_processes
from podserve.api.structured_output.params import StructuredOutputs
from support import eventually
from support.servers import ThreadServer
from support.simulated_fleet import World

SCHEMA = {
    "type": "object",
    "properties": {"size": {"type": "integer", "minimum": 0, "maximum": 99}, "tags": {"$ref": "#/$defs/tags"}},
    "required": ["size", "tags"],
    "additionalProperties": False,
    "$defs": {"tags": {"type": "array", "items": {"enum": ["é", None]}, "maxItems": 2}},
}
REGEX = r"(ab|語){3,9}/\d{2}"
CHAIN = {"$ref": "#/$defs/0", "$defs": {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(7000)} | {"7000": {}}}


def ask(server, structure, seed=0, prompt="a", **options):
    extra = {"structured_outputs": structure}
    reply = server.complete(prompt, max_tokens=100, seed=seed, extra_body=extra, **options)
    assert {choice.finish_reason for choice in reply.choices} == {"stop"}
    return [choice.text for choice in reply.choices]


def without_white_space(server):
    """A random model would spend its tokens on it."""
    return {token: -100 for token, raw in enumerate(server.frontend.tokenizer.token_bytes) if raw.isspace()}


def test_a_response_format_follows_its_schema(real):
    form = {"type": "json_schema", "json_schema": {"name": "any", "schema": SCHEMA}}
    reply = real.chat(response_format=form, n=4, seed=0, logit_bias=without_white_space(real))
    for choice in reply.choices:
        jsonschema.validate(json.loads(choice.message.content), SCHEMA)
    assert len({choice.message.content for choice in reply.choices}) > 1


def test_the_sdk_parses_its_own_model_and_any_object(real):
    class Answer(pydantic.BaseModel):
        sure: bool

    options = {"model": "model", "messages": [{"role": "user", "content": "a"}], "seed": 0}
    bias = without_white_space(real)
    reply = real.openai.chat.completions.parse(response_format=Answer, logit_bias=bias, **options)
    assert isinstance(reply.choices[0].message.parsed, Answer)
    (closing,) = real.frontend.tokenizer.encode("}", add_special_tokens=False)
    reply = real.chat(response_format={"type": "json_object"}, logit_bias=bias | {closing: 100})
    assert json.loads(reply.choices[0].message.content) == {}


@pytest.mark.parametrize(
    ("structure", "pattern"),
    [
        ({"regex": REGEX}, REGEX),
        ({"choice": ['say "no"', "ñ🦊", "yes"]}, 'say "no"|ñ🦊|yes'),
        ({"grammar": 'root ::= "x" pair pair\npair ::= [0-3] ","'}, "x([0-3],){2}"),
        ({"grammar": 'start: "x" PAIR PAIR\nPAIR: /[0-3],/'}, "x([0-3],){2}"),
        ({"json": '{"enum": [1, "b"]}'}, '1|"b"'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_kind_of_structure_holds(real, structure, pattern):
    assert all(re.fullmatch(pattern, text) for text in ask(real, structure, n=3, top_p=0.5))


def test_a_greedy_choice_is_the_models_best_and_its_logprobs_are_unmasked(real):
    options = {"prompt": [9, 8], "temperature": 0, "max_tokens": 1, "logprobs": 20}
    top = real.complete(**options).choices[0].logprobs.top_logprobs[0]
    _, second, third, *_ = (text for text in top if re.fullmatch("[!-~]", text))
    (choice,) = real.complete(**options, extra_body={"structured_outputs": {"choice": [third, second]}}).choices
    assert (choice.text, choice.logprobs.token_logprobs[0]) == (second, pytest.approx(top[second], abs=1e-5))


@pytest.mark.full
@pytest.mark.parametrize(
    "layout",
    [
        {"tensor_parallel_size": 2, "data_parallel_size": 2, "hosts_per_stage": 2},
        {"tensor_parallel_size": 2, "pipeline_parallel_size": 2, "prefill_engines": 1},
    ],
    ids=["hosts", "stages"],
)
def test_every_layout_gives_the_same_outputs(real, checkpoints, small, layout):
    options = {"structure": {"regex": "[a-z ]{8}語"}, "prompt": list(range(5, 30)), "n": 6}
    with ThreadServer(checkpoints["llama"], **small, **layout) as server:
        assert ask(server, **options) == ask(real, **options)
        assert server.engine()["compiles_after_ready"] == 0


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("body", "param", "said"),
    [
        ({"structured_outputs": {"json": {"type": "thing"}}}, "structured_outputs", "cannot be enforced"),
        ({"structured_outputs": {"json": {"type": "array", "contains": {}}}}, "structured_outputs", "contains"),
        ({"structured_outputs": {"json": CHAIN}}, "structured_outputs", "too complex"),
        ({"structured_outputs": {"choice": ["a" * 2**18]}}, "structured_outputs", "at most"),
        ({"structured_outputs": {"regex": "("}}, "structured_outputs", "regex"),
        ({"structured_outputs": {"grammar": "what?"}}, "structured_outputs", "neither"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "structured_outputs", "exactly one"),
        ({"structured_outputs": {"regex": "a"}, "min_tokens": 1}, "min_tokens", "where an output ends"),
        ({"response_format": {"type": "json_schema"}}, "response_format", "json_schema"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"not": 1}}}}, "response_format", "not"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_structure_gets_400(scripted, body, param, said, stream):
    with pytest.raises(openai.BadRequestError, match=said) as refusal:
        scripted.complete(stream=stream, extra_body=body)
    assert refusal.value.param == param


def workers():
    """The processes that compute masks. Each is a copy of its parent."""
    found = set()
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.NoSuchProcess):
            found.update(child.children() if "grammar_worker.py" in str(child.cmdline()) else ())
    return found


@pytest.fixture(scope="module")
def simulated(checkpoints):
    with ThreadServer(checkpoints["llama"], World(), True) as server:
        yield server


@pytest.fixture
def guides(simulated):
    """Opens the guides of a request, with no engine. Afterwards no worker may be left."""
    opened = []

    def start(count=1, **structure):
        work = simulated.frontend.grammars.guides(StructuredOutputs(**structure), count)
        opened.extend(simulated.call(work).result(60)[0])
        return opened[-count:]

    async def close():
        for guide in opened:
            guide.close()

    eventually(lambda: not workers())
    yield start
    simulated.call(close()).result(60)
    eventually(lambda: not workers())


@pytest.mark.parametrize("choices", [[f"{n}x" for n in range(2001)], ["", "a"]], ids=["many", "empty"])
def test_a_choice_may_have_any_strings(simulated, choices):
    assert set(ask(simulated, {"choice": choices}, n=4)) <= set(choices)


def test_a_slow_grammar_gives_way_and_holds_up_no_other_request(simulated, guides):
    """Taking these tokens would last minutes, and llguidance holds the GIL meanwhile."""
    letter = simulated.frontend.tokenizer.encode("a", add_special_tokens=False)
    slow = guides(8, grammar="start: s\ns: s s | s s s | /./")
    (worker,) = workers()
    masks = [simulated.call(guide.mask(letter * count)) for guide, count in zip(slow, [50] + [900] * 7, strict=True)]
    eventually(lambda: any(os.getpriority(os.PRIO_PROCESS, thread.id) > os.nice(0) for thread in worker.threads()))
    assert len(list(simulated.stream([5], max_tokens=30))) == 30
    assert re.fullmatch(REGEX, ask(simulated, {"regex": REGEX})[0])
    assert not masks[-1].done()
    for mask in masks:
        mask.cancel()
    worker.kill()


@pytest.mark.parametrize("with_parent", [False, True])
def test_a_choice_outlives_its_process_once(simulated, guides, with_parent):
    def kill():
        eventually(lambda: len(workers()) == 1)
        (worker,) = workers()
        for process in [worker.parent(), worker] if with_parent else [worker]:
            process.kill()

    (guide,) = guides(regex="abcd")
    a, b, c = (simulated.frontend.tokenizer.encode(letter, add_special_tokens=False) for letter in "abc")
    simulated.call(guide.mask(a)).result(60)
    kill()
    assert int.from_bytes(zlib.decompress(simulated.call(guide.mask(b)).result(60)), "little") == 1 << c[0]
    kill()
    with pytest.raises(RequestError, match="too complex"):
        simulated.call(guide.mask(c)).result(60)
    assert ask(simulated, {"regex": "abcd"}) == ["abcd"]


def test_a_fork_server_that_dies_before_it_forks_does_not_count_against_a_choice(simulated, guides, monkeypatch):
    (guide,) = guides(regex="abcd")
    a, b = (simulated.frontend.tokenizer.encode(letter, add_special_tokens=False) for letter in "ab")
    eventually(lambda: len(workers()) == 1)
    (worker,) = workers()
    fork_server, send_fds = worker.parent(), socket.send_fds

    def send_and_kill(*arguments):
        send_fds(*arguments)
        monkeypatch.undo()
        fork_server.kill()

    fork_server.suspend()
    monkeypatch.setattr(socket, "send_fds", send_and_kill)
    worker.kill()
    assert int.from_bytes(zlib.decompress(simulated.call(guide.mask(a)).result(60)), "little") == 1 << b[0]


def test_the_grammar_that_takes_the_most_memory_ends_when_all_take_too_much(simulated, guides, monkeypatch):
    monkeypatch.setattr(grammar_processes, "MAX_BYTES", 20 * 2**20)
    letter = simulated.frontend.tokenizer.encode("a", add_special_tokens=False)
    (modest,) = guides(regex="a+")
    large = guides(256, choice=[f"a{n**3}" for n in range(9000)])
    with pytest.raises(RequestError, match="too complex"):
        for guide in large:
            simulated.call(guide.mask(letter)).result(60)
    assert simulated.call(modest.mask(letter)).result(60)


def test_as_many_plain_grammars_as_there_may_be_processes_fit_their_memory(simulated, guides, monkeypatch):
    count = 16
    share = grammar_processes.MAX_BYTES // grammar_processes.MAX_PROCESSES
    monkeypatch.setattr(grammar_processes, "MAX_BYTES", count * share // 2)
    for number in range(count):
        guides(json={"type": "object", "properties": {f"key{number}": {"type": "string"}}})
    assert len(simulated.frontend.grammars.processes.running) == count


def test_a_converter_that_was_killed_says_nothing_about_the_grammar(simulated, monkeypatch):
    structure = {"grammar": 'root ::= "baba"'}
    with monkeypatch.context() as patch:
        patch.setattr(gbnf, "CONVERTER", [sys.executable, "-c", "import os; os.kill(os.getpid(), 9)"])
        with pytest.raises(openai.BadRequestError):
            ask(simulated, structure)
    assert ask(simulated, structure) == ["baba"]


@pytest.mark.parametrize(("pools", "stages"), [("full", 1), ("full window state", 2)])
def test_structures_outlive_faults_preemption_and_remote_prefill(checkpoints, pools, stages):
    world = World(pools, blocks=40)
    layout = {"engines": 2, "prefill_engines": 1, "pipeline_parallel_size": stages, "data_parallel_size": 3 - stages}

    def generate(seed):
        if seed % 3:
            return ask(server, {"regex": REGEX}, seed, [5 + seed] * (1 + 2 * seed), n=2)
        return list(server.stream([5 + seed], max_tokens=40, seed=seed))

    with ThreadServer(checkpoints["llama"], world, True, **layout) as server, ThreadPoolExecutor(12) as threads:
        seeds = range(0, 24, 2)
        alone = list(map(generate, seeds))
        world.fault_rate = 0.03
        assert list(threads.map(generate, seeds)) == alone
        assert all(re.fullmatch(REGEX, text) for texts in alone[1::3] for text in texts)
        assert server.dispatcher.resumed and not world.errors
        eventually(lambda: server.all_ready() and server.idle())
