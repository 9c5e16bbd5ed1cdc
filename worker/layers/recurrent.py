"""Layers that keep a state of fixed size: the last inputs of a short convolution, and a matrix for each head."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float
from transformers import PreTrainedConfig

from podserve.worker.distributed import collectives
from podserve.worker.distributed.shard_specs import Even, ShardSpec
from podserve.worker.layers.attention import Heads, check_divides
from podserve.worker.layers.batch import ForwardBatch
from podserve.worker.layers.caches import StateCacheSpec, cache
from podserve.worker.layers.linear import (
    MergedColumnParallelLinear,
    RowParallelLinear,
    split_fused,
)
from podserve.worker.layers.norm import RMSNorm
from podserve.worker.layers.weights import weight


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
    """A TP rank has whole key heads with their values. Each family adds its own input projections."""

    def __init__(self, config: PreTrainedConfig, output_gate: Callable[[Array], Array] = jax.nn.silu) -> None:
        num_key_heads, conv_kernel = config.linear_num_key_heads, config.linear_conv_kernel_dim
        key_dim, value_dim = config.linear_key_head_dim, config.linear_value_head_dim
        check_divides(num_key_heads, "key heads", config.linear_num_value_heads, "value heads")
        self.num_key_heads, self.key_dim, self.value_dim = num_key_heads, key_dim, value_dim
        self.group_size = config.linear_num_value_heads // num_key_heads
        self.output_gate = output_gate

        each_key_head, each_head = self.per_key_head(1), self.per_key_head(self.group_size)
        keys, values = self.per_key_head(key_dim), self.per_key_head(self.group_size * value_dim)
        self.conv1d = CausalConv1d([keys, keys, values], conv_kernel, bias=False)
        self.dt_bias = weight(("heads",), each_head, dtype=jnp.float32)
        self.A_log = weight(("heads",), each_head, dtype=jnp.float32)
        self.norm = RMSNorm(value_dim, config.rms_norm_eps)
        self.out_proj = RowParallelLinear(values, config.hidden_size)
        conv_parts = (each_key_head, key_dim), (each_key_head, key_dim), (each_head, value_dim)
        self.cache = cache(StateCacheSpec("gated_delta", each_head, key_dim, value_dim, conv_kernel, conv_parts))

    def per_key_head(self, size: int) -> Even:
        return Even.of_heads(self.num_key_heads, size)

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
        y = self.norm(y).reshape(num_tokens, -1) * self.output_gate(z.astype(jnp.float32))
        return self.out_proj(y.astype(hidden.dtype))

    def project(self, hidden: Float[Array, "tokens embed"]) -> list[Array]:
        """q, k, v and z, and then b and a in float32. Each is [tokens, channels]."""
        raise NotImplementedError


def _l2_normalize(x: Array) -> Array:
    x = x.astype(jnp.float32)
    return x * jax.lax.rsqrt(jnp.square(x).sum(axis=-1, keepdims=True) + 1e-6)
