"""Which numbers of which tensors make a device's piece of a parameter. Here a tensor is rows of one length."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from podserve.config.cuts import Even
from podserve.worker.distributed.mesh import Partition
from podserve.worker.loader.parameters import Parameter


class Rows(NamedTuple):
    tensor: str
    length: int  # of each
    numbers: range


ReadRows = Callable[[str, range, int], np.ndarray]  # by a tensor's name, their numbers and their length
Target = tuple[range, np.ndarray]  # columns, and the view of a piece that they fill


def _slice(span: range) -> slice:
    return slice(span.start, span.stop, span.step)


def _matrix(
    parameter: Parameter, expert: int, shares: Sequence[Partition], piece: np.ndarray
) -> Iterator[tuple[Rows, Target]]:
    """For one expert, or for a parameter that has none. A vector is a matrix with one input."""
    stored, parts = parameter.stored, parameter.parts
    cut = parameter.columns[0] if parameter.columns else Even(1)
    inputs, is_stacked = cut.span(*shares[1]) if parameter.columns else range(1), not stored.names[1:]
    starts = [0, *itertools.accumulate(part.width(shares[0].parts) for part in parts)]
    offsets = [0, *itertools.accumulate(part.size for part in parts)]
    before = expert if parameter.is_one_for_all_experts else 0  # matrices in the tensor
    for index, part in enumerate(parts):
        name = stored.names[0 if is_stacked else index].replace("#", str(expert))
        everything = range(offsets[-1] if is_stacked else part.size)
        own = everything[index :: len(parts)] if stored.alternating else everything[offsets[index] * is_stacked :]
        outputs = own[_slice(part.span(*shares[0]))]
        view = piece.reshape(len(piece), -1)[starts[index] :][: len(outputs), : len(inputs)]
        if not view.size:
            continue
        if stored.transposed:
            yield Rows(name, len(everything), range(before * cut.size, 2**62)[_slice(inputs)]), (outputs, view.T)
        elif stored.alternating:  # The parts' rows that lie side by side count as one.
            rows = Rows(name, len(parts) * cut.size, range(before * part.size, 2**62)[_slice(part.span(*shares[0]))])
            yield rows, (range(index * cut.size, 2**62)[_slice(inputs)], view)
        else:
            yield Rows(name, cut.size, range(before * len(everything), 2**62)[_slice(outputs)]), (inputs, view)


def plan_copies(
    parameter: Parameter, pieces: Iterable[tuple[Sequence[Partition], np.ndarray]]
) -> dict[Rows, list[Target]]:
    """Rows that several pieces need are read once."""
    copies: dict[Rows, list[Target]] = {}
    for shares, piece in pieces:
        matrices = (
            zip(Even(parameter.experts).span(*shares[0]), piece, strict=False) if parameter.experts else [(0, piece)]
        )
        for expert, matrix in matrices:
            for rows, target in _matrix(parameter, expert, shares[bool(parameter.experts) :], matrix):
                copies.setdefault(rows, []).append(target)
    return copies


def jobs(read: ReadRows, rows: Rows, targets: list[Target], items: int) -> list[Callable[[], None]]:
    """Each reads about so many items."""
    step = max(items // rows.length, 1)

    def run(first: int) -> None:
        values = read(rows.tensor, rows.numbers[first:][:step], rows.length)
        for columns, view in targets:
            view[first:][:step] = values[:, _slice(columns)]

    return [functools.partial(run, first) for first in range(0, len(rows.numbers), step)]
