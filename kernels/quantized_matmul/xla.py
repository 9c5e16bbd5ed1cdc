"""Products with quantized matrices in plain XLA: the reference for the other kernels.

Values are `[*experts, outputs, inputs]`, and scales and zero points `[*experts, groups, outputs]`. With four bits, a
byte holds a value of each half of a row, so that unpacking interleaves nothing.
"""

import functools
from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
import qwix
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, Shaped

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


def repack_values(codes: Shaped[Array, "*experts outputs inputs"], qshape: QuantizedShape) -> Array:
    if qshape.bits == 8:
        return codes
    leading = [(0, 0)] * (codes.ndim - 1)
    low, high = jnp.split(jnp.pad(codes, [*leading, (0, qshape.inputs % 2)]), 2, axis=-1)
    return low | (high << 4)


def repack_scales(scales: Shaped[Array, "*experts outputs groups"], qshape: QuantizedShape) -> Array:
    return scales.mT


def _take_outputs(matrix: QuantizedMatrix, take: Callable[[Array, int], Array]) -> QuantizedMatrix:
    """`take` is given each array of a dense matrix, and the axis of its outputs."""
    others = jax.tree.map(lambda array: take(array, 1), replace(matrix, values=None))  # type: ignore[arg-type]
    return replace(others, values=take(matrix.values, 0))


def _unpack(values: Array, qshape: QuantizedShape) -> Array:
    """The values in their own type."""
    if qshape.bits == 8:
        return values.view(qshape.weights)
    codes = jnp.concatenate([values & 15, values >> 4], axis=-1)[..., : qshape.inputs]
    return lax.bitcast_convert_type(codes.astype(jnp.uint4), jnp.dtype(qshape.weights))


def _whole_scales(matrix: QuantizedMatrix) -> Float[Array, "*experts groups outputs"]:
    """In float32, and times the global scales."""
    scales = matrix.scales.view(jnp.float8_e4m3fn) if matrix.scales.dtype == jnp.uint8 else matrix.scales
    scales = scales.astype(jnp.float32)
    return scales if matrix.global_scales is None else scales * matrix.global_scales


def _as_qarray(matrix: QuantizedMatrix) -> qwix.QArray:
    values, zero_points = _unpack(matrix.values, matrix.qshape), None
    if matrix.zero_points is not None:  # Qwix wants one type for both, and a zero point may lie outside four bits.
        values, zero_points = values.astype(jnp.int8), matrix.zero_points.mT
    return qwix.QArray(values, _whole_scales(matrix).mT, zero_points)


def dequantize(matrix: QuantizedMatrix, dtype: DTypeLike) -> Float[Array, "*experts outputs inputs"]:
    return qwix.dequantize(_as_qarray(matrix)).astype(dtype)


def take_rows(matrix: QuantizedMatrix, indices: Int[Array, " rows"]) -> Float[Array, "rows inputs"]:
    """The rows in float32. An index past the end gives zeros."""
    rows = _take_outputs(matrix, lambda array, axis: jnp.take(array, indices, axis, mode="fill", fill_value=0))
    return dequantize(rows, jnp.float32)


def dequantize_groups(
    matrix: QuantizedMatrix, heads: int, part: slice, dtype: DTypeLike
) -> list[Float[Array, "heads outputs group_size"]]:
    """Each group's weights, for a part of each head's outputs.

    XLA widens a group within the product that uses it, but would write out anything that was widened before a slice.
    """
    qshape = matrix.qshape

    def by_head(array: Array) -> Array:
        return array.reshape(qshape.groups, heads, -1, 1)[:, :, part]

    values = _unpack(matrix.values.reshape(heads, -1, matrix.values.shape[1])[:, part], qshape)
    if qshape.bits == 4:
        values = values.astype(jnp.float32)
    groups = [group.astype(jnp.float32) for group in jnp.split(values, qshape.groups, axis=2)]
    if matrix.zero_points is not None:
        groups = [group - zero for group, zero in zip(groups, by_head(matrix.zero_points), strict=True)]
    return [(group * scale).astype(dtype) for group, scale in zip(groups, by_head(_whole_scales(matrix)), strict=True)]


def linear(x: Float[Array, "tokens inputs"], matrix: QuantizedMatrix, dtype: DTypeLike) -> Array:
    """A GPU and a TPU widen the values within the product, if each output has one scale."""
    qshape = matrix.qshape
    if qshape.groups > 1:
        return linear_in_bands(x, matrix, dtype)

    def in_8_bits(x: Array, matrix: QuantizedMatrix) -> Array:
        weights = _as_qarray(matrix)
        return qwix.dot_general(quantize_activations(x, qshape), weights, (((1,), (1,)), ((), ()))).astype(dtype)

    def widened(x: Array, matrix: QuantizedMatrix) -> Array:
        values = _unpack(matrix.values, qshape).astype(x.dtype)
        if matrix.zero_points is not None:
            values -= matrix.zero_points.T  # Even bfloat16 holds the difference of two bytes.
        y = matmul.linear(fake_quantize_activations(x, qshape), values, jnp.float32)
        return (y * _whole_scales(matrix)).astype(dtype)

    if qshape.activations != qshape.weights or qshape.asymmetric:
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
        rows = _take_outputs(matrix, lambda array, axis: lax.dynamic_slice_in_dim(array, band * height, height, axis))
        weights = dequantize(rows, x.dtype)
        return lax.dynamic_update_slice_in_dim(y, matmul.linear(x, weights, dtype), band * height, axis=1)

    return lax.fori_loop(0, -(-outputs // height), fill, jnp.zeros((len(x), outputs), dtype))


@jax.jit
def grouped_matmul(x: Float[Array, "rows inputs"], matrix: QuantizedMatrix, sizes: Int[Array, " experts"]) -> Array:
    def matrix_of(expert: Array) -> Array:
        return dequantize(jax.tree.map(lambda array: array[expert], matrix), x.dtype)

    return moe.multiply_by_expert(fake_quantize_activations(x, matrix.qshape), matrix_of, matrix.qshape.outputs, sizes)
