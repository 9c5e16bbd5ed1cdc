"""Layers that keep a state of fixed size: the last inputs of a convolution, and a matrix for each head."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from podserve.config.cuts import Cut
from podserve.config.mixers import CacheKind, DeltaSpec, MambaSpec
from podserve.config.model import Norm
from podserve.worker.distributed import collectives
from podserve.worker.layers.basic import Linear, RmsNorm, unstack, weight
from podserve.worker.layers.batch import Batch

State = tuple[Array, Array]


class Convolution(nnx.Module):
    def __init__(self, parts: list[Cut], taps: int, bias: bool) -> None:
        self.weight = weight(parts, [taps], ("heads", "taps"))
        self.bias = weight(parts, [], ("heads",)) if bias else None

    def __call__(self, inputs: list[Array], recent: Array, batch: Batch) -> tuple[list[Array], Array]:
        x = jnp.concatenate([part.reshape(len(part), -1) for part in inputs], axis=-1)
        bias = None if self.bias is None else self.bias[...]
        y, recent = batch.kernels[CacheKind.STATE].causal_conv1d(
            x, self.weight[...], bias, recent, batch.plans[CacheKind.STATE]
        )
        return unstack(jax.nn.silu(y), self.weight.parts, collectives.tp_size()), recent


class Mamba(nnx.Module):
    def __init__(self, embed: int, spec: MambaSpec, norm: Norm) -> None:
        self.spec, self.epsilon = spec, norm.epsilon
        heads, values, keys = spec.per_head(1), spec.per_head(spec.value_dim), spec.per_group(spec.key_dim)
        self.inputs = Linear(embed, [values, values, keys, keys, heads], ("heads", "embed"))
        self.convolution = Convolution([values, keys, keys], spec.taps, spec.conv_bias)
        self.step_bias, self.log_rate, self.skip = (weight([heads], [], ("heads",), precise=True) for _ in range(3))
        self.gain = weight([values], [], ("heads",))
        self.readout = Linear(values, [embed], ("embed", "heads"))

    @jax.named_scope("mamba")
    def __call__(self, x: Float[Array, "tokens embed"], state: State, batch: Batch) -> tuple[Array, State]:
        spec, (recent, matrices) = self.spec, state
        gate, *mixed, step = self.inputs(x)
        (values, keys, queries), recent = self.convolution(mixed, recent, batch)
        values = values.reshape(len(x), -1, spec.value_dim)
        keys, queries = (part.reshape(len(x), -1, spec.key_dim) for part in (keys, queries))
        step = jax.nn.softplus(step + self.step_bias[...]).clip(*spec.time_step_limit)
        rate = -jnp.exp(self.log_rate[...])
        y, matrices = batch.kernels[CacheKind.STATE].mamba2(
            values, step, rate, keys, queries, matrices, batch.plans[CacheKind.STATE]
        )
        y = (y + self.skip[...][:, None] * values).reshape(gate.shape) * jax.nn.silu(gate.astype(jnp.float32))
        y = self._normalized(y.reshape(*keys.shape[:2], -1)).reshape(gate.shape) * self.gain[...]
        (y,) = self.readout(y.astype(x.dtype))
        return y, (recent, matrices)

    def _normalized(self, y: Float[Array, "tokens groups channels"]) -> Array:
        spec, squares = self.spec, jnp.square(y).sum(axis=-1, keepdims=True)
        if (
            repeats := spec.per_group(1).repeats(collectives.tp_size())
        ) > 1:  # Several shards divide this group's heads.
            own = jnp.arange(spec.groups) == collectives.tp_rank() // repeats
            squares = jnp.where(own, collectives.all_reduce(jnp.where(own, squares, 0)), 0).sum(axis=-1, keepdims=True)
        return y * jax.lax.rsqrt(squares / (spec.heads // spec.groups * spec.value_dim) + self.epsilon)


class GatedDeltaNet(nnx.Module):
    def __init__(self, embed: int, spec: DeltaSpec, norm: Norm) -> None:
        self.spec = spec
        heads, values, keys = spec.per_head(1), spec.per_head(spec.value_dim), spec.per_group(spec.key_dim)
        packed = spec.per_group(2 * (keys.size + values.size) // spec.groups)
        self.inputs = Linear(embed, [packed], ("heads", "embed"))
        self.gates = Linear(embed, [spec.per_head(2)], ("heads", "embed"))
        self.convolution = Convolution([keys, keys, values], spec.taps, bias=False)
        self.step_bias, self.log_rate = (weight([heads], [], ("heads",), precise=True) for _ in range(2))
        self.norm = RmsNorm(spec.value_dim, Norm(norm.epsilon), "head_dim")
        self.readout = Linear(values, [embed], ("embed", "heads"))

    @jax.named_scope("gated delta")
    def __call__(self, x: Float[Array, "tokens embed"], state: State, batch: Batch) -> tuple[Array, State]:
        spec, (recent, matrices), tokens = self.spec, state, len(x)
        (packed,), (gates,) = self.inputs(x), self.gates(x)
        gates = gates.astype(jnp.float32).reshape(tokens, -1, 2, spec.heads // spec.groups)
        strength, step = (gates[:, :, part].reshape(tokens, -1) for part in range(2))
        ends = [spec.key_dim, 2 * spec.key_dim, 2 * spec.key_dim + gates.shape[-1] * spec.value_dim]
        *mixed, gate = jnp.split(packed.reshape(*gates.shape[:2], -1), ends, axis=-1)
        (q, k, v), recent = self.convolution(mixed, recent, batch)
        q, k = (_unit(part.reshape(tokens, -1, spec.key_dim)) for part in (q, k))
        v = v.reshape(tokens, -1, spec.value_dim)
        decay = -jnp.exp(self.log_rate[...]) * jax.nn.softplus(step + self.step_bias[...])
        plan = batch.plans[CacheKind.STATE]
        y, matrices = batch.kernels[CacheKind.STATE].gated_delta(
            q * spec.key_dim**-0.5, k, v, decay, jax.nn.sigmoid(strength), matrices, plan
        )
        y = self.norm(y).reshape(tokens, -1) * jax.nn.silu(gate.reshape(tokens, -1).astype(jnp.float32))
        (y,) = self.readout(y.astype(x.dtype))
        return y, (recent, matrices)


def _unit(x: Array) -> Array:
    wide = x.astype(jnp.float32)
    return wide * jax.lax.rsqrt(jnp.square(wide).sum(axis=-1, keepdims=True) + 1e-6)
