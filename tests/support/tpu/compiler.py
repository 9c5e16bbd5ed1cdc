"""Checks that need libtpu: that the TPU compiler takes a program, and copies no KV cache, pool or matrix.

Run as `python -m support.tpu.compiler CHECK ARGUMENT...`, in the planner's environment for the compiler. It is a
process of its own, since libtpu reads its variables once.
"""

import json
import math
import re
import sys

import jax

from podserve.config.chips import GENERATIONS, MIB, V7X
from podserve.config.settings import parse_settings
from podserve.kernels.quantized_matmul import xla
from podserve.kernels.quantized_matmul.base import QuantizedMatrix
from podserve.worker.compilation.abstract_stage import build_abstract_stage
from podserve.worker.compilation.inspection import inspect_program
from podserve.worker.distributed.mesh import shard_bytes, shard_shape
from support.quantized import abstract_matrix, bits_per_weight
from support.tpu import kernels

NOT_COPIES = {"parameter", "bitcast", "get-tuple-element"}
WIDE, NARROW = "bf16|f32|s32", "u8|s8|f8e4m3fn"


def written_arrays(text, types, in_tuples=False):
    """The shape and the operation of each array of these types that is written. Inside a fusion, nothing is.

    A copy in vector memory is missing from the size of the temporaries, so only the text shows it.
    """
    fused = set(re.findall(r" fusion\(.*calls=(%[\w.-]+)", text))
    for computation in text.split("\n\n"):
        if computation.strip().partition(" ")[0] in fused:
            continue
        for result, operation in re.findall(r"^ +(?:ROOT )?%\S+ = (.*?) ([a-z][\w-]*)\(", computation, re.M):
            if result.startswith("(") and not in_tuples:
                continue
            for shape in re.findall(rf"\b(?:{types})\[([\d,]+)\]", result):
                yield tuple(map(int, shape.split(","))), operation


def makers(program, size, types):
    return {operation for shape, operation in written_arrays(program.as_text(), types) if math.prod(shape) == size}


def temporaries(program):
    return program.memory_analysis().temp_size_in_bytes


def check_attention(mesh, *case):
    traced = kernels.attention(mesh, *case)
    cache = jax.tree.leaves(traced.args_info)[0]
    assert temporaries(mesh.lower(traced).compile()) < math.prod(cache.shape) * cache.dtype.itemsize / 20


def check_experts(mesh, rows, count, up, down):
    for in_loop in (False, True):
        program = mesh.lower(kernels.experts(mesh, rows, count, up, down, in_loop)).compile()
        assert temporaries(program) < 2 * rows * (sum(up) + sum(down)) + count * math.prod(down) / 10
        for shape in (up, down):
            found = makers(program, count * math.prod(shape), "bf16")
            assert "parameter" in found and found <= NOT_COPIES, found


