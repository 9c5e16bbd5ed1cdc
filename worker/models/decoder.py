"""What all decoders have: an embedding, a stack of layers, a norm and a head. A stage builds its part of them."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from podserve.config.model import LayerSpec, ModelSpec
from podserve.config.stages import Stage
from podserve.worker.layers import make_mixer, make_mlp
from podserve.worker.layers.basic import Embedding, RmsNorm
from podserve.worker.layers.batch import Batch, Cache


class Layer(nnx.Module):
    """The usual kind."""

    def __init__(self, model: ModelSpec, layer: LayerSpec) -> None:
        self.scale = model.residual_scale
        self.before_mixer, self.mixer = RmsNorm(model.embed, model.norm), make_mixer(model, layer.mixer)
        self.before_mlp, self.mlp = RmsNorm(model.embed, model.norm), make_mlp(model, layer.mlp)

    def __call__(self, x: Float[Array, "tokens embed"], cache: Cache, batch: Batch) -> tuple[Array, Cache]:
        mixed, cache = self.mixer(self.before_mixer(x), cache, batch)
        x += self.scale * mixed
        return x + self.scale * self.mlp(self.before_mlp(x), batch), cache


class Decoder(nnx.Module):
    def __init__(self, spec: ModelSpec, stage: Stage, layer: type) -> None:
        self.spec, self.stage = spec, stage
        if stage.first:
            self.embedding = Embedding(spec.vocabulary, spec.embed)
        self.layers = nnx.List([layer(spec, spec.layers[index]) for index in stage.layers])
        if stage.last:
            self.norm = RmsNorm(spec.embed, spec.norm)
            self.head = Embedding(spec.vocabulary, spec.embed)  # If it is tied, the loader gives both one array.

    def embed(self, tokens: Int[Array, " tokens"], dtype: DTypeLike) -> Float[Array, "tokens embed"]:
        rows = self.embedding(tokens)  # They may be narrower or wider than the model.
        return (rows.astype(jnp.promote_types(rows.dtype, dtype)) * self.spec.embedding_scale).astype(dtype)

    def __call__(
        self, x: Float[Array, "tokens embed"], caches: list[Cache], batch: Batch
    ) -> tuple[Float[Array, "tokens embed"], list[Cache]]:
        updated = []
        for number, layer, cache in zip(self.stage.layers, self.layers, caches, strict=True):
            with jax.named_scope(f"layer {number}"):
                x, cache = layer(x, cache, batch)
            updated.append(cache)
        return x, updated

    def pool(self, x: Float[Array, "tokens embed"], rows: Int[Array, " tokens"], count: int) -> Array:
        """Sums of the last hidden states. A token whose row is past the end counts for none."""
        return jax.ops.segment_sum(self.norm(x).astype("float32"), rows, count)

    def logits(self, x: Float[Array, "rows embed"]) -> Float[Array, "rows vocab"]:
        return self.head.logits(self.norm(x), self.spec.logit_scale, self.spec.logit_cap)
