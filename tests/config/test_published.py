"""Published configs and tensor names. `tests/shapes/README.md` says where they are from."""

import itertools
import json
import re
import shutil

import pytest

from podserve.api.tokenizer.chat_template import Tokenizer
from podserve.config.cuts import WHOLE
from podserve.config.errors import SetupError
from podserve.config.families import describe
from podserve.config.names import plain_name
from podserve.config.sizing import weight_bytes
from podserve.config.stages import split_layers
from podserve.worker.loader.parameters import check_all_are_used, list_parameters
from podserve.worker.models import build_model
from support import DATA, ROOT, edit_json

SHAPES = ROOT / "tests" / "shapes"


def spec_of(name):
    return describe(json.loads((SHAPES / name / "config.json").read_text()))


def expand(line):
    def choices(text):
        first, dots, last = text.partition("..")
        return map(str, range(int(first), int(last) + 1)) if dots else text.split(",")

    pieces = [choices(text) if index % 2 else [text] for index, text in enumerate(re.split("[{}]", line))]
    return map("".join, itertools.product(*pieces))


@pytest.mark.parametrize(("name", "count"), [("gemma-3-27b", 1247), ("deepseek-v3", 91991), ("nemotron-3-nano", 6243)])
def test_every_published_tensor_is_used_or_skipped_and_none_is_lacking(name, count):
    lines = (SHAPES / name / "tensors.txt").read_text().split()
    present, spec = {plain_name(tensor) for line in lines for tensor in expand(line)}, spec_of(name)
    assert len(present) == count
    for stage in split_layers(spec, 2):
        model = build_model(spec, stage)
        wanted = {tensor for parameter in list_parameters(model, present) for tensor in parameter.tensors()}
        assert wanted <= present
        check_all_are_used(model, wanted, present)
        with pytest.raises(SetupError, match="does not use"):
            check_all_are_used(model, wanted, ["model.layers.62.norm.weight"])


@pytest.mark.parametrize(
    ("name", "total", "active"),  # in billions, as their makers state them, with the embedding
    [
        ("gemma-3-27b", 27.0, 27.0),
        ("mixtral-8x7b", 46.7, 12.9),
        ("qwen3-30b-a3b", 30.5, 3.3),
        ("qwen3-235b-a22b", 235, 22),
        ("llama-4-scout", 108, 17),
        ("gpt-oss-120b", 116.8, 5.7),
        ("deepseek-v3", 671, 37),
        ("kimi-k2", 1026, 32.6),
        ("nemotron-3-nano", 31.6, 3.6),
        ("qwen3-next-80b", 80, 3.9),
    ],
)
def test_parameter_counts_are_the_published_ones(name, total, active):
    spec = spec_of(name)
    tables = spec.head_parameters * (2 - spec.tied_embeddings)
    assert weight_bytes(spec, *split_layers(spec, 1), WHOLE, "bfloat16") / 2e9 == pytest.approx(total, rel=0.04)
    assert (sum(layer.products(spec.embed) for layer in spec.layers) + tables) / 1e9 == pytest.approx(active, rel=0.04)


@pytest.mark.parametrize("name", sorted(path.parent.name for path in SHAPES.glob("*/config.json")))
def test_a_tokenizer_loads_beside_the_config(name, tmp_path):
    shutil.copytree(DATA / "tokenizer", tmp_path, dirs_exist_ok=True)
    shutil.copy(SHAPES / name / "config.json", tmp_path)
    if name == "kimi-k2":
        code = {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]}
        edit_json(tmp_path / "tokenizer_config.json", tokenizer_class="TikTokenTokenizer", auto_map=code)
    assert Tokenizer(tmp_path, 300).end_token == 3
