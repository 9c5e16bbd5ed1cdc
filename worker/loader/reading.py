"""Brings arrays from a checkpoint to their devices, several ahead. A host reads only its own slices."""

import math
import mmap
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from podserve.common.allocator import trim_host_memory
from podserve.worker.distributed import collectives
from podserve.worker.distributed.mesh import Partition, StageMesh
from podserve.worker.loader.copies import ReadRows, jobs, plan_copies
from podserve.worker.loader.parameters import Parameter

READERS = 16
READ_AHEAD = 4  # in largest tensors
RANGE_BYTES = range(2**18, 2**24)  # A smaller request is mostly latency, and a larger one is no faster.

Shares = tuple[Partition, ...]
Pieces = dict[Shares, np.ndarray]  # one for all of the host's devices that have the same shares


class Order(NamedTuple):
    parameter: Parameter
    dtype: jnp.dtype
    rows: ReadRows


class Reading(NamedTuple):
    order: Order
    pieces: Pieces
    reads: list[Future[None]]  # They fill the pieces.


def _zeros(shape: tuple[int, ...], dtype: jnp.dtype) -> np.ndarray:
    """In pages of its own. They go back to the system at once, and a CPU device takes them without a copy."""
    return np.frombuffer(mmap.mmap(-1, math.prod(shape) * dtype.itemsize, mmap.MAP_PRIVATE), dtype).reshape(shape)


def is_turned(parameter: Parameter, mesh: StageMesh) -> bool:
    """A slice of columns would take a request for each row. So hosts read rows, and their devices swap parts."""
    if not (parameter.columns and mesh.tp_spans_hosts):
        return False
    return mesh.partitions(parameter.axes)[-2 if parameter.stored.transposed else -1].parts > 1


class Reader:
    def __init__(self, mesh: StageMesh, threads: Executor, largest_tensor: int) -> None:
        self._mesh, self._threads, self._largest = mesh, threads, largest_tensor
        self._exchanges: dict[tuple[jax.ShapeDtypeStruct, jax.ShapeDtypeStruct], Callable[[Array], Array]] = {}

    def read(self, orders: Iterable[Order]) -> Iterator[Array]:
        """All the threads together hold about one tensor, beside the pieces that are read ahead."""
        ahead = deque[Reading]()
        for order in orders:
            while sum(piece.nbytes for it in ahead for piece in it.pieces.values()) >= READ_AHEAD * self._largest:
                yield self._place(*ahead.popleft())
            ahead.append(self._begin(order))
        while ahead:
            yield self._place(*ahead.popleft())

    def _begin(self, order: Order) -> Reading:
        range_bytes = min(max(self._largest // READERS, RANGE_BYTES.start), RANGE_BYTES.stop)
        pieces, parts = self._empty_pieces(order)
        copies, items = plan_copies(order.parameter, parts).items(), range_bytes // order.dtype.itemsize
        reads = [self._threads.submit(job) for it in copies for job in jobs(order.rows, *it, items)]
        return Reading(order, pieces, reads)

    def _empty_pieces(self, order: Order) -> tuple[Pieces, list[tuple[Shares, np.ndarray]]]:
        """One for each of this host's devices, and the parts of the parameter that go in them."""
        mesh, (parameter, dtype, _) = self._mesh, order
        places = {mesh.partitions(parameter.axes, place): place for place in mesh.places.values()}
        if not is_turned(parameter, mesh):
            pieces = {shares: _zeros(parameter.piece(shares), dtype) for shares in places}
            return pieces, list(pieces.items())
        pieces, parts = {}, list[tuple[Shares, np.ndarray]]()
        for shares, place in places.items():  # It takes its share of the first axis, for every shard.
            others = (mesh.partitions(parameter.axes, place._replace(tp_rank=shard)) for shard in range(mesh.tp_size))
            wanted = [(Partition(place.tp_rank, mesh.tp_size), *other[1:]) for other in others]
            pieces[shares] = _zeros((mesh.tp_size, *parameter.piece(wanted[0])), dtype)
            parts += zip(wanted, pieces[shares], strict=True)
        return pieces, parts

    def _place(self, order: Order, pieces: Pieces, reads: list[Future[None]]) -> Array:
        for read in reads:
            read.result()
        mesh, (parameter, dtype, _) = self._mesh, order
        type_, turned = parameter.type(mesh, dtype), is_turned(parameter, mesh)
        as_read = mesh.type(next(iter(pieces.values())).shape, dtype, ("share",)) if turned else type_
        array = mesh.put(as_read, lambda place: pieces[mesh.partitions(parameter.axes, place)])
        return self._exchange(array, as_read, type_) if turned else array.block_until_ready()

    def _exchange(self, array: Array, as_read: jax.ShapeDtypeStruct, type_: jax.ShapeDtypeStruct) -> Array:
        """Each device has read some rows for every shard, and ends with all the rows of its own."""

        def exchange(parts: Array) -> Array:
            return jax.lax.collapse(jax.lax.all_to_all(parts, collectives.TP_AXIS, 0, 0), 0, 2)[: type_.shape[0]]

        if (as_read, type_) not in self._exchanges:
            self._exchanges[as_read, type_] = self._mesh.program(exchange, (as_read,), type_)
        array = self._exchanges[as_read, type_](array).block_until_ready()
        trim_host_memory()  # A CPU's allocator would keep the exchange's buffers.
        return array
