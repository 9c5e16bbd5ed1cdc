"""The SigLIP image encoder, with the projection to a text model's width."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float

from podserve.config.model import Norm
from podserve.config.vision import VisionSpec
from podserve.worker.layers.basic import Linear, RmsNorm, normalized, weight


class LayerNorm(nnx.Module):
    def __init__(self, spec: VisionSpec) -> None:
        self.epsilon = spec.epsilon
        self.weight, self.bias = (weight([spec.embed], [], ("embed",)) for _ in range(2))

    def __call__(self, x: Float[Array, "patches embed"]) -> Float[Array, "patches embed"]:
        centred = x - x.mean(axis=-1, keepdims=True, dtype=jnp.float32)
        return (normalized(centred, self.epsilon) * self.weight[...] + self.bias[...]).astype(x.dtype)


def _attend(head: tuple[Array, Array, Array]) -> Float[Array, "patches head_dim"]:
    q, k, v = head
    scores = jnp.matmul(q, k.T, preferred_element_type=jnp.float32) * q.shape[1] ** -0.5
    return jax.nn.softmax(scores).astype(v.dtype) @ v


class SiglipLayer(nnx.Module):
    def __init__(self, spec: VisionSpec) -> None:
        self.head_dim = spec.embed // spec.heads
        self.before_attention, self.before_mlp = LayerNorm(spec), LayerNorm(spec)
        self.qkv = Linear(spec.embed, [spec.by_head] * 3, ("heads", "embed"), bias=True)
        self.output = Linear(spec.by_head, [spec.embed], ("embed", "heads"), bias=True)
        self.up = Linear(spec.embed, [spec.width], ("mlp", "embed"), bias=True)
        self.down = Linear(spec.width, [spec.embed], ("embed", "mlp"), bias=True)

    def __call__(self, x: Float[Array, "patches embed"]) -> Float[Array, "patches embed"]:
        heads = (it.reshape(len(x), -1, self.head_dim).swapaxes(0, 1) for it in self.qkv(self.before_attention(x)))
        attended = lax.map(_attend, tuple(heads))  # All of Gemma's scores at once would take a gigabyte.
        x += self.output(attended.swapaxes(0, 1).reshape(len(x), -1))[0]
        return x + self.down(jax.nn.gelu(self.up(self.before_mlp(x))[0]))[0]


class Siglip(nnx.Module):
    def __init__(self, spec: VisionSpec) -> None:
        self.spec, whole = spec, ("embed", "embed")
        self.patches = Linear(3 * spec.patch**2, [spec.embed], whole, bias=True)
        self.positions = weight([spec.patches], [spec.embed], whole)
        self.layers = nnx.List([SiglipLayer(spec) for _ in range(spec.layers)])
        self.norm = LayerNorm(spec)
        self.pooled_norm = RmsNorm(spec.embed, Norm(spec.epsilon, offset=1)) if spec.family == "gemma3" else None
        self.projection = Linear(spec.projected, [spec.outputs], whole)

    def __call__(self, pixels: Float[Array, "3 size size"]) -> Float[Array, "tokens outputs"]:
        spec, side = self.spec, self.spec.size // self.spec.patch
        squares = pixels[:, : side * spec.patch, : side * spec.patch].reshape(3, side, spec.patch, side, spec.patch)
        x = self.patches(squares.transpose(1, 3, 0, 2, 4).reshape(spec.patches, -1))[0] + self.positions[...]
        for layer in self.layers:
            x = layer(x)
        groups = self.norm(x).reshape(side // spec.merged, spec.merged, -1, spec.merged, spec.embed).swapaxes(1, 2)
        merged = self.pooled_norm(groups.mean(axis=(2, 3))) if self.pooled_norm else groups
        return self.projection(merged.reshape(spec.tokens, -1))[0]
