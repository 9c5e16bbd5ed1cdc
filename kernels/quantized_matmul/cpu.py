"""The reference's products, suited to a CPU. There XLA widens a whole FP8 array to slice it, so FP8 stays bytes."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from podserve.kernels.quantized_matmul import xla
from podserve.kernels.quantized_matmul.base import QuantizedShape

unsupported_reason = xla.unsupported_reason
linear = xla.linear_in_bands
grouped_matmul = xla.grouped_matmul


def repack(
    codes: Array, scales: Float[Array, "*experts outputs groups"], qshape: QuantizedShape
) -> tuple[Array, Array]:
    return xla.repack(codes.view(jnp.uint8), scales, qshape)
