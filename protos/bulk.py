"""Arrays from worker to worker, over plain sockets, which are several times faster than gRPC. See `bulk.proto`."""

import contextlib
import hmac
import math
import socket
import struct
import threading
import time
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from google.protobuf.message import Message

from podserve.protos.bulk_pb2 import ArrayHeader, Greeting
from podserve.protos.channels import Endpoint, bind, join_address, split_address

Key = tuple[int, ...]

GREETING_SECONDS = 30
LONGEST_MESSAGE = 2**16
MAX_RUNS = 1024  # that one system call takes
WELCOME = b"\x01"


class RefusedError(Exception):
    """The other end is well, and will not do what it was asked."""


def _runs(array: np.ndarray) -> list[memoryview]:
    """An array's bytes as contiguous runs, without a copy. Each of its rows must be contiguous."""
    if array.flags.c_contiguous:
        return [array.reshape(-1).view(np.uint8).data] if array.size else []
    return [row.data for row in array.reshape(len(array), -1, copy=False).view(np.uint8)]


class Connection:
    """One end, for one thread at a time. It gives up when no byte has moved for `timeout` seconds."""

    def __init__(self, plain: socket.socket, timeout: float) -> None:
        self._socket, self.timeout = plain, timeout
        plain.settimeout(None)
        plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        plain.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        # With a timeout of Python's, a call would return, and wait for the GIL, after every few packets.
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            plain.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", 0, 500_000))

    @classmethod
    def to(cls, port: Endpoint, timeout: float) -> "Connection":
        try:
            connection = cls(socket.create_connection(split_address(port.address), timeout), timeout)
        except OSError as error:
            raise ConnectionError(f"Cannot reach the worker at {port.address}: {error}.") from None
        try:
            connection.send(Greeting(token=port.token))
            if connection._read(1) != WELCOME:
                raise ConnectionError
        except OSError as error:
            connection.close()
            fault = "does not answer" if isinstance(error, TimeoutError) else "refused the token"
            raise ConnectionError(f"The worker at {port.address} {fault}.") from None
        return connection

    def admit(self, token: str) -> bool:
        """Read the caller's greeting, and accept it if it has the token."""
        greeting = self.receive(Greeting)
        if not hmac.compare_digest(greeting.token.encode(), token.encode()):
            return False
        self._transfer(self._socket.sendmsg, [memoryview(WELCOME)])
        return True

    def send(self, message: Message, payload: Sequence[memoryview] = ()) -> None:
        framed = message.ByteSize().to_bytes(4, "little") + message.SerializeToString()
        self._transfer(self._socket.sendmsg, [memoryview(framed), *payload])

    def send_array(self, array: np.ndarray, key: Key = ()) -> None:
        self.send(ArrayHeader(key=key, dtype=array.dtype.name, shape=array.shape), _runs(array))

    def receive[M: Message](self, kind: type[M]) -> M:
        length = int.from_bytes(self._read(4), "little")
        if length > LONGEST_MESSAGE:
            raise ConnectionError("a message is too long")
        return kind.FromString(self._read(length))

    def receive_array(self, into: np.ndarray) -> None:
        header = self.receive(ArrayHeader)
        if header.refusal:
            raise RefusedError(header.refusal)
        check_array(header.dtype, tuple(header.shape), into.dtype, into.shape)
        self.fill(into)

    def fill(self, array: np.ndarray) -> None:
        self._transfer(lambda runs: self._socket.recvmsg_into(runs, 0, socket.MSG_WAITALL)[0], _runs(array))

    def is_quiet(self) -> bool:
        """Whether the other end has neither sent anything nor hung up."""
        try:
            self._socket.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def interrupt(self) -> None:
        """Safe in any thread. Closing would let another socket take the number that this one's thread is to use."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.interrupt()
        self._socket.close()

    def _read(self, length: int) -> bytes:
        data = np.empty(length, np.uint8)
        self.fill(data)
        return data.tobytes()

    def _transfer(self, call: Callable[[list[memoryview]], int], runs: list[memoryview]) -> None:
        """Send or receive all of `runs`, with a call that moves some of them and says how many bytes."""
        done, heard = 0, time.monotonic()
        while done < len(runs):
            try:
                count = call(runs[done : done + MAX_RUNS])
            except BlockingIOError:
                if time.monotonic() - heard > self.timeout:
                    raise TimeoutError(f"the other end was silent for {self.timeout:g} s") from None
                continue
            if not count:
                raise ConnectionError("the sender hung up")
            heard = time.monotonic()
            while count and count >= len(runs[done]):
                count -= len(runs[done])
                done += 1
            if count:
                runs[done] = runs[done][count:]


def check_array(sent: str, sent_shape: tuple[int, ...], dtype: np.dtype, shape: tuple[int, ...]) -> None:
    if (sent, sent_shape) != (dtype.name, shape):
        raise ConnectionError(f"Another worker sent {sent}{sent_shape} in place of {dtype}{shape}.")


class Port:
    """Gives each caller that has the token to `serve`, in a thread of its own."""

    def __init__(self, host: str, token: str, serve: Callable[[Connection], None]) -> None:
        self._server, self._serve = bind(host), serve
        self.endpoint = Endpoint(join_address(host, self._server.getsockname()[1]), token)
        self._connections: set[Connection] = set()
        self._closed = threading.Event()
        threading.Thread(target=self._accept, name="podserve-port", daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        with contextlib.suppress(OSError):
            self._server.shutdown(socket.SHUT_RDWR)  # Unlike `close`, this wakes the thread that waits on it.
        self._server.close()
        for connection in list(self._connections):
            connection.interrupt()

    def _accept(self) -> None:
        while not self._closed.is_set():
            try:
                connection = Connection(self._server.accept()[0], GREETING_SECONDS)
                threading.Thread(target=self._attend, args=[connection], name="podserve-port", daemon=True).start()
            except (OSError, RuntimeError):  # Strangers may have taken every file or thread for a while.
                self._closed.wait(0.1)

    def _attend(self, connection: Connection) -> None:
        self._connections.add(connection)
        with contextlib.closing(connection), contextlib.suppress(Exception):  # Whatever it sends, a caller fails alone.
            if not self._closed.is_set() and connection.admit(self.endpoint.token):
                connection.timeout = math.inf
                self._serve(connection)
        self._connections.discard(connection)


class Caller:
    """Connections to one port, kept for any number of threads. When one fails, all do, at once and for good."""

    def __init__(self, port: Endpoint, timeout: float) -> None:
        self.failure = ""
        self._port = port
        self._timeout = timeout
        self._idle: list[Connection] = []
        self._busy: set[Connection] = set()
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def connection(self) -> Iterator[Connection]:
        connection = None
        try:
            with self._lock:
                self._check_open()
                connection = self._idle.pop() if self._idle else None
            # Nothing can interrupt a greeting, so it gets less time.
            connection = connection or Connection.to(self._port, self._timeout / 2)
            with self._lock:
                self._check_open()
                connection.timeout = self._timeout
                self._busy.add(connection)
            yield connection
        except RefusedError:
            raise
        except Exception as error:
            self.close(f"The worker at {self._port.address} failed: {error}")
            raise ConnectionError(self.failure) from None
        finally:
            if connection:
                with self._lock:
                    self._busy.discard(connection)
                    if self.failure:
                        connection.close()
                    else:
                        self._idle.append(connection)

    def is_open(self) -> bool:
        """Closes if the other end has."""
        with self._lock:
            gone = not all(connection.is_quiet() for connection in self._idle)
        if gone:
            self.close(f"The worker at {self._port.address} hung up.")
        return not self.failure

    def close(self, reason: str = "This worker is closing.") -> None:
        with self._lock:
            self.failure = self.failure or reason
            for connection in self._busy:
                connection.interrupt()
            while self._idle:
                self._idle.pop().close()

    def _check_open(self) -> None:
        if self.failure:
            raise ConnectionError(self.failure)
