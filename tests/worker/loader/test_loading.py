"""A checkpoint that cannot be served is refused in one line that names the file or the cause."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from podserve.cluster import LLM
from support import copy_checkpoint, edit_json

SHARD = "model-00002-of-00003.safetensors"


def cut(path, length):
    path.write_bytes(path.read_bytes()[:length])


def edit_tensors(folder, **changes):
    weights = load_file(folder / SHARD) | changes
    save_file(weights, folder / SHARD)


def only_pickles(folder):
    for path in folder.glob("model*"):
        path.rename(folder / path.name.replace("model", "pytorch_model").replace("safetensors", "bin"))


def quantize_one(folder):
    name, weight = min(load_file(folder / SHARD).items())
    edit_tensors(folder, **{name: np.zeros(weight.shape, np.int8)})


FAULTS = {
    "a missing shard": (lambda folder: (folder / SHARD).unlink(), f"{SHARD} is missing"),
    "a truncated shard": (lambda folder: cut(folder / SHARD, -100), f"{SHARD} is truncated"),
    "an empty shard": (lambda folder: cut(folder / SHARD, 0), f"{SHARD} is truncated"),
    "only .bin weights": (only_pickles, "convert them to safetensors"),
    "an unused tensor": (lambda folder: edit_tensors(folder, extra=np.ones(2, np.float32)), "tensor extra, which"),
    "an integer tensor": (quantize_one, "is stored as I8"),
    "a missing tensor": (
        lambda folder: edit_json(folder / "config.json", model_type="qwen3", architectures=..., head_dim=8),
        "lacks the tensor model.layers.0.self_attn.k_norm.weight",
    ),
    "a wrong shape": (lambda folder: edit_json(folder / "config.json", intermediate_size=40), "has shape (32, 48)"),
    "no config": (lambda folder: (folder / "config.json").unlink(), "config.json is missing"),
    "a truncated config": (lambda folder: cut(folder / "config.json", 50), "config.json"),
    "no tokenizer": (lambda folder: (folder / "tokenizer.json").unlink(), "tokenizer.json is missing"),
    "a truncated tokenizer": (lambda folder: cut(folder / "tokenizer.json", 50), "Cannot load the tokenizer"),
    "a wrong default": (
        lambda folder: edit_json(folder / "generation_config.json", top_p=7),
        "generation_config.json, top_p",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_checkpoint_is_refused(fault, tmp_path, small):
    damage, said = FAULTS[fault]
    damage(copy_checkpoint("qwen2", tmp_path))
    with pytest.raises(ValueError) as refusal:
        LLM(tmp_path, **small)
    assert said in str(refusal.value)
    assert "\n" not in str(refusal.value)
