"""Weights, and the layers that treat each token by itself."""

import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from ...config.model import MlpSpec
from ...kernels.matmul import project
from ..sharding import Axes


def weight(rows: Sequence[int], columns: Sequence[int], axes: Axes) -> nnx.Param:
    """A parameter still to be loaded. It stacks one checkpoint tensor for each entry of `rows`."""
    return nnx.Param(jax.ShapeDtypeStruct((sum(rows), *columns), jnp.float32), axes=axes, parts=tuple(rows))


class Linear(nnx.Module):
    """Projections of one input, stacked so that they cost one matmul."""

    def __init__(self, inputs: int, outputs: Sequence[int], axes: tuple[str, str], bias: bool = False) -> None:
        self.cuts = tuple(itertools.accumulate(outputs[:-1]))
        self.weight = weight(outputs, [inputs], axes)
        self.bias = weight(outputs, [], axes[:1]) if bias else None

    def __call__(self, x: Float[Array, "tokens inputs"]) -> list[Float[Array, "tokens outputs"]]:
        y = project(x, self.weight[...])
        return jnp.split(y if self.bias is None else y + self.bias[...], self.cuts, axis=-1)


class Embedding(nnx.Module):
    def __init__(self, vocab_size: int, embed: int) -> None:
        self.weight = weight([vocab_size], [embed], ("vocab", "embed"))

    def __call__(self, tokens: Int[Array, " tokens"]) -> Float[Array, "tokens embed"]:
        return self.weight[...].at[tokens].get(mode="clip")

    def logits(self, x: Float[Array, "tokens embed"]) -> Float[Array, "tokens vocab"]:
        return project(x, self.weight[...], jnp.float32)


class RmsNorm(nnx.Module):
    def __init__(self, size: int, epsilon: float, axis: str = "embed") -> None:
        self.epsilon = epsilon
        self.weight = weight([size], [], (axis,))

    def __call__(self, x: Float[Array, "... size"]) -> Float[Array, "... size"]:
        wide = x.astype(jnp.float32)
        normed = wide * jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + self.epsilon)
        return (normed * self.weight[...]).astype(x.dtype)


class GatedMlp(nnx.Module):
    def __init__(self, embed: int, spec: MlpSpec) -> None:
        self.gate_up = Linear(embed, [spec.width, spec.width], ("mlp", "embed"), spec.bias)
        self.down = Linear(spec.width, [embed], ("embed", "mlp"), spec.bias)

    def __call__(self, x: Float[Array, "tokens embed"]) -> Float[Array, "tokens embed"]:
        gate, up = self.gate_up(x)
        (y,) = self.down(jax.nn.silu(gate) * up)
        return y
