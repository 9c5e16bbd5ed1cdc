"""The processes that check and follow grammars, when they are shared, slow, late or dead. The workers are simulated."""

import contextlib
import itertools
import math
import os
import re
import socket
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

from podserve.api.engine_client import link
from podserve.api.errors import RequestError
from podserve.api.sampling_params import SamplingParams
from podserve.api.structured_output.params import StructuredOutputs
from podserve.common.grammar import processes
from podserve.scheduler.engine import matcher_process, matchers
from podserve.scheduler.engine.core import Engine
from podserve.scheduler.engine.matcher_process import MatcherProcess
from support import eventually
from support.servers import ThreadServer
from support.simulated_fleet import World

LETTERS = {"regex": "[j-z]{400}"}  # longer than any answer, and without the letter that crashes simulated workers
AMBIGUOUS = {"grammar": "start: s\ns: s s | s s s | /[ab]/"}
TOKENS = 40
NEVER = 3600


def fork_servers():
    found = set()
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.NoSuchProcess):
            found.update([child] if "grammar_worker.py" in str(child.cmdline()) else [])
    return found


class Server(ThreadServer):
    def __init__(self, folder, **settings):
        self.world, self._others = World(blocks=256), fork_servers()
        super().__init__(folder, self.world, True, **settings)

    def fork_servers(self):
        return fork_servers() - self._others

    def workers(self):
        """The processes that compile grammars and compute masks."""
        found = set()
        for parent in self.fork_servers():
            with contextlib.suppress(psutil.NoSuchProcess):
                found.update(parent.children())
        return found

    def tokens(self, structure=LETTERS, seed=0):
        return list(self.stream([5], structure=structure, max_tokens=TOKENS, seed=seed))

    def begin(self, *structures):
        """A future for each answer, once all are running. The engine then waits for `allow`."""
        self.allow(0)
        answers = []
        for seed, structure in enumerate(structures):
            answers.append(self.threads.submit(self.tokens, structure, seed))
            eventually(lambda: len(self.dispatcher.request_states) == len(answers))
        while not all(state.tokens for state in self.dispatcher.request_states.values()):
            eventually(lambda: self.executor.has_runnable_step)
            self.allow(1)
            eventually(lambda: not self.world.allowed_steps)
        return answers

    def allow(self, steps=math.inf):
        self.world.allowed_steps = steps

    def only_worker(self):
        eventually(lambda: len(self.workers()) == 1)
        return self.workers().pop()


@pytest.fixture(scope="module")
def _server(checkpoints):
    with Server(checkpoints["llama"]) as server:
        yield server


@pytest.fixture
def server(_server, monkeypatch):
    """No grammar counts as slow or late unless a test says so. Afterwards no worker may be left."""
    monkeypatch.setattr(matchers, "IDLE_SECONDS", 0)
    monkeypatch.setattr(matchers, "LATE_CHECKS", math.inf)
    monkeypatch.setattr(matchers, "STALL_SECONDS", NEVER)
    monkeypatch.setattr(matcher_process, "SLOW_DELAY_SECONDS", NEVER)
    with ThreadPoolExecutor(4) as _server.threads:
        try:
            yield _server
        finally:
            _server.allow()
    eventually(lambda: _server.idle() and not _server.workers())
    assert not _server.world.errors and not _server.engine()["failures"]


@contextlib.contextmanager
def suspended(process):
    process.suspend()
    try:
        yield
    finally:
        process.resume()


def record(monkeypatch, owner, name):
    """The arguments of each call of a method."""
    calls, method = [], getattr(owner, name)

    def recording(self, *arguments, **options):
        calls.append(arguments)
        return method(self, *arguments, **options)

    monkeypatch.setattr(owner, name, recording)
    return calls


def steps_to_end(server, answers):
    """How many steps the engine takes from here, and how many tokens the answer that has the fewest still lacks."""
    server.states()  # Its reply follows the outputs so far.
    lacking = TOKENS - min(len(state.tokens) for state in server.dispatcher.request_states.values())
    server.allow(1000)
    assert [len(answer.result(60)) for answer in answers] == [TOKENS] * len(answers)
    return 1000 - server.world.allowed_steps, lacking


def test_a_guided_sequence_gets_a_token_in_every_step_beside_others(server):
    steps, lacking = steps_to_end(server, server.begin(None, LETTERS, LETTERS, {"regex": "[0-9]{400}"}))
    assert steps == lacking > TOKENS / 2


