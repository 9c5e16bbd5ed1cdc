"""Compiles quantized products or quantization itself for a topology, and checks that no matrix is copied or widened.

It is a process of its own, since libtpu reads its variables once.
"""

import math
import os
import re
import sys

os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1", ALLOW_MULTIPLE_LIBTPU_LOAD="1")
os.environ.update(TPU_ACCELERATOR_TYPE="v6e-4", TPU_WORKER_HOSTNAMES="localhost", TPU_WORKER_ID="0")

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.topologies import get_topology_desc

from podserve.kernels.matmul import linear
from podserve.kernels.quantized_matmul import base as quantized
from podserve.kernels.quantized_matmul.base import QuantFormat
from podserve.worker.distributed.mesh import StageMesh

INT8, FP8, INT4, FP4 = TYPES = "int8", "float8_e4m3fn", "int4", "float4_e2m1fn"
BF16, F32 = jnp.dtype(jnp.bfloat16), jnp.dtype(jnp.float32)

# The rows, the format, the type of the scales and perhaps that of the activations, which may not have a matrix's size.
PRODUCTS = [
    (6, QuantFormat(FP4, None, 2880, 2880, 32, 128), BF16),  # GPT-OSS
    (64, QuantFormat(FP8, FP8, 576, 7168, 128), F32),  # DeepSeek-V3
    (1500, QuantFormat(INT8, INT8, 2688, 1856, 1856, 128), F32),  # Nemotron-3-Nano
    (4, QuantFormat(INT8, None, 28672, 4096, 4096), F32),  # Llama
    (8192, QuantFormat(FP4, None, 5760, 2880, 32, 32), BF16),
    (256, QuantFormat(FP4, None, 1536, 2880, 32, 128), BF16),
    (1024, QuantFormat(FP4, None, 2880, 768, 32, 128), BF16),
    (4, QuantFormat(FP8, FP8, 1536, 7168, 128), F32),
    (2048, QuantFormat(FP8, FP8, 3072, 1536, 128), F32),
    (16, QuantFormat(FP8, FP8, 7168, 2048, 128), F32),
    (2048, QuantFormat(FP8, FP8, 4608, 7168, 128), F32),
    (512, QuantFormat(FP8, FP8, 7168, 2304, 128), F32),
    (8, QuantFormat(FP8, FP8, 512, 7168, 128), F32),
    (2048, QuantFormat(FP8, FP8, 7168, 256, 128), F32),
    *(
        (rows, QuantFormat(weights, FP8, outputs, inputs, group, experts), scales)
        for weights, group, scales in [(FP8, 128, F32), (FP4, 256, BF16)]
        for rows, experts, outputs, inputs in [
            (16384, 16, 4096, 7168),
            (6, 4, 7168, 2048),
            (512, 256, 512, 7168),
            (16384, 256, 7168, 256),
        ]
    ),
    *(
        (rows, QuantFormat(weights, None, outputs, inputs, group), BF16)
        for weights, group in [(INT4, 128), (FP4, 32)]
        for rows, outputs, inputs in [
            (4, 28672, 4096),
            (2048, 4096, 14336),
            (256, 3584, 8192),
            (32, 8192, 1792),
            (2048, 8192, 28672),
            (64, 128256, 4096),
            (4, 64, 2048),
        ]
    ),
    (4096, QuantFormat(INT8, INT8, 28672, 4096, 4096, 8), F32),  # Mixtral
    (8, QuantFormat(FP8, FP8, 4096, 14336, 14336, 8), F32),
    (4096, QuantFormat(INT8, None, 4096, 14336, 14336, 8), BF16),
    (6, QuantFormat(FP8, None, 1856, 2688, 2688, 128), BF16),
    *(
        (rows, QuantFormat(weights, activations, outputs, inputs, inputs), F32)
        for weights in (INT8, FP8)
        for activations in (None, weights)
        for rows, outputs, inputs in [(4, 128256, 4096), (2048, 4096, 14336), (16, 2880, 2880)]
    ),
    (2048, QuantFormat(INT8, None, 4096, 32768, 16), F32, F32),  # the most that vector memory must hold
    (2048, QuantFormat(FP4, None, 4096, 3072, 32), BF16, F32),
    (64, QuantFormat(INT8, INT8, 1024, 1024, 128), F32, F32),
    (64, QuantFormat(FP8, FP8, 1024, 1024, 1024), F32, F32),
    (20, QuantFormat(INT4, INT8, 1024, 3696, 3696), F32),  # with a part of a tile of inputs
    (20, QuantFormat(INT4, None, 1024, 1376, 32), BF16),
]
# Each pair of types, with each way to apply the scales.
FORMATS = [
    (24, QuantFormat(weights, activations, 256, 1536, group, 4), BF16)
    for weights in TYPES
    for activations in (None, INT8, FP8)
    for group in (1536, 512, 64)
]
ENCODINGS = [
    (QuantFormat(FP4, None, 5760, 2880, 32, 32), BF16),
    (QuantFormat(FP8, FP8, 4096, 7168, 128, 16), F32),
    (QuantFormat(INT4, None, 28672, 4096, 128, 8), BF16),
    (QuantFormat(INT8, INT8, 4096, 14336, 14336, 8), F32),
    (QuantFormat(FP4, FP8, 7168, 2048, 256, 64), BF16),
]


