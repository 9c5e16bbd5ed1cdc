"""How a matrix's quantization groups fall on the devices that share its inputs."""

import math
from dataclasses import dataclass

import numpy as np

from podserve.worker.distributed.shard_specs import ShardSpec


@dataclass(frozen=True)
class ScaleGroups:
    """Groups belong to the whole matrix, so every layout computes with the same numbers.

    Where groups straddle TP ranks, each rank's inputs fall into smaller local groups, each with a copy of its scale.
    """

    inputs: ShardSpec
    tp_size: int
    group_size: int | None  # None is one group for all inputs.

    @property
    def count(self) -> int:
        return math.ceil(self.inputs.size / (self.group_size or self.inputs.size))

    @property
    def local_size(self) -> int:
        width = self.inputs.width(self.tp_size)
        if self.count == 1:
            return width
        return math.gcd(self.group_size or 0, width, *self.starts())

    def of_local_groups(self) -> list[list[int]]:
        """For each TP rank, the group that each of its local groups is a part of. Padding counts with the last."""
        offsets = range(0, self.inputs.width(self.tp_size), self.local_size)
        size = self.group_size or self.inputs.size
        return [[min((start + offset) // size, self.count - 1) for offset in offsets] for start in self.starts()]

    def spans(self) -> list[range]:
        """The inputs of each TP rank."""
        return [self.inputs.span(tp_rank, self.tp_size) for tp_rank in range(self.tp_size)]

    def starts(self) -> list[int]:
        return [span.start if span else 0 for span in self.spans()]

    def gathered_positions(self) -> np.ndarray:
        """Where each input is once the ranks' shards, with their padding, are laid end to end."""
        width, positions = self.inputs.width(self.tp_size), np.zeros(self.inputs.size, int)
        for tp_rank, span in enumerate(self.spans()):
            positions[span.start : span.stop] = tp_rank * width + np.arange(len(span))
        return positions
