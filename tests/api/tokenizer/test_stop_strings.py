"""Stop strings: the scanner against a plain search, and what they apply to on each route."""

import random

import pytest

from podserve.api.tokenizer.stop_strings import Automaton, StopScanner
from podserve.cluster import LLM, SamplingParams
from podserve.cluster.offline import engine as local
from support.api.tools import END, TOOLS, USER, RoomyExecutor, make_checkpoint
from support.servers import ThreadServer

GET = '<tool_call>\n{"name": "get", "arguments": {"city": "Oslo"}}\n</tool_call>'


def search(text, stops):
    """The text before the first stop string to be complete, and that string."""
    for end in range(len(text) + 1):
        if found := [stop for stop in stops if text[:end].endswith(stop)]:
            stop = max(found, key=len)
            return text[: end - len(stop)], stop
    return text, None


def test_the_scanner_agrees_with_a_plain_search_and_holds_back_no_more_than_it_must():
    rng = random.Random(0)
    for _ in range(400):
        stops = ["".join(rng.choices("ab🦊\0", [4, 4, 1, 1], k=rng.randint(2, 7))) for _ in range(rng.randint(1, 4))]
        keep_stop = rng.random() < 0.5
        scanner, text, released = StopScanner(Automaton(stops), keep_stop), "", ""
        for _ in range(10):
            piece = "".join(rng.choices("ab🦊c", [4, 4, 1, 1], k=rng.randrange(5)))
            text, released = text + piece, released + scanner.push(piece)
            before, stop = search(text, stops)
            assert scanner.matched == stop
            if stop:
                assert released == before + (stop if keep_stop else "")
            else:
                endings = (text[start:] for start in range(len(text) + 1))
                held = next(ending for ending in endings if any(stop.startswith(ending) for stop in stops))
                assert released + held == text
        assert stop or released + scanner.flush() == text


def test_the_most_and_longest_stops_may_all_nearly_match():
    stops = ["a" * 1023 + chr(0x4E00 + index) for index in range(32)]
    scanner = StopScanner(Automaton(stops), keep_stop=False)
    assert scanner.push("a" * 1500) == "a" * 477
    assert (scanner.push(stops[17][-1] + "b"), scanner.matched) == ("", stops[17])


@pytest.fixture(scope="module")
def say(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stops")
    truth = make_checkpoint(folder, "qwen3")
    with ThreadServer(folder, RoomyExecutor()) as server:

        def say(text):
            server.executor.script = truth.encode(text + END, add_special_tokens=False)
            return server

        yield say


def chat(server, stop, **options):
    """The reasoning, content, arguments and stop string, which must be the same whole and streamed."""
    body, results = {"messages": USER, "max_tokens": 200, "stop": stop, **options}, []
    whole = server.http.post("/v1/chat/completions", json=body).json()["choices"]
    chunks = server.chat(stream=True, extra_body=body)
    for choices, key in [(whole, "message"), ([chunk.choices[0].model_dump() for chunk in chunks], "delta")]:
        parts = [choice[key] for choice in choices]
        texts = ["".join(part.get(name) or "" for part in parts) for name in ("reasoning", "content")]
        arguments = "".join(call["function"]["arguments"] for part in parts for call in part.get("tool_calls") or ())
        results.append((*texts, arguments, choices[-1]["stop_reason"]))
    assert results[0] == results[1]
    return results[0]


def test_a_stop_string_applies_to_the_content_of_a_chat(say):
    server = say("<think>\nOne. Two.\n</think>\n\nYes. No.")
    assert chat(server, ".") == ("One. Two.", "Yes", "", ".")
    assert chat(server, ".", include_stop_str_in_output=True) == ("One. Two.", "Yes.", "", ".")
    assert chat(server, ["Two", "\n", "think", "No.!"]) == ("One. Two.", "Yes. No.", "", None)
    assert chat(server, ".", min_tokens=len(server.executor.script) - 2) == ("One. Two.", "Yes. No", "", ".")
    assert server.chat(stop=".").usage.completion_tokens == len(server.executor.script) - len(" No.") - 1

    body = {"messages": USER, "max_tokens": 99, "stop_sequences": ["."], "thinking": {"type": "adaptive"}}
    reply = server.http.post("/v1/messages", json=body).json()
    assert [block[block["type"]] for block in reply["content"]] == ["One. Two.", "Yes"]
    assert (reply["stop_reason"], reply["stop_sequence"]) == ("stop_sequence", ".")
    assert server.complete(max_tokens=99, stop=".").choices[0].text == "\nOne"


def test_a_stop_string_does_not_cut_a_call_and_none_follows_it(say):
    server, arguments = say(f"Wait.\n{GET}"), '{"city": "Oslo"}'
    assert chat(server, ["Oslo", "}", ".!"], tools=TOOLS) == ("", "Wait.", arguments, None)
    assert chat(server, "t.", tools=TOOLS) == ("", "Wai", "", "t.")
    assert chat(say(GET * 2), "</tool_call>", tools=TOOLS) == ("", "", arguments, "</tool_call>")


@pytest.mark.parametrize("skip", [True, False])
@pytest.mark.parametrize(("stop", "before"), [("<|user|>", "a b"), ("b<|user|>c", "a ")])
def test_a_special_token_in_a_stop_string_fires(say, skip, stop, before):
    server = say("a b<|user|>c d")
    assert chat(server, stop, skip_special_tokens=skip) == ("", before, "", stop)
    for keep in (False, True):
        extra = {"skip_special_tokens": skip, "include_stop_str_in_output": keep}
        (choice,) = server.complete(stop=stop, extra_body=extra).choices
        assert (choice.text, choice.stop_reason) == (before + (stop if keep else ""), stop)
    reply = server.http.post("/v1/messages", json={"messages": USER, "max_tokens": 9, "stop_sequences": [stop]}).json()
    assert (reply["content"][0]["text"], reply["stop_sequence"]) == (before, stop)


def test_a_skipped_token_is_no_text_for_other_stop_strings(say):
    assert chat(say("a b<|user|>c d"), ["user", "<|user|>x"]) == ("", "a bc d", "", None)
    assert chat(say("<think>Hm.</think>Yes."), "</think>") == ("Hm.", "", "", "</think>")


def test_llm_chat_passes_over_the_reasoning_and_keeps_it_in_its_text(tmp_path, monkeypatch):
    truth, executor = make_checkpoint(tmp_path, "qwen3"), RoomyExecutor()
    executor.script = truth.encode("<think>One. Two.</think>Yes. No." + END, add_special_tokens=False)
    monkeypatch.setattr(local, "local_workers", lambda settings: executor)
    with LLM(tmp_path) as llm:

        def text(**options):
            return llm.chat(USER, SamplingParams(max_tokens=99, **options))[0].outputs[0].text

        assert text(stop=".") == text().removesuffix(". No.")
        assert text(stop=".", skip_special_tokens=False) == "<think>One. Two.</think>Yes"
        assert text(stop=".", include_stop_str_in_output=True) == text().removesuffix(" No.")
        assert text(stop="Two") == text()
