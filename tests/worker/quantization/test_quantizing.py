"""What each device holds after loading, against Qwix's quantization of the checkpoint's whole tensors."""

import json

import jax.numpy as jnp
import numpy as np
import pytest
import qwix
from safetensors.numpy import load_file, save_file

from podserve.common.checkpoint.tensor_names import plain_name
from podserve.config.errors import SetupError
from podserve.config.quantization import Scheme
from podserve.kernels.quantized_matmul.base import QuantizedMatrix
from support import DATA, QUANTIZED, copy_checkpoint, edit_json, load_tensors
from support.weights import assert_same, held, is_quantized, load, mesh, shards_of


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
        for tensor in (*parameter.tensors(), parameter.source.stacked)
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
    assert [is_quantized(weight) for weight in weights] == [bool(parameter.scheme) for parameter in parameters]
    assert held(weights) == planned
    wide, _, planned_wide = load(folder, mesh(2), quantization="none")
    assert not any(map(is_quantized, wide))
    assert planned < held(wide) == planned_wide
    assert_same(weights, wide)


def test_experts_that_are_read_whole_reach_their_devices_through_an_exchange():
    folder, across_hosts = DATA / "quantized" / "qwen3-moe-awq", mesh(2)
    across_hosts.tp_spans_hosts = True
    assert_same(load(folder, across_hosts)[0], load(folder, mesh(2))[0])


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
            assert parameter.scheme == Scheme(qtype, "float8_e4m3fn", tile, "bfloat16")
            (ours,), (theirs,) = shards_of(weight), shards_of(source)
            assert (abs(ours - theirs) <= 1.01 * step * abs(theirs).max(axis=-1, keepdims=True)).all()


@pytest.mark.parametrize(
    ("name", "step"),
    [
        ("qwen3-moe-gptq-act-order", 1 / 15),
        pytest.param("llama-nvfp4", 1 / 6, marks=[pytest.mark.stock_compiler, pytest.mark.full]),
    ],
)
def test_dummy_weights_take_a_checkpoints_scheme(name, step, tmp_path):
    folder = copy_checkpoint(f"quantized/{name}", tmp_path)
    wide, _, _ = load(folder, mesh(2), load_format="dummy", quantization="none")
    narrow, _, planned = load(folder, mesh(2), load_format="dummy")
    assert held(narrow) == planned < held(wide)
    for weight, other in zip(narrow, wide, strict=True):
        np.testing.assert_allclose(shards_of(weight), shards_of(other), atol=1.07 * step * np.abs(other).max())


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
        ("qwen3-moe-awq", "model.layers.0.mlp.experts.3.up_proj.qzeros", None, "lacks the tensor {}"),
        ("qwen3-moe-awq", "model.layers.0.self_attn.q_proj.qweight", lambda array: array.T.copy(), "{} has shape"),
        ("qwen3-moe-gptq-act-order", "model.layers.1.mlp.up_proj.g_idx", None, "lacks the tensor {}"),
        ("qwen3-moe-gptq-act-order", "model.layers.1.mlp.up_proj.g_idx", np.zeros_like, "{} does not give each group"),
        (
            "llama-gptq-v2",
            "model.layers.1.mlp.up_proj.g_idx",
            lambda array: array[::-1].copy(),
            "{} reorders.*desc_act",
        ),
        ("llama-gptq-v2", "model.layers.1.mlp.up_proj.qzeros", lambda array: array + 1, "{} differ.*set sym"),
        ("llama-int8-asymmetric", "model.layers.0.mlp.up_proj.weight_zero_point", lambda array: array[1:], "{} has"),
        ("llama-nvfp4", "model.layers.0.mlp.up_proj.weight_global_scale", None, "lacks the tensor {}"),
        ("llama-nvfp4", "model.layers.0.mlp.up_proj.weight_scale", np.float32, "{} is stored as F32, but"),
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
