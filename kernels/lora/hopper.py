"""LoRA on NVIDIA Hopper, in two launches for a matrix. They read only the slots that the step's tokens use."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from podserve.kernels.device import Device
from podserve.kernels.hopper import unsupported_device_reason
from podserve.kernels.lora.base import LoraMatrix, LoraShape
from podserve.kernels.lora.hopper_expand import lora_expand
from podserve.kernels.lora.hopper_fused import can_fuse, multiply_and_shrink
from podserve.kernels.lora.hopper_metadata import build_metadata as build_metadata
from podserve.kernels.lora.hopper_shrink import shrink

SIZE_MULTIPLE = 16
MOST_RANK = 256


def unsupported_reason(device: Device, shape: LoraShape, dtype: jnp.dtype) -> str | None:
    if reason := unsupported_device_reason(device):
        return reason
    if dtype != jnp.bfloat16:
        return f"it needs bfloat16, not {dtype}"
    if any(size % SIZE_MULTIPLE for size in (shape.inputs, *shape.outputs)):
        return f"it needs inputs and outputs in multiples of {SIZE_MULTIPLE}"
    if shape.rank > MOST_RANK:
        return f"it needs a rank of at most {MOST_RANK}"
    return None


def add_adapters(
    y: Float[Array, "tokens outputs"],
    x: Float[Array, "tokens inputs"],
    weight: LoraMatrix,
    act_fn: Callable[[Array], Array] | None = None,
    interpret: bool = False,
) -> Array:
    (lora_a, lora_b), index, metadata = weight.factors, weight.index, weight.metadata
    shrunk = shrink(x.astype(lora_a.dtype), lora_a, index, metadata, interpret)
    return lora_expand(y[None], shrunk, lora_b, index, metadata, weight.shape.outputs, act_fn, interpret)


def takes_base(x: Float[Array, "tokens inputs"], weight: LoraMatrix) -> bool:
    is_plain = isinstance(weight.base, jax.Array) and weight.base.dtype == x.dtype == jnp.bfloat16
    return is_plain and can_fuse(len(x), weight.shape, weight.metadata)


def linear(
    x: Float[Array, "tokens inputs"],
    weight: LoraMatrix,
    act_fn: Callable[[Array], Array] | None = None,
    interpret: bool = False,
) -> Array:
    factors, index, metadata, shape = weight.factors, weight.index, weight.metadata, weight.shape
    is_gated = act_fn is not None
    y, shrunk = multiply_and_shrink(x, weight.base, factors.lora_a, index, metadata, shape, is_gated, interpret)
    return lora_expand(y, shrunk, factors.lora_b, index, metadata, shape.outputs, act_fn, interpret)
