"""Models without weights."""

import itertools
import json
import re

from flax import nnx

from podserve.common.checkpoint.checkpoint import Checkpoint
from podserve.common.checkpoint.model_config import text_config
from podserve.config.settings import parse_settings
from podserve.worker.loader.abstract_model import AbstractModel, build_model
from support import DATA, ROOT

SHAPES = ROOT / "tests" / "shapes"


def config_of(name):
    """Of a small checkpoint, or of any folder."""
    return json.loads((DATA / name / "config.json").read_text())


def expand(line):
    def choices(text):
        first, dots, last = text.partition("..")
        return map(str, range(int(first), int(last) + 1)) if dots else text.split(",")

    pieces = [choices(text) if index % 2 else [text] for index, text in enumerate(re.split("[{}]", line))]
    return map("".join, itertools.product(*pieces))


def published_tensors(name):
    return [tensor for line in (SHAPES / name / "tensors.txt").read_text().split() for tensor in expand(line)]


def from_config(config):
    return AbstractModel.from_config(text_config(config))


def from_folder(folder, **settings):
    return build_model(Checkpoint(parse_settings({"model": str(DATA / folder), **settings})))


def structure(model):
    """Equal for two models, or their configs, exactly if they compute the same from the same tensors."""
    model = from_config(model) if isinstance(model, dict) else model
    return nnx.graphdef(model.network), model.parameters


def schemes(model):
    """Of the quantized matrices, by their modules."""
    return {
        parameter.module.removeprefix("model."): parameter.scheme for parameter in model.parameters if parameter.scheme
    }
