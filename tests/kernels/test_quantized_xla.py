"""The reference's and the CPU's products with zero points and global scales, against NumPy in float64."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from podserve.kernels.quantized_matmul import cpu, hopper, tpu, xla
from podserve.kernels.quantized_matmul.base import QuantizedShape
from support.quantized import FP4, FP8, INT4, INT8, abstract_matrix, bits_per_weight, draw_matrix

AWQ = QuantizedShape(INT4, None, 22, 96, 32, asymmetric=True), jnp.float16
NVFP4 = QuantizedShape(FP4, None, 22, 96, 16), FP8
PER_CHANNEL = QuantizedShape(INT8, None, 22, 96, 96, asymmetric=True), jnp.bfloat16
FORMS = pytest.mark.parametrize(
    ("kernel", "qshape", "scale_dtype"),
    [(cpu, *AWQ), (cpu, *NVFP4), (xla, *PER_CHANNEL), pytest.param(xla, *NVFP4, marks=pytest.mark.full)],
    ids=["awq", "nvfp4", "per-channel", "nvfp4-reference"],
)


def assert_products(found, x, weights):
    np.testing.assert_array_less(abs(found - x @ weights.T), 1e-5 * np.sqrt(x**2 @ weights.T**2) + 1e-30)


@FORMS
def test_a_dense_product_matches(kernel, qshape, scale_dtype):
    rng = np.random.default_rng(0)
    stored, x = draw_matrix(qshape, scale_dtype, rng), rng.standard_normal((3, qshape.inputs), np.float32)
    found = jax.jit(kernel.linear, static_argnums=2)(x, stored.matrix(kernel), jnp.float32)
    assert_products(found, x, stored.weights())


@FORMS
def test_each_expert_has_its_own_scales_and_zero_points(kernel, qshape, scale_dtype):
    rng = np.random.default_rng(0)
    stored = draw_matrix(replace(qshape, experts=3), scale_dtype, rng)
    x = rng.standard_normal((6, qshape.inputs), np.float32)
    found = np.asarray(kernel.grouped_matmul(x, stored.matrix(kernel), np.array([1, 0, 5])))
    assert_products(found[:1], x[:1], stored.weights()[0])
    assert_products(found[1:], x[1:], stored.weights()[2])


@FORMS
def test_parts_of_a_matrix_are_its_weights(kernel, qshape, scale_dtype):
    def take_parts(matrix):
        groups = xla.dequantize_groups(matrix, 2, slice(3, 8), jnp.float32)
        return xla.take_rows(matrix, jnp.array([21, 0, 22])), jnp.concatenate(groups, axis=2)

    stored = draw_matrix(qshape, scale_dtype, np.random.default_rng(0))
    weights, (rows, by_head) = stored.weights(), jax.jit(take_parts)(stored.matrix(kernel))
    np.testing.assert_allclose(rows, [weights[21], weights[0], np.zeros(qshape.inputs)], rtol=2e-7)
    np.testing.assert_allclose(by_head, weights.reshape(2, 11, -1)[:, 3:8], rtol=2e-7)


def test_asymmetric_weights_take_quantized_activations():
    rng = np.random.default_rng(0)
    stored = draw_matrix(replace(PER_CHANNEL[0], activations=INT8), jnp.float32, rng)
    kept = rng.integers(-100, 100, (3, 96)).astype(np.float32)
    x = kept + 0.25
    x[:, 0], kept[:, 0] = -127.5, -128  # Their scale is 1.
    assert_products(jax.jit(xla.linear, static_argnums=2)(x, stored.matrix(xla), jnp.float32), kept, stored.weights())


@pytest.mark.parametrize("kernel", [cpu, xla, hopper, tpu])
def test_four_bit_weights_stay_small_in_every_layout(kernel):
    nvfp4 = abstract_matrix(QuantizedShape(FP4, None, 1536, 2048, 16, 8), FP8, kernel)
    awq = abstract_matrix(QuantizedShape(INT4, None, 1536, 2048, 128, asymmetric=True), jnp.float16, kernel)
    assert 4.5 < bits_per_weight(nvfp4) <= 4.5 + 64 / 2048
    assert bits_per_weight(awq) == 4 + 24 / 128
