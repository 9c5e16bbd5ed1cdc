import contextlib
import socket
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

from podserve.protos.bulk_pb2 import ArrayHeader
from podserve.protos.channels import Endpoint
from podserve.protos.mailboxes import Inbox, Outbox

ONES = np.ones((2, 3), np.float32)


@pytest.fixture
def inbox():
    with contextlib.closing(Inbox("127.0.0.1", "token")) as inbox:
        yield inbox


def test_arrays_from_several_senders_are_taken_whole_in_any_order(inbox):
    rng = np.random.default_rng(0)
    arrays = [
        rng.normal(size=shape).astype(dtype)
        for shape in [(0, 3), (5, 7), (1500, 2001)]
        for dtype in (ml_dtypes.bfloat16, np.float32)
    ]
    arrays.append(arrays[3].T)
    outboxes = [Outbox(inbox.endpoint) for _ in range(2)]
    for number, array in enumerate(arrays):
        outboxes[number % 2].send((number, 1), array)
    for number, array in reversed(list(enumerate(arrays))):
        assert inbox.take((number, 1), array.shape, array.dtype).tobytes() == array.tobytes()


@pytest.mark.parametrize(("shape", "dtype"), [((3, 2), "float32"), ((2, 3), "int32")])
def test_another_shape_or_type_is_refused(inbox, shape, dtype):
    outbox = Outbox(inbox.endpoint)
    outbox.send((0,), ONES)
    with pytest.raises(ConnectionError, match=r"sent float32\(2, 3\) in place of"):
        inbox.take((0,), shape, np.dtype(dtype))


def test_a_stranger_is_refused_and_harms_nobody(inbox):
    with pytest.raises(ConnectionError, match="refused the token"):
        Outbox(Endpoint(inbox.endpoint.address, "wrong"))
    for noise in (b"GET / HTTP/1.1\r\n\r\n", b"\x02\0\0\0\xff\xff", b"\0\0\0\0"):
        with (
            socket.create_connection(inbox.endpoint.address.split(":")) as stranger,
            contextlib.suppress(ConnectionResetError),
        ):
            stranger.sendall(noise)
            assert stranger.recv(1) == b""
    outbox = Outbox(inbox.endpoint)
    outbox.send((0,), ONES)
    assert (inbox.take((0,), ONES.shape, ONES.dtype) == 1).all()


def test_half_an_array_is_never_delivered(inbox):
    outbox, header = Outbox(inbox.endpoint), ArrayHeader(key=[0], dtype="float32", shape=ONES.shape).SerializeToString()
    outbox._connection._socket.sendall(len(header).to_bytes(4, "little") + header + ONES.tobytes()[:-1])
    outbox.close()
    with pytest.raises(ConnectionError, match="the sender hung up"):
        inbox.take((0,), ONES.shape, ONES.dtype)


def test_closing_wakes_a_thread_that_waits(inbox):
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(inbox.take, (0,), ONES.shape, ONES.dtype)
        inbox.close()
        assert isinstance(waiting.exception(), ConnectionError)
