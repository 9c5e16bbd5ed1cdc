"""Gemma 2, and Gemma 3's text model."""

from jaxtyping import Array, Float

from podserve.config.model import LayerSpec, ModelSpec
from podserve.worker.layers.basic import RmsNorm
from podserve.worker.layers.batch import Batch, Cache
from podserve.worker.models.decoder import Layer


class GemmaLayer(Layer):
    def __init__(self, model: ModelSpec, layer: LayerSpec) -> None:
        super().__init__(model, layer)
        self.after_mixer, self.after_mlp = RmsNorm(model.embed, model.norm), RmsNorm(model.embed, model.norm)

    def __call__(self, x: Float[Array, "tokens embed"], cache: Cache, batch: Batch) -> tuple[Array, Cache]:
        attended, cache = self.mixer(self.before_mixer(x), cache, batch)
        x += self.after_mixer(attended)
        return x + self.after_mlp(self.mlp(self.before_mlp(x), batch)), cache
