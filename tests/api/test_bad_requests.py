"""Bad requests get a clear error, beside a healthy stream that must not change."""

import json
import threading

import openai
import pytest

from podserve.config.limits import MAX_BODY_BYTES, MAX_JSON_PARTS, MAX_JSON_VALUES
from support import TOLERANCE, VOCAB_SIZE, expected

HELLO = [{"role": "user", "content": "a"}]
BAD_IDS = [-1, VOCAB_SIZE, 2**40]


@pytest.fixture(scope="module", autouse=True)
def healthy_stream(real):
    case, done, outputs = expected("llama")[2], threading.Event(), []

    def ask():
        while not done.wait(0.05):
            try:
                options = {"temperature": 0, "max_tokens": 12, "logprobs": 0, "extra_body": {"ignore_eos": True}}
                chunks = real.complete(case["prompt"], stream=True, **options)
                outputs.append([score for chunk in chunks for score in chunk.choices[0].logprobs.token_logprobs])
            except Exception as error:
                outputs.append(error)

    thread = threading.Thread(target=ask)
    thread.start()
    yield
    done.set()
    thread.join()
    assert outputs and all(output == pytest.approx(case["logprobs"][-12:], abs=TOLERANCE) for output in outputs)
    assert real.engine()["compiles_after_ready"] == 0


def post(server, body):
    route = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    return server.http.post(route, content=json.dumps(body if "messages" in body else {"prompt": "a", **body}))


def error_of(response, status=400):
    assert response.status_code == status
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return error


