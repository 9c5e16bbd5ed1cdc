"""A token's gates, in operations that both XLA and Mosaic GPU have."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from podserve.kernels.recurrent.base import RecurrentShape


class Gates(NamedTuple):
    log_decay: Array
    strength: Array  # with which the token writes: dt in Mamba-2, and beta in the delta rule


def _softplus(x: Array) -> Array:
    small = jnp.exp(-jnp.abs(x))
    # Mosaic GPU has no log1p, and a plain logarithm would lose the small steps of heads that forget slowly.
    log1p = jnp.where(small < 0.03, small * (1 - small * (1 / 2 - small / 3)), jnp.log(1 + small))
    return jnp.maximum(x, 0) + log1p


@dataclass(frozen=True)
class GateColumns:
    """The gates are a projection's last columns: dt for each head, or b for each and then a for each."""

    shape: RecurrentShape
    dt_limit: tuple[float, float] | None = None  # Mamba-2 has one, and the delta rule none.

    def read(self, from_end: Callable[[int], Array], a_log: Array, dt_bias: Array) -> Gates:
        """`from_end(n)` gives the gates of which the first head's lies `n` columns before the end."""
        dt = _softplus(from_end(self.shape.heads).astype(jnp.float32) + dt_bias)
        if self.dt_limit:
            strength = dt = jnp.minimum(jnp.maximum(dt, self.dt_limit[0]), self.dt_limit[1])
        else:
            strength = jax.nn.sigmoid(from_end(2 * self.shape.heads).astype(jnp.float32))
        return Gates(-jnp.exp(a_log) * dt, strength)
