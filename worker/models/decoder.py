"""What all decoders have: an embedding, a stack of layers, a norm and a head."""

from typing import ClassVar

from flax import nnx
from jaxtyping import Array, Float, Int

from ...config.model import LayerSpec, ModelSpec
from ..layers.attention import Batch
from ..layers.basic import Embedding, RmsNorm


class Decoder(nnx.Module):
    # From a module's path to the checkpoint modules that it stacks. `*` stands for a layer's number.
    CHECKPOINT_NAMES: ClassVar[dict[str, list[str]]] = {
        "embedding": ["model.embed_tokens"],
        "norm": ["model.norm"],
        "head": ["lm_head"],
    }
    # Tensors that a checkpoint may hold and the model need not use. A tied head is sometimes stored anyway.
    SKIPPED: ClassVar[list[str]] = ["lm_head.weight", "*.rotary_emb.inv_freq"]

    def __init__(self, spec: ModelSpec) -> None:
        self.embedding = Embedding(spec.vocab_size, spec.embed)
        self.layers = nnx.List([self.make_layer(spec, layer) for layer in spec.layers])
        self.norm = RmsNorm(spec.embed, spec.norm_epsilon)
        self.head = None if spec.tied_embeddings else Embedding(spec.vocab_size, spec.embed)

    def make_layer(self, model: ModelSpec, layer: LayerSpec) -> nnx.Module:
        raise NotImplementedError

    def __call__(
        self, tokens: Int[Array, " tokens"], caches: list[Array], batch: Batch
    ) -> tuple[Float[Array, "tokens embed"], list[Array]]:
        x, updated = self.embedding(tokens), []
        for layer, cache in zip(self.layers, caches, strict=True):
            x, cache = layer(x, cache, batch)
            updated.append(cache)
        return x, updated

    def logits(self, x: Float[Array, "rows embed"]) -> Float[Array, "rows vocab"]:
        return (self.head or self.embedding).logits(self.norm(x))
