"""Arrays that one worker sends to another under a key, and that wait there until they are taken."""

import math
import threading

import numpy as np

from podserve.protos.bulk import GREETING_SECONDS, Connection, Key, Port, check_array
from podserve.protos.bulk_pb2 import ArrayHeader
from podserve.protos.channels import Endpoint


class Outbox:
    """Sends to an inbox, for one thread at a time."""

    def __init__(self, inbox: Endpoint) -> None:
        self._address = inbox.address
        self._connection = Connection.to(inbox, GREETING_SECONDS)
        self._connection.timeout = math.inf

    def send(self, key: Key, array: np.ndarray) -> None:
        try:
            self._connection.send_array(np.ascontiguousarray(array), key)
        except OSError as error:
            raise ConnectionError(f"Cannot send to the worker at {self._address}: {error}.") from None

    def close(self) -> None:
        self._connection.close()


class Inbox:
    """Keeps what any number of outboxes send until it is taken."""

    def __init__(self, host: str, token: str) -> None:
        self._arrays: dict[Key, np.ndarray] = {}
        self._failure = ""
        self._changed = threading.Condition()
        self._port = Port(host, token, self._serve)
        self.endpoint = self._port.endpoint

    def take(self, key: Key, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """Wait for an array. Once any sender's connection has broken, one that is not here is an error."""
        with self._changed:
            self._changed.wait_for(lambda: key in self._arrays or self._failure)
            array = self._arrays.pop(key, None)
            if array is None:
                raise ConnectionError(f"An array from another worker did not come: {self._failure}.")
        check_array(array.dtype.name, array.shape, dtype, shape)
        return array

    def close(self) -> None:
        self._fail("this worker is closing")
        self._port.close()

    def _fail(self, reason: str) -> None:
        with self._changed:
            self._failure = self._failure or reason
            self._changed.notify_all()

    def _serve(self, connection: Connection) -> None:
        try:
            while True:
                header = connection.receive(ArrayHeader)
                array = np.empty(tuple(header.shape), header.dtype)
                connection.fill(array)
                with self._changed:
                    self._arrays[tuple(header.key)] = array
                    self._changed.notify_all()
        except Exception as error:
            self._fail(str(error))
