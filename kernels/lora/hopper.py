"""LoRA on NVIDIA Hopper, in two launches for a matrix. They read only the slots that the step's tokens use."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from podserve.kernels.device import Device
from podserve.kernels.hopper import unsupported_device_reason
from podserve.kernels.lora.base import Factors, LoraMatrix, LoraShape
from podserve.kernels.lora.hopper_expand import expand
from podserve.kernels.lora.hopper_metadata import Metadata
from podserve.kernels.lora.hopper_metadata import build_metadata as build_metadata
from podserve.kernels.lora.hopper_shrink import shrink

SIZE_MULTIPLE = 16
MOST_RANK = 256
AFTER = True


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
    return _add_adapters(y, x, weight.factors, weight.index, weight.metadata, weight.shape, act_fn, interpret)


@functools.partial(jax.jit, static_argnames=("shape", "act_fn", "interpret"))
def _add_adapters(
    y: Array,
    x: Array,
    factors: Factors,
    index: Array,
    metadata: Metadata,
    shape: LoraShape,
    act_fn: Callable[[Array], Array] | None,
    interpret: bool,
) -> Array:
    lora_a = factors.lora_a.reshape(*factors.lora_a.shape[:2], -1, shape.inputs)
    shrunk = shrink(x.astype(lora_a.dtype), lora_a, index, metadata, interpret, y if AFTER else None)
    return expand(y, shrunk, factors.lora_b, index, metadata, shape, act_fn, interpret)
