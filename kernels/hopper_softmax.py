"""The online softmax of the attention kernels for NVIDIA Hopper, in base 2."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from podserve.kernels.hopper import WGMMA, WGMMA_ROWS, per_row

MASKED = -(2.0**100)  # Its products are exact, so a fused multiply and add finds no difference between two.
LOG2_E = math.log2(math.e)
ROWS = WGMMA.reduce(1)  # the layout of one number for each row


class Softmax(NamedTuple):
    """The running softmax of each row over the keys so far."""

    max_score: Float[Array, " rows"]
    total_weight: Float[Array, " rows"]

    def update(self, scores: Array, factor: float) -> tuple["Softmax", Array, Array]:
        """Takes in `scores * factor`. Also returns their weights, and by what the sum of earlier values must decay."""
        new_max = jnp.maximum(self.max_score, scores.max(axis=1) * factor)
        decay = jnp.exp2(self.max_score - new_max)
        weights = jnp.exp2(scores * factor - per_row(new_max, scores))
        return Softmax(new_max, self.total_weight * decay + weights.sum(axis=1)), weights, decay


def empty_softmax() -> Softmax:
    return Softmax(*(plgpu.layout_cast(jnp.full(WGMMA_ROWS, first, jnp.float32), ROWS) for first in (MASKED, 0)))


def empty_sum(width: int) -> Float[Array, "rows width"]:
    return plgpu.layout_cast(jnp.zeros((WGMMA_ROWS, width), jnp.float32), WGMMA)
