"""How a layer declares a parameter, and how a model says which tensors of a checkpoint fill it."""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from podserve.worker.distributed.mesh import Axes
from podserve.worker.distributed.shard_specs import Even, ShardSpec

Size = int | ShardSpec  # A plain number is divided evenly, if its axis is sharded.


class Role(enum.Enum):
    """How a layer uses a parameter. That decides whether it is quantized, adapted or counted as a matmul."""

    PROJECTION = enum.auto()  # a linear layer's matrix
    GATE = enum.auto()  # the same, but small and sensitive to rounding
    ROUTER = enum.auto()
    EXPERTS = enum.auto()  # a matrix for each expert
    PER_HEAD = enum.auto()  # a matrix of which the layer takes each head's rows
    TABLE = enum.auto()  # the embedding, or the LM head
    OTHER = enum.auto()  # norms, biases and the like


@dataclass(frozen=True)
class WeightSpec:
    """A parameter's dimensions are `stack`, if it has one; then the outputs; then `inputs`, unless it is a vector."""

    axes: Axes  # a logical axis for each dimension
    outputs: tuple[ShardSpec, ...]  # Several are fused: each device has its shard of each, in this order.
    inputs: ShardSpec | None
    stack: ShardSpec | None  # of experts, or of heads that each have a tensor
    role: Role
    top_k: int  # how many of a stack of experts a token uses
    optional: bool  # If the checkpoint lacks it, its value is None.

    @property
    def dimensions(self) -> list[tuple[ShardSpec, ...]]:
        """The parts of each."""
        stack = [(self.stack,)] if self.stack else []
        inputs = [(self.inputs,)] if self.inputs else []
        return [*stack, self.outputs, *inputs]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(sum(part.size for part in parts) for parts in self.dimensions)


def weight(
    axes: Axes,
    outputs: Size | Sequence[Size],
    inputs: Size | None = None,
    *,
    stack: Size | None = None,
    role: Role = Role.OTHER,
    top_k: int = 0,
    dtype: DTypeLike = jnp.bfloat16,
    optional: bool = False,
) -> nnx.Param:
    """A parameter that is still to be loaded. `dtype` is the narrowest that it may have: a float32 model widens it."""
    spec = WeightSpec(
        axes=axes,
        outputs=tuple(map(as_shard_spec, outputs if isinstance(outputs, Sequence) else [outputs])),
        inputs=None if inputs is None else as_shard_spec(inputs),
        stack=None if stack is None else as_shard_spec(stack),
        role=role,
        top_k=top_k,
        optional=optional,
    )
    if min(spec.shape) < 1:
        raise ValueError(f"a weight of shape {spec.shape}")
    return nnx.Param(jax.ShapeDtypeStruct(spec.shape, dtype), spec=spec)


def as_shard_spec(size: Size) -> ShardSpec:
    return Even(size) if isinstance(size, int) else size


class Source(NamedTuple):
    """The tensors that make a parameter: one for each fused part, or one that holds them all.

    `#` in a name stands for the index in a stack, such as an expert's. Without it, one tensor holds the whole stack.
    """

    names: tuple[str, ...]
    transposed: bool = False  # It is stored as inputs by outputs.
    interleaved: bool = False  # The fused parts take turns, an output each.
    stacked: str = ""  # the one tensor that a checkpoint may have in place of those for each index
    # For a table of integers: this makes it from the whole tensor, and refuses one that makes no sense.
    convert: Callable[[np.ndarray], np.ndarray] | None = None

    def moved(self, module: str, stored: str) -> "Source":
        """With another name for a module that holds its tensors."""
        names = tuple(name.replace(module, stored, 1) for name in self.names)
        return self._replace(names=names, stacked=self.stacked.replace(module, stored, 1))


def stored_as(*names: str, transposed: bool = False, interleaved: bool = False, stacked: str = "") -> Source:
    return Source(names, transposed, interleaved, stacked)


# The projections of one input are fused, so that they cost one matmul. These are their usual tensors.
FUSED_TENSORS = {
    "qkv_proj": stored_as("q_proj", "k_proj", "v_proj"),
    "fused_qkv_a_proj": stored_as("q_a_proj", "kv_a_proj_with_mqa"),
    "gate_up_proj": stored_as("gate_proj", "up_proj"),
    "experts.gate_up_proj": stored_as("experts.#.gate_proj", "experts.#.up_proj", stacked="experts.gate_up_proj"),
    "experts.down_proj": stored_as("experts.#.down_proj", stacked="experts.down_proj"),
}
