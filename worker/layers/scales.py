"""An FP8 cache holds keys and values divided by the checkpoint's scales. Queries and outputs make up for that."""

from collections.abc import Iterable

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from podserve.worker.layers.basic import Size, weight


def cache_scale(heads: Size, axis: str) -> nnx.Param:
    """A checkpoint has one for each KV head, one for all, or none."""
    return weight([heads], [], (axis,), precise=True, optional=True)


def scaled(x: Float[Array, "tokens heads size"], scales: Iterable[nnx.Param | None], power: int = 1) -> Array:
    """Times a power of the first of the scales that there is."""
    for parameter in scales:
        if parameter is not None and (scale := parameter.get_value()) is not None:
            scale = jnp.where(scale > 0, scale, 1)  # Heads that are padding have 0.
            return (x * jnp.repeat(scale, x.shape[1] // len(scale))[:, None] ** power).astype(x.dtype)
    return x
