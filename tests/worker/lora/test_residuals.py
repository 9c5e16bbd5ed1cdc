"""The pass that gives the residual to the Hopper kernel keeps what a step computes."""

import jax
import jax.numpy as jnp
import numpy as np

from podserve.kernels.lora import hopper
from podserve.kernels.lora.base import Factors, LoraMatrix, LoraShape
from podserve.worker.lora.residuals import fuse_residuals

SHAPE = LoraShape(64, (64,), 16)


def test_a_residual_goes_into_the_kernel_unless_the_product_has_another_reader():
    random, interpret = np.random.default_rng(0), jax.default_backend() != "gpu"
    sizes = (2, 64), (2, 64), (2, 64), (1, 1, 1, 16, 64), (1, 1, 16, 64)
    arrays = [(random.normal(size=size) / 2).astype(jnp.bfloat16) for size in sizes]

    @jax.jit  # as a layer is
    def step(residual, y, x, *factors):
        metadata = hopper.build_metadata(jnp.array([-1, 0]), 1)
        weight = LoraMatrix(None, Factors(*factors), np.int32([0]), SHAPE, hopper, metadata)
        alone, shared = (hopper.add_adapters(y, x, weight, interpret=interpret) for _ in range(2))
        return residual + alone, shared + residual, shared

    def count_adds(function):
        (call,) = jax.make_jaxpr(function)(*arrays).eqns
        adds = [equation for equation in call.params["jaxpr"].eqns if equation.primitive.name == "add"]
        return sum(add.outvars[0].aval.dtype == jnp.bfloat16 for add in adds)

    fused = fuse_residuals(step, interpret)
    assert (count_adds(step), count_adds(fused)) == (2, 1)
    residual, y, x, lora_a, lora_b = (array.astype(np.float64) for array in arrays)
    product = y + x @ lora_a[0, 0, 0].T @ lora_b[0, 0] * [[0], [1]]
    for result, expected in zip(fused(*arrays), [residual + product, residual + product, product], strict=True):
        np.testing.assert_allclose(np.asarray(result, np.float32), expected, atol=0.04, rtol=0.02)
