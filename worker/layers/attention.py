"""Self-attention over the paged cache."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from podserve.config.cuts import Keys
from podserve.config.mixers import AttentionSpec
from podserve.config.model import Norm
from podserve.kernels.attention.base import Scoring
from podserve.worker.layers.basic import Linear, RmsNorm, normalized, weight
from podserve.worker.layers.batch import Batch
from podserve.worker.layers.scales import cache_scale, scaled


class Attention(nnx.Module):
    def __init__(self, embed: int, spec: AttentionSpec, norm: Norm) -> None:
        self.spec, self.epsilon = spec, norm.epsilon
        queries = spec.per_head(spec.head_dim * (1 + spec.gated))
        self.qkv = Linear(embed, [queries, spec.keys, spec.keys], ("heads", "embed"), spec.qkv_bias)
        self.output = Linear(spec.queries, [embed], ("embed", "heads"), spec.output_bias)
        self.q_norm = RmsNorm(spec.head_dim, norm, "head_dim") if spec.qk_norm else None
        self.k_norm = RmsNorm(spec.head_dim, norm, "head_dim") if spec.qk_norm else None
        self.sinks = weight([spec.per_head(1)], [], ("heads",), precise=True) if spec.sinks else None
        self.key_scale = cache_scale(Keys(spec.kv_heads, 1), "heads") if spec.fp8_cache else None
        self.value_scale = cache_scale(Keys(spec.kv_heads, 1), "heads") if spec.fp8_cache else None

    @jax.named_scope("attention")
    def __call__(self, x: Float[Array, "tokens embed"], cache: Array, batch: Batch) -> tuple[Array, Array]:
        spec = self.spec
        q, k, v = (part.reshape(len(x), -1, spec.head_dim) for part in self.qkv(x))
        q, gate = (q[:, ::2], q[:, 1::2]) if spec.gated else (q, None)
        scoring = Scoring(spec.scale or spec.head_dim**-0.5, spec.window, spec.soft_cap, chunked=spec.chunked)
        sinks = None if self.sinks is None else self.sinks[...]
        attend, plan = batch.kernels[spec.cache].attend, batch.plans[spec.cache]
        q, k = self._positioned(q, k, batch)
        of_keys, of_values = [self.key_scale], [self.value_scale, self.key_scale]  # Old checkpoints have one for both.
        q, k, v = scaled(q, of_keys), scaled(k, of_keys, -1), scaled(v, of_values, -1)
        attended, cache = attend(q, k, v, cache, plan, scoring, sinks)
        if batch.both_ways:
            attended = batch.both_ways[spec.cache](q, attended, cache, scoring)
        attended = scaled(attended, of_values)
        attended = attended if gate is None else attended * jax.nn.sigmoid(gate)
        (y,) = self.output(attended.reshape(len(x), -1))
        return y, cache

    def _positioned(self, q: Array, k: Array, batch: Batch) -> tuple[Array, Array]:
        spec = self.spec
        if self.q_norm and self.k_norm:
            q, k = self.q_norm(q), self.k_norm(k)
        if spec.rope:
            q, k = batch.rotate(q, spec.rope), batch.rotate(k, spec.rope)
        if spec.qk_unit_norm:
            q, k = (normalized(part, self.epsilon).astype(part.dtype) for part in (q, k))
        if spec.sharpening:
            step, strength = spec.sharpening
            q = (q * (1 + strength * jnp.log1p((batch.positions[:, None, None] + 1) // step))).astype(q.dtype)
        return q, k
