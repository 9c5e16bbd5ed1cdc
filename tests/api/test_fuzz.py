"""Drawn and spoiled requests to every route get no 500, and the streams beside them do not change."""

import collections
import json
import random
import urllib.parse

import pydantic
import pytest

from podserve.api.anthropic.protocol import CountTokensRequest, MessagesRequest
from podserve.api.app import make_app
from podserve.api.openai.embeddings import EmbeddingRequest
from podserve.api.openai.protocol import ChatRequest, CompletionRequest
from podserve.api.openai.tokenization import DetokenizeRequest, TokenizeChat, TokenizeText
from support import eventually
from support.api.fuzzing import TEXTS, draw, mutate, serialize
from support.api.talkative import TEMPLATE, TalkativeExecutor
from support.servers import ThreadServer

HELLO = [{"role": "user", "content": "a"}]
CHAT = {
    "messages": [
        {"role": "user", "content": [{"type": "text", "text": "a"}]},
        {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": '{"x": 1}'}}]},
        {"role": "tool", "tool_call_id": "1", "content": "b"},
    ],
    "tools": [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}],
}
MESSAGES = {
    "messages": [
        *HELLO,
        {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "f", "input": {"x": 1}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "b"}]},
    ],
    "tools": [{"name": "f", "input_schema": {"type": "object"}}],
}
ROUTES = {  # the type of the body, and a valid one
    "/v1/completions": (CompletionRequest, {"prompt": [[5, 6], [7]], "echo": True, "logprobs": 1}),
    "/v1/chat/completions": (ChatRequest, CHAT),
    "/v1/messages": (MessagesRequest, MESSAGES | {"max_tokens": 70}),
    "/v1/messages/count_tokens": (CountTokensRequest, MESSAGES),
    "/tokenize": (TokenizeText | TokenizeChat, CHAT),
    "/detokenize": (DetokenizeRequest, {"tokens": [5, 200]}),
    "/profile": (pydantic.create_model("Profile", seconds=float), {"seconds": 0}),
    "/v1/embeddings": (EmbeddingRequest, {"input": ["a", "b"], "dimensions": 2}),
}
WRITING = dict(zip(ROUTES, [6, 10, 8, 2, 3, 1, 1], strict=False))  # how often each is asked
SCHEMAS = {route: pydantic.TypeAdapter(kind).json_schema() for route, (kind, _) in ROUTES.items()}


def body_for(rng, route):
    drawn, valid = draw(rng, SCHEMAS[route], SCHEMAS[route].get("$defs")), ROUTES[route][1]
    if rng.random() < 0.9:
        drawn.pop("model", None)
    body = rng.choice([drawn, drawn | valid, drawn | valid, valid | {"stream": True} if "v1" in route else valid])
    if body.get("n") == 256:  # It would only take long.
        body = body | {"max_tokens": 1}
    for _ in range(rng.choice([0, 0, 1, 2])):
        body = mutate(rng, body)
    return body


def check(response):
    """Strictly JSON, whole or in each event, and no fault of the server's."""

    def refuse(constant):
        raise ValueError(constant)

    assert response.status_code in (200, 400, 404, 405), response.text
    texts = [response.text] if response.status_code != 200 or "json" in response.headers["content-type"] else []
    if "event-stream" in response.headers["content-type"]:
        texts = [line[6:] for line in response.text.split("\n") if line.startswith("data: {")]
        assert response.text.endswith(("[DONE]\n\n", '"message_stop"}\n\n')) or "error" in texts[-1]
    replies = [json.loads(text, parse_constant=refuse) for text in texts]
    errors = [reply["error"] for reply in replies if "error" in reply]
    assert errors or response.status_code == 200
    assert all(error["message"] and error["type"] not in ("server_error", "api_error") for error in errors), errors


def fuzz(server, seed, count, weights):
    rng, paths = random.Random(seed), make_app(server.frontend, server.settings).openapi()["paths"]
    assert {path for path, methods in paths.items() if "post" in methods} == ROUTES.keys()
    statuses, failures = collections.Counter(), []
    for _ in range(count):
        if rng.random() < 0.85:
            method, path = "POST", rng.choices(list(weights), weights.values())[0]
            content = serialize(rng, body_for(rng, path))
        else:
            method, content = rng.choice(["GET", "GET", "GET", "POST", "PUT", "DELETE"]), rng.randbytes(3)
            odd = urllib.parse.quote(rng.choice(TEXTS)) + rng.choice(["", "%ff", "%ed%a0%80"])
            path = rng.choice(list(paths)).format(name="m" + odd) + rng.choice(["", f"?{odd}={odd}"])
        response = server.http.request(method, path, content=content)
        statuses[path, response.status_code] += 1
        try:
            check(response)
        except (AssertionError, ValueError) as error:
            failures.append(f"{method} {path} {content[:600]!r}: {error}")
    assert not failures, "\n".join(failures)
    assert all(statuses[route, 200] and statuses[route, 400] for route in weights.keys() - {"/profile"}), statuses


@pytest.mark.parametrize(("seed", "count"), [(0, 300), pytest.param(1, 2000, marks=pytest.mark.full)])
def test_no_request_is_a_fault_or_disturbs_another(checkpoints, seed, count):
    executor = TalkativeExecutor()
    executor.say('<think>a</think>b<tool_call>{"name": "f", "arguments": {}}</tool_call>')
    with ThreadServer(checkpoints["llama"], executor, chat_template=TEMPLATE) as server:
        with server.under_load(1):
            fuzz(server, seed, count, WRITING)
        eventually(server.idle)
        assert not server.dispatcher.request_states


def test_no_request_for_embeddings_is_a_fault(checkpoints, small):
    with ThreadServer(checkpoints["llama"], runner="pooling", **small) as server:
        fuzz(server, 0, 150, {"/v1/embeddings": 1})
        eventually(server.idle)
