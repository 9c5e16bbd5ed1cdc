"""The limits that go into Serve's proxy, on the same web server without Ray."""

import contextlib
import http.client
import json
import socket
import threading

import pytest
import uvicorn

from podserve.cluster.serve.http_limits import LimitedHttpProtocol
from support import eventually, free_port

POST = b"POST / HTTP/1.1\r\nHost: x\r\n"
CHUNKED = POST + b"Transfer-Encoding: chunked\r\n\r\n"
SERVED = []


async def count_body(scope, receive, send):
    size, more = 0, True
    while more:
        message = await receive()
        if message["type"] == "http.disconnect":
            return
        size, more = size + len(message["body"]), message["more_body"]
    SERVED.append(size)
    await send({"type": "http.response.start", "status": 200})
    await send({"type": "http.response.body", "body": str(size).encode()})


@pytest.fixture(scope="module")
def port():
    config = uvicorn.Config(count_body, port=free_port(), http=LimitedHttpProtocol, lifespan="off", log_config=None)
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, daemon=True)
    thread.start()
    eventually(lambda: server.started)
    yield config.port
    server.should_exit = True
    thread.join()


def send(port, data):
    connection = socket.create_connection(("127.0.0.1", port), timeout=60)
    with contextlib.suppress(ConnectionError):
        connection.sendall(data)
    return connection


@pytest.mark.parametrize(
    ("start", "filler", "status"),
    [
        (b"GET /", b"a", 431),
        (POST + b"X-Long: ", b"a", 431),
        (POST, b"a", 431),
        (POST, b"a: b\r\n", 431),
        (POST + b"X-Spaces:", b" ", 431),
        (b"", b"\r\n", 431),
        (CHUNKED + b"1;", b"a", 431),
        (CHUNKED + b"1\r\na\r\n0\r\nX-Long: ", b"a", 431),
        (CHUNKED, b"1\r\na\r\n", 400),
    ],
    ids=["url", "value", "name", "headers", "spaces", "blank lines", "extension", "trailer", "chunks"],
)
def test_what_has_no_end_is_refused_within_a_megabyte(port, start, filler, status):
    with send(port, start + filler * (10**6 // len(filler))) as connection:
        reply = http.client.HTTPResponse(connection)
        reply.begin()
        assert reply.status == status and "at most" in json.loads(reply.read())["error"]["message"]


def test_a_refused_request_is_not_served_although_it_came_whole(port):
    SERVED.clear()
    with send(port, POST + b"a: b\r\n" * 300 + b"Content-Length: 2\r\n\r\nab") as connection:
        assert connection.recv(12) == b"HTTP/1.1 431"
    with send(port, POST + b"Content-Length: 1\r\n\r\na") as connection:
        assert connection.recv(12) == b"HTTP/1.1 200"
    assert SERVED == [1]


def test_a_flood_of_pipelined_requests_is_dropped(port):
    SERVED.clear()
    with send(port, b"GET / HTTP/1.1\r\n\r\n" * 5000) as connection, contextlib.suppress(ConnectionError):
        while connection.recv(2**16):
            pass
    assert len(SERVED) < 100


def test_large_cookies_and_bodies_pass_again_and_again_on_one_connection(port):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as client:
        for body in (b"a" * 2**22, iter([b"a" * 2**7] * 2**15), iter([b"a" * 2**7] * 2**15)):
            client.request("POST", "/?" + "q" * 8000, body, {"Cookie": "c" * 50_000})
            assert int(client.getresponse().read()) == 2**22
