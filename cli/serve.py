"""`podserve serve`."""

import argparse
import contextlib
import json
import shlex
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..cluster.embedded import EmbeddedServer, EngineState
from ..config.settings import API_KEY_VARIABLE, Settings
from .options import add_settings, read_settings
from .progress import Phases, console

WATCH_SECONDS = 2


def register(commands: Any) -> None:
    parser = commands.add_parser("serve", help="Serve a model over HTTP.", description="Serve a model over HTTP.")
    add_settings(parser)
    parser.set_defaults(run=run)


@contextlib.contextmanager
def serving(settings: Settings) -> Iterator[EmbeddedServer]:
    """Start a server, showing its progress."""
    with EmbeddedServer(settings) as server:
        console.print(f"Fetching {settings.model}")
        server.download()
        with Phases() as phases:
            phases.show("ray")
            engine = server.start(lambda engine: phases.show(**engine["progress"]))
        _print_engine(settings, engine)
        yield server


def run(arguments: argparse.Namespace) -> int:
    settings, began = read_settings(arguments), time.monotonic()
    with contextlib.suppress(KeyboardInterrupt), serving(settings) as server:
        if not server.api_key and settings.host not in ("127.0.0.1", "localhost", "::1"):
            console.print(f"Anyone who can reach {settings.host} can use this server. Set --api-key.", style="bold red")
        console.print(f"Logs: {server.logs}")
        console.print(f"Ready in {time.monotonic() - began:.0f} s at {server.url}", style="bold green")
        console.print(f"\n  {_curl_line(settings, server)}\n")
        _watch(server)
    console.print("Stopped.")
    return 0


def _curl_line(settings: Settings, server: EmbeddedServer) -> str:
    route = "chat/completions" if server.chats else "completions"
    ask = {"messages": [{"role": "user", "content": "Hello!"}]} if server.chats else {"prompt": "Once upon a time"}
    line = (
        f"curl {server.url}/v1/{route} -d {shlex.quote(json.dumps({'model': settings.name, **ask, 'max_tokens': 64}))}"
    )
    key = f' -H "Authorization: Bearer ${API_KEY_VARIABLE}"  # with your key in that variable'
    return line + key if server.api_key else line


def _print_engine(settings: Settings, engine: EngineState) -> None:
    capacity = engine["capacity"]
    for worker in engine["workers"]:
        weights = f"{worker['weight_bytes'] / 2**30:.2f} GiB of {worker['dtype']} weights"
        console.print(f"Worker on {worker['device']}: {weights}; {'; '.join(worker['kernels'])}")
        if worker["device"] == "cpu" and Path("/dev/nvidiactl").exists():
            console.print(
                "This machine's GPU is unused. It needs the cuda extra: make serve EXTRAS=cuda", style="yellow"
            )
    cache = min(capacity["blocks"].values()) * capacity["block_size"]
    fitted = " (fitted to the cache)" if not settings.max_model_len and cache == capacity["max_model_len"] else ""
    console.print(
        f"Cache: {cache:,} tokens. Context: {capacity['max_model_len']:,} tokens{fitted}. "
        f"Up to {capacity['max_num_seqs']} sequences at once."
    )
    if cache < capacity["max_model_len"]:
        console.print("The cache is smaller than --max-model-len; longer requests will be refused.", style="yellow")


def _watch(server: EmbeddedServer) -> None:
    """Report the engine's changes of state, for as long as there is a server."""
    state, heard = "ready", time.monotonic()
    while True:
        server.check_heard(heard)
        time.sleep(WATCH_SECONDS)
        if engine := server.engine_state():
            if engine["state"] != state:
                console.print(f"The engine is {engine['state']}. {engine['error']}")
            state, heard = engine["state"], time.monotonic()
