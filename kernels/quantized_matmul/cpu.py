"""The reference's products, arranged for a CPU. There XLA widens a whole array of FP8 to slice it, so FP8 is bytes."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from podserve.kernels.quantized_matmul import xla as quantized_xla
from podserve.kernels.quantized_matmul.base import Format

obstacle, project, grouped = quantized_xla.obstacle, quantized_xla.in_bands, quantized_xla.grouped


def arrange(codes: Array, scales: Float[Array, "*experts outputs groups"], format: Format) -> tuple[Array, Array]:
    return quantized_xla.arrange(codes.view(jnp.uint8), scales, format)
