"""A model is a stack of layers of one kind. An architecture whose layer is not the usual one has a file here."""

from podserve.config.model import ModelSpec
from podserve.config.stages import Stage
from podserve.worker.models.decoder import Decoder, Layer
from podserve.worker.models.gemma import GemmaLayer
from podserve.worker.models.nemotron_h import NemotronLayer

LAYERS: dict[str, type] = {"gemma": GemmaLayer, "nemotron_h": NemotronLayer}


def build_model(spec: ModelSpec, stage: Stage) -> Decoder:
    return Decoder(spec, stage, LAYERS.get(spec.architecture, Layer))
