"""An adapter in host memory: this host's shards of this stage's factors, laid out as a slot holds them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from podserve.common.checkpoint.lora import CONFIG, Adapter
from podserve.config.lora import RANK_MULTIPLE
from podserve.worker.distributed.mesh import Partition, Place, StageMesh
from podserve.worker.distributed.shard_specs import ShardSpec
from podserve.worker.loader.abstract_model import AbstractModel
from podserve.worker.loader.parameters import Parameter
from podserve.worker.lora.adapter_file import AdapterFile
from podserve.worker.lora.stacks import Stack, find_stacks, is_adaptable

RANK_AXIS = -2  # of both factors


class Target(NamedTuple):
    """A tensor of the model that the adapter changes, and where that lies in a stack."""

    name: str
    matrix: int
    part: int
    rank: int


class HostFactors:
    """An adapter's factors for one stack. They have its own rank, which is 0 if it changes none of those matrices."""

    def __init__(self, stack: Stack, targets: list[Target], mesh: StageMesh, dtype: np.dtype) -> None:
        self._stack, self._targets, self._mesh, self._dtype = stack, targets, mesh, dtype
        rank = max((target.rank for target in targets), default=0)
        rank += -rank % RANK_MULTIPLE  # as a slot's is, so that most loads need no padded copy
        a_shape, b_shape = stack.shard_shapes(mesh.layout, rank)
        # Devices that have the same shard share one copy. The zeros take no memory until `read`.
        own = [mesh.partitions(stack.axes, place) for place in mesh.places.values()]
        self._lora_a = {of_inputs: np.zeros(a_shape, dtype) for _, of_inputs in own}
        self._lora_b = {of_outputs: np.zeros(b_shape, dtype) for of_outputs, _ in own}

    @property
    def nbytes(self) -> int:
        return sum(shard.nbytes for shard in (*self._lora_a.values(), *self._lora_b.values()))

    def read(self, file: AdapterFile) -> None:
        stack = self._stack
        widths = stack.shape(self._mesh.layout, rank=0).outputs
        for name, matrix, part, rank in self._targets:
            lora_a, lora_b = file.read_pair(name, self._dtype)
            for partition, shard in self._lora_a.items():
                _copy_shard(shard[matrix, part, :rank], lora_a, [stack.inputs], partition)
            for partition, shard in self._lora_b.items():
                _copy_shard(shard[matrix, :rank, sum(widths[:part]) :], lora_b, stack.parts[part], partition)

    def lora_a(self, place: Place, rank: int) -> np.ndarray:
        """A device's shard, as one slot of this rank."""
        _, of_inputs = self._mesh.partitions(self._stack.axes, place)
        return _as_slot(self._lora_a[of_inputs], rank)

    def lora_b(self, place: Place, rank: int) -> np.ndarray:
        of_outputs, _ = self._mesh.partitions(self._stack.axes, place)
        return _as_slot(self._lora_b[of_outputs], rank)


class HostAdapter:
    """Making one checks the file's header, and tells its size. `read` then fills it."""

    def __init__(
        self,
        adapter: Adapter,
        model: AbstractModel,
        parameters: Sequence[Parameter],
        max_rank: int,
        mesh: StageMesh,
        dtype: np.dtype,
    ) -> None:
        self._file = AdapterFile(adapter)
        adaptable = {name for parameter in filter(is_adaptable, model.parameters) for name in parameter.source.names}
        self._file.check_targets(adaptable, model)
        self.factors: list[HostFactors] = []  # for each stack
        for stack in find_stacks(parameters):
            targets = list(self._targets(stack, parameters))
            for target in targets:
                if target.rank > max_rank:
                    problem = f"Its matrices for {target.name} have rank {target.rank}, and a slot has {max_rank}"
                    raise adapter.error(f"{problem}. Raise --max-lora-rank, or correct r in its {CONFIG}.")
            self.factors.append(HostFactors(stack, targets, mesh, dtype))

    @property
    def nbytes(self) -> int:
        return sum(factors.nbytes for factors in self.factors)

    def read(self) -> None:
        for factors in self.factors:
            factors.read(self._file)

    def _targets(self, stack: Stack, parameters: Sequence[Parameter]) -> Iterator[Target]:
        for matrix, position in enumerate(stack.members):
            for part, name in enumerate(parameters[position].source.names):
                if name in self._file.pairs:
                    outputs = sum(spec.size for spec in stack.parts[part])
                    yield Target(name, matrix, part, self._file.rank(name, outputs, stack.inputs.size))


def _copy_shard(shard: np.ndarray, whole: np.ndarray, specs: Sequence[ShardSpec], partition: Partition) -> None:
    """Copies a device's columns of each of the dimensions that lie side by side in `whole`."""
    source = target = 0
    for spec in specs:
        span = spec.span(*partition)
        shard[:, target : target + len(span)] = whole[:, source + span.start : source + span.start + len(span)]
        source += spec.size
        target += spec.width(partition.parts)


def _as_slot(shard: np.ndarray, rank: int) -> np.ndarray:
    if shard.shape[RANK_AXIS] == rank:
        return shard[None]
    padded = np.zeros((1, *shard.shape[:RANK_AXIS], rank, shard.shape[-1]), shard.dtype)
    padded[0, ..., : shard.shape[RANK_AXIS], :] = shard
    return padded
