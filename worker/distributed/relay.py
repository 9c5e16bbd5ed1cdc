"""Activations from one PP stage to the next. Each device's shard goes to the device at the same place there."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol, cast

import jax
import numpy as np
from jaxtyping import Array

from podserve.protos.channels import Endpoint
from podserve.protos.mailboxes import Inbox, Outbox
from podserve.protos.worker_pb2 import Offer
from podserve.worker.distributed.mesh import Place, StageMesh, shard_shape


class Relay(Protocol):
    def receive(self, step: int, type_: jax.ShapeDtypeStruct) -> Array:
        """Wait for the previous stage."""

    def send(self, step: int, activations: Array) -> None:
        """Wait for the device, and send to the next stage."""


class WarmUpRelay:
    """A relay for warming up a stage by itself."""

    def __init__(self, mesh: StageMesh) -> None:
        self._mesh = mesh

    def receive(self, step: int, type_: jax.ShapeDtypeStruct) -> Array:
        return self._mesh.put(type_, lambda place: np.zeros(shard_shape(type_), type_.dtype))

    def send(self, step: int, activations: Array) -> None:
        activations.block_until_ready()


class SocketRelay:
    def __init__(self, mesh: StageMesh, inbox: Inbox | None, next_stage: Sequence[Offer], token: str) -> None:
        self._mesh, self._inbox = mesh, inbox
        # One connection and one thread for each device, since a single stream cannot fill a host's link.
        self._outboxes: dict[Place, Outbox] = {}
        for place in mesh.places.values():
            for host in next_stage:
                if mesh.number(place) in host.places:
                    self._outboxes[place] = Outbox(Endpoint(host.inbox, token))
        self._senders = ThreadPoolExecutor(len(mesh.places), "podserve-send")

    def receive(self, step: int, type_: jax.ShapeDtypeStruct) -> Array:
        inbox = cast(Inbox, self._inbox)  # Only the first stage has none.
        with jax.profiler.TraceAnnotation("wait for activations"):
            return self._mesh.put(type_, lambda place: inbox.take((step, *place), shard_shape(type_), type_.dtype))

    def send(self, step: int, activations: Array) -> None:
        def send_shard(shard: jax.Shard) -> None:
            place = self._mesh.places[shard.device]
            self._outboxes[place].send((step, *place), np.asarray(shard.data))

        first, *others = activations.addressable_shards
        sent = self._senders.map(send_shard, others)
        send_shard(first)
        list(sent)

    def close(self) -> None:
        for outbox in self._outboxes.values():
            outbox.close()
        self._senders.shutdown()
