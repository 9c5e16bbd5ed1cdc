"""Makes sure of the HTTP port before anything is started."""

import contextlib
import os
import socket
from collections.abc import Iterator

from podserve.config.errors import SetupError


def check_port(host: str, port: int) -> None:
    with _explained(host, port) as family:
        socket.create_server((host, port), family=family).close()


def lock_port(host: str, port: int) -> socket.socket:
    """Keep other servers off the port until the result is closed.

    Serve binds with SO_REUSEPORT, so two that start together would split their requests in silence. Turning that off
    also drops SO_REUSEADDR, and then no restart works for a minute. So the UDP port of that number serves as a lock.
    """
    check_port(host, port)
    with _explained(host, port) as family, socket.socket(family, socket.SOCK_DGRAM) as lock:
        lock.bind((host, port))
        return lock.dup()


@contextlib.contextmanager
def _explained(host: str, port: int) -> Iterator[socket.AddressFamily]:
    try:
        yield socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0]
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise SetupError(f"Cannot listen on {host}:{port}: {cause}. Choose another --port or --host.") from None
