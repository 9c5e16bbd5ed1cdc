"""The LoRA kernels, against each token's own product in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from podserve.kernels.lora import hopper, xla
from podserve.kernels.lora.base import Factors, LoraMatrix, LoraShape

SLOTS, MATRICES, INDEX = 5, 2, 1
QKV, GATE_UP = LoraShape(192, (128, 64, 64), 16), LoraShape(128, (64, 64), 32)
DECODES = [3, -1, 0, 3, 4, 0, -1, 4]
# Decodes, then prompts of which one crosses tiles, and padding.
MIXED = [*DECODES, *[1] * 20, *[-1] * 9, *[3] * 40, *[-1] * 3]


def make_case(shape, slot_of_token, dtype):
    """Whatever the step must not read is NaN: the slots that it does not use, and the other matrix."""
    random = np.random.default_rng(0)
    tokens, outputs = len(slot_of_token), sum(shape.outputs)
    lora_a = np.full((SLOTS, MATRICES, len(shape.outputs), shape.rank, shape.inputs), np.nan)
    lora_b = np.full((SLOTS, MATRICES, shape.rank, outputs), np.nan)
    for slot in set(slot_of_token) - {-1}:
        lora_a[slot, INDEX] = random.normal(size=lora_a.shape[2:]) / shape.inputs**0.5
        lora_b[slot, INDEX] = random.normal(size=lora_b.shape[2:]) / shape.rank**0.5
    y, x = random.normal(size=(tokens, outputs)), random.normal(size=(tokens, shape.inputs))
    return y.astype(dtype), x.astype(dtype), Factors(lora_a.astype(dtype), lora_b.astype(dtype))


def truth(y, x, factors, shape, slot_of_token):
    y, x, lora_a, lora_b = (array.astype(np.float64) for array in (y, x, *factors))
    for token, slot in enumerate(slot_of_token):
        if slot >= 0:
            of_parts = np.split(lora_b[slot, INDEX], np.cumsum(shape.outputs)[:-1], axis=1)
            y[token] += np.concatenate([a @ x[token] @ b for a, b in zip(lora_a[slot, INDEX], of_parts, strict=True)])
    return y


def add_adapters(kernel, shape, y, x, factors, slot_of_token, **options):
    metadata = kernel.build_metadata(jnp.asarray(slot_of_token), len(factors.lora_a))
    return kernel.add_adapters(y, x, LoraMatrix(None, factors, np.int32([INDEX]), shape, kernel, metadata), **options)


@pytest.mark.parametrize("form", [xla.add_in_loop, xla.add_at_once])
@pytest.mark.parametrize("slot_of_token", [[2], [-1, 3], MIXED, [*MIXED, *[4] * 240, *[1] * 64]], ids=len)
def test_both_xla_forms_give_each_token_its_own_adapter(form, slot_of_token):
    shape = LoraShape(18, (7, 3, 5), 16)
    y, x, factors = make_case(shape, slot_of_token, np.float32)
    metadata = jax.jit(xla.build_metadata, static_argnums=1)(np.array(slot_of_token), SLOTS)
    with jax.default_matmul_precision("highest"):  # as in a program, or else a GPU rounds float32
        result = jax.jit(functools.partial(form, shape=shape))(y, x, factors, np.int32([INDEX]), metadata)
    np.testing.assert_allclose(result, truth(y, x, factors, shape, slot_of_token), atol=1e-5)


@pytest.mark.parametrize(
    ("shape", "slot_of_token", "act_fn"),
    [
        (QKV, [2], None),
        (GATE_UP, MIXED, jax.nn.silu),
        pytest.param(QKV, MIXED[:77], None, marks=pytest.mark.full),
        pytest.param(LoraShape(96, (32, 16), 48), DECODES, None, marks=pytest.mark.full),
        pytest.param(LoraShape(128, (128,), 256), DECODES, jax.nn.gelu, marks=pytest.mark.full),
        # Here the rings wrap around, and a thread block has several visits.
        pytest.param(LoraShape(2560, (64, 64), 256), [*DECODES * 16, *[1] * 8], None, marks=pytest.mark.full),
        pytest.param(LoraShape(64, (64,), 16), [-1] * 8, None, marks=pytest.mark.full),
    ],
)
def test_the_hopper_kernels_give_each_token_its_own_adapter(shape, slot_of_token, act_fn):
    y, x, factors = make_case(shape, slot_of_token, jnp.bfloat16)
    interpret = jax.default_backend() != "gpu"
    result = add_adapters(hopper, shape, y, x, factors, slot_of_token, act_fn=act_fn, interpret=interpret)
    check_bfloat16(result, truth(y, x, factors, shape, slot_of_token), act_fn)


@pytest.mark.parametrize(
    ("shape", "slot_of_token", "act_fn"),
    [
        (LoraShape(128, (128, 64, 64), 32), DECODES[:5], None),  # Its three slots take two strips.
        pytest.param(LoraShape(2560, (256, 256), 16), MIXED[:64], jax.nn.silu, marks=pytest.mark.full),
        pytest.param(LoraShape(96, (256,), 48), [2], None, marks=pytest.mark.full),
        pytest.param(LoraShape(64, (256,), 256), [-1, -1], None, marks=pytest.mark.full),
    ],
)
def test_they_also_do_the_base_product_of_one_tile(shape, slot_of_token, act_fn):
    _, x, factors = make_case(shape, slot_of_token, jnp.bfloat16)
    base = np.random.default_rng(1).normal(size=(sum(shape.outputs), shape.inputs)) / shape.inputs**0.5
    metadata = hopper.build_metadata(jnp.asarray(slot_of_token), SLOTS)
    weight = LoraMatrix(jnp.asarray(base, jnp.bfloat16), factors, np.int32([INDEX]), shape, hopper, metadata)
    assert hopper.takes_base(x, weight)
    result = hopper.linear(x, weight, act_fn, interpret=jax.default_backend() != "gpu")
    y = x.astype(np.float64) @ np.asarray(weight.base, np.float64).T
    check_bfloat16(result, truth(y, x, factors, shape, slot_of_token), act_fn)


def check_bfloat16(result, expected, act_fn):
    if act_fn:
        gate, up = np.split(expected, 2, axis=1)
        expected = act_fn(gate) * up
    np.testing.assert_allclose(np.asarray(result, np.float32), expected, atol=0.04, rtol=0.02)
