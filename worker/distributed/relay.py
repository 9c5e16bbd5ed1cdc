"""Activations from stage to stage. Each device's share goes to the device at the same place in the next mesh."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol, cast

import jax
import numpy as np
from jaxtyping import Array

from podserve.protos.channels import Endpoint
from podserve.protos.mailboxes import Inbox, Outbox
from podserve.protos.worker_pb2 import Offer
from podserve.worker.distributed.mesh import Grid, Place, piece_shape


class Relay(Protocol):
    def take(self, step: int, type_: jax.ShapeDtypeStruct) -> Array:
        """Wait for the previous stage."""

    def give(self, step: int, activations: Array) -> None:
        """Wait for the device, and send to the next stage."""


class Rehearsal:
    """For warming up a stage by itself."""

    def __init__(self, grid: Grid) -> None:
        self._grid = grid

    def take(self, step: int, type_: jax.ShapeDtypeStruct) -> Array:
        return self._grid.put(type_, lambda place: np.zeros(piece_shape(type_), type_.dtype))

    def give(self, step: int, activations: Array) -> None:
        activations.block_until_ready()


class SocketRelay:
    def __init__(self, grid: Grid, inbox: Inbox | None, next_stage: Sequence[Offer], token: str) -> None:
        self._grid, self._inbox = grid, inbox
        # One connection and one thread for each device, since a single stream cannot fill a host's link.
        inboxes = {Place(*divmod(number, grid.shards)): host.inbox for host in next_stage for number in host.places}
        self._outboxes = {place: Outbox(Endpoint(inboxes[place], token)) for place in grid.places.values() if inboxes}
        self._senders = ThreadPoolExecutor(len(grid.places), "podserve-send")

    def take(self, step: int, type_: jax.ShapeDtypeStruct) -> Array:
        inbox = cast(Inbox, self._inbox)  # Only the first stage has none.
        with jax.profiler.TraceAnnotation("wait for activations"):
            return self._grid.put(type_, lambda place: inbox.take((step, *place), piece_shape(type_), type_.dtype))

    def give(self, step: int, activations: Array) -> None:
        def send(piece: jax.Shard) -> None:
            place = self._grid.places[piece.device]
            self._outboxes[place].send((step, *place), np.asarray(piece.data))

        first, *others = activations.addressable_shards
        sent = self._senders.map(send, others)
        send(first)
        list(sent)

    def close(self) -> None:
        for outbox in self._outboxes.values():
            outbox.close()
        self._senders.shutdown()
