"""A norm of queries and keys that spans all of a token's heads, and so all TP ranks."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from podserve.worker.distributed import collectives
from podserve.worker.layers.attention import Heads
from podserve.worker.layers.weights import stored_as, weight

# For a `QKNormAcrossHeads` that an attention module holds as `qk_norm`.
QK_NORM_TENSORS = {"qk_norm.q_weight": stored_as("q_norm.weight"), "qk_norm.k_weight": stored_as("k_norm.weight")}

ByHead = Float[Array, "tokens heads head_dim"]


class QKNormAcrossHeads(nnx.Module):
    """Two RMS norms in one module, so that they share one all-reduce, of two numbers a token."""

    def __init__(self, heads: Heads, eps: float) -> None:
        self.heads, self.eps = heads, eps
        self.q_weight = weight(("heads",), heads.queries)
        self.k_weight = weight(("heads",), heads.keys)

    def __call__(self, q: ByHead, k: ByHead) -> tuple[ByHead, ByHead]:
        queries, keys = self.heads.queries, self.heads.keys
        q_share = _sum_of_squares(q) / queries.size
        # A KV head that several ranks hold must count once. Heads that are padding add nothing.
        k_share = _sum_of_squares(k) / (keys.size * keys.replicas(collectives.tp_size()))
        q_factor, k_factor = jax.lax.rsqrt(collectives.all_reduce(jnp.stack([q_share, k_share])) + self.eps)
        return _scale(q, q_factor, self.q_weight[...]), _scale(k, k_factor, self.k_weight[...])


def _sum_of_squares(x: ByHead) -> Float[Array, "tokens 1 1"]:
    return jnp.square(x.astype(jnp.float32)).sum(axis=(1, 2), keepdims=True)


def _scale(x: ByHead, factor: Float[Array, "tokens 1 1"], gain: Float[Array, " channels"]) -> ByHead:
    return (x * factor * gain.reshape(x.shape[1:])).astype(x.dtype)
