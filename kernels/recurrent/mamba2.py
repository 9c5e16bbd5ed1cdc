"""Mamba-2's recurrence: `S = exp(dt a) S + dt x b^T`, and `y = S c`. Consecutive heads share a group's `b` and `c`."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from podserve.kernels.recurrent.base import Plan, advance, decays


def _token(a: Array, state: Array, x: Array, dt: Array, b: Array, c: Array) -> tuple[Array, Array]:
    b, c = (jnp.repeat(shared, len(x) // len(shared), axis=0)[:, None] for shared in (b, c))
    state = jnp.exp(dt * a)[:, None, None] * state + (dt[:, None] * x)[..., None] * b
    return (state * c).sum(axis=-1), state


def _chunk(a: Array, state: Array, x: Array, dt: Array, b: Array, c: Array) -> tuple[Array, Array]:
    def per_head(shared: Array) -> Array:
        return jnp.repeat(shared, len(state) // len(shared), axis=0)

    added, b, c = (each.swapaxes(0, 1) for each in (dt[..., None] * x, b, c))
    of_state, of_token = decays((dt * a).T)
    y = (per_head(c @ b.mT) * of_token) @ added + of_state[..., None] * (per_head(c) @ state.mT)
    state = of_state[:, -1, None, None] * state + (of_token[:, -1, :, None] * added).mT @ per_head(b)
    return y.swapaxes(0, 1), state


@jax.jit
def mamba2(
    x: Float[Array, "tokens heads head_dim"],
    dt: Float[Array, "tokens heads"],
    a: Float[Array, " heads"],
    b: Float[Array, "tokens groups state"],
    c: Float[Array, "tokens groups state"],
    cache: Float[Array, "blocks heads head_dim state"],
    plan: Plan,
) -> tuple[Float[Array, "tokens heads head_dim"], Array]:
    """`dt` is positive and `a` negative. Returns the output, in float32 and without the skip, and the cache."""
    return advance(functools.partial(_token, a), functools.partial(_chunk, a), (x, dt, b, c), cache, plan)