def check_product(mesh, rows, qshape, *types):
    matrix, weights = kernels.matrix_type(mesh, qshape, *types), (qshape.experts or 1) * qshape.outputs * qshape.inputs
    held = mesh.program(lambda matrix: matrix, (matrix,), matrix).lower(matrix).compile().memory_analysis()
    promised = weights * bits_per_weight(abstract_matrix(qshape, types[0], xla)) / 8
    padding = (1 + -qshape.outputs % 128 / qshape.outputs) * (1 + -qshape.inputs % 64 / qshape.inputs)
    assert held.argument_size_in_bytes <= 1.02 * promised * padding

    harmless = set(NOT_COPIES)
    if not qshape.experts and qshape.groups == 1 and qshape.bits == 8:
        harmless.add("copy-done")  # For a product of its own, XLA may fetch the bytes into vector memory ahead of time.
    for in_loop in (False, True):
        program = mesh.lower(kernels.product(mesh, rows, qshape, *types, in_loop=in_loop)).compile()
        assert temporaries(program) < 4 * rows * (qshape.inputs + qshape.outputs) + promised / 10 + MIB
        found = makers(program, matrix.values.size, NARROW)
        assert "parameter" in found and found <= harmless, found
        for size in (weights, matrix.values.size * 8 // qshape.bits):
            assert makers(program, size, r"\w+") <= harmless
            assert not makers(program, size, WIDE)


def check_quantizing(mesh, *case):
    """All the experts at once would take up to three times the input."""
    memory = mesh.lower(kernels.quantizing(mesh, *case)).compile().memory_analysis()
    # On v7x, XLA may copy the input to taller tiles for a loop.
    allowed = 1.5 if mesh.kernels.device.device_kind in V7X.device_kinds else 0.5
    assert memory.temp_size_in_bytes <= allowed * memory.argument_size_in_bytes


KERNEL_CHECKS = {
    "attention": (check_attention, kernels.ATTENTION),
    "experts": (check_experts, kernels.EXPERTS),
    "products": (check_product, kernels.PRODUCTS),
    "quantizing": (check_quantizing, kernels.QUANTIZING),
}


def check_kernels(kind, generation, count=None):
    mesh = kernels.one_device(GENERATIONS[generation], use_libtpu=True)
    check, cases = KERNEL_CHECKS[kind]
    for case in cases[: int(count) if count else None]:
        print(*case, flush=True)
        check(mesh, *case)


def check_step(settings):
    stage = build_abstract_stage(parse_settings(json.loads(settings)), use_libtpu=True)
    program = stage.mesh.lower(stage.trace_largest("backbone")).compile()
    findings = inspect_program(program, stage.pools["backbone"], "tpu")
    assert not findings, findings


def check_transfers(settings):
    stage = build_abstract_stage(parse_settings(json.loads(settings)), use_libtpu=True)
    smallest = min(map(shard_bytes, jax.tree.leaves(stage.caches)))
    names = [name for name in stage.programs if name.startswith(("read ", "install "))]
    assert names
    for name in names:
        memory = stage.mesh.lower(stage.trace_largest(name)).compile().memory_analysis()
        assert memory.temp_size_in_bytes < smallest / 20, name
        assert memory.output_size_in_bytes - memory.alias_size_in_bytes < smallest / 20, name


def check_quantized_step(settings):
    """The step's arguments take no more than their types say, and it writes no wide copy of a quantized matrix."""
    stage = build_abstract_stage(parse_settings(json.loads(settings)), use_libtpu=True)
    program = stage.mesh.lower(stage.trace_largest("backbone")).compile()
    weight_bytes = sum(map(shard_bytes, jax.tree.leaves(stage.weights)))
    cache_bytes = sum(map(shard_bytes, jax.tree.leaves(stage.caches)))
    assert program.memory_analysis().argument_size_in_bytes - cache_bytes <= 1.05 * weight_bytes

    sizes = set()
    for weight in jax.tree.leaves(stage.weights, is_leaf=lambda node: isinstance(node, QuantizedMatrix)):
        if isinstance(weight, QuantizedMatrix):
            size = weight.qshape.outputs * weight.qshape.inputs
            sizes |= {size, size * (weight.qshape.experts or 1)}
            if weight.qshape.inputs == 512:  # Latent attention takes half of kv_b_proj, a group at a time.
                sizes |= {size // 2, size // 2 // weight.qshape.groups}
    arguments = jax.tree.leaves((stage.weights, stage.caches))
    given = {shard_shape(array) for array in arguments if array.dtype.itemsize > 1}
    written = list(written_arrays(program.as_text(), "bf16|f32", in_tuples=True))
    assert len(written) > 20
    assert not [(shape, operation) for shape, operation in written if math.prod(shape) in sizes and shape not in given]


if __name__ == "__main__":
    checks = {
        "kernels": check_kernels,
        "step": check_step,
        "transfers": check_transfers,
        "quantized_step": check_quantized_step,
    }
    checks[sys.argv[1]](*sys.argv[2:])
