import io
import os
import pty
import select
import signal
import subprocess

import pytest

from podserve.cli.main import run
from support import PODSERVE, eventually
from support.api.dialogue import THINKING_TEMPLATE, overhear, say
from support.api.scripted import ScriptedExecutor
from support.servers import KEY, ThreadServer


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setenv("PODSERVE_API_KEY", KEY)


@pytest.fixture(scope="module")
def server(checkpoints):
    with ThreadServer(checkpoints["llama"], ScriptedExecutor()) as server:
        yield server


@pytest.fixture
def chat(server, monkeypatch, capsys):
    def chat(piped):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(piped), "utf-8"))
        return run(["chat", "--url", server.url]), *capsys.readouterr()

    return chat


def test_each_piped_line_is_a_turn_of_one_conversation(server, chat, monkeypatch):
    say(server, "ok<|end|>")
    prompts = overhear(server, monkeypatch)
    assert chat(b"one\r\n\ntwo\n/clear\nthree \xff") == (0, "ok\n" * 3, "")
    assert prompts == [
        "user\noneassistant\n",
        "user\noneassistant\nokuser\ntwoassistant\n",
        "user\nthree \ufffdassistant\n",
    ]


def test_a_completion_cannot_command_the_terminal(server, chat):
    say(server, "\x1b]0;title\x07\x9b2J\x85\u2028\r\n\t[red]:smile:[/]<|end|>")
    assert chat(b"a\n") == (0, "\\x1b]0;title\\x07\\x9b2J\\x85\u2028\n\t[red]:smile:[/]\n", "")


def test_a_cut_completion_is_marked_and_a_refusal_ends_a_script(server, chat):
    say(server, "x")
    code, out, err = chat(b"a\nb\nc\n")
    cut, refusal = err.splitlines()
    assert (code, set(out), out.count("\n")) == (1, {"x", "\n"}, 1)
    assert "limit of tokens" in cut and "returned 400" in refusal and "context length" in refusal


def test_reasoning_is_kept_from_the_completion_and_the_history(checkpoints, monkeypatch, capsys):
    with ThreadServer(checkpoints["llama"], ScriptedExecutor(), chat_template=THINKING_TEMPLATE) as server:
        say(server, "[b]\x1bhm</think>ok<|end|>")
        prompts = overhear(server, monkeypatch)
        monkeypatch.setattr("sys.stdin", io.StringIO("a\nb\n"))
        assert run(["chat", "--url", server.url]) == 0
    assert (*capsys.readouterr(), prompts[1]) == ("ok\n" * 2, "[b]\\x1bhm\n" * 2, "a|ok|b<think>")


def test_an_error_in_the_stream_is_not_taken_for_its_end(checkpoints, monkeypatch, capsys):
    with ThreadServer(checkpoints["llama"], ScriptedExecutor()) as server:
        say(server, "x")
        server.executor.script.append(-1)  # Its logits are not finite.
        monkeypatch.setattr("sys.stdin", io.StringIO("a\n"))
        assert run(["chat", "--url", server.url]) == 1
    out, err = capsys.readouterr()
    assert out == "x\n" and "broke off" in err and "finite" in err


@pytest.mark.full
def test_ctrl_c_at_a_terminal_stops_only_the_completion(server, monkeypatch):
    def wait_for(text):
        seen = b""
        while text not in seen:
            assert select.select([ours], [], [], 120)[0], seen
            seen += os.read(ours, 4096)

    say(server, "xy")
    prompts, (ours, theirs) = overhear(server, monkeypatch), pty.openpty()
    server.executor.allowed = 5
    process = subprocess.Popen([*PODSERVE, "chat", "--url", server.url], stdin=theirs, stdout=theirs, stderr=theirs)
    try:
        wait_for(b"> ")
        os.write(ours, b"one\n")
        wait_for(b"xy")
        process.send_signal(signal.SIGINT)
        wait_for(b"> ")
        eventually(lambda: not server.dispatcher.request_states)
        say(server, "ok<|end|>")
        server.executor.allowed = None
        os.write(ours, b"two\n")
        wait_for(b"ok\r\n> ")
        os.write(ours, b"\x04")
        assert process.wait(60) == 0
    finally:
        process.kill()
        os.close(ours)
        os.close(theirs)
    assert prompts[1].startswith("user\noneassistant\nxy") and prompts[1].endswith("user\ntwoassistant\n")
