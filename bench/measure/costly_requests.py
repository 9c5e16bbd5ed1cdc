"""Requests that cost a server much, which `neighbours` sends to your own beside a healthy stream."""

import base64
import contextlib
import http.client
import io
import json
import os
import random
import socket
import statistics
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from PIL import Image

from podserve.config.limits import MAX_ECHOED_LOGPROBS, MAX_LOGPROBS, MAX_TOKENIZED_CHARACTERS
from podserve.config.settings import API_KEY_VARIABLE

AT_ONCE = 4
HOLD_SECONDS = 15
TIMEOUT_SECONDS = 1800
COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"

Disturbance = Callable[
    [], str
]  # Its bodies are made ahead, outside the timing. It returns what became of its requests.


@dataclass
class Server:
    url: str
    context: int = 0

    def connect(self) -> http.client.HTTPConnection:
        return http.client.HTTPConnection(urlsplit(self.url).netloc, timeout=TIMEOUT_SECONDS)

    def send(self, route: str, body: bytes | None, **headers: str) -> http.client.HTTPConnection:
        if key := os.environ.get(API_KEY_VARIABLE):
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
    file = io.BytesIO()
    Image.new("RGBA", (8192, 8192), (0, 0, 0, 128)).save(file, "WEBP", lossless=True)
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
    bias = {statistics.mode(tokens): 100}
    length = min(max(len(tokens), 64), server.context - 8)
    body = as_json(prompt="a", n=16, max_tokens=length, temperature=0, logit_bias=bias, stop=stops)
    return lambda: server.status(COMPLETIONS, body)


def echo(server: Server, stream: bool = False) -> Disturbance:
    tokens = MAX_ECHOED_LOGPROBS // (MAX_LOGPROBS + 1)
    rng = random.Random(0)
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
