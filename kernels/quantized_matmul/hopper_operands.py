"""How weights and activations become operands for the tensor cores of a Hopper GPU.

Weights that must be widened are packed into 32-bit words, in pieces of 64 outputs by 64 inputs. A piece's words lie in
the order in which the 128 threads of a wgmma need them, so no thread needs another's. A word has several parts, each a
pair of neighbouring inputs with one in each half. Masks and shifts make a part into two tiny bfloat16 numbers, and one
fused multiply-add makes those the values, exactly. Ordinary conversions would not keep up with the memory.
"""

import functools
import math
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir.dialects import llvm
from jaxtyping import Array, Float, UInt32

from podserve.kernels.hopper import Ref
from podserve.kernels.quantized_matmul.base import QuantFormat, quantize_activations

PIECE = 64
LINE = 256  # words: the copy engine takes no longer axis
SHRINK = 64  # Values come out so many times too small, since bfloat16 has no factor of 2 ** 133.
ALIGNMENT = 4  # rows, whose scales the copy engine takes from a multiple of 16 bytes
# Threads read only what a barrier has ordered, so Pallas need add none.
COMPILER = plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane, unsafe_no_auto_barriers=True)


class Coding(NamedTuple):
    parts: tuple[dict[int, int], ...]  # for each shift to the left, the bits of the bfloat16 that it brings
    factor: float
    offset: float = 0


CODINGS = {  # Integers are counted from their least, as subnormal numbers. Floats keep their fields, with a wrong bias.
    "int8": Coding(({0: 0xFF}, {-8: 0xFF}), 2.0**133, -128),
    "int4": Coding(({0: 0xF}, {-4: 0xF}, {-8: 0xF}, {-12: 0xF}), 2.0**133, -8),
    "float8_e4m3fn": Coding(({0: 0x87F0}, {4: 0x80F0, -4: 0x0700}), 2.0**120),
    "float4_e2m1fn": Coding(({0: 0x81C0}, {3: 0x81C0}, {6: 0x81C0}, {1: 0x8000, -5: 0x0100, -4: 0x00C0}), 2.0**126),
}


def lines(format: QuantFormat) -> int:
    """Of one piece."""
    return PIECE * PIECE * format.bits // 32 // LINE


def _shifted(bits: Array, left: int) -> Array:
    return bits << left if left >= 0 else bits >> -left


def pack(codes: Array, format: QuantFormat) -> UInt32[Array, "strips lines LINE"]:
    """A strip is 64 outputs of one expert."""
    (parts, _, offset), sign = CODINGS[format.weights], 1 << format.bits - 1
    # Outputs are (strip, warp, half, row), and inputs (piece, part, load, column, lane, pair).
    shape = -1, 4, 2, 8, format.inputs // PIECE, len(parts), 4 // len(parts), 2, 4, 2
    codes = lax.bitcast_convert_type(codes, jnp.uint8).reshape(shape)

    def placed(part: int, pair: int) -> Array | int:
        code = codes[..., part, :, :, :, pair].astype(jnp.uint32)
        bits = code ^ sign if offset else code // sign << 15 | code % sign << 7 - jnp.finfo(format.weights).nmant
        return sum(_shifted(bits & mask, 16 * pair - left) for left, mask in parts[part].items())

    words = sum(placed(part, pair) for part, pair in np.ndindex(len(parts), 2))
    return jnp.einsum("swhrpdcl->spdwrlch", words).reshape(len(codes), -1, LINE)


def widen(words: UInt32[Array, "lines LINE"], format: QuantFormat) -> list[Float[Array, "PIECE columns"]]:
    """In a kernel: the values of each part of a piece, divided by `SHRINK`."""
    parts, factor, offset = CODINGS[format.weights]
    shape, layout = (PIECE, PIECE // len(parts)), mgpu.WGMMA_LAYOUT

    @plgpu.inline_mgpu(
        arg_types=(plgpu.Layout.WG_STRIDED(words.shape, vec_size=4),),
        return_type=plgpu.ShapeDtypeStruct(shape, jnp.bfloat16, plgpu.Layout.WGMMA),
    )
    def values(_: Any, bits: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        pair = layout.registers_element_type(mgpu.utils.dtype_to_ir_type(jnp.bfloat16))
        terms = [mgpu.c(term / SHRINK, pair) for term in (factor, offset)]
        singles = (mgpu.utils.vector_slice(four, slice(i, i + 1)) for four in bits.registers.flat for i in range(4))
        registers = np.array([llvm.intr_fma(mgpu.utils.bitcast(word, pair), *terms) for word in singles], object)
        registers = registers.reshape(layout.registers_shape(shape))
        return mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=None)

    fields = ([_shifted(words, left) & np.uint32(mask * 0x10001) for left, mask in part.items()] for part in parts)
    return [values(functools.reduce(operator.or_, each)) for each in fields]


def divisor(number: int, most: int) -> int:
    """The largest up to `most`, or 1."""
    return next(each for each in range(max(min(most, number), 1), 0, -1) if number % each == 0)


def quantize(x: Float[Array, "rows inputs"], format: QuantFormat) -> tuple[Array, Float[Array, "groups aligned_rows"]]:
    """As `quantize_activations`, of which XLA makes three or four kernels."""
    rows, group, dtype = len(x), format.group_size, jnp.dtype(format.activations)
    if group % 128 or (
        group < 1024 and rows * format.groups > 4096
    ):  # A thread block for each of many small groups is slower.
        quantized = quantize_activations(x, format)
        # XLA would drop a conversion to FP8 that a conversion back follows.
        return lax.optimization_barrier(quantized.qvalue), jnp.pad(quantized.scale.T, ((0, 0), (0, -rows % ALIGNMENT)))
    vector, whole = math.gcd(8, group // 128), dtype == jnp.int8
    shares = divisor(group // 128 // vector, min(8, 512 // rows))  # With few rows, several thread blocks divide each.
    width = group // shares

    def run(x: Ref, values: Ref, scales: Ref) -> None:
        row, index, share = (lax.axis_index(name) for name in ("row", "group", "share"))

        def load(start: Array, size: int) -> Array:
            layout = plgpu.Layout.WG_STRIDED((size,), vec_size=vector)
            return plgpu.load(x.at[row, pl.ds(start, size)], layout=layout, optimized=False).astype(jnp.float32)

        start = index * group + share * width
        own = load(start, width)
        scale = jnp.abs(load(index * group, group) if shares > 1 else own).max() / (127.5 if whole else 448)
        scales[index, row] = scale = jnp.where(scale < 2.0**-63, 1, scale)
        own = jnp.round(own / scale).clip(-128, 127).astype(jnp.int32) if whole else own / scale
        values[row, pl.ds(start, width)] = own.astype(dtype)

    return plgpu.kernel(
        run,
        out_type=(
            jax.ShapeDtypeStruct(x.shape, dtype),
            jax.ShapeDtypeStruct((format.groups, rows + -rows % ALIGNMENT), jnp.float32),
        ),
        grid=(shares, format.groups, rows),  # Only the last may exceed 65,535.
        grid_names=("share", "group", "row"),
        compiler_params=COMPILER,
        kernel_name="quantize_activations",
    )(x)
