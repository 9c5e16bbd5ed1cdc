"""The reference's products, suited to a CPU. There XLA widens a whole FP8 array to slice it, so FP8 stays bytes."""

import jax.numpy as jnp
from jaxtyping import Array, Shaped

from podserve.kernels.quantized_matmul import xla
from podserve.kernels.quantized_matmul.base import QuantizedShape

unsupported_reason = xla.unsupported_reason
linear = xla.linear_in_bands
grouped_matmul = xla.grouped_matmul


def repack_values(codes: Shaped[Array, "*experts outputs inputs"], qshape: QuantizedShape) -> Array:
    return xla.repack_values(codes.view(jnp.uint8), qshape)


def repack_scales(scales: Shaped[Array, "*experts outputs groups"], qshape: QuantizedShape) -> Array:
    return xla.repack_scales(scales.view(jnp.uint8) if scales.dtype == jnp.float8_e4m3fn else scales, qshape)
