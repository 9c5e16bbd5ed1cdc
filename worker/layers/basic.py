"""Weights, and the layers that treat each token by itself."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from podserve.config.cuts import Cut, Even
from podserve.config.mlps import Activation, MlpSpec
from podserve.config.model import Norm
from podserve.kernels.matmul import linear
from podserve.kernels.quantized_matmul import xla as quantized_xla
from podserve.kernels.quantized_matmul.base import QuantizedMatrix
from podserve.worker.distributed import collectives
from podserve.worker.distributed.mesh import Axes, is_sharded

Size = int | Cut  # A plain number is cut evenly, if its axis is sharded.


def weight(
    rows: Sequence[Size],
    columns: Sequence[Size],
    axes: Axes,
    experts: int = 0,
    precise: bool = False,
    indexed: bool = False,
    optional: bool = False,
) -> nnx.Param:
    """A parameter still to be loaded. On each shard, it stacks a part for each entry of `rows`.

    With `experts`, a first axis has such a stack for each. One that is `precise` is float32 in any model. A layer
    takes parts of one that is `indexed`, so no kernel may rearrange it. An `optional` one is None if it is not stored.
    """
    parts, others = (
        tuple(Even(size) if isinstance(size, int) else size for size in sizes) for sizes in (rows, columns)
    )
    unloaded = jax.ShapeDtypeStruct((), jnp.float32)
    kind: dict[str, Any] = {"experts": experts, "precise": precise, "indexed": indexed, "optional": optional}
    return nnx.Param(unloaded, axes=axes, parts=parts, columns=others, **kind)


def unstack(y: Array, parts: Sequence[Cut], count: int) -> list[Array]:
    """The outputs of stacked weights, each of which is cut `count` ways."""
    return jnp.split(y, [*itertools.accumulate(part.width(count) for part in parts[:-1])], axis=-1)


class Linear(nnx.Module):
    """Projections of one input, stacked so that they cost one matmul. A sharded input costs an all-reduce."""

    def __init__(self, inputs: Size, outputs: Sequence[Size], axes: tuple[str, str], bias: bool = False) -> None:
        self.weight = weight(outputs, [inputs], axes)
        self.bias = weight(outputs, [], axes[:1]) if bias else None

    def __call__(self, x: Float[Array, "tokens inputs"]) -> list[Float[Array, "tokens outputs"]]:
        split_outputs, split_inputs = map(is_sharded, self.weight.axes)
        y = linear(x, self.weight.get_value())
        y = collectives.all_reduce(y) if split_inputs else y
        y = y if self.bias is None else y + self.bias[...]
        return unstack(y, self.weight.parts, collectives.tp_size() if split_outputs else 1)

    def partial(self, x: Float[Array, "tokens inputs"]) -> Float[Array, "tokens outputs"]:
        """This shard's part of the total, for a caller that has more to add before the all-reduce."""
        y = linear(x, self.weight.get_value())
        return y if self.bias is None else y + collectives.on_first_rank(self.bias[...])


class Embedding(nnx.Module):
    def __init__(self, vocabulary: Cut, embed: int) -> None:
        self.vocab_size = vocabulary.size
        self.weight = weight([vocabulary], [embed], ("vocab", "embed"), indexed=True)

    def __call__(self, tokens: Int[Array, " tokens"]) -> Float[Array, "tokens embed"]:
        if isinstance(table := self.weight.get_value(), QuantizedMatrix):
            return collectives.all_reduce(
                quantized_xla.take_rows(table, collectives.local_indices(tokens, table.format.outputs))
            )
        return collectives.take_rows(table, tokens)

    def logits(self, x: Float[Array, "tokens embed"], scale: float, cap: float | None) -> Float[Array, "tokens vocab"]:
        """For this shard's part of the vocabulary. Padding gets no chance, and stays finite."""
        logits = linear(x, self.weight.get_value(), jnp.float32) * scale
        logits = cap * jnp.tanh(logits / cap) if cap else logits
        if (width := logits.shape[1]) * collectives.tp_size() == self.vocab_size:
            return logits
        real = collectives.tp_rank() * width + jnp.arange(width) < self.vocab_size
        return jnp.where(real, logits, jnp.finfo(jnp.float32).min)


def normalized(x: Float[Array, "... size"], epsilon: float) -> Float[Array, "... size"]:
    """In float32, with a mean square of 1."""
    wide = x.astype(jnp.float32)
    return wide * jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + epsilon)


class RmsNorm(nnx.Module):
    def __init__(self, size: int, norm: Norm, axis: str = "embed") -> None:
        self.norm = norm
        self.weight = weight([size], [], (axis,))

    def __call__(self, x: Float[Array, "... size"]) -> Float[Array, "... size"]:
        gain = self.weight[...].astype(jnp.float32)
        return (normalized(x, self.norm.epsilon) * (gain + self.norm.offset if self.norm.offset else gain)).astype(
            x.dtype
        )


def _clamped_swiglu(gate: Array, up: Array) -> Array:
    gate = gate.clip(max=7)
    return gate * jax.nn.sigmoid(1.702 * gate) * (up.clip(-7, 7) + 1)


ACTIVATIONS: dict[Activation, Callable[..., Array]] = {
    "swiglu": lambda gate, up: jax.nn.silu(gate) * up,
    "geglu": lambda gate, up: jax.nn.gelu(gate, approximate=True) * up,
    "clamped_swiglu": _clamped_swiglu,
    "relu2": lambda up: jnp.square(jax.nn.relu(up)),
}


class Mlp(nnx.Module):
    def __init__(self, embed: int, spec: MlpSpec) -> None:
        self.activation = spec.activation
        self.up = Linear(embed, [spec.width] * spec.inputs, ("mlp", "embed"), spec.bias)
        self.down = Linear(spec.width, [embed], ("embed", "mlp"), spec.bias)

    @jax.named_scope("mlp")
    def __call__(self, x: Float[Array, "tokens embed"], _: object = None) -> Float[Array, "tokens embed"]:
        (y,) = self.down(ACTIVATIONS[self.activation](*self.up(x)))
        return y

    def partial(self, x: Float[Array, "tokens embed"]) -> Float[Array, "tokens embed"]:
        return self.down.partial(ACTIVATIONS[self.activation](*self.up(x)))
