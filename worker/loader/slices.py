"""Which rows of which tensors make a device's shard of a parameter. Here a tensor is seen as rows of one length."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from podserve.worker.distributed.mesh import Partition
from podserve.worker.loader.parameters import Parameter


class Rows(NamedTuple):
    tensor: str
    length: int  # of each
    numbers: range


class Target(NamedTuple):
    columns: range  # of the rows
    view: np.ndarray  # of a shard, which they fill


ReadRows = Callable[[str, range, int], np.ndarray]  # by a tensor's name, their numbers and their length


def plan_reads(
    parameter: Parameter, shards: Iterable[tuple[Sequence[Partition], np.ndarray]]
) -> dict[Rows, list[Target]]:
    """Rows that several shards need are read once."""
    reads: dict[Rows, list[Target]] = {}
    stack = parameter.spec.stack
    for partitions, shard in shards:
        matrices: Iterable[tuple[int, np.ndarray]] = [(0, shard)]
        if stack:
            matrices = zip(stack.span(*partitions[0]), shard, strict=False)  # The rest of the shard is padding.
            partitions = partitions[1:]
        for index, matrix in matrices:
            for rows, target in _matrix_reads(parameter, index, partitions, matrix.reshape(len(matrix), -1)):
                reads.setdefault(rows, []).append(target)
    return reads


def _matrix_reads(
    parameter: Parameter, index: int, partitions: Sequence[Partition], matrix: np.ndarray
) -> Iterator[tuple[Rows, Target]]:
    """The reads for one entry of a stack, or for a parameter with none. A vector is a matrix with one input."""
    spec, source = parameter.spec, parameter.source
    num_inputs = spec.inputs.size if spec.inputs else 1
    inputs = spec.inputs.span(*partitions[1]) if spec.inputs else range(1)
    is_fused = len(source.names) == 1  # One tensor holds all the parts.
    matrices_before = 0 if parameter.has_tensor_per_index else index
    start_in_shard = start_in_tensor = 0

    for number, part in enumerate(spec.outputs):
        name = source.names[0 if is_fused else number].replace("#", str(index))
        num_outputs = sum(fused.size for fused in spec.outputs) if is_fused else part.size
        span = part.span(*partitions[0])
        if source.interleaved:
            outputs = range(number, num_outputs, len(spec.outputs))[_slice(span)]
        else:
            outputs = _shifted(span, start_in_tensor)
        view = matrix[start_in_shard : start_in_shard + len(span), : len(inputs)]
        start_in_shard += part.width(partitions[0].parts)
        start_in_tensor += part.size if is_fused else 0

        if not view.size:
            continue
        if source.transposed:
            yield Rows(name, num_outputs, _shifted(inputs, matrices_before * num_inputs)), Target(outputs, view.T)
        elif source.interleaved:  # The parts' rows that lie side by side count as one, so that a read has no gaps.
            rows = Rows(name, len(spec.outputs) * num_inputs, _shifted(span, matrices_before * part.size))
            yield rows, Target(_shifted(inputs, number * num_inputs), view)
        else:
            yield Rows(name, num_inputs, _shifted(outputs, matrices_before * num_outputs)), Target(inputs, view)


def read_jobs(read: ReadRows, rows: Rows, targets: list[Target], items: int) -> list[Callable[[], None]]:
    """Each reads about so many items."""
    step = max(items // rows.length, 1)

    def run(first: int) -> None:
        values = read(rows.tensor, rows.numbers[first : first + step], rows.length)
        for columns, view in targets:
            view[first : first + step] = values[:, _slice(columns)]

    return [functools.partial(run, first) for first in range(0, len(rows.numbers), step)]


def whole_matrix_jobs(
    read: ReadRows, reads: Mapping[Rows, list[Target]], parameter: Parameter
) -> list[Callable[[], None]]:
    """One job for each stored matrix, for tensors in which any row costs as much to read as all."""
    sizes = [part.size for part in parameter.spec.outputs]
    height = sizes[0] if parameter.source.interleaved else sum(sizes)  # If a tensor has several, each has so many rows.
    by_matrix: dict[tuple[str, int, int], list[Rows]] = {}
    for rows in reads:
        by_matrix.setdefault((rows.tensor, rows.length, rows.numbers.start // height), []).append(rows)

    def run(wanted: list[Rows]) -> None:
        first, stop = min(rows.numbers.start for rows in wanted), max(rows.numbers.stop for rows in wanted)
        values = read(wanted[0].tensor, range(first, stop), wanted[0].length)
        for rows in wanted:
            for columns, view in reads[rows]:
                view[:] = values[_slice(_shifted(rows.numbers, -first)), _slice(columns)]

    return [functools.partial(run, wanted) for wanted in by_matrix.values()]


def _slice(span: range) -> slice:
    return slice(span.start, span.stop, span.step)


def _shifted(span: range, offset: int) -> range:
    return range(span.start + offset, span.stop + offset, span.step)
