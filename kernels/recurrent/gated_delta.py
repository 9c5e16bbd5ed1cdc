"""The gated delta rule: `S = exp(g) S`, then `S += k (beta (v - S^T k))^T`, and `y = S^T q`.

Consecutive heads share a key head's `q` and `k`.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from podserve.kernels.recurrent.base import Plan, advance, decays


def _token(state: Array, v: Array, q: Array, k: Array, log_decay: Array, beta: Array) -> tuple[Array, Array]:
    q, k = (jnp.repeat(shared, len(v) // len(shared), axis=0)[..., None] for shared in (q, k))
    decay = jnp.exp(log_decay)[:, None]
    # Both products are with the old state, so that one pass over it can give them.
    recalled, y = (decay * (state * probe).sum(axis=1) for probe in (k, q))
    added = beta[:, None] * (v - recalled)
    return y + (q * k).sum(axis=1) * added, decay[..., None] * state + k * added[:, None]


def _invert(lower: Float[Array, "heads tokens tokens"]) -> Array:
    """The inverse of the identity plus what lies below the diagonal, by joining inverted blocks in pairs.

    Every intermediate is a part of the answer. A series of powers would be as short, but its terms grow huge and cancel
    when keys repeat; XLA's own solver takes a turn of a loop for each row on a TPU.
    """
    size = lower.shape[-1]
    row, column = jnp.arange(size)[:, None], jnp.arange(size)

    def corners(level: Array | int) -> Array:
        return jnp.where((row > column) & ((row ^ column) >> level == 1), lower, 0)

    def join(level: Array, inverse: Array) -> Array:
        with jax.default_matmul_precision("highest"):
            return inverse - inverse @ corners(level) @ inverse

    return lax.fori_loop(1, (size - 1).bit_length(), join, jnp.eye(size, dtype=lower.dtype) - corners(0))


def _chunk(state: Array, v: Array, q: Array, k: Array, log_decay: Array, beta: Array) -> tuple[Array, Array]:
    def per_head(shared: Array) -> Array:
        return jnp.repeat(shared, len(state) // len(shared), axis=0)

    v, q, k, beta = (each.swapaxes(0, 1) for each in (v, q, k, beta[..., None]))
    of_state, of_token = decays(log_decay.T)
    probes = jnp.concatenate([k, q], axis=1)
    overlaps, scores = (half * of_token for half in jnp.split(per_head(probes @ k.mT), 2, axis=1))
    recalled, y = (half * of_state[..., None] for half in jnp.split(per_head(probes) @ state, 2, axis=1))
    # What a token adds depends on what the earlier ones added, which makes a triangular system.
    added = _invert(beta * overlaps) @ (beta * (v - recalled))
    state = of_state[:, -1, None, None] * state + (of_token[:, -1, :, None] * per_head(k)).mT @ added
    return (y + scores @ added).swapaxes(0, 1), state


@jax.jit
def gated_delta(
    q: Float[Array, "tokens key_heads key_dim"],
    k: Float[Array, "tokens key_heads key_dim"],
    v: Float[Array, "tokens heads value_dim"],
    log_decay: Float[Array, "tokens heads"],
    beta: Float[Array, "tokens heads"],
    cache: Float[Array, "blocks heads key_dim value_dim"],
    plan: Plan,
) -> tuple[Float[Array, "tokens heads value_dim"], Array]:
    """`q` and `k` come normalised and scaled. Returns the output, in float32, and the cache."""
    return advance(_token, _chunk, (v, q, k, log_decay, beta), cache, plan)
