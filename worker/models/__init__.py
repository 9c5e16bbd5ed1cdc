"""A model is a stack of layers of one kind. An architecture whose layer is not the usual one has a file here."""

from ...config.model import ModelSpec
from ...config.stages import Stage
from .decoder import Decoder, Layer
from .gemma import GemmaLayer
from .nemotron_h import NemotronLayer

LAYERS: dict[str, type] = {"gemma": GemmaLayer, "nemotron_h": NemotronLayer}


def build_model(spec: ModelSpec, stage: Stage) -> Decoder:
    return Decoder(spec, stage, LAYERS.get(spec.architecture, Layer))
