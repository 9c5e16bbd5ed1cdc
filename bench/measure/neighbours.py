"""Run one healthy stream beside each of several costly requests, and print its worst gap and the API server's memory.

With --model, it starts `podserve serve` with the other flags; with --url, it uses your server. The model needs an
image encoder and a context of 8,192 for every case to apply. The key, if any, is read from $PODSERVE_API_KEY.
It fails if a gap is over 5 times the usual one, or the memory over --api-memory-gb.
"""

import argparse
import base64
import contextlib
import http.client
import io
import itertools
import json
import multiprocessing
import os
import random
import socket
import statistics
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any
from urllib.parse import urlsplit

import psutil
from PIL import Image

from podserve.config.limits import MAX_ECHOED_LOGPROBS, MAX_LOGPROBS, MAX_TOKENIZED_CHARACTERS

MOST_RATIO = 5
AT_ONCE = 4
QUIET_SECONDS, HOLD_SECONDS, TIMEOUT_SECONDS = 5, 15, 1800
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"

Disturbance = Callable[[], str]  # All is prepared. It returns what became of its requests.


@dataclass
class Server:
    url: str
    context: int = 0

    def connect(self) -> http.client.HTTPConnection:
        return http.client.HTTPConnection(urlsplit(self.url).netloc, timeout=TIMEOUT_SECONDS)

    def send(self, route: str, body: bytes | None, **headers: str) -> http.client.HTTPConnection:
        if key := os.environ.get("PODSERVE_API_KEY"):
            headers["Authorization"] = f"Bearer {key}"
        connection = self.connect()
        connection.request("GET" if body is None else "POST", urlsplit(self.url).path + route, body, headers)
        return connection

    def ask(self, route: str, body: bytes | None = None) -> Any:
        with contextlib.closing(self.send(route, body)) as connection:
            return json.load(connection.getresponse())

    def status(self, route: str, body: bytes | None, **headers: str) -> str:
        """The reply is read and dropped."""
        try:
            with contextlib.closing(self.send(route, body, **headers)) as connection:
                response = connection.getresponse()
                while response.read(2**20):
                    pass
                return str(response.status)
        except (OSError, http.client.HTTPException) as error:
            return type(error).__name__

    def at_once(self, count: int, route: str, body: bytes) -> str:
        with ThreadPoolExecutor(count) as threads:
            return tally(list(threads.map(lambda _: self.status(route, body), range(count))))


def as_json(**body: Any) -> bytes:
    return json.dumps(body, ensure_ascii=False).encode()


def tally(statuses: list[str]) -> str:
    return ", ".join(f"{count} x {status}" for status, count in Counter(statuses).items())


def huge_header(server: Server) -> Disturbance:
    request = b"GET /health HTTP/1.1\r\nHost: localhost\r\nX-Filler: " + b"a" * 2**26 + b"\r\n\r\n"

    def disturb() -> str:
        with contextlib.closing(server.connect()) as connection:
            try:
                connection.send(request)
                return connection.sock.recv(12).decode() or "closed"
            except OSError as error:
                return type(error).__name__

    return disturb


def huge_webps(server: Server) -> Disturbance:
    Image.new("RGBA", (8192, 8192), (0, 0, 0, 128)).save(file := io.BytesIO(), "WEBP", lossless=True)
    image = {"url": f"data:image/webp;base64,{base64.b64encode(file.getvalue()).decode()}"}
    body = as_json(messages=[{"role": "user", "content": [{"type": "image_url", "image_url": image}]}], max_tokens=1)
    return lambda: server.at_once(AT_ONCE, CHAT, body)


def cjk_tokenize(server: Server) -> Disturbance:
    text = "".join(map(chr, random.Random(0).choices(range(0x4E00, 0x9FA0), k=MAX_TOKENIZED_CHARACTERS)))
    body = as_json(prompt=text, return_token_strs=True)
    return lambda: server.at_once(AT_ONCE, "/tokenize", body)


def many_choices(server: Server) -> Disturbance:
    body = as_json(prompt="a", n=256, max_tokens=min(8000, server.context - 8), ignore_eos=True, stream=True)

    def disturb() -> str:
        with contextlib.ExitStack() as stack:
            connections = [stack.enter_context(contextlib.closing(server.send(COMPLETIONS, body))) for _ in range(5)]
            responses = [stack.enter_context(connection.getresponse()) for connection in connections]
            time.sleep(HOLD_SECONDS)
            began = time.monotonic()
            status = server.status(COMPLETIONS, as_json(prompt="b", max_tokens=2))
            waited = f"a 2-token request got {status} in {time.monotonic() - began:.2f} s"
            return f"{tally([str(response.status) for response in responses])}; {waited}"

    return disturb


