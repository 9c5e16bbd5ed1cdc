"""The layers that models share. They declare their weights' shapes and axes; `loading` fills them."""

from podserve.config.mixers import AttentionSpec, DeltaSpec, LatentSpec, MambaSpec, MixerSpec
from podserve.config.mlps import ExpertsSpec, MlpSpec
from podserve.config.model import ModelSpec
from podserve.worker.layers.attention import Attention
from podserve.worker.layers.basic import Mlp
from podserve.worker.layers.experts import Experts
from podserve.worker.layers.latent import LatentAttention
from podserve.worker.layers.recurrent import GatedDeltaNet, Mamba


def make_mixer(model: ModelSpec, spec: MixerSpec | None) -> Attention | LatentAttention | Mamba | GatedDeltaNet:
    match spec:
        case AttentionSpec():
            return Attention(model.embed, spec, model.norm)
        case LatentSpec():
            return LatentAttention(model.embed, spec)
        case MambaSpec():
            return Mamba(model.embed, spec, model.norm)
        case DeltaSpec():
            return GatedDeltaNet(model.embed, spec, model.norm)
    raise ValueError("This layer has no mixer.")


def make_mlp(model: ModelSpec, spec: MlpSpec | ExpertsSpec | None) -> Mlp | Experts:
    match spec:
        case MlpSpec():
            return Mlp(model.embed, spec)
        case ExpertsSpec():
            return Experts(model.embed, spec)
    raise ValueError("This layer has no MLP.")
