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
from podserve.worker.distributed.collectives import TP_AXIS
from podserve.worker.distributed.mesh import Partition, StageMesh
from podserve.worker.loader.parameters import Parameter
from podserve.worker.loader.slices import ReadRows, plan_reads, read_jobs, whole_matrix_jobs

READER_THREADS = 16
READ_AHEAD = 4  # in largest tensors
RANGE_BYTES = range(2**18, 2**24)  # A smaller request is mostly latency, and a larger one is no faster.

Partitions = tuple[Partition, ...]


class ReadRequest(NamedTuple):
    parameter: Parameter  # with the shape and the dtype of the array to make
    read_rows: ReadRows
    by_matrix: bool = False  # `read_rows` must read a whole matrix for any of its rows.


class PendingRead(NamedTuple):
    parameter: Parameter
    buffers: dict[Partitions, np.ndarray]  # one for all of the host's devices that have the same shard
    jobs: list[Future[None]]  # They fill the buffers.
    resharded: bool

    @property
    def bytes(self) -> int:
        return sum(buffer.nbytes for buffer in self.buffers.values())


def is_resharded(parameter: Parameter, mesh: StageMesh, by_matrix: bool = False) -> bool:
    """A slice of columns would take a request for each row. So hosts read rows, and their devices swap parts.

    Matrices that can only be read whole are shared out likewise, if they are a stack of experts.
    """
    if not (parameter.spec.inputs and mesh.tp_spans_hosts):
        return False
    *stack, outputs, inputs = mesh.partitions(parameter.spec.axes)
    if by_matrix:
        return bool(stack) and outputs.parts * inputs.parts > 1
    return (outputs if parameter.source.transposed else inputs).parts > 1


class ShardReader:
    def __init__(self, mesh: StageMesh, threads: Executor, largest_tensor: int) -> None:
        self._mesh, self._threads, self._largest_tensor = mesh, threads, largest_tensor
        self._reshard_programs: dict[tuple[jax.ShapeDtypeStruct, jax.ShapeDtypeStruct], Callable[[Array], Array]] = {}

    def read(self, requests: Iterable[ReadRequest]) -> Iterator[Array]:
        """All the threads together hold about one tensor, beside the buffers that are read ahead."""
        pending = deque[PendingRead]()
        for request in requests:
            while sum(read.bytes for read in pending) >= READ_AHEAD * self._largest_tensor:
                yield self._finish(pending.popleft())
            pending.append(self._begin(request))
        while pending:
            yield self._finish(pending.popleft())

    def _begin(self, request: ReadRequest) -> PendingRead:
        parameter = request.parameter
        range_bytes = min(max(self._largest_tensor // READER_THREADS, RANGE_BYTES.start), RANGE_BYTES.stop)
        resharded = is_resharded(parameter, self._mesh, request.by_matrix)
        buffers, shards = self._allocate(parameter, resharded)
        reads, jobs = plan_reads(parameter, shards), []
        if request.by_matrix:
            jobs = whole_matrix_jobs(request.read_rows, reads, parameter)
        else:
            for rows, targets in reads.items():
                jobs += read_jobs(request.read_rows, rows, targets, range_bytes // parameter.dtype.itemsize)
        return PendingRead(parameter, buffers, [self._threads.submit(job) for job in jobs], resharded)

    def _allocate(
        self, parameter: Parameter, resharded: bool
    ) -> tuple[dict[Partitions, np.ndarray], list[tuple[Partitions, np.ndarray]]]:
        """A buffer for each of this host's devices, and the shards of the parameter that go in them."""
        mesh, axes = self._mesh, parameter.spec.axes
        places = {mesh.partitions(axes, place): place for place in mesh.places.values()}
        if not resharded:
            buffers = {partitions: _zeros(parameter.shard_shape(partitions), parameter.dtype) for partitions in places}
            return buffers, list(buffers.items())
        buffers, shards = {}, list[tuple[Partitions, np.ndarray]]()
        for partitions, place in places.items():
            # The device reads its part of the first axis, on behalf of every TP rank.
            own_rows = Partition(place.tp_rank, mesh.tp_size)
            of_each_rank = (mesh.partitions(axes, place._replace(tp_rank=rank)) for rank in range(mesh.tp_size))
            wanted = [(own_rows, *theirs[1:]) for theirs in of_each_rank]
            buffers[partitions] = _zeros((mesh.tp_size, *parameter.shard_shape(wanted[0])), parameter.dtype)
            shards += zip(wanted, buffers[partitions], strict=True)
        return buffers, shards

    def _finish(self, read: PendingRead) -> Array:
        for job in read.jobs:
            job.result()
        mesh, parameter = self._mesh, read.parameter
        wanted = as_read = parameter.array_type(mesh)
        if read.resharded:
            as_read = mesh.type(next(iter(read.buffers.values())).shape, parameter.dtype, ("share",))
        array = mesh.put(as_read, lambda place: read.buffers[mesh.partitions(parameter.spec.axes, place)])
        return self._reshard(array, as_read, wanted) if read.resharded else array.block_until_ready()

    def _reshard(self, array: Array, as_read: jax.ShapeDtypeStruct, wanted: jax.ShapeDtypeStruct) -> Array:
        """Each device has read some rows for every TP rank, and ends with all the rows of its own."""

        def exchange(parts: Array) -> Array:
            return jax.lax.collapse(jax.lax.all_to_all(parts, TP_AXIS, 0, 0), 0, 2)[: wanted.shape[0]]

        if (as_read, wanted) not in self._reshard_programs:
            self._reshard_programs[as_read, wanted] = self._mesh.program(exchange, (as_read,), wanted)
        array = self._reshard_programs[as_read, wanted](array).block_until_ready()
        trim_host_memory()  # A CPU's allocator would keep the exchange's buffers.
        return array


def _zeros(shape: tuple[int, ...], dtype: jnp.dtype) -> np.ndarray:
    """Zeros in their own pages, which go back to the system at once, and a CPU device takes them without a copy."""
    return np.frombuffer(mmap.mmap(-1, math.prod(shape) * dtype.itemsize, mmap.MAP_PRIVATE), dtype).reshape(shape)
