"""A layer's experts on Hopper, against one token at a time in float64: on a GPU, and otherwise in the interpreter."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from podserve.kernels.moe import hopper
from podserve.kernels.moe.base import ExpertsMlp, Projection, Routing
from podserve.kernels.quantized_matmul import hopper as quantized
from podserve.kernels.quantized_matmul import xla as quantized_xla
from podserve.kernels.quantized_matmul.base import QuantizedShape
from podserve.worker.layers.mlp import ACTIVATIONS
from podserve.worker.models.moe.gpt_oss import clamped_swiglu
from support.hopper_emulator import emulate
from support.hopper_interpreter import interpreting_tiles
from support.layouts import full
from support.quantized import FP4, FP8, INT4, INT8, abstract_matrix, draw_matrix

ON_GPU = jax.default_backend() == "gpu"
FORMATS = {  # weights, activations, the group if it is not all inputs, zero points, and the type of the scales
    "block-fp8": (FP8, FP8, 128, False, jnp.float32),
    "int8-int8": (INT8, INT8, None, False, jnp.float32),
    "mxfp4": (FP4, None, 32, False, jnp.bfloat16),
    "nvfp4": (FP4, None, 16, False, FP8),
    "awq": (INT4, None, 64, True, jnp.bfloat16),
    "fp8": (FP8, None, None, False, jnp.float32),
}


def swiglu(gate, up):
    return gate * (1 + jnp.tanh(gate / 2)) / 2 * up


def relu2(up):
    return jnp.square(jnp.maximum(up, 0))


def qshape_of(name, experts, outputs, inputs):
    weights, activations, group, asymmetric, _ = FORMATS[name]
    return QuantizedShape(weights, activations, outputs, inputs, group or inputs, experts, asymmetric)


def draw_projection(name, experts, outputs, inputs, rng):
    """It keeps the size of its inputs. Also its weights and biases in float64."""
    bias = rng.standard_normal((experts, outputs)).astype(jnp.bfloat16)
    if name == "bfloat16":
        weights = (rng.standard_normal((experts, outputs, inputs), np.float32) / inputs**0.5).astype(jnp.bfloat16)
        return Projection(jnp.asarray(weights), bias), (weights.astype(np.float64), bias.astype(np.float64))
    stored = draw_matrix(qshape_of(name, experts, outputs, inputs), FORMATS[name][-1], rng)
    field = "scales" if stored.global_scales is None else "global_scales"
    scales, norms = getattr(stored, field), np.linalg.norm(stored.weights(), axis=2, keepdims=True)
    stored = stored._replace(**{field: (scales / norms).astype(scales.dtype)})
    return Projection(stored.matrix(quantized), bias), (stored.weights(), bias.astype(np.float64))


def choices(tokens, top_k, experts, rng):
    """At random with some pairs to skip, all on the last experts, and none."""
    spread = np.argsort(rng.random((tokens, experts)), axis=1)[:, :top_k]
    spread[1::5], spread[::3, -1] = -1, -1
    return [spread, np.tile(np.arange(experts - top_k, experts), (tokens, 1)), np.full((tokens, top_k), -1)]


def interpret(function, *arguments):
    with interpreting_tiles():
        return np.asarray(function(*arguments))


def check(name, experts, top_k, embed, intermediate, gated, tokens, routings=slice(None), run_on_cpu=interpret):
    """Tokens without experts are NaN."""
    rng, activate = np.random.default_rng(tokens), swiglu if gated else relu2
    gate_up, (up, up_bias) = draw_projection(name, experts, intermediate * (1 + gated), embed, rng)
    down_proj, (down, down_bias) = draw_projection(name, experts, embed, intermediate, rng)
    mlp = ExpertsMlp(gate_up, down_proj, activate, gated)
    assert hopper.fuses(mlp)
    for ids in choices(tokens, top_k, experts, rng)[routings]:
        x, weights = rng.standard_normal((tokens, embed)).astype(jnp.bfloat16), rng.random(ids.shape, np.float32)
        x[(ids < 0).all(axis=1)] = np.nan
        arguments = x, Routing(ids.astype(np.int32), weights), mlp
        found = hopper.fused_experts(*arguments) if ON_GPU else run_on_cpu(hopper.fused_experts, *arguments)
        found = np.asarray(found, np.float64)
        wanted = np.zeros(x.shape)
        for expert in np.unique(ids[ids >= 0]):
            own, place = np.nonzero(ids == expert)
            projected = np.split(x[own].astype(np.float64) @ up[expert].T + up_bias[expert], 1 + gated, axis=1)
            hidden = projected[0] / (1 + np.exp(-projected[0])) * projected[1] if gated else projected[0].clip(0) ** 2
            wanted[own] += weights[own, place, None] * (hidden @ down[expert].T + down_bias[expert])
        rounding = {FP8: 0.06, INT8: 0.04}.get(FORMATS.get(name, [0, 0])[1], 0.008)  # of the activations
        assert (np.linalg.norm(found - wanted, axis=1) <= rounding * np.linalg.norm(wanted, axis=1)).all()


@pytest.mark.skipif(ON_GPU, reason="the kernels run for real")
@pytest.mark.parametrize(
    "case",
    [
        ("bfloat16", 4, 2, 320, 192, True, 1),
        ("bfloat16", 4, 2, 320, 192, True, 13),
        full(("bfloat16", 3, 2, 128, 448, False, 150)),
        full(("block-fp8", 4, 2, 256, 256, True, 21)),
        full(("int8-int8", 4, 2, 256, 128, True, 21)),
    ],
    ids=str,
)
def test_no_pair_is_dropped_in_the_interpreter(case, capfd):
    check(*case)
    assert "RACE DETECTED" not in capfd.readouterr().out


@pytest.mark.parametrize(
    "case",
    [
        ("mxfp4", 4, 3, 192, 64, True, 1),
        ("block-fp8", 16, 2, 128, 128, False, 2),
        *(full((name, 24, 2, 128, 128, True, 3)) for name in FORMATS),
    ],
    ids=str,
)
def test_a_few_tokens_are_multiplied_straight_from_their_experts(case):
    check(*case, run_on_cpu=emulate)


@pytest.mark.skipif(not ON_GPU, reason="it needs a Hopper GPU")
@pytest.mark.parametrize("name", ["bfloat16", *FORMATS])
@pytest.mark.parametrize(("tokens", "gated"), [(1, True), (4, False), (64, True), (700, False), (2048, True)])
def test_no_pair_is_dropped_on_the_chip(name, tokens, gated):
    check(name, 16, 4, 1152, 640, gated, tokens)


def lowers(name, tokens, activate):
    def projection(outputs, inputs):
        matrix = abstract_matrix(qshape_of(name, 32, outputs, inputs), FORMATS[name][-1], quantized)
        return Projection(matrix, jax.ShapeDtypeStruct((32, outputs), jnp.bfloat16))

    mlp = ExpertsMlp(projection(1280, 1152), projection(1152, 640), activate, gated=True)
    routing = Routing(*(jax.ShapeDtypeStruct((tokens, 4), dtype) for dtype in (jnp.int32, jnp.float32)))
    traced = jax.jit(hopper.fused_experts).trace(jax.ShapeDtypeStruct((tokens, 1152), jnp.bfloat16), routing, mlp)
    return "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.full
@pytest.mark.parametrize("tokens", [1, 64, 8192])
@pytest.mark.parametrize("name", FORMATS)
def test_quantized_experts_lower_for_cuda(name, tokens):
    assert lowers(name, tokens, swiglu)


@pytest.mark.parametrize("tokens", [1, 64])
def test_every_model_s_activation_lowers_within_the_kernels(tokens):
    def all_of_them(gate, up):
        return clamped_swiglu(gate, up) + sum(activate(gate) for activate in ACTIVATIONS.values())

    assert lowers("mxfp4", tokens, all_of_them)


def test_only_whole_strips_in_this_kernel_s_layout_are_fused():
    def mlp(intermediate, kernel=quantized):
        shapes = (2 * intermediate, 128), (128, intermediate)
        matrices = [abstract_matrix(qshape_of("fp8", 4, *shape), jnp.float32, kernel) for shape in shapes]
        return ExpertsMlp(*map(Projection, matrices), swiglu, gated=True)

    assert hopper.fuses(mlp(64))
    assert not hopper.fuses(mlp(96))
    assert not hopper.fuses(dataclasses.replace(mlp(64), down=mlp(64, quantized_xla).down))
