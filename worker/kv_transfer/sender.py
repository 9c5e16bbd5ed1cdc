"""The KV sender: a prefill worker's port, from which the workers of decode engines read blocks under a lease."""

import math
import threading
from concurrent.futures import Executor

import numpy as np
from jaxtyping import Array

from podserve.protos.bulk import Connection, Port
from podserve.protos.bulk_pb2 import ArrayHeader, Read
from podserve.protos.channels import new_token
from podserve.protos.worker_pb2 import Leases, SenderInfo
from podserve.worker.kv_transfer.blocks import Blocks, Mover

READS_AT_ONCE = 8
TIMEOUT_SECONDS = 5  # Less than a KV receiver's, so that those who wait behind a frozen one do not time out.


class KVSender:
    def __init__(self, blocks: Blocks, dispatcher: Executor, address: str) -> None:
        self._blocks, self._dispatcher = blocks, dispatcher
        self.leases = Leases()  # Only the dispatcher's thread uses them.
        self._read_slots = threading.Semaphore(READS_AT_ONCE)
        self._port = Port(address, new_token(), self._serve)
        self.info = SenderInfo(
            address=self._port.endpoint.address,
            token=self._port.endpoint.token,
            layers=[blocks.layers.start, blocks.layers.stop],
            tp_size=blocks.mesh.tp_size,
            places=list(blocks.devices),
        )

    def close(self) -> None:
        self._port.close()

    def _serve(self, connection: Connection) -> None:
        while True:
            connection.timeout = math.inf
            read = connection.receive(Read)
            connection.timeout = TIMEOUT_SECONDS
            with self._read_slots:
                self._reply(connection, read)

    def _reply(self, connection: Connection, read: Read) -> None:
        try:
            self._check(read)
            layers = self._dispatcher.submit(self._gather, read).result()
        except ValueError as error:
            connection.send(ArrayHeader(refusal=str(error)))
            return
        while layers:
            parts = layers.pop(0)
            for share in read.shares:
                part = np.ascontiguousarray(parts[share.place][share.part])
                connection.send_array(part[: len(read.blocks), share.first : share.first + share.count])

    def _mover(self, read: Read) -> Mover:
        for mover in self._blocks.movers:
            if mover.group.kind == read.pool and set(read.layers) <= set(mover.layers):
                return mover
        raise ValueError("The KV sender has no such layer in that pool.")

    def _check(self, read: Read) -> None:
        mover = self._mover(read)
        if not (0 < len(read.blocks) <= mover.chunk and 0 < len(read.layers) <= mover.batch and read.shares):
            raise ValueError(f"A read takes some heads of 1 to {mover.chunk} blocks in 1 to {mover.batch} layers.")
        mover.check(read.blocks)
        for share in read.shares:
            if share.place not in self._blocks.devices or not 0 <= share.part < len(mover.group.parts):
                raise ValueError("The KV sender has no such device, or its cache no such part.")
            if not 0 <= share.first < share.first + share.count <= mover.shape(share.part)[1]:
                raise ValueError("The KV sender has no such heads.")

    def _gather(self, read: Read) -> list[dict[int, list[Array]]]:
        """A step that reuses the blocks comes either after these reads, or before this check."""
        if read.lease < self.leases.next and read.lease not in self.leases.live:
            raise ValueError("The lease has ended.")
        mover, places = self._mover(read), {share.place for share in read.shares}
        blocks = mover.padded(read.blocks)
        return [{place: self._blocks.read(mover, layer, place, blocks) for place in places} for layer in read.layers]
