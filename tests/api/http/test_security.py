"""The key, templates, a checkpoint's code, huge requests and the log."""

import hmac
import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from podserve.api.app import make_app
from podserve.api.frontend import Frontend
from podserve.api.http import request_body
from podserve.api.openai import response_builders
from podserve.config.settings import parse_settings
from support import copy_checkpoint, edit_json
from support.servers import KEY

SECRET = "my secret"
CHAT = {"messages": [{"role": "user", "content": SECRET}]}
BODIES = {
    "/v1/completions": {"prompt": SECRET, "max_tokens": 1},
    "/v1/chat/completions": CHAT | {"max_tokens": 1},
    "/v1/messages": CHAT | {"max_tokens": 1},
    "/v1/messages/count_tokens": CHAT,
    "/tokenize": CHAT,
}


def encoder_of(route):
    return "encode" if route == "/v1/completions" else "encode_rendered"


def routes(server):
    paths = make_app(server.frontend, server.settings).openapi()["paths"]  # FastAPI's own list of them
    return [(method.upper(), path.format(name="model")) for path, methods in paths.items() for method in methods]


@pytest.mark.parametrize(
    "headers",
    [
        {},
        *({"Authorization": value} for value in ("Bearer", KEY, f"Basic {KEY}", f"Bearer {KEY[:-1]}", b"Bearer \xe9")),
        *({"x-api-key": value} for value in ("", KEY + "e", KEY.upper())),
    ],
    ids=str,
)
def test_every_route_but_health_and_the_page_demands_the_key(scripted, headers):
    with httpx.Client(base_url=scripted.url, headers=headers, trust_env=False) as stranger:
        statuses = {path: stranger.request(method, path).status_code for method, path in routes(scripted)}
    assert statuses.keys() >= {*BODIES, "/detokenize", "/status", "/metrics", "/profile"}
    assert {path: status for path, status in statuses.items() if status != 401} == {"/health": 200, "/": 200}


@pytest.mark.parametrize("header", [{"Authorization": f"bearer {KEY}"}, {"x-api-key": KEY}])
def test_only_a_comparison_in_constant_time_lets_a_key_in(scripted, monkeypatch, header):
    with httpx.Client(base_url=scripted.url, headers=header, trust_env=False) as client:
        assert client.get("/v1/models").status_code == 200
        monkeypatch.setattr(hmac, "compare_digest", lambda *_: False)
        assert client.get("/v1/models").status_code == 401


@pytest.mark.parametrize("route", list(BODIES)[1:])
@pytest.mark.parametrize("given", [{"chat_template": "{{ 6 * 7 }}"}, {"chat_template_kwargs": {"chat_template": "a"}}])
def test_a_request_cannot_supply_a_template(scripted, route, given):
    response = scripted.http.post(route, json=BODIES[route] | given)
    assert response.status_code == 400 and "chat_template" in response.json()["error"]["message"]


def test_what_a_request_gives_to_the_template_stays_text(scripted):
    body = {"messages": [{"role": "user", "content": "{{ 6 * 7 }}"}], "chat_template_kwargs": {"opening": "{{ 7 }}"}}
    text = scripted.frontend.tokenizer.decode(scripted.http.post("/tokenize", json=body).json()["tokens"])
    assert "{{ 6 * 7 }}" in text and text.endswith("{{ 7 }}")


def test_a_checkpoints_code_is_never_run(tmp_path, monkeypatch):
    folder, mark = copy_checkpoint("llama", tmp_path), tmp_path / "mark"
    (folder / "own.py").write_text(f"open({str(mark)!r}, 'w').close()\nclass Own: pass\n")
    edit_json(folder / "tokenizer_config.json", tokenizer_class="Own", auto_map={"AutoTokenizer": ["own.Own"] * 2})
    edit_json(folder / "config.json", auto_map={"AutoConfig": "own.Own", "AutoModel": "own.LlamaModel"})
    monkeypatch.setattr("builtins.input", lambda *_: "y")  # transformers would ask.
    frontend = Frontend(parse_settings({"model": str(folder), "trust_remote_code": True}))
    assert frontend.tokenizer.decode(frontend.tokenizer.encode("ok")) == "<s>ok"
    assert not mark.exists()


@pytest.mark.parametrize(
    ("route", "work"),
    [
        *((route, work) for route in BODIES for work in ("parse_json", "encode")),
        *((route, "render") for route in list(BODIES)[1:]),
    ],
)
def test_a_stream_runs_from_start_to_end_while_a_request_is_read(scripted, monkeypatch, route, work):
    owner = request_body if work == "parse_json" else scripted.frontend.tokenizer
    work = encoder_of(route) if work == "encode" else work
    begun, may_end, original = threading.Event(), threading.Event(), getattr(owner, work)

    def slow(*arguments):
        if not begun.is_set():
            begun.set()
            assert may_end.wait(20)
        return original(*arguments)

    monkeypatch.setattr(owner, work, slow)
    body = httpx.Request("POST", "/", json=BODIES[route]).content + b" " * request_body.QUICK_BYTES
    with ThreadPoolExecutor(1) as thread:
        held = thread.submit(scripted.http.post, route, content=body)
        assert begun.wait(20)
        assert len(list(scripted.stream("a", max_tokens=3))) == 3
        may_end.set()
        assert held.result().status_code == 200


@pytest.fixture
def log(caplog, capfd):
    """All that the server writes, at any level. The clients' own loggers are left out."""
    caplog.set_level(logging.DEBUG)
    caplog.handler.addFilter(lambda record: not record.name.startswith(("http", "openai")))
    logging.getLogger("uvicorn").addHandler(caplog.handler)
    yield lambda: caplog.text + "".join(capfd.readouterr())
    logging.getLogger("uvicorn").removeHandler(caplog.handler)
    caplog.handler.filters.clear()


@pytest.mark.parametrize("route", BODIES)
def test_prompts_and_keys_stay_out_of_the_log_even_when_an_exception_quotes_them(scripted, monkeypatch, log, route):
    assert scripted.http.post(route, json=BODIES[route]).status_code == 200
    assert scripted.http.post(route, json=BODIES[route] | {"model": [SECRET]}).status_code == 400
    assert scripted.http.post(route, json=BODIES[route], headers={"Authorization": KEY}).status_code == 401
    monkeypatch.setattr(scripted.frontend.tokenizer, encoder_of(route), lambda text, *_: {}[text])
    assert scripted.http.post(route, json=BODIES[route]).status_code == 500
    scripted.healthy()  # By now the web server is done with that request.
    text = log()
    assert "KeyError" in text and "encode" in text
    assert SECRET not in text and KEY not in text


@pytest.mark.parametrize("stream", [False, True])
def test_a_fault_while_a_reply_is_written_ends_it_with_an_error_and_no_prompt_in_the_log(
    scripted, monkeypatch, log, stream
):
    monkeypatch.setattr(
        response_builders.CompletionResponseBuilder, "_own_fields", lambda reply, *_: {}[reply.request.prompt[0]]
    )
    assert "server_error" in scripted.http.post("/v1/completions", json={"prompt": SECRET, "stream": stream}).text
    scripted.healthy()
    text = log()
    assert "KeyError" in text and SECRET not in text