def test_a_late_mask_holds_up_nobody_and_changes_no_token(server, monkeypatch):
    undisturbed = [server.tokens(None, seed=0), server.tokens(LETTERS, seed=1)]
    plain, guided = server.begin(None, LETTERS)
    monkeypatch.setattr(matchers, "LATE_CHECKS", 1)
    with suspended(server.only_worker()):
        server.allow()
        assert plain.result(60) == undisturbed[0]
        assert not guided.done()
    assert guided.result(60) == undisturbed[1]


def test_requests_leave_a_shared_process_that_has_stalled(server, monkeypatch):
    undisturbed = [server.tokens(seed=seed) for seed in range(2)]
    answers = server.begin(LETTERS, LETTERS)
    with suspended(server.only_worker()):
        monkeypatch.setattr(matchers, "STALL_SECONDS", 0)
        server.allow()
        assert [answer.result(60) for answer in answers] == undisturbed


def report_seconds(monkeypatch, seconds):
    """Each reply claims the next of these as its work. Returns whether its process was slow after each."""
    on_answers, verdicts = MatcherProcess.on_answers, []

    def claiming(process, answers, _):
        on_answers(process, answers, next(seconds))
        verdicts.append(process.is_slow)

    monkeypatch.setattr(matcher_process, "SLOW_DELAY_SECONDS", 0.02)
    monkeypatch.setattr(MatcherProcess, "on_answers", claiming)
    monkeypatch.setattr(matchers.Matchers, "step_seconds", property(lambda _: 0.04), raising=False)
    monkeypatch.setattr(matchers.Matchers, "time_step", lambda *_: None)
    return verdicts


@pytest.mark.parametrize(
    ("milliseconds", "phases"),
    [
        ([19] * TOKENS, [False]),
        ([1, 35, 1], [False]),
        ([25] * TOKENS, [False, True]),
        ([1] + [4000] * 10, [False, True, False]),
    ],
    ids=["within half a step", "one costly mask", "always too long", "quick again"],
)
def test_a_grammar_is_slow_while_its_masks_keep_delaying_steps(server, monkeypatch, milliseconds, phases):
    undisturbed = server.tokens()
    verdicts = report_seconds(monkeypatch, (time / 1000 for time in itertools.chain(milliseconds, itertools.repeat(1))))
    assert server.tokens() == undisturbed
    assert [verdict for verdict, _ in itertools.groupby(verdicts)] == phases


def test_no_step_waits_for_a_slow_grammar(server, monkeypatch):
    report_seconds(monkeypatch, itertools.repeat(1))
    plain, guided = server.begin(None, LETTERS)
    with suspended(server.only_worker()):
        server.allow()
        assert len(plain.result(60)) == TOKENS
    assert len(guided.result(60)) == TOKENS


def test_requests_leave_a_shared_process_that_is_slow(server, monkeypatch):
    undisturbed = [server.tokens(seed=seed) for seed in range(2)]
    answers = server.begin(LETTERS, LETTERS)
    started = record(monkeypatch, processes.GrammarProcesses, "start")
    report_seconds(monkeypatch, itertools.repeat(1))
    server.allow()
    assert [answer.result(60) for answer in answers] == undisturbed
    assert len(started) == 2


def test_a_costly_grammar_gives_way_and_holds_up_no_other_request(server):
    """The API server adds tokens, as at the end of a thinking budget, that are very slow to follow."""
    letter = server.frontend.tokenizer.encode("a" * 20, add_special_tokens=False)
    params = SamplingParams(max_tokens=190, structured_outputs=StructuredOutputs(**AMBIGUOUS), n=64)
    generation = server.frontend.prepare([[5]], params)
    for choice in generation.choices:
        choice.interject = lambda tokens, _: (letter * 180)[:180] if len(tokens) == 1 else []
    running = server.call(generation.run())

    def is_niced():
        with contextlib.suppress(psutil.NoSuchProcess, ProcessLookupError):
            threads = [thread.id for worker in server.workers() for thread in worker.threads()]
            return any(os.getpriority(os.PRIO_PROCESS, thread) > os.nice(0) for thread in threads)

    eventually(is_niced)
    assert len(server.tokens(None)) == len(server.tokens(LETTERS)) == TOKENS
    running.cancel()


def test_a_grammar_that_fails_in_mid_output_is_the_clients_error_and_harms_no_other(server):
    (other,) = server.begin(LETTERS)
    structure = StructuredOutputs(**LETTERS).for_param("response_format")
    generation = server.frontend.prepare([[5]], SamplingParams(max_tokens=TOKENS, structured_outputs=structure))
    digit = server.frontend.tokenizer.encode("1", add_special_tokens=False)
    generation.choices[0].interject = lambda tokens, _: digit if len(tokens) == 3 else []
    running = server.call(generation.run())
    server.allow()
    with pytest.raises(RequestError, match=r"cannot be enforced.*doesn't satisfy") as failure:
        running.result(60)
    assert (failure.value.status, failure.value.param) == (400, "response_format")
    assert len(other.result(60)) == TOKENS


