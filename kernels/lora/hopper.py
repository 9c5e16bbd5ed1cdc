"""LoRA on NVIDIA Hopper, in two launches for a matrix. They read only the slots that the step's tokens use."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from podserve.kernels.device import Device
from podserve.kernels.hopper import unsupported_device_reason
from podserve.kernels.lora.base import LoraMatrix, LoraShape
from podserve.kernels.lora.hopper_expand import expand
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
    return _add_adapters(y, x, dataclasses.replace(weight, base=None), act_fn, interpret)


def takes_base(x: Float[Array, "tokens inputs"], weight: LoraMatrix) -> bool:
    is_plain = isinstance(weight.base, jax.Array) and weight.base.dtype == x.dtype == jnp.bfloat16
    return is_plain and can_fuse(len(x), weight.shape, weight.metadata)


@functools.partial(jax.jit, static_argnames=("act_fn", "interpret"))
def linear(
    x: Float[Array, "tokens inputs"],
    weight: LoraMatrix,
    act_fn: Callable[[Array], Array] | None = None,
    interpret: bool = False,
) -> Array:
    common = weight.factors.lora_b, weight.index, weight.metadata, weight.shape
    y, shrunk = multiply_and_shrink(x, weight.base, _all_parts(weight), *common, act_fn is not None, interpret)
    return expand(y, shrunk, *common, act_fn, interpret)


@functools.partial(jax.jit, static_argnames=("act_fn", "interpret"))
def _add_adapters(
    y: Array, x: Array, weight: LoraMatrix, act_fn: Callable[[Array], Array] | None, interpret: bool
) -> Array:
    lora_b, index, metadata = weight.factors.lora_b, weight.index, weight.metadata
    shrunk = shrink(x.astype(lora_b.dtype), _all_parts(weight), index, metadata, interpret)
    return expand(y[None], shrunk, lora_b, index, metadata, weight.shape, act_fn, interpret)


def _all_parts(weight: LoraMatrix) -> Float[Array, "slots matrices ranks inputs"]:
    slots, matrices, _, _, inputs = weight.factors.lora_a.shape
    return weight.factors.lora_a.reshape(slots, matrices, -1, inputs)
