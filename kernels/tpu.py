"""What the Pallas kernels for TPUs share."""

from typing import Any

import jax

from podserve.config.chips import MIB, SUBLANES, TpuGeneration, generation_of

MAX_VMEM_BYTES = 48 * MIB  # XLA uses the rest of a large vector memory for the operations around a kernel.
BYTE_SUBLANES = 4 * SUBLANES  # the rows of a tile of 8-bit values

Ref = Any


def traced_device_kind() -> str:
    """That of the mesh for which a program is being traced."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    return device.device_kind if device else ""


def traced_generation() -> TpuGeneration:
    return generation_of(traced_device_kind())


def power_of_2_at_most(number: int) -> int:
    return 1 << (number.bit_length() - 1)


def vmem_limit(generation: TpuGeneration) -> int:
    """The bytes of vector memory that a kernel may ask for. The compiler needs a little for itself."""
    return min(MAX_VMEM_BYTES, generation.vmem_bytes * 7 // 8)
