"""One token's norms, gates, biases and residual adds run inside the products beside them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from podserve.kernels.matmul import gated_linear, linear
from podserve.kernels.moe.base import ExpertsMlp, Projection, Routing, swiglu
from podserve.kernels.moe.hopper import fused_experts
from podserve.kernels.norm import rms_norm
from podserve.worker.compilation.fusion import fuse_matvecs

ON_GPU = jax.default_backend() == "gpu"
EPS = 0.25  # large enough to show in the outputs


def project(hidden, gain, weight, residual):
    return linear(rms_norm(hidden, gain.astype(jnp.float32), EPS), weight)


def gate(hidden, gain, weight, residual):
    return gated_linear(rms_norm(hidden, gain.astype(jnp.float32), EPS), weight, None, jax.nn.silu)


def add(hidden, gain, weight, residual):
    return residual + linear(hidden, weight)


def add_bias_too(hidden, gain, weight, residual):
    return residual + (linear(hidden, weight) + gain[: len(weight)])


def route(hidden, gain, weight, residual):
    return linear(rms_norm(hidden, gain.astype(jnp.float32), EPS), weight, jnp.float32)


def experts(hidden, gain, gate_up, down, ids, weights):
    mlp = ExpertsMlp(Projection(gate_up), Projection(down), swiglu, gated=True)
    return hidden + fused_experts(rms_norm(hidden, gain.astype(jnp.float32), EPS), Routing(ids, weights), mlp)


def types(inputs, outputs, dtype=jnp.bfloat16):
    shapes = (1, inputs), (inputs,), (outputs, inputs), (1, outputs)
    return [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]


def for_gpu(function, arguments):
    return jax.jit(fuse_matvecs(function)).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize(
    ("chain", "inputs"), [(project, 4096), (gate, 2560), (add, 14336), (add_bias_too, 1032), (route, 2880)]
)
def test_a_fused_chain_agrees_with_float64(chain, inputs):
    random = np.random.default_rng(0)
    hidden, gain, weight, residual = (
        random.standard_normal(type_.shape) for type_ in types(inputs, 512 if ON_GPU else 4)
    )
    arguments = [array.astype(jnp.bfloat16) for array in (hidden, gain, weight / inputs**0.5, residual)]
    hidden, gain, weight, residual = (array.astype(np.float64) for array in arguments)
    projected = hidden / np.sqrt(np.mean(hidden**2) + EPS) * gain @ weight.T
    first, second = np.split(projected, 2, axis=1)
    wanted = {
        project: projected,
        route: projected,
        gate: first / (1 + np.exp(-first)) * second,
        add: residual + hidden @ weight.T,
        add_bias_too: residual + hidden @ weight.T + gain[: len(weight)],
    }
    got = jax.jit(fuse_matvecs(chain, interpret=not ON_GPU))(*arguments)
    assert got.dtype == (jnp.float32 if chain is route else jnp.bfloat16)
    np.testing.assert_allclose(np.asarray(got, np.float64), wanted[chain], rtol=2**-8, atol=1e-4)


def expert_arguments(ids, embed=1032, intermediate=256):
    """Expert 0 is NaN, and none chooses it."""
    random = np.random.default_rng(0)
    shapes = (1, embed), (embed,), (4, 2 * intermediate, embed), (4, embed, intermediate)
    hidden, gain, gate_up, down = (random.standard_normal(shape) for shape in shapes)
    gate_up[0], down[0] = np.nan, np.nan
    arrays = hidden, gain, gate_up / embed**0.5, down / intermediate**0.5
    return *(array.astype(jnp.bfloat16) for array in arrays), np.int32([ids]), random.random((1, len(ids)), np.float32)


@pytest.mark.parametrize("ids", [[3, -1, 1], *([[-1, -1], [2], [1, 2, 3] * 8] if ON_GPU else [])], ids=str)
def test_narrow_experts_with_their_norm_and_residual_agree_with_float64(ids):
    arguments = expert_arguments(ids)
    hidden, gain, gate_up, down, _, weights = (array.astype(np.float64) for array in arguments)
    normalized, wanted = hidden / np.sqrt(np.mean(hidden**2) + EPS) * gain, hidden.copy()
    for expert, weight in zip(ids, weights[0], strict=True):
        if expert >= 0:
            first, second = np.split(normalized @ gate_up[expert].T, 2, axis=1)
            wanted += weight * (first / (1 + np.exp(-first)) * second) @ down[expert].T
    got = jax.jit(fuse_matvecs(experts, interpret=not ON_GPU))(*arguments)
    assert np.linalg.norm(np.asarray(got, np.float64) - wanted) < 0.004 * np.linalg.norm(wanted)


def test_narrow_experts_take_two_launches():
    text = for_gpu(experts, expert_arguments([3, 1]))
    assert text.count("@mosaic_gpu") == 2
    assert "stablehlo.reduce" not in text
    assert "stablehlo.add" not in text


def test_a_product_is_not_computed_again_for_a_later_sum():
    def layer(hidden, gain, weight, residual):
        residual += linear(hidden, weight)
        return residual + jnp.tanh(residual)

    assert for_gpu(layer, types(2048, 512)).count("call @fused_matvec") == 1


@pytest.mark.parametrize("chain", [project, gate, add, add_bias_too, route])
def test_nothing_of_a_chain_is_left_to_xla_even_in_a_jitted_layer(chain):
    text = for_gpu(jax.jit(chain), types(2048, 512))
    assert text.count("@mosaic_gpu") == 1
    assert "stablehlo.reduce" not in text
    assert "stablehlo.add" not in text


@pytest.mark.parametrize(
    "arguments", [types(960, 512), types(2884, 512), types(2048, 511), types(2048, 8192), types(2048, 512, jnp.float32)]
)
def test_products_that_the_kernel_cannot_take_are_left_to_xla(arguments):
    assert "@mosaic_gpu" not in for_gpu(add, arguments)


def test_a_norm_whose_gain_is_computed_is_left_to_xla():
    def gemma(hidden, gain, weight, residual):
        return linear(rms_norm(hidden, gain.astype(jnp.float32) + 1, EPS), weight)

    assert "@mosaic_gpu" not in for_gpu(gemma, types(2048, 512))
