"""Hang-ups, a full queue, and an engine that fails."""

import contextlib

import grpc
import openai
import pytest

from podserve.protos.channels import TOKEN_HEADER
from podserve.protos.engine_pb2 import Request, Submission, ToEngine
from podserve.protos.engine_pb2_grpc import EngineStub
from support import eventually
from support.servers import ThreadServer
from support.simulated import ScriptedPipeline


def running(server):
    return server.engine()["ranks"][0]["running"]


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize(("phase", "steps"), [("prefill", 1), ("decode", 12)])
def test_a_hang_up_ends_the_work(scripted, stream, phase, steps):
    scripted.pipeline.allowed = steps
    with scripted.send_and_hold(prompt=[9] * 50, max_tokens=150, stream=stream, cache_salt=f"{phase} {stream}"):
        eventually(lambda: scripted.pipeline.allowed == 0)
    eventually(lambda: not scripted.dispatcher.tickets)
    scripted.engine()  # Answered after the cancellation, which is on the same stream.
    sent, scripted.pipeline.allowed = scripted.pipeline.steps, None
    eventually(scripted.idle)
    assert scripted.pipeline.steps == sent


@pytest.mark.parametrize("stream", [True, False])
def test_a_full_queue_gets_429_and_a_hang_up_makes_room(scripted, stream):
    scripted.pipeline.allowed = 0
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
    scripted.pipeline.allowed = None
    assert scripted.complete().choices[0].text


def test_the_first_token_is_sent_while_the_second_is_not_yet_made(scripted):
    scripted.pipeline.allowed = 1
    with scripted.complete(stream=True) as stream:
        assert len(next(stream).choices[0].text) == 1


def test_a_failed_row_ends_its_request_with_an_error(scripted):
    scripted.pipeline.script = [100, -1]
    with pytest.raises(openai.InternalServerError, match="not finite"):
        scripted.complete(n=2)
    with pytest.raises(openai.APIError, match="not finite"):
        list(scripted.complete(stream=True))


def test_when_the_workers_fail_streams_end_with_an_error_and_health_says_so(checkpoints):
    with ThreadServer(checkpoints["llama"], ScriptedPipeline()) as server:
        server.pipeline.allowed = 1
        stream = server.complete(stream=True)
        next(stream)
        server.pipeline.broken = True
        with pytest.raises(openai.APIError, match="The worker failed"):
            list(stream)
        assert server.http.get("/health").status_code == 503
        assert server.http.post("/v1/completions", json={"prompt": "a"}).status_code == 503
        assert server.engine()["state"] == "failed"


def connect(server, token, messages):
    channel = grpc.insecure_channel(server.members[0].service.endpoint.address, options=[("grpc.enable_http_proxy", 0)])
    return EngineStub(channel).Connect(messages, metadata=[(TOKEN_HEADER, token)] if token else [])


@pytest.mark.parametrize("token", [None, "wrong"])
def test_the_engine_port_demands_its_token(scripted, token):
    with pytest.raises(grpc.RpcError) as refusal:
        next(connect(scripted, token, iter([])))
    assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED


def test_the_engine_drops_the_requests_of_an_api_whose_stream_ends(scripted):
    scripted.pipeline.allowed, before = 0, scripted.pipeline.steps
    submission = ToEngine(submit=Submission(requests=[Request(prompt=[5], max_tokens=150)]))
    assert list(connect(scripted, scripted.members[0].service.endpoint.token, iter([submission])))
    scripted.pipeline.allowed = None
    eventually(scripted.idle)
    assert scripted.pipeline.steps - before <= 2
