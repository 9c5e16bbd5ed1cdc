"""Products with quantized matrices in plain XLA: the reference for the other kernels.

Values are `[*experts, outputs, inputs]` and scales `[*experts, groups, outputs]`. With four bits, a byte holds a value
of each half of a row, so that unpacking interleaves nothing.
"""

import functools
from dataclasses import replace

import jax
import jax.numpy as jnp
import qwix
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from podserve.kernels import matmul
from podserve.kernels.device import Device
from podserve.kernels.moe import xla as moe
from podserve.kernels.quantized_matmul.base import (
    QuantizedMatrix,
    QuantizedShape,
    fake_quantize_activations,
    quantize_activations,
)

BAND_WEIGHTS = 2**18  # So many stay in a CPU's cache once they are widened.


def unsupported_reason(device: Device, qshape: QuantizedShape, dtype: jnp.dtype) -> None:
    """The reference supports every shape."""


def repack(
    codes: Array, scales: Float[Array, "*experts outputs groups"], qshape: QuantizedShape
) -> tuple[Array, Array]:
    if qshape.bits == 4:
        leading = [(0, 0)] * (codes.ndim - 1)
        low, high = jnp.split(jnp.pad(codes, [*leading, (0, qshape.inputs % 2)]), 2, axis=-1)
        codes = low | (high << 4)
    return codes, scales.mT


def _widen(values: Array, qshape: QuantizedShape, dtype: DTypeLike) -> Array:
    """Without their scales."""
    if qshape.bits == 8:
        return values.view(qshape.weights).astype(dtype)
    codes = jnp.concatenate([values & 15, values >> 4], axis=-1)[..., : qshape.inputs]
    return lax.bitcast_convert_type(codes.astype(jnp.uint4), jnp.dtype(qshape.weights)).astype(dtype)


def dequantize(matrix: QuantizedMatrix, dtype: DTypeLike) -> Float[Array, "*experts outputs inputs"]:
    values, scales = _widen(matrix.values, matrix.qshape, jnp.float32), matrix.scales.mT.astype(jnp.float32)
    return (values.reshape(*scales.shape, -1) * scales[..., None]).reshape(values.shape).astype(dtype)


def take_rows(matrix: QuantizedMatrix, indices: Int[Array, " rows"]) -> Float[Array, "rows inputs"]:
    """The rows in float32. An index past the end gives zeros."""
    scales = matrix.scales.at[:, indices].get(mode="fill", fill_value=0)
    return dequantize(replace(matrix, values=matrix.values.at[indices].get(mode="clip"), scales=scales), jnp.float32)


def dequantize_groups(
    matrix: QuantizedMatrix, heads: int, part: slice, dtype: DTypeLike
) -> list[Float[Array, "heads outputs group_size"]]:
    """Each group's weights, for a part of each head's outputs.

    XLA widens a group within the product that uses it, but would write out anything that was widened before a slice.
    """
    qshape = matrix.qshape
    values = matrix.values.reshape(heads, -1, matrix.values.shape[1])[:, part]
    scales = matrix.scales.reshape(qshape.groups, heads, -1, 1)[:, :, part].astype(jnp.float32)
    values = _widen(values, qshape, qshape.weights if qshape.bits == 8 else jnp.float32)
    groups = jnp.split(values, qshape.groups, axis=2)
    return [(group.astype(jnp.float32) * scale).astype(dtype) for group, scale in zip(groups, scales, strict=True)]


def linear(x: Float[Array, "tokens inputs"], matrix: QuantizedMatrix, dtype: DTypeLike) -> Array:
    """A GPU and a TPU widen the values within the product, if each output has one scale."""
    qshape = matrix.qshape
    if qshape.groups > 1:
        return linear_in_bands(x, matrix, dtype)

    def in_8_bits(x: Array, matrix: QuantizedMatrix) -> Array:
        weights = qwix.QArray(matrix.values, matrix.scales.T.astype(jnp.float32))
        return qwix.dot_general(quantize_activations(x, qshape), weights, (((1,), (1,)), ((), ()))).astype(dtype)

    def widened(x: Array, matrix: QuantizedMatrix) -> Array:
        y = matmul.linear(fake_quantize_activations(x, qshape), _widen(matrix.values, qshape, x.dtype), jnp.float32)
        return (y * matrix.scales).astype(dtype)

    if qshape.activations != qshape.weights:
        return widened(x, matrix)
    # For a GPU, XLA takes minutes to compile a product in FP8.
    return lax.platform_dependent(x, matrix, tpu=in_8_bits, default=in_8_bits if qshape.weights == "int8" else widened)


@functools.partial(jax.jit, static_argnames="dtype")
def linear_in_bands(x: Float[Array, "tokens inputs"], matrix: QuantizedMatrix, dtype: DTypeLike) -> Array:
    """Widen a band of a few outputs at a time. Without a loop, XLA would begin a step by widening all of the model."""
    x = fake_quantize_activations(x, matrix.qshape)
    outputs, inputs = matrix.qshape.outputs, matrix.qshape.inputs
    band_weights = BAND_WEIGHTS * -(-len(x) // 64)  # More tokens get larger bands.
    bands = min(max(outputs * inputs // band_weights, 2), outputs)  # XLA would unroll a loop of one.
    height = -(-outputs // bands)

    def fill(band: Array, y: Array) -> Array:
        values = lax.dynamic_slice_in_dim(matrix.values, band * height, height)
        scales = lax.dynamic_slice_in_dim(matrix.scales, band * height, height, axis=1)
        weights = dequantize(replace(matrix, values=values, scales=scales), x.dtype)
        return lax.dynamic_update_slice_in_dim(y, matmul.linear(x, weights, dtype), band * height, axis=1)

    return lax.fori_loop(0, -(-outputs // height), fill, jnp.zeros((len(x), outputs), dtype))


@jax.jit
def grouped_matmul(x: Float[Array, "rows inputs"], matrix: QuantizedMatrix, sizes: Int[Array, " experts"]) -> Array:
    def matrix_of(expert: Array) -> Array:
        return dequantize(replace(matrix, values=matrix.values[expert], scales=matrix.scales[expert]), x.dtype)

    return moe.multiply_by_expert(fake_quantize_activations(x, matrix.qshape), matrix_of, matrix.qshape.outputs, sizes)
