"""Large responses are written in pieces. The result must be that of doing it at once."""

import json
import threading

import pytest

from podserve.api.http import json_writer, streaming
from podserve.api.openai import response_builders


@pytest.mark.parametrize("encoder", [json_writer.BODY_ENCODER, json_writer.EVENT_ENCODER])
def test_fragments_join_to_what_json_dumps_gives(monkeypatch, encoder):
    monkeypatch.setattr(json_writer, "BATCH_ITEMS", 2)
    monkeypatch.setattr(json_writer, "BATCH_CHARACTERS", 3)
    value = {"a": [{"b": [], "c": {}}, {'"': 'x"🦊\\\u2028語\n'}], "d": [1, None, 2.5, [3], {"e": "f"}], "g": None}
    truth = json.dumps(value, separators=(",", ":"), ensure_ascii=encoder.ensure_ascii)
    assert "".join(json_writer.fragments(value, encoder)) == truth
    assert "".join(json_writer.fragments(value | {"d": iter(value["d"])}, encoder)) == truth


def logprobs_of(response):
    """Of each choice, joined over a stream's chunks."""
    events = [line[6:] for line in response.text.split("\n") if line.startswith("data: {")] or [response.text]
    joined = {}
    for event in events:
        for choice in json.loads(event)["choices"]:
            for key, values in choice["logprobs"].items():
                joined.setdefault((choice["index"], key), []).extend(values)
    return joined


@pytest.mark.parametrize("stream", [False, True])
def test_a_large_echo_is_built_off_the_event_loop_and_says_the_same(scripted, monkeypatch, stream):
    threads, token_text = set(), response_builders.ResponseBuilder._token_text

    def watched_token_text(builder, token):
        if token != 100:  # That is the completion's.
            threads.add(threading.current_thread())
        return token_text(builder, token)

    body = {"prompt": [[5, 6, 7] * 20, [8, 9] * 30], "echo": True, "logprobs": 20, "max_tokens": 3, "stream": stream}
    with monkeypatch.context() as patch:
        patch.setattr(streaming, "QUICK_VALUES", 10**9)
        at_once = logprobs_of(scripted.http.post("/v1/completions", json=body))
    monkeypatch.setattr(json_writer, "PIECE_CHARACTERS", 100)
    monkeypatch.setattr(response_builders.ResponseBuilder, "_token_text", watched_token_text)
    assert logprobs_of(scripted.http.post("/v1/completions", json=body)) == at_once
    assert len(at_once[1, "tokens"]) == 63
    assert threads and scripted._thread not in threads
