"""`podserve chat`."""

import argparse
import contextlib
import io
import json
import signal
import sys
from collections.abc import Iterator
from typing import Any

from podserve.cli.client import add_url, escape_controls, one_line, request
from podserve.cli.progress import console
from podserve.config.errors import SetupError

Message = dict[str, str]


def register(commands: Any) -> None:
    summary = "Talk to a running server's model. Each line is a message."
    parser = commands.add_parser("chat", help=summary, description=summary)
    add_url(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    for stream in (sys.stdin, sys.stdout):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    with request(arguments.url, "/v1/models") as reply:
        model = json.loads(reply.read())["data"][0]["id"]
    history: list[Message] = []
    at_terminal = sys.stdin.isatty()
    for line in _typed_lines(model) if at_terminal else sys.stdin:
        if line.strip() == "/clear":
            history.clear()
        elif line.strip():
            try:
                _take_turn(arguments.url, history, line.rstrip("\r\n"))
            except (SetupError, KeyboardInterrupt) as error:
                if not at_terminal:
                    raise
                console.print(str(error) or "Stopped.", style="red")
    return 0


def _typed_lines(model: str) -> Iterator[str]:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  It gives `input` editing and history.

    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # Unlike Ctrl-C, it ends more than the completion.
    console.print(f"{one_line(model)}. Ctrl-C stops a completion, /clear starts anew, and Ctrl-D ends.", style="dim")
    with contextlib.suppress(EOFError):
        while True:
            yield input("> ")
    console.print()


def _take_turn(url: str, history: list[Message], text: str) -> None:
    """What was shown of a completion stays in the history, even if it was cut short."""
    question = {"role": "user", "content": text}
    completion = ""
    in_reasoning = False
    finish_reason = None
    try:
        for delta, reason in _deltas(url, [*history, question]):
            if reasoning := delta.get("reasoning_content"):
                console.out(escape_controls(reasoning), style="dim", end="")
                in_reasoning = True
            if content := delta.get("content"):
                if in_reasoning:
                    console.out()
                    in_reasoning = False
                completion += content
                print(escape_controls(content), end="", flush=True)
            finish_reason = reason or finish_reason
    finally:
        if in_reasoning:
            console.out()
        if completion:  # Some templates refuse two user messages in a row, or an empty one of the assistant.
            history += [question, {"role": "assistant", "content": completion}]
        if completion or finish_reason:
            print(flush=True)
    if finish_reason == "length":
        console.print("The completion reached its limit of tokens.", style="yellow")


def _deltas(url: str, messages: list[Message]) -> Iterator[tuple[Message, str | None]]:
    """Each with its finish reason. There is no time limit, since a request may wait for an engine."""
    with request(url, "/v1/chat/completions", {"messages": messages, "stream": True}, seconds=None) as reply:
        for line in reply.iter_lines():
            if line == "data: [DONE]":
                return
            if not line.startswith("data: "):
                continue
            event = json.loads(line.removeprefix("data: "))
            if "error" in event:
                raise SetupError(f"The completion broke off. {one_line(event['error']['message'])}")
            for choice in event["choices"]:
                yield choice["delta"], choice["finish_reason"]
    raise SetupError("The completion broke off. The server closed the connection.")
