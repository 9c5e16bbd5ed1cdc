"""What each device holds after loading, against Qwix's quantization of the checkpoint's whole tensors."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import qwix
from safetensors.numpy import load_file, save_file

from podserve.common.checkpoint.checkpoint import Checkpoint
from podserve.common.checkpoint.tensor_names import plain_name
from podserve.config.errors import SetupError
from podserve.config.settings import parse_settings
from podserve.kernels.quantized_matmul.base import QuantizedMatrix
from podserve.kernels.quantized_matmul.xla import dequantize
from podserve.worker.distributed.mesh import StageMesh, shard_bytes
from podserve.worker.distributed.stages import whole_model
from podserve.worker.loader.abstract_model import build_model
from podserve.worker.loader.loader import Loader
from podserve.worker.sizing.memory import StageMemory
from support import QUANTIZED, copy_checkpoint, edit_json, load_tensors


def mesh(tp=1, dp=1, ep=False):
    return StageMesh(jax.devices()[: tp * dp], dp, ep)


def load(folder, mesh, **settings):
    """The weights, their parameters, and the bytes that the planner expects on a device."""
    checkpoint = Checkpoint(parse_settings({"model": str(folder), **settings}))
    model = build_model(checkpoint)
    loader = Loader(model.parameters, mesh, jnp.dtype("float32"), lambda done, total: None)
    loaded = loader.random(0) if settings.get("load_format") == "dummy" else loader.read(checkpoint, model)
    return loaded.weights, model.parameters, StageMemory(model, whole_model(model), mesh.layout, "float32").weights()


def held(weights):
    return sum(map(shard_bytes, {id(array): array for array in jax.tree.leaves(weights)}.values()))


def shards_of(weight):
    """Of each device, as plain numbers."""
    if not isinstance(weight, QuantizedMatrix):
        return [np.asarray(shard.data) for shard in weight.addressable_shards]
    shards = zip(shards_of(weight.values), shards_of(weight.scales), strict=True)
    return [plain(dataclasses.replace(weight, values=values, scales=scales)) for values, scales in shards]


plain = jax.jit(lambda matrix: dequantize(matrix, jnp.float32))


def assert_same(weights, others):
    for weight, other in zip(weights, others, strict=True):
        np.testing.assert_allclose(shards_of(weight), shards_of(other), rtol=1e-6)


def through_qwix(matrix, qtype, tile):
    inputs = matrix.shape[-1]
    padded = np.pad(matrix.reshape(-1, inputs), ((0, 0), (0, -inputs % (tile or inputs))))
    quantized = qwix.quantize(padded, jnp.dtype(qtype), channelwise_axes=[0], tiled_axes={1: tile or inputs})
    return np.asarray(qwix.dequantize(quantized))[:, :inputs].reshape(matrix.shape)


@pytest.mark.parametrize(
    ("name", "qtype", "tile", "layout"),
    [
        ("llama", "int8", None, (3,)),  # Heads are repeated, and padded.
        ("granitemoe", "int4", 10, (2,)),  # Groups straddle TP ranks, and overhang the end.
        pytest.param("gpt-oss", "float4_e2m1fn", 16, (2, 2, True), marks=pytest.mark.stock_compiler),
        pytest.param("llama4", "float8_e4m3fn", 12, (3,), marks=pytest.mark.full),
        pytest.param("nemotron-h", "int4", None, (7,), marks=pytest.mark.full),
        pytest.param("deepseek-v3", "float8_e4m3fn", 8, (2, 2), marks=pytest.mark.full),
    ],
)
def test_every_layout_holds_what_qwix_makes_of_the_whole_tensors(name, qtype, tile, layout, checkpoints, tmp_path):
    rules = [{"module_path": ".*", "weight_qtype": qtype, "tile_size": tile}]
    weights, parameters, planned = load(checkpoints[name], mesh(*layout), quantization=rules)
    assert held(weights) == planned
    transposed = {
        tensor: parameter.source.transposed
        for parameter in parameters
        if parameter.scheme
        for tensor in parameter.tensors()
    }
    assert not [tensor for tensor in transposed if {"router", "gate", "embed_tokens", "lm_head"} & {*tensor.split(".")}]
    for path in copy_checkpoint(name, tmp_path).glob("*.safetensors"):
        tensors = {tensor: values.astype(np.float32) for tensor, values in load_file(path).items()}
        for tensor, values in tensors.items():
            if (turn := transposed.get(plain_name(tensor))) is not None:
                values = through_qwix(values.mT, qtype, tile).mT if turn else through_qwix(values, qtype, tile)
                tensors[tensor] = np.ascontiguousarray(values)
        save_file(tensors, path)
    assert_same(weights, load(tmp_path, mesh(*layout))[0])


@pytest.mark.parametrize("name", QUANTIZED)
def test_a_published_checkpoint_stays_as_it_is_stored_and_none_dequantizes_it(name, tmp_path):
    folder = copy_checkpoint(f"quantized/{name}", tmp_path)
    weights, parameters, planned = load(folder, mesh(2))
    assert [isinstance(weight, QuantizedMatrix) for weight in weights] == [
        bool(parameter.scheme) for parameter in parameters
    ]
    assert held(weights) == planned
    wide, _, planned_wide = load(folder, mesh(2), quantization="none")
    assert not any(isinstance(weight, QuantizedMatrix) for weight in wide)
    assert planned < held(wide) == planned_wide
    assert_same(weights, wide)


def test_a_tensor_decides_whether_it_is_quantized_whatever_the_config_says(tmp_path):
    folder = copy_checkpoint("quantized/deep-int8", tmp_path)
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    edit_json(folder / "config.json", quantization_config=config | {"ignore": ["model.layers.2"]})
    weights, parameters, _ = load(folder, mesh())
    kinds = {
        parameter.source.names[0]: isinstance(weight, QuantizedMatrix)
        for parameter, weight in zip(parameters, weights, strict=True)
    }
    assert [kinds[f"model.layers.{layer}.mlp.down_proj.weight"] for layer in (1, 2, 10)] == [False, True, True]


@pytest.mark.stock_compiler
def test_deepseek_mixed_requantizes_the_published_blocks(tmp_path):
    folder = copy_checkpoint("quantized/qwen3-moe-fp8-rows", tmp_path)
    weights, parameters, planned = load(folder, mesh(), quantization="deepseek-mixed")
    assert held(weights) == planned
    for weight, parameter, source in zip(weights, parameters, load(folder, mesh())[0], strict=True):
        assert isinstance(weight, QuantizedMatrix) == isinstance(source, QuantizedMatrix)
        if parameter.scheme:
            qtype, tile, step = (
                ("float4_e2m1fn", 16, 1 / 6) if parameter.spec.top_k else ("float8_e4m3fn", None, 1 / 28)
            )
            assert dataclasses.astuple(parameter.scheme) == (qtype, "float8_e4m3fn", tile, "bfloat16")
            (ours,), (theirs,) = shards_of(weight), shards_of(source)
            assert (abs(ours - theirs) <= 1.01 * step * abs(theirs).max(axis=-1, keepdims=True)).all()


def test_dummy_weights_are_the_same_ones_quantized(checkpoints):
    wide, _, _ = load(checkpoints["mixtral"], mesh(2), load_format="dummy")
    narrow, _, planned = load(checkpoints["mixtral"], mesh(2), load_format="dummy", quantization="int8")
    assert held(narrow) == planned < held(wide)
    for weight, other in zip(narrow, wide, strict=True):
        np.testing.assert_allclose(shards_of(weight), shards_of(other), atol=np.abs(other).max() / 254)


@pytest.mark.parametrize(
    ("name", "tensor", "change", "said"),
    [
        ("deepseek-fp8", "model.layers.1.mlp.experts.5.up_proj.weight_scale_inv", None, "lacks the tensor {}"),
        ("deep-int8", "model.layers.10.mlp.up_proj.weight_scale", None, "lacks the tensor {},"),
        ("gpt-oss-mxfp4", "model.layers.0.mlp.experts.down_proj_scales", None, "lacks the tensor {}"),
        ("deepseek-fp8", "model.layers.0.mlp.up_proj.weight_scale_inv", lambda array: array[:1], "{} has shape"),
        (
            "llama-int8-packed",
            "model.layers.0.mlp.up_proj.weight_packed",
            lambda array: array[:, :1].copy(),
            "{} has shape",
        ),
    ],
)
def test_a_missing_or_misshapen_part_is_refused(name, tensor, change, said, tmp_path):
    for path in copy_checkpoint(f"quantized/{name}", tmp_path).glob("*.safetensors"):
        tensors = load_tensors(path)
        if tensor in tensors and change:
            tensors[tensor] = change(tensors[tensor])
        elif tensor in tensors:
            del tensors[tensor]
        save_file(tensors, path)
    with pytest.raises(SetupError, match=said.format(tensor)):
        load(tmp_path, mesh())
