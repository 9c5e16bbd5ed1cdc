"""Random quantized matrices, and the weights that they stand for by the formats' definitions, in float64."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from podserve.kernels.quantized_matmul.base import QuantizedShape, make_matrix

INT8, FP8, INT4, FP4 = "int8", "float8_e4m3fn", "int4", "float4_e2m1fn"
NIBBLES = {
    INT4: np.array([*range(8), *range(-8, 0)], np.float64),
    FP4: np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).ravel(),
}


def values_of(codes, weights):
    return NIBBLES[weights][codes] if weights in NIBBLES else codes.astype(np.float64)


def shape_of(qshape, last):
    return (qshape.experts, qshape.outputs, last) if qshape.experts else (qshape.outputs, last)


class Stored(NamedTuple):
    """A matrix as a checkpoint gives it."""

    qshape: QuantizedShape
    codes: np.ndarray
    scales: np.ndarray
    zero_points: np.ndarray | None
    global_scales: np.ndarray | None

    def weights(self):
        values = values_of(self.codes, self.qshape.weights).reshape(*self.scales.shape, -1)
        if self.zero_points is not None:
            values = values - self.zero_points[..., None]
        weights = (values * self.scales[..., None].astype(np.float64)).reshape(self.codes.shape)
        return weights if self.global_scales is None else weights * self.global_scales

    def matrix(self, kernel):
        return jax.jit(lambda codes, scales, *rest: make_matrix(codes, scales, self.qshape, kernel, *rest))(*self[1:])


def with_the_rest(qshape, codes, scales, rng):
    """Draw zero points for an asymmetric shape, and global scales beside FP8 scales. GPTQ's zero points reach 8."""
    zero_points = global_scales = None
    if qshape.asymmetric:
        least, most = (-8, 8) if qshape.bits == 4 else (-128, 127)
        zero_points = rng.integers(least, most, scales.shape, np.int8, endpoint=True)
    if scales.dtype == jnp.float8_e4m3fn:
        global_scales = rng.uniform(0.001, 0.004, shape_of(qshape, 1)).astype(np.float32)
    return Stored(qshape, codes, scales, zero_points, global_scales)


def draw_scales(qshape, dtype, rng):
    """Each output's are of one magnitude, so that none hides the others. Some are subnormal in FP8 and float16."""
    lowest, highest = {FP8: (-8, 6), "float16": (-20, 0)}.get(jnp.dtype(dtype).name, (0, 0))
    exponents = rng.uniform(lowest, highest, shape_of(qshape, 1)) + rng.uniform(-2, 2, shape_of(qshape, qshape.groups))
    signs = rng.choice([-1, 1], exponents.shape) if dtype == jnp.float16 else 1  # AutoRound writes both.
    return (signs * 2**exponents).astype(dtype)


def draw_matrix(qshape, scale_dtype, rng):
    shape = shape_of(qshape, qshape.inputs)
    if qshape.bits == 4:
        codes = rng.integers(16, size=shape, dtype=np.uint8)
    else:
        codes = rng.uniform(-128, 128, shape).astype(qshape.code_type)
    return with_the_rest(qshape, codes, draw_scales(qshape, scale_dtype, rng), rng)


def abstract_matrix(qshape, scale_dtype, kernel):
    def make():
        codes = jnp.zeros(shape_of(qshape, qshape.inputs), qshape.code_type)
        scales = jnp.zeros(shape_of(qshape, qshape.groups), scale_dtype)
        zero_points = jnp.zeros(scales.shape, jnp.int8) if qshape.asymmetric else None
        global_scales = jnp.zeros(shape_of(qshape, 1)) if scales.dtype == jnp.float8_e4m3fn else None
        return make_matrix(codes, scales, qshape, kernel, zero_points, global_scales)

    return jax.eval_shape(make)


def bits_per_weight(matrix):
    size = sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(matrix))
    return 8 * size / np.prod(shape_of(matrix.qshape, matrix.qshape.inputs))