@pytest.mark.parametrize("with_parent", [False, True])
def test_a_sequence_outlives_its_process_once(server, with_parent):
    def kill():
        worker = server.only_worker()
        for process in [worker.parent(), worker] if with_parent else [worker]:
            process.kill()
        return worker

    undisturbed = server.tokens()
    (answer,) = server.begin(LETTERS)
    kill()
    server.allow()
    assert answer.result(60) == undisturbed

    (answer,) = server.begin(LETTERS)
    first = kill()
    eventually(lambda: server.workers() - {first})
    kill()
    with pytest.raises(openai.APIError, match=r"structured_outputs: This cannot be enforced\. It is too complex"):
        answer.result(60)


def test_a_fork_server_that_dies_before_it_forks_does_not_count_against_a_sequence(server, monkeypatch):
    undisturbed = server.tokens()
    (answer,) = server.begin(LETTERS)
    worker = server.only_worker()
    fork_server, send_fds = worker.parent(), socket.send_fds

    def send_and_kill(*arguments):
        send_fds(*arguments)
        monkeypatch.setattr(socket, "send_fds", send_fds)
        fork_server.kill()

    fork_server.suspend()
    monkeypatch.setattr(socket, "send_fds", send_and_kill)
    worker.kill()
    server.allow()
    assert answer.result(60) == undisturbed


def test_the_grammar_that_takes_the_most_memory_ends_when_all_take_too_much(server, monkeypatch):
    large = {"choice": [f"a{n**3}" for n in range(9000)]}
    server.tokens(large)  # Now the API server will not compile it, and so the error is an engine's.
    (modest,) = server.begin(LETTERS)
    monkeypatch.setattr(processes, "MAX_BYTES", 2 * max(worker.memory_full_info().uss for worker in server.workers()))
    with pytest.raises(openai.BadRequestError, match="too complex") as refusal:
        server.complete(extra_body={"structured_outputs": large})
    assert refusal.value.param == "structured_outputs"
    server.allow()
    assert len(modest.result(60)) == TOKENS


def test_as_many_plain_grammars_as_there_may_be_processes_fit_their_memory(server, monkeypatch):
    count = 16
    monkeypatch.setattr(processes, "MAX_BYTES", count * (processes.MAX_BYTES // processes.MAX_PROCESSES) // 2)
    deaths, answered = (
        record(monkeypatch, MatcherProcess, "on_death"),
        record(monkeypatch, MatcherProcess, "on_answers"),
    )
    server.allow(0)
    with contextlib.ExitStack() as stack:
        for number in range(count):
            schema = {"type": "object", "properties": {f"key{number}": {"type": "string"}}}
            stack.enter_context(server.send_and_hold(prompt="a", structured_outputs={"json": schema}))
        eventually(lambda: len(answered) >= count and len(server.workers()) == count)
    assert not deaths


def test_grammars_beyond_the_processes_and_a_links_slots_wait_their_turn(server, monkeypatch):
    monkeypatch.setattr(processes, "MAX_PROCESSES", 2)
    words = [f"word{number}" for number in range(link.GRAMMAR_SLOTS + 3)] * 2

    def say(word):
        return server.complete(extra_body={"structured_outputs": {"choice": [word]}}).choices[0].text

    assert list(server.threads.map(say, words)) == words


def test_a_grammar_is_compiled_once_to_check_it_and_once_to_follow_it(server, monkeypatch):
    monkeypatch.setattr(matchers, "IDLE_SECONDS", NEVER)
    started = record(monkeypatch, processes.GrammarProcesses, "start")
    structure = {"regex": "[k-p]{400}"}
    server.begin(structure, structure)
    server.allow()
    eventually(server.idle)
    server.tokens(structure)
    assert len(started) == 2
    server.only_worker().kill()


def test_many_choices_send_their_grammar_once_to_each_engine_and_a_plain_server_starts_nothing(
    checkpoints, monkeypatch
):
    messages = record(monkeypatch, Engine, "handle")
    with Server(checkpoints["llama"], prefill_engines=1) as server:
        server.tokens(None)
        assert not server.fork_servers()
        reply = server.complete([5] * 30, n=24, extra_body={"structured_outputs": {"regex": "[j-z]{6}"}})
        assert all(re.fullmatch("[j-z]{6}", choice.text) for choice in reply.choices)
        kinds = [message.WhichOneof("message") for _, message in messages]
        assert kinds.count("submit") > 24 and kinds.count("grammar") == kinds.count("tokenizer") == 2
    eventually(lambda: not server.fork_servers())
