"""Layers that keep a state of fixed size: the last inputs of a short convolution, and a matrix for each head."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from podserve.worker.distributed import collectives
from podserve.worker.distributed.shard_specs import Even, ShardSpec
from podserve.worker.layers.attention import Heads, check_divides
from podserve.worker.layers.batch import ForwardBatch
from podserve.worker.layers.caches import StateCacheSpec, cache
from podserve.worker.layers.linear import (
    ColumnParallelLinear,
    MergedColumnParallelLinear,
    RowParallelLinear,
    split_fused,
)
from podserve.worker.layers.norm import RMSNorm
from podserve.worker.layers.weights import Role, weight


class CausalConv1d(nnx.Module):
    """A convolution of each channel over the last few tokens, and then SiLU."""

    def __init__(self, parts: list[ShardSpec], kernel_size: int, bias: bool) -> None:
        self.weight = weight(("heads", None), parts, kernel_size)
        self.bias = weight(("heads",), parts) if bias else None

    def __call__(
        self, parts: list[Array], state: Array, spec: StateCacheSpec, batch: ForwardBatch
    ) -> tuple[list[Array], Array]:
        x = jnp.concatenate([part.reshape(len(part), -1) for part in parts], axis=-1)
        bias = None if self.bias is None else self.bias[...]
        y, state = batch.kernels[spec].causal_conv1d(x, self.weight[...], bias, state, batch.metadata[spec])
        return split_fused(jax.nn.silu(y), self.weight.spec.outputs), state


class MambaRMSNormGated(nnx.Module):
    """An RMS norm over each group of heads, after the gate."""

    def __init__(self, heads: Heads, eps: float) -> None:
        self.heads, self.eps = heads, eps
        self.weight = weight(("heads",), heads.queries)

    def __call__(self, x: Float[Array, "tokens channels"], gate: Float[Array, "tokens channels"]) -> Array:
        groups, tp_size = self.heads.per_kv_head(1), collectives.tp_size()
        x = (x * jax.nn.silu(gate.astype(jnp.float32))).reshape(len(x), groups.width(tp_size), -1)
        squares = jnp.square(x).sum(axis=-1, keepdims=True)
        if groups.replicas(tp_size) > 1:  # Several TP ranks divide this group's heads.
            is_own = jnp.arange(groups.size) == collectives.tp_rank() // groups.replicas(tp_size)
            of_all_groups = collectives.all_reduce(jnp.where(is_own, squares, 0))
            squares = jnp.where(is_own, of_all_groups, 0).sum(axis=-1, keepdims=True)
        group_size = self.heads.queries.size // groups.size
        return (x * jax.lax.rsqrt(squares / group_size + self.eps)).reshape(gate.shape) * self.weight[...]


class Mamba2Mixer(nnx.Module):
    """The heads of a group share B and C, so TP ranks divide them as they do the heads of grouped-query attention."""

    def __init__(
        self,
        hidden_size: int,
        *,
        num_heads: int,
        head_dim: int,
        n_groups: int,
        state_size: int,
        conv_kernel: int,
        conv_bias: bool,
        time_step_limit: tuple[float, ...],
        eps: float,
    ) -> None:
        self.head_dim, self.state_size, self.time_step_limit = head_dim, state_size, time_step_limit
        heads = Heads(num_heads, n_groups, head_dim)
        each_head, each_group = heads.per_head(1), heads.per_kv_head(1)
        x, b_or_c = heads.queries, heads.per_kv_head(state_size)
        self.in_proj = MergedColumnParallelLinear(hidden_size, [x, x, b_or_c, b_or_c, each_head])
        self.conv1d = CausalConv1d([x, b_or_c, b_or_c], conv_kernel, conv_bias)
        self.dt_bias = weight(("heads",), each_head, dtype=jnp.float32)
        self.A_log = weight(("heads",), each_head, dtype=jnp.float32)
        self.D = weight(("heads",), each_head, dtype=jnp.float32)
        self.norm = MambaRMSNormGated(heads, eps)
        self.out_proj = RowParallelLinear(x, hidden_size)
        conv_parts = (each_head, head_dim), (each_group, state_size), (each_group, state_size)
        self.cache = cache(StateCacheSpec("mamba2", each_head, state_size, head_dim, conv_kernel, conv_parts))

    @jax.named_scope("mamba")
    def __call__(self, hidden: Float[Array, "tokens embed"], batch: ForwardBatch) -> Float[Array, "tokens embed"]:
        spec, num_tokens = self.cache.spec, len(hidden)
        conv_state, ssm_state = self.cache.get_value()
        gate, x, b, c, dt = self.in_proj(hidden)
        (x, b, c), conv_state = self.conv1d([x, b, c], conv_state, spec, batch)
        x = x.reshape(num_tokens, -1, self.head_dim)
        b, c = b.reshape(num_tokens, -1, self.state_size), c.reshape(num_tokens, -1, self.state_size)
        dt = jax.nn.softplus(dt + self.dt_bias[...]).clip(*self.time_step_limit)
        a = -jnp.exp(self.A_log[...])
        y, ssm_state = batch.kernels[spec].mamba2(x, dt, a, b, c, ssm_state, batch.metadata[spec])
        self.cache.set_value((conv_state, ssm_state))
        y = (y + self.D[...][:, None] * x).reshape(gate.shape)
        return self.out_proj(self.norm(y, gate).astype(hidden.dtype))


class GatedDeltaNet(nnx.Module):
    """Checkpoints pack its projections key head by key head, so a TP rank has whole key heads with their values."""

    def __init__(
        self,
        hidden_size: int,
        *,
        num_key_heads: int,
        num_value_heads: int,
        key_dim: int,
        value_dim: int,
        conv_kernel: int,
        eps: float,
    ) -> None:
        check_divides(num_key_heads, "key heads", num_value_heads, "value heads")
        self.key_dim, self.value_dim = key_dim, value_dim
        self.group_size = num_value_heads // num_key_heads

        def per_key_head(size: int) -> Even:
            return Even.of_heads(num_key_heads, size)

        each_key_head, each_head = per_key_head(1), per_key_head(self.group_size)
        keys, values = per_key_head(key_dim), per_key_head(self.group_size * value_dim)
        self.in_proj_qkvz = ColumnParallelLinear(hidden_size, per_key_head(2 * (keys.multiple + values.multiple)))
        self.in_proj_ba = ColumnParallelLinear(hidden_size, per_key_head(2 * self.group_size), role=Role.GATE)
        self.conv1d = CausalConv1d([keys, keys, values], conv_kernel, bias=False)
        self.dt_bias = weight(("heads",), each_head, dtype=jnp.float32)
        self.A_log = weight(("heads",), each_head, dtype=jnp.float32)
        self.norm = RMSNorm(value_dim, eps)
        self.out_proj = RowParallelLinear(values, hidden_size)
        conv_parts = (each_key_head, key_dim), (each_key_head, key_dim), (each_head, value_dim)
        self.cache = cache(StateCacheSpec("gated_delta", each_head, key_dim, value_dim, conv_kernel, conv_parts))

    @jax.named_scope("gated delta")
    def __call__(self, hidden: Float[Array, "tokens embed"], batch: ForwardBatch) -> Float[Array, "tokens embed"]:
        spec, num_tokens = self.cache.spec, len(hidden)
        conv_state, ssm_state = self.cache.get_value()
        q, k, v, z, b, a = self.project(hidden)
        (q, k, v), conv_state = self.conv1d([q, k, v], conv_state, spec, batch)
        q = _l2_normalize(q.reshape(num_tokens, -1, self.key_dim)) * self.key_dim**-0.5
        k = _l2_normalize(k.reshape(num_tokens, -1, self.key_dim))
        v = v.reshape(num_tokens, -1, self.value_dim)
        log_decay = -jnp.exp(self.A_log[...]) * jax.nn.softplus(a + self.dt_bias[...])
        kernel, metadata = batch.kernels[spec], batch.metadata[spec]
        y, ssm_state = kernel.gated_delta(q, k, v, log_decay, jax.nn.sigmoid(b), ssm_state, metadata)
        self.cache.set_value((conv_state, ssm_state))
        y = self.norm(y).reshape(num_tokens, -1) * jax.nn.silu(z.astype(jnp.float32))
        return self.out_proj(y.astype(hidden.dtype))

    def project(self, hidden: Float[Array, "tokens embed"]) -> list[Array]:
        """q, k, v and z, and then b and a in float32. Each is [tokens, channels]."""
        num_tokens, value_size = len(hidden), self.group_size * self.value_dim
        qkvz = self.in_proj_qkvz(hidden).reshape(num_tokens, -1, 2 * (self.key_dim + value_size))
        ba = self.in_proj_ba(hidden).astype(jnp.float32).reshape(num_tokens, -1, 2 * self.group_size)
        parts = jnp.split(qkvz, [self.key_dim, 2 * self.key_dim, 2 * self.key_dim + value_size], axis=-1)
        parts += jnp.split(ba, 2, axis=-1)
        return [part.reshape(num_tokens, -1) for part in parts]


def _l2_normalize(x: Array) -> Array:
    x = x.astype(jnp.float32)
    return x * jax.lax.rsqrt(jnp.square(x).sum(axis=-1, keepdims=True) + 1e-6)
