"""What every LoRA kernel takes.

An adapter adds `x @ A.T @ B` to a matrix's product: it *shrinks* a token to a few numbers, and *expands* those again.
Each projection of a fused matrix is a *part*, with an A of its own, and its own columns of B.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

from podserve.kernels.device import Device


class LoraShape(NamedTuple):
    """That of a matrix's shard on one device."""

    inputs: int
    outputs: tuple[int, ...]  # of each part
    rank: int


class Factors(NamedTuple):
    """Those of all matrices of one shape, in all slots. They are finite, so a product with 0 is 0."""

    lora_a: Any  # [slots, matrices, parts, rank, inputs]
    lora_b: Any  # [slots, matrices, rank, outputs]


class LoraKernel(Protocol):
    def unsupported_reason(self, device: Device, shape: LoraShape, dtype: jnp.dtype) -> str | None: ...

    def build_metadata(self, slot_of_token: Int[Array, " tokens"], num_slots: int) -> Any:
        """What all of a step's matrices share. A token of the base model, or of padding, has the slot -1."""

    def add_adapters(
        self,
        y: Float[Array, "tokens outputs"],
        x: Float[Array, "tokens inputs"],
        weight: "LoraMatrix",
        act_fn: Callable[[Array], Array] | None = None,
    ) -> Array:
        """`y` plus each token's product with its own adapter. With `act_fn`, the halves become `act_fn(gate) * up`."""


@runtime_checkable
class BaseTakingKernel(Protocol):
    """A LoRA kernel that can also do the base matrix's product, where that is faster than two apart."""

    def takes_base(self, x: Float[Array, "tokens inputs"], weight: "LoraMatrix") -> bool: ...

    def linear(
        self, x: Float[Array, "tokens inputs"], weight: "LoraMatrix", act_fn: Callable[[Array], Array] | None = None
    ) -> Array: ...


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LoraMatrix:
    """A matrix with its adapters, within one step."""

    base: Any  # an array, a QuantizedMatrix or a ReorderedMatrix
    factors: Factors
    index: Int[ArrayLike, " 1"]  # among the matrices of `factors`. As an array, it lets layers share a trace.
    shape: LoraShape = field(metadata={"static": True})
    kernel: LoraKernel = field(metadata={"static": True})
    metadata: Any


def used_slots(slot_of_token: Int[Array, "... tokens"], num_slots: int) -> Array:
    """Whether each slot has one of these tokens."""
    return (slot_of_token[..., None] == jnp.arange(num_slots)).any(axis=-2)


def true_first(mask: Array, size: int) -> Array:
    """The indices of the first `size` true entries along the last axis, and then zeros. It needs no sort."""
    place = jnp.cumsum(mask, axis=-1) - 1
    is_at = mask[..., None, :] & (place[..., None, :] == jnp.arange(size)[:, None])
    return jnp.where(is_at, jnp.arange(mask.shape[-1]), 0).sum(axis=-1, dtype=jnp.int32)
