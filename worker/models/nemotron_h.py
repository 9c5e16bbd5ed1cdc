"""Nemotron-H. A layer has one part only: Mamba-2, attention, an MLP or experts."""

from flax import nnx
from jaxtyping import Array, Float

from podserve.config.model import LayerSpec, ModelSpec
from podserve.worker.layers import make_mixer, make_mlp
from podserve.worker.layers.basic import RmsNorm
from podserve.worker.layers.batch import Batch, Cache


class NemotronLayer(nnx.Module):
    def __init__(self, model: ModelSpec, layer: LayerSpec) -> None:
        self.before = RmsNorm(model.embed, model.norm)
        self.mixer = make_mixer(model, layer.mixer) if layer.mixer else None
        self.mlp = make_mlp(model, layer.mlp) if layer.mlp else None

    def __call__(self, x: Float[Array, "tokens embed"], cache: Cache, batch: Batch) -> tuple[Array, Cache]:
        if self.mixer:
            mixed, cache = self.mixer(self.before(x), cache, batch)
            x += mixed
        return x + self.mlp(self.before(x), batch) if self.mlp else x, cache
