"""Slots that are filled from host memory, against the products of the adapters' own tensors."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from podserve.common.checkpoint.checkpoint import Checkpoint
from podserve.common.checkpoint.lora import lora_sizes
from podserve.config.lora import LoraSizes
from podserve.config.settings import Settings
from podserve.kernels.matmul import linear
from podserve.worker.distributed.mesh import StageMesh, shard_bytes
from podserve.worker.loader.abstract_model import build_model
from podserve.worker.lora.slots import AdapterSlots, attach, slot_bytes, slot_types
from support import DATA, FEATURES, load_tensors

BOTH = {name: str(FEATURES / "adapters" / name) for name in ("all", "some")}
QKV = "model.layers.10.self_attn.qkv_proj.weight"


def open_model(**settings):
    settings = Settings(model=str(DATA / "deep"), **{"lora_modules": BOTH, **settings})
    checkpoint = Checkpoint(settings)
    return build_model(checkpoint), checkpoint.adapters, lora_sizes(settings, checkpoint.adapters)


def change_to_qkv(name):
    """What peft adds to the three matrices when it merges the adapter that has all of them."""
    tensors = load_tensors(FEATURES / "adapters" / name / "adapter_model.safetensors")
    config = json.loads((FEATURES / "adapters" / name / "adapter_config.json").read_text())
    modules = [f"base_model.model.model.layers.10.self_attn.{part}_proj" for part in "qkv"]
    pairs = [[tensors[f"{module}.lora_{half}.weight"].astype("f8") for half in "BA"] for module in modules]
    return np.concatenate([lora_b @ lora_a for lora_b, lora_a in pairs]) * config["lora_alpha"] / config["r"]


def test_a_slot_holds_the_adapter_that_was_last_loaded_and_is_written_in_place():
    model, adapters, sizes = open_model(max_loras=3)
    mesh, parameters = StageMesh(jax.devices()[:1]), model.parameters
    slots = AdapterSlots(model, parameters, adapters[1:], sizes, mesh, jnp.float32)
    slots.start()
    slots.add(adapters[0])
    address = slots.factors[0].lora_a.unsafe_buffer_pointer()
    for slot, name in [(0, "some"), (2, "some"), (1, "all"), (2, "all")]:
        slots.load(slot, name)
    assert slots.factors[0].lora_a.unsafe_buffer_pointer() == address

    position = [parameter.path for parameter in parameters].index(QKV)
    weights = [np.zeros(parameter.spec.shape, "f4") for parameter in parameters]
    weight = attach(weights, slots.factors, jnp.array([2, -1, 1]), parameters, mesh)[position]
    x = np.random.default_rng(0).normal(size=(3, weight.shape.inputs)).astype("f4")
    np.testing.assert_allclose(linear(x, weight), x @ change_to_qkv("all").T * [[1], [0], [1]], atol=1e-5)


@pytest.mark.parametrize("tp_size", [1, 2])
def test_the_forecast_is_the_slots_and_one_adapter_on_its_way(tp_size):
    model, adapters, sizes = open_model()
    mesh = StageMesh(jax.devices()[:tp_size])
    slots = AdapterSlots(model, model.parameters, adapters, sizes, mesh, jnp.bfloat16)
    slots.start()
    slots.load(1, "some")
    held = sum(array.addressable_shards[0].data.nbytes for array in jax.tree.leaves(slots.factors))
    assert held == sum(map(shard_bytes, jax.tree.leaves(slot_types(model.parameters, sizes, mesh, jnp.bfloat16))))
    assert slot_bytes(model.parameters, sizes, mesh.layout, "bfloat16") == held // 2 * 3


@pytest.mark.parametrize(
    ("settings", "sizes"),
    [
        ({}, LoraSizes(2, 16)),
        ({"max_loras": 5, "max_lora_rank": 40}, LoraSizes(5, 48)),
        ({"max_lora_rank": 1}, LoraSizes(2, 16)),
        ({"lora_modules": {str(number): BOTH["all"] for number in range(40)}}, LoraSizes(16, 16)),
        ({"lora_modules": (), "max_loras": 5}, None),
    ],
)
def test_sizes_follow_from_the_adapters_and_the_flags(settings, sizes):
    assert open_model(**settings)[2] == sizes
