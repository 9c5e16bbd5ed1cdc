"""`podserve chat`."""

import argparse
import contextlib
import io
import json
import signal
import sys
from collections.abc import Iterator
from typing import Any

from podserve.cli.client import add_url, ask, harmless, one_line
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
    with ask(arguments.url, "/v1/models") as reply:
        model = json.loads(reply.read())["data"][0]["id"]
    history: list[Message] = []
    at_terminal = sys.stdin.isatty()
    for line in _typed(model) if at_terminal else sys.stdin:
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


def _typed(model: str) -> Iterator[str]:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  It gives `input` editing and history.

    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # Unlike Ctrl-C, it ends more than the answer.
    console.print(f"{one_line(model)}. Ctrl-C stops an answer, /clear starts anew, and Ctrl-D ends.", style="dim")
    with contextlib.suppress(EOFError):
        while True:
            yield input("> ")
    console.print()


def _take_turn(url: str, history: list[Message], text: str) -> None:
    """What was shown of an answer stays in the history, even if it was cut short."""
    question, answer, thinking, finish = {"role": "user", "content": text}, "", False, None
    try:
        for delta, reason in _deltas(url, [*history, question]):
            if thought := delta.get("reasoning_content"):
                console.out(harmless(thought), style="dim", end="")
                thinking = True
            if content := delta.get("content"):
                console.out("\n" * thinking, end="")
                answer, thinking = answer + content, False
                print(harmless(content), end="", flush=True)
            finish = reason or finish
    finally:
        console.out("\n" * thinking, end="")
        if answer:  # Some templates refuse two questions in a row, or an empty answer.
            history += question, {"role": "assistant", "content": answer}
        if answer or finish:
            print(flush=True)
    if finish == "length":
        console.print("The answer reached its limit of tokens.", style="yellow")


def _deltas(url: str, messages: list[Message]) -> Iterator[tuple[Message, str | None]]:
    """Each with its finish reason. There is no time limit, since a request may wait for an engine."""
    with ask(url, "/v1/chat/completions", {"messages": messages, "stream": True}, seconds=None) as reply:
        for data in (line.removeprefix("data: ") for line in reply.iter_lines() if line.startswith("data: ")):
            if data == "[DONE]":
                return
            if "error" in (event := json.loads(data)):
                raise SetupError(f"The answer broke off. {one_line(event['error']['message'])}")
            for choice in event["choices"]:
                yield choice["delta"], choice["finish_reason"]
    raise SetupError("The answer broke off. The server closed the connection.")