def near_stops(server: Server) -> Disturbance:
    """The model is made to repeat a character, with which every stop string begins."""
    tokens = server.ask("/tokenize", as_json(prompt="=" * 2048, add_special_tokens=False))["tokens"]
    stops = [("=" * (512 + index) + "x").ljust(1024, "=") for index in range(32)]
    bias, length = {statistics.mode(tokens): 100}, min(max(len(tokens), 64), server.context - 8)
    body = as_json(prompt="a", n=16, max_tokens=length, temperature=0, logit_bias=bias, stop=stops)
    return lambda: server.status(COMPLETIONS, body)


def echo(server: Server, stream: bool = False) -> Disturbance:
    tokens, rng = MAX_ECHOED_LOGPROBS // (MAX_LOGPROBS + 1), random.Random(0)
    length = min(1024, server.context - 8)
    prompts = [rng.choices(range(5, 200), k=length) for _ in range(tokens // length)]
    body = as_json(prompt=prompts, echo=True, logprobs=MAX_LOGPROBS, max_tokens=1, stream=stream)
    return lambda: server.status(COMPLETIONS, body)


def streamed_echo(server: Server) -> Disturbance:
    return echo(server, stream=True)


def ambiguous_grammar(server: Server) -> Disturbance:
    grammar = {"grammar": "start: s\ns: s s | s s s | /./"}
    body = as_json(prompt="a", max_tokens=min(200, server.context - 8), structured_outputs=grammar, seed=0)
    return lambda: server.status(COMPLETIONS, body)


def cross_site_post(server: Server) -> Disturbance:
    return lambda: server.status(COMPLETIONS, as_json(prompt="a"), Origin="https://elsewhere.example")


def never_read(server: Server) -> Disturbance:
    body = as_json(prompt="a", max_tokens=server.context - 8, ignore_eos=True, logprobs=MAX_LOGPROBS, stream=True)

    def disturb() -> str:
        with contextlib.ExitStack() as stack:
            for _ in range(32):
                connection = stack.enter_context(contextlib.closing(server.send(COMPLETIONS, body)))
                connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            time.sleep(HOLD_SECONDS)
        return f"32 hung up after {HOLD_SECONDS} s"

    return disturb


CASES = {
    case.__name__: case
    for case in (
        huge_header,
        huge_webps,
        cjk_tokenize,
        many_choices,
        near_stops,
        echo,
        streamed_echo,
        ambiguous_grammar,
        cross_site_post,
        never_read,
    )
}


def disturb_when_told(server: Server, name: str, pipe: Connection) -> None:
    disturb = CASES[name](server)
    pipe.send("ready")
    pipe.recv()
    pipe.send(disturb())


def resident_bytes(api: psutil.Process) -> int:
    """With its children, which decode large images and follow grammars."""
    total = api.memory_info().rss
    for child in api.children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if child.cmdline() != api.cmdline():  # Until it has started its program, it shares its parent's memory.
                total += child.memory_info().rss
    return total


def watch_memory(pid: int | None, pipe: Connection) -> None:
    """Sends the peak when it is asked."""
    peak = 0
    pipe.send("ready")
    while not pipe.poll(0.05):
        peak = max(peak, resident_bytes(psutil.Process(pid)) if pid else 0)
    pipe.send(peak)


@contextlib.contextmanager
def in_process(work: Callable[..., None], *arguments: Any) -> Iterator[Connection]:
    """So that it cannot hold the GIL of the process that times the stream."""
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=work, args=(*arguments, theirs))
    process.start()
    theirs.close()
    try:
        ours.recv()
        yield ours
    finally:
        process.kill()
        process.join()


class HealthyStream(threading.Thread):
    """When one completion fills the context, another begins, and the wait for its first token counts as a gap."""

    def __init__(self, server: Server) -> None:
        super().__init__(daemon=True)
        self.times: list[float] = []
        self.should_end = False
        self._server = server

    def run(self) -> None:
        options = {"ignore_eos": True, "return_token_ids": True, "stream": True}
        body = as_json(prompt="a", max_tokens=self._server.context - 8, **options)
        while True:
            with contextlib.closing(self._server.send(COMPLETIONS, body)) as connection:
                for line in connection.getresponse():
                    if b'"error"' in line and b'"choices"' not in line:
                        raise RuntimeError(f"The healthy stream failed: {line.decode()}")
                    if line.startswith(b"data: {"):
                        self.times.append(time.monotonic())
                    if self.should_end:
                        return

    def gaps_during(self, wait: Callable[[], object]) -> list[float]:
        """The gap that is open at the end is seen to its close."""
        self._wait_for_token()
        first = len(self.times) - 1
        wait()
        self._wait_for_token()
        return [after - before for before, after in itertools.pairwise(self.times[first:])]

    def _wait_for_token(self) -> None:
        count = len(self.times)
        while len(self.times) == count:
            if not self.is_alive():
                sys.exit("The healthy stream ended.")
            time.sleep(0.01)


def measure(server: Server, name: str, pid: int | None, idle_bytes: int, budget_gib: float) -> bool:
    stream, outcome = HealthyStream(server), []
    with in_process(disturb_when_told, server, name) as disturber, in_process(watch_memory, pid) as watcher:

        def disturb() -> None:
            disturber.send("go")
            outcome.append(disturber.recv())
            time.sleep(1)  # Cleaning up after it may stall the stream too.

        stream.start()
        quiet = stream.gaps_during(lambda: time.sleep(QUIET_SECONDS))
        worst = max(stream.gaps_during(disturb))
        watcher.send("stop")
        extra_bytes = watcher.recv() - idle_bytes
    stream.should_end = True
    stream.join()
    usual, memory = statistics.median(quiet), f"{extra_bytes / 2**20:.0f}" if pid else "?"
    gaps = f"{usual * 1e3:9.1f} {max(quiet) * 1e3:12.1f} {worst * 1e3:13.1f} {worst / usual:6.1f}"
    print(f"{name:<18} {gaps} {memory:>15}  {outcome[0]}", flush=True)
    return worst <= MOST_RATIO * usual and extra_bytes <= budget_gib * 2**30


def measure_all(server: Server, pid: int | None, arguments: argparse.Namespace) -> bool:
    server.context = server.ask("/v1/models")["data"][0]["max_model_len"]
    server.ask(COMPLETIONS, as_json(prompt="a"))
    idle_bytes = resident_bytes(psutil.Process(pid)) if pid else 0
    print(f"{'Beside':<18}  usual ms  worst alone  worst beside  ratio  MiB above idle  Outcome", flush=True)
    results = [measure(server, name, pid, idle_bytes, arguments.api_memory_gb) for name in arguments.cases]
    return all(results)


def find_api_server(command: psutil.Popen) -> int:
    for process in command.children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            title = " ".join(process.cmdline())
            if "ServeReplica" in title and ":Api" in title:
                return process.pid
    sys.exit("The API server's process was not found.")


def start_and_measure(arguments: argparse.Namespace, flags: list[str]) -> bool:
    server = Server(f"http://127.0.0.1:{arguments.port}")
    flags = ["--port", str(arguments.port), "--api-memory-gb", str(arguments.api_memory_gb), *flags]
    command = [sys.executable, "-m", "podserve.cli", "serve", arguments.model, *flags]
    with psutil.Popen(command, stdin=subprocess.DEVNULL) as process:
        try:
            while server.status("/health", None) != "200":
                if process.poll() is not None:
                    sys.exit("The server did not start.")
                time.sleep(1)
            return measure_all(server, find_api_server(process), arguments)
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    target = parser.add_mutually_exclusive_group(required=True)
    target.add_argument("--model")
    target.add_argument("--url", help="Such as http://127.0.0.1:8000.")
    parser.add_argument("--pid", type=int, help="With --url: the API server's process, for its memory.")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--api-memory-gb", type=float, default=2)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    arguments, flags = parser.parse_known_args()
    if arguments.url and flags:
        parser.error(f"With --url, there is no server to give {' '.join(flags)} to.")
    if arguments.url:
        passed = measure_all(Server(arguments.url.rstrip("/")), arguments.pid, arguments)
    else:
        passed = start_and_measure(arguments, flags)
    sys.exit(0 if passed else f"A gap was over {MOST_RATIO} times the usual one, or the memory over its budget.")


if __name__ == "__main__":
    main()
