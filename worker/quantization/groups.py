"""How a matrix's quantization groups fall on the devices that share its inputs."""

import math
from dataclasses import dataclass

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
        return math.gcd(self.group_size or 0, width, *self._starts())

    def of_local_groups(self) -> list[list[int]]:
        """For each TP rank, the group that each of its local groups is a part of. Padding counts with the last."""
        offsets = range(0, self.inputs.width(self.tp_size), self.local_size)
        size = self.group_size or self.inputs.size
        return [[min((start + offset) // size, self.count - 1) for offset in offsets] for start in self._starts()]

    def _starts(self) -> list[int]:
        spans = (self.inputs.span(tp_rank, self.tp_size) for tp_rank in range(self.tp_size))
        return [span.start if span else 0 for span in spans]
