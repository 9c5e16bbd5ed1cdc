"""Latent attention. No head's keys or values are ever made: their projections move to its query and its output."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from podserve.config.mixers import LatentSpec
from podserve.config.model import Norm
from podserve.kernels.attention.base import Scoring
from podserve.kernels.quantized_matmul import xla as quantized_xla
from podserve.kernels.quantized_matmul.base import QuantizedMatrix
from podserve.worker.layers.basic import Linear, RmsNorm, weight
from podserve.worker.layers.batch import Batch
from podserve.worker.layers.scales import cache_scale, scaled

INNER_NORM = Norm(1e-6)  # In transformers, these norms do not follow the config.


class Expansion(nnx.Module):
    """From a latent to each head's keys and values. Its products run head by head, with unquantized activations."""

    def __init__(self, spec: LatentSpec) -> None:
        self.spec, outputs = spec, spec.per_head(spec.plain_dim + spec.value_dim)
        self.weight = weight([outputs], [spec.latent], ("heads", "latent"), indexed=True)

    def absorb(self, q: Float[Array, "tokens heads plain_dim"]) -> Float[Array, "tokens heads latent"]:
        strips = self._strips(q, slice(self.spec.plain_dim))
        return jnp.concatenate([jnp.einsum("thd,hdl->thl", q, strip) for strip in strips], axis=-1)

    def values(self, attended: Float[Array, "tokens heads latent"]) -> Float[Array, "tokens heads value_dim"]:
        strips = self._strips(attended, slice(self.spec.plain_dim, None))
        parts = zip(jnp.split(attended, len(strips), axis=-1), strips, strict=True)
        return jnp.stack([jnp.einsum("thl,hdl->thd", *part) for part in parts]).sum(axis=0)

    def _strips(self, x: Array, outputs: slice) -> list[Float[Array, "heads outputs some_latent"]]:
        if isinstance(matrix := self.weight.get_value(), QuantizedMatrix):
            return quantized_xla.dequantize_groups(matrix, x.shape[1], outputs, x.dtype)
        return [matrix.reshape(x.shape[1], -1, self.spec.latent)[:, outputs]]


class LatentAttention(nnx.Module):
    def __init__(self, embed: int, spec: LatentSpec) -> None:
        self.spec, rank = spec, spec.query_rank
        self.q_down = Linear(embed, [rank], ("latent", "embed")) if rank else None
        self.q_norm = RmsNorm(rank, INNER_NORM, "latent") if rank else None
        queries = spec.per_head(spec.plain_dim + spec.rope_dim)
        self.q_up = Linear(rank, [queries], ("heads", "latent")) if rank else None
        self.q = None if rank else Linear(embed, [queries], ("heads", "embed"))
        self.kv_down = Linear(embed, [spec.latent, spec.rope_dim], ("latent", "embed"))
        self.kv_norm = RmsNorm(spec.latent, INNER_NORM, "latent")
        self.kv_up = Expansion(spec)
        self.key_scale = cache_scale(1, "latent") if spec.fp8_cache else None
        self.output = Linear(spec.per_head(spec.value_dim), [embed], ("embed", "heads"))

    @jax.named_scope("attention")
    def __call__(self, x: Float[Array, "tokens embed"], cache: Array, batch: Batch) -> tuple[Array, Array]:
        spec = self.spec
        (q,) = self.q(x) if self.q else self.q_up(self.q_norm(*self.q_down(x)))  # type: ignore[misc]
        q_plain, q_rope = jnp.split(q.reshape(len(x), -1, spec.plain_dim + spec.rope_dim), [spec.plain_dim], axis=-1)
        latent, k_rope = (part[:, None] for part in self.kv_down(x))

        q = jnp.concatenate([self.kv_up.absorb(q_plain), batch.rotate(q_rope, spec.rope)], axis=-1)
        k = jnp.concatenate([self.kv_norm(latent), batch.rotate(k_rope, spec.rope)], axis=-1)
        q, k = scaled(q, [self.key_scale]), scaled(k, [self.key_scale], -1)
        scoring = Scoring(spec.scale, latent=spec.latent)
        attended, cache = batch.kernels[spec.cache].attend(q, k, None, cache, batch.plans[spec.cache], scoring)
        (y,) = self.output(self.kv_up.values(scaled(attended, [self.key_scale])).reshape(len(x), -1))
        return y, cache
