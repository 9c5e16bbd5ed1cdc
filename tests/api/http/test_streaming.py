"""Hang-ups, a full queue, idle streams, and an engine that fails."""

import contextlib
import itertools

import grpc
import openai
import pytest

from podserve.api.http import streaming
from podserve.protos.channels import TOKEN_HEADER
from podserve.protos.engine_pb2 import Request, Submission, ToEngine
from podserve.protos.engine_pb2_grpc import EngineStub
from support import eventually
from support.api.scripted import ScriptedExecutor
from support.servers import ThreadServer
from support.simulated_fleet import World


def running(server):
    return server.engine()["ranks"][0]["running"]


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize(("phase", "steps"), [("prefill", 1), ("decode", 12)])
def test_a_hang_up_ends_the_work(scripted, stream, phase, steps):
    scripted.executor.allowed = steps
    with scripted.send_and_hold(prompt=[9] * 50, max_tokens=150, stream=stream, cache_salt=f"{phase} {stream}"):
        eventually(lambda: scripted.executor.allowed == 0)
    eventually(lambda: not scripted.dispatcher.request_states)
    scripted.engine()  # Answered after the cancellation, which is on the same stream.
    sent, scripted.executor.allowed = scripted.executor.steps, None
    eventually(scripted.idle)
    assert scripted.executor.steps == sent


@pytest.mark.parametrize("stream", [True, False])
def test_a_hang_up_with_steps_between_stages_frees_the_blocks_when_they_return(checkpoints, stream):
    world = World()
    world.paused.add("both")
    with ThreadServer(checkpoints["llama"], world, pipeline_parallel_size=2) as server:
        with server.send_and_hold(prompt=[9] * 150, stream=stream):
            eventually(lambda: running(server))
        eventually(lambda: not server.dispatcher.request_states)
        assert server.engine()["ranks"][0]["blocks_in_use"]
        world.paused.clear()
        eventually(server.idle)
        assert server.engine()["prompt_tokens_computed"] < 150
    assert not world.errors


def lines(server, **body):
    with server.http.stream("POST", "/v1/completions", json={"prompt": [5, 6], "stream": True, **body}) as response:
        yield from filter(None, response.iter_lines())


def test_a_queued_stream_is_kept_alive_and_the_sdk_does_not_notice(scripted, monkeypatch):
    monkeypatch.setattr(streaming, "KEEP_ALIVE_SECONDS", 0.01)
    scripted.executor.allowed = 0
    with scripted.send_and_hold(prompt="a", n=2, max_tokens=150):
        eventually(lambda: running(scripted) == 2)
        through_sdk, raw = scripted.complete(stream=True, max_tokens=3), lines(scripted)
        assert list(itertools.islice(raw, 3)) == [": keep-alive"] * 3
        assert scripted.engine()["waiting"] == 2
    scripted.executor.allowed = None
    assert list(raw)[-1] == "data: [DONE]"
    assert len("".join(chunk.choices[0].text for chunk in through_sdk)) == 3


def test_a_stream_is_kept_alive_while_its_text_is_held_back(scripted, monkeypatch):
    monkeypatch.setattr(streaming, "KEEP_ALIVE_SECONDS", 0.05)
    letter = scripted.complete(max_tokens=1).choices[0].text
    assert ": keep-alive" in list(lines(scripted, stop=letter * 200, max_tokens=100))[1:]


def test_a_stream_is_kept_alive_until_its_engine_recovers(checkpoints, monkeypatch):
    monkeypatch.setattr(streaming, "KEEP_ALIVE_SECONDS", 0.01)
    world = World()
    with ThreadServer(checkpoints["llama"], world, retries=True) as server:
        world.can_start, server.executor.fault = False, ConnectionError("The worker failed.")
        eventually(lambda: not server.healthy())
        raw = lines(server, ignore_eos=True)
        assert list(itertools.islice(raw, 3)) == [": keep-alive"] * 3
        world.can_start = True
        *_, last, done = raw
        assert '"length"' in last and done == "data: [DONE]"


@pytest.mark.parametrize("stream", [True, False])
def test_a_full_queue_gets_429_and_a_hang_up_makes_room(scripted, stream):
    scripted.executor.allowed = 0
    with scripted.send_and_hold(prompt="a", n=2, max_tokens=150):
        eventually(lambda: running(scripted) == 2)
        with contextlib.ExitStack() as queued:
            for _ in range(3):
                queued.enter_context(scripted.send_and_hold(prompt="b", stream=stream))
            eventually(lambda: scripted.engine()["waiting"] == 3)
            with pytest.raises(openai.RateLimitError) as refusal:
                scripted.complete(stream=stream)
            assert int(refusal.value.response.headers["Retry-After"]) >= 1
        eventually(lambda: scripted.engine()["waiting"] == 0)
    scripted.executor.allowed = None
    assert scripted.complete().choices[0].text


def test_the_first_token_is_sent_while_the_second_is_not_yet_made(scripted):
    scripted.executor.allowed = 1
    with scripted.complete(stream=True) as stream:
        assert len(next(stream).choices[0].text) == 1


def test_a_failed_row_ends_its_request_with_an_error(scripted):
    scripted.executor.script = [100, -1]
    with pytest.raises(openai.InternalServerError, match="not finite"):
        scripted.complete(n=2)
    with pytest.raises(openai.APIError, match="not finite"):
        list(scripted.complete(stream=True))


def test_when_the_workers_fail_streams_end_with_an_error_and_health_says_so(checkpoints):
    with ThreadServer(checkpoints["llama"], ScriptedExecutor()) as server:
        server.executor.allowed = 1
        stream = server.complete(stream=True)
        next(stream)
        server.executor.broken = True
        with pytest.raises(openai.APIError, match="The worker failed"):
            list(stream)
        assert server.http.get("/health").status_code == 503
        assert server.http.post("/v1/completions", json={"prompt": "a"}).status_code == 503
        assert server.engine()["state"] == "failed"


def connect(server, token, messages):
    channel = grpc.insecure_channel(server.members[0].service.endpoint.address, options=[("grpc.enable_http_proxy", 0)])
    return EngineStub(channel).Connect(messages, metadata=[(TOKEN_HEADER, token)])


def test_the_engine_drops_the_requests_of_an_api_server_whose_stream_ends(scripted):
    scripted.executor.allowed, before = 0, scripted.executor.steps
    submission = ToEngine(submit=Submission(requests=[Request(prompt=[5], max_tokens=150)]))
    assert list(connect(scripted, scripted.members[0].service.endpoint.token, iter([submission])))
    scripted.executor.allowed = None
    eventually(scripted.idle)
    assert scripted.executor.steps - before <= 2