@pytest.mark.parametrize(
    ("body", "field"),
    [
        *(({"prompt": [5, token]}, "prompt") for token in BAD_IDS),
        *(({"prompt": [[5], [token]]}, "prompt") for token in BAD_IDS),
        *(({"stop_token_ids": [token]}, "stop_token_ids") for token in BAD_IDS),
        *(({"logit_bias": {token: 1}}, "logit_bias") for token in BAD_IDS),
        *(({"prompt": prompt}, "prompt") for prompt in ("", [], [[]], ["a", ""], [1.5], [True], ["a", 1], {}, None)),
        *(({"temperature": value}, "temperature") for value in (-1, float("nan"), float("inf"), 1e30, "hot")),
        ({"top_p": 1.01}, "top_p"),
        ({"top_k": -2}, "top_k"),
        ({"min_p": -0.1}, "min_p"),
        ({"repetition_penalty": 1e-40}, "repetition_penalty"),
        ({"presence_penalty": 3}, "presence_penalty"),
        ({"logit_bias": {"5": float("nan")}}, "logit_bias.5"),
        ({"logit_bias": {"five": 1}}, "logit_bias.five"),
        ({"seed": 2**64}, "seed"),
        ({"n": 0}, "n"),
        ({"n": 10**9}, "n"),
        ({"prompt": ["a"] * 100, "n": 3}, "n"),
        ({"prompt": ["a"] * 300}, "prompt"),
        ({"logprobs": 21}, "logprobs"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"max_tokens": 10**30}, "max_tokens"),
        ({"min_tokens": 10**30}, "min_tokens"),
        ({"stop": ["a"] * 33}, "stop"),
        ({"stop": [5]}, "stop[0]"),
        ({"stop_token_ids": list(range(100, 164))}, "stop_token_ids"),
        ({"best_of": 2}, "best_of"),
        ({"suffix": "z"}, "suffix"),
        ({"temprature": 1}, "temprature"),
        ({"prompt": "a" * 10**6}, "prompt"),
        ({"prompt": [5] * 150, "max_tokens": 1}, "prompt"),  # fits the context, but not the pool
        ({"prompt": [5] * 100, "max_tokens": 50}, "max_tokens"),
        ({"prompt": [5], "stop": ["a" * 1025]}, "stop[0]"),
        ({"messages": HELLO, "logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        ({"messages": HELLO * 10_001}, "messages"),
        ({"messages": []}, "messages"),
        ({"messages": [1] * 10**6}, "messages[0]"),
        ({"logit_bias": dict.fromkeys(range(2000), "x")}, "logit_bias"),
        ({"prompt": [5] * 130, "n": 256, "echo": True, "logprobs": 20, "max_tokens": 0}, "echo"),
        ({"messages": HELLO, "max_completion_tokens": 999}, "max_completion_tokens"),
        ({"messages": [{"role": "king", "content": "a"}]}, "messages[0].role"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages[0].content"),
        ({"messages": [{"role": "user", "content": "a" * 300}]}, "messages"),
        ({"messages": HELLO, "top_logprobs": 2}, "top_logprobs"),
        ({"messages": HELLO, "max_tokens": 0}, "max_tokens"),
        ({"messages": HELLO, "chat_template": "{{ 1 }}"}, "chat_template"),
        ({"messages": HELLO, "chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_value_gets_400_naming_its_field(real, body, field):
    error = error_of(post(real, body | {"stream": True}))
    assert error["param"] == field
    assert field in error["message"]


@pytest.mark.parametrize(
    "body",
    [{"temperature": 1e-40}, {"top_p": 1e-50}, {"top_k": 1}, {"min_p": 1}, {"temperature": 0, "seed": -(2**63)}],
    ids=str,
)
def test_a_number_at_its_edge_is_greedy(real, body):
    case = expected("llama")[1]
    reply = post(real, body | {"prompt": case["prompt"], "max_tokens": 4, "return_token_ids": True})
    assert reply.json()["choices"][0]["token_ids"] == case["output"][:4]


def test_a_huge_top_k_is_no_limit(real):
    texts = {
        post(real, {"top_k": top_k, "seed": 1}).json()["choices"][0]["text"] for top_k in (10**30, VOCAB_SIZE, 0, -1)
    }
    assert len(texts) == 1


def test_a_request_as_large_as_the_pool_is_served(real):
    assert post(real, {"prompt": [5] * 130, "max_tokens": 6, "ignore_eos": True}).json()["usage"]["total_tokens"] == 136


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"{",
        b"[]",
        b"\xff\xfe",
        b'{"prompt": "\\ud800"}',
        b"[" * 100_000,
        b'{"prompt": "a", "metadata": %s}' % (b"[" * 70 + b"]" * 70),
    ],
    ids=range(7),
)
def test_a_malformed_or_deep_body_gets_400(real, content):
    assert "JSON" in error_of(real.http.post("/v1/completions", content=content))["message"]


@pytest.mark.parametrize("declared", [True, False])
def test_a_body_past_the_limit_gets_413(real, declared):
    content = b" " * (MAX_BODY_BYTES + 1)
    error_of(real.http.post("/v1/completions", content=content if declared else iter([content])), 413)


@pytest.mark.parametrize(("item", "count"), [("[]", MAX_JSON_PARTS), ('""', MAX_JSON_PARTS), ("0", MAX_JSON_VALUES)])
def test_too_many_values_get_413_before_they_are_parsed(real, item, count):
    never_closed = '{"prompt": [' + f"{item}," * count
    assert "values" in error_of(real.http.post("/v1/completions", content=never_closed), 413)["message"]


def test_what_is_within_a_string_does_not_count_as_values(real):
    notes = ["\\", '[{\\"",' * MAX_JSON_PARTS, '\\"', "{" * MAX_JSON_PARTS]
    assert post(real, {"max_tokens": 1, "metadata": notes}).status_code == 200


@pytest.mark.parametrize("token", BAD_IDS)
def test_a_bad_id_cannot_be_detokenized(real, token):
    assert error_of(real.http.post("/detokenize", json={"tokens": [5, token]}))["param"] == "tokens"


def test_a_wrong_model_route_or_method_has_the_same_shape(real):
    with pytest.raises(openai.NotFoundError) as refusal:
        real.openai.completions.create(model="other", prompt="a")
    assert (refusal.value.param, refusal.value.code) == ("model", "model_not_found")
    error_of(real.http.get("/v1/models/other"), 404)
    error_of(real.http.get("/v2"), 404)
    error_of(real.http.get("/v1/completions"), 405)


def test_odd_but_harmless_values_are_served(real):
    call = {"function": {"name": "f", "arguments": '{"a": "\\ud83d"}'}}
    assert post(real, {"messages": [{"role": "assistant", "tool_calls": [call]}], "max_tokens": 1}).status_code == 200
    assert post(real, {"logprobs": False}).json()["choices"][0]["logprobs"] is None
