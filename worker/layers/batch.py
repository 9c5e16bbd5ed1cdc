"""What the layers of one step share."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from podserve.config.cuts import Split
from podserve.config.rope import Rope
from podserve.kernels.attention.base import Scoring

Cache = Any  # of one layer: an array, a tuple of them, or None


@dataclass
class Batch:
    positions: Int[Array, " tokens"]
    real: Bool[Array, " tokens"]  # The others are padding.
    kernels: dict[str, Any]  # by pool
    plans: dict[str, Any]
    split: Split
    grouped_matmul: Callable[[Array, Array, Array], Array]
    # By pool, if the step may have images whose tokens see each other both ways.
    both_ways: dict[str, Callable[[Array, Array, Cache, Scoring], Array]] = field(default_factory=dict)
    expert_rows: list[Array] = field(default_factory=list)  # Each layer of experts adds how many each had.
    _angles: dict[Rope, tuple[Array, Array]] = field(default_factory=dict)

    def rotate(self, x: Float[Array, "tokens heads head_dim"], rope: Rope) -> Array:
        """Interleaved pairs come out in halves too, which changes no product of a query and a key."""
        if rope not in self._angles:
            angles = self.positions[:, None, None] * jnp.array(rope.frequencies, jnp.float32)
            # Without the barrier, XLA computes the sines again in every layer, for every head.
            self._angles[rope] = jax.lax.optimization_barrier(
                (rope.amplitude * jnp.cos(angles), rope.amplitude * jnp.sin(angles))
            )
        (cos, sin), width = self._angles[rope], 2 * len(rope.frequencies)
        pairs = x[..., :width]
        first, second = (pairs[..., ::2], pairs[..., 1::2]) if rope.interleaved else jnp.split(pairs, 2, axis=-1)
        unrotated = [x[..., width:]] if width < x.shape[-1] else []
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, *unrotated], -1).astype(x.dtype)
