"""How a stage's adaptable matrices share a few arrays. Each array that a program takes costs its dispatch time."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import jax
from jax.typing import DTypeLike

from podserve.config.parallel import Layout
from podserve.kernels.lora.base import Factors, LoraShape
from podserve.worker.distributed.mesh import Axes, StageMesh, partitions
from podserve.worker.distributed.shard_specs import ShardSpec
from podserve.worker.layers.weights import Role
from podserve.worker.loader.parameters import Parameter

ADAPTABLE = (Role.PROJECTION, Role.GATE)


@dataclass(frozen=True)
class Stack:
    """Matrices of one shape, such as every layer's `qkv_proj`.

    Their factors are sharded as they are, A by inputs and B by outputs, so adapters add no collective.
    """

    axes: Axes  # of the outputs, and of the inputs
    inputs: ShardSpec
    parts: tuple[tuple[ShardSpec, ...], ...]  # the outputs of each tensor. One tensor may hold several projections.
    members: tuple[int, ...]  # their positions among the stage's parameters

    def shape(self, layout: Layout, rank: int) -> LoraShape:
        of_outputs, of_inputs = partitions(layout, self.axes)
        outputs = tuple(sum(spec.width(of_outputs.parts) for spec in part) for part in self.parts)
        return LoraShape(self.inputs.width(of_inputs.parts), outputs, rank)

    def shard_shapes(self, layout: Layout, rank: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Those of one adapter's A and B."""
        shape, matrices = self.shape(layout, rank), len(self.members)
        return (matrices, len(self.parts), rank, shape.inputs), (matrices, rank, sum(shape.outputs))

    def shard_size(self, layout: Layout, rank: int) -> int:
        return sum(map(math.prod, self.shard_shapes(layout, rank)))

    def types(self, slots: int, rank: int, mesh: StageMesh, dtype: DTypeLike) -> Factors:
        def type_(shape: tuple[int, ...], last_axis: str | None) -> jax.ShapeDtypeStruct:
            return mesh.type((slots, *shape), dtype, (*[None] * len(shape), last_axis))

        (a_shape, b_shape), (output_axis, input_axis) = self.shard_shapes(mesh.layout, rank), self.axes
        return Factors(type_(a_shape, input_axis), type_(b_shape, output_axis))


def is_adaptable(parameter: Parameter) -> bool:
    return parameter.spec.role in ADAPTABLE


def find_stacks(parameters: Sequence[Parameter]) -> list[Stack]:
    members: dict[tuple[Axes, ShardSpec, tuple[tuple[ShardSpec, ...], ...]], list[int]] = {}
    for position, parameter in enumerate(parameters):
        spec = parameter.spec
        if is_adaptable(parameter) and spec.inputs:
            is_one_tensor = len(parameter.source.names) == 1
            parts = (spec.outputs,) if is_one_tensor else tuple((outputs,) for outputs in spec.outputs)
            members.setdefault((spec.axes, spec.inputs, parts), []).append(position)
    return [Stack(*key, tuple(positions)) for key, positions in members.items()]