def makers(text, size, types=r"\w+"):
    """The operations outside fusions whose result has this size. A copy in vector memory is not in `temp_size`."""
    text = re.sub(r"^%\w*(fused|fusion).*?^}", "", text, flags=re.MULTILINE | re.DOTALL)
    results = re.findall(rf"= (?:{types})\[([\d,]+)\]\S* ([\w-]+)\(", text)
    return {operation for shape, operation in results if math.prod(map(int, shape.split(","))) == size}


def encoder(mesh, format, scale_dtype, dtype=BF16):
    """The function that loads a matrix, and the types of its argument and its result."""
    module, line = mesh.kernels.quantized_matmul(format, dtype)
    assert line == "Pallas TPU"

    def encode(weights):
        codes, scales = quantized.quantize_weights(
            weights, quantized.group_absmax(weights, format), format, scale_dtype
        )
        return quantized.make_matrix(codes, scales, format, module)

    weights = mesh.type((format.experts,) * bool(format.experts) + (format.outputs, format.inputs), BF16)
    matrix = jax.eval_shape(encode, jax.ShapeDtypeStruct(weights.shape, BF16))
    return encode, weights, jax.tree.map(lambda array: mesh.type(array.shape, array.dtype), matrix)


def compile_encoding(mesh, format, scale_dtype):
    """An expert at a time. All at once would take up to three times the input."""
    encode, weights, matrix = encoder(mesh, format, scale_dtype)
    program = mesh.program(lambda weights: lax.map(encode, weights), (weights,), matrix)
    memory = program.lower(weights).compile().memory_analysis()
    print(f"  temporaries are {memory.temp_size_in_bytes / memory.argument_size_in_bytes:.2f} of the input", flush=True)
    retiled = mesh.jax_mesh.devices.flat[0].device_kind == "TPU7x"  # XLA may copy the input to taller tiles for a loop.
    assert memory.temp_size_in_bytes <= (retiled + 0.5) * memory.argument_size_in_bytes


def compile_product(mesh, rows, format, scale_dtype, dtype=BF16):
    _, weights, matrix = encoder(mesh, format, scale_dtype, dtype)

    def once(x, sizes, turns, matrix):
        return matrix.kernel.grouped_matmul(x, matrix, sizes) if format.experts else linear(x, matrix)

    def looped(x, sizes, turns, matrix):
        def turn(index, y):
            return once(x + y[:, :1], sizes + index, turns, matrix)

        return lax.fori_loop(0, turns, turn, jnp.zeros((rows, format.outputs), dtype))

    x, y = mesh.type((rows, format.inputs), dtype), mesh.type((rows, format.outputs), dtype)
    arguments = x, mesh.type((max(format.experts, 1),), jnp.int32), mesh.type((), jnp.int32), matrix
    held = mesh.program(lambda matrix: matrix, (matrix,), matrix).lower(matrix).compile().memory_analysis()
    promised = weights.size * (format.bits / 8 + scale_dtype.itemsize / format.group_size)
    print(f"  {held.argument_size_in_bytes / promised:.3f} of the format's size", flush=True)
    tiling = (1 + -format.outputs % 128 / format.outputs) * (1 + -format.inputs % 64 / format.inputs)
    assert held.argument_size_in_bytes <= 1.02 * promised * tiling
    harmless = {"parameter", "bitcast", "get-tuple-element"}
    if not format.experts and format.groups == 1 and format.bits == 8:
        harmless.add("copy-done")  # For a product of its own, XLA may fetch the bytes into vector memory ahead of time.
    for layer in (once, looped):
        with jax.default_matmul_precision("highest" if dtype == F32 else "default"):
            program = mesh.program(layer, arguments, y).lower(*arguments).compile()
        temporaries, text = program.memory_analysis().temp_size_in_bytes, program.as_text()
        print(f"  {layer.__name__}: {temporaries / 2**20:.1f} MiB of temporaries", flush=True)
        assert temporaries < 4 * (x.size + y.size) + promised / 10 + 2**20
        found = makers(text, matrix.values.size, "u8|s8|f8e4m3fn")
        assert "parameter" in found and found <= harmless, found
        for size in (weights.size, matrix.values.size * 8 // format.bits):
            assert makers(text, size) <= harmless and not makers(text, size, "bf16|f32|s32")


if __name__ == "__main__":
    topology, kind, cases = sys.argv[1:]
    mesh = StageMesh(get_topology_desc(topology, "tpu").devices[:1])
    chosen = slice(*(int(bound) if bound else None for bound in cases.split(":")))
    for case in {"products": PRODUCTS, "formats": FORMATS, "encodings": ENCODINGS}[kind][chosen]:
        print(*case, flush=True)
        (compile_encoding if kind == "encodings" else compile_product)(mesh, *case)
