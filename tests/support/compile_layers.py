"""Compiles the grouped matmul or the recurrent layers for a topology, and checks that nothing large is copied.

It is a process of its own, since libtpu reads its variables once.
"""

import math
import os
import re
import sys

os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1", ALLOW_MULTIPLE_LIBTPU_LOAD="1")
os.environ.update(TPU_ACCELERATOR_TYPE="v6e-4", TPU_WORKER_HOSTNAMES="localhost", TPU_WORKER_ID="0")

import jax.numpy as jnp
from jax import lax
from jax.experimental.topologies import get_topology_desc

from podserve.worker.distributed.mesh import StageMesh
from support.pools import POOLS, assert_pool_stays_in_place

# The rows, the experts, and the (outputs, inputs) of two matrices. No activation may have the size of either.
EXPERTS = [
    (6, 16, (512, 2688), (2688, 512)),  # Nemotron-3-Nano at TP 4
    (12288, 128, (512, 2688), (2688, 512)),
    (1500, 32, (1856, 2688), (2688, 1856)),
    (512, 4, (3072, 4096), (4096, 1536)),  # Qwen3-235B
    (16384, 16, (3072, 4096), (4096, 1536)),
    (16384, 16, (4096, 7168), (7168, 2048)),  # DeepSeek-V3
    (1, 32, (5760, 2880), (2880, 2880)),  # GPT-OSS
    (8192, 32, (5760, 2880), (2880, 2880)),
    (256, 128, (1536, 2880), (2880, 768)),  # and at TP 4, padded
    (4096, 8, (28672, 4096), (4096, 14336)),  # Mixtral
]


def makers(text, size):
    """The operations whose result has this many elements. A copy in vector memory is missing from `temp_size`."""
    results = re.findall(r"= bf16\[([\d,]+)\]\S* ([\w-]+)\(", text)
    return {operation for shape, operation in results if math.prod(map(int, shape.split(","))) == size}


def compile_experts(mesh, rows, experts, *shapes):
    chosen, line = mesh.kernels.grouped_matmul(shapes, jnp.bfloat16)
    matmul = chosen.grouped_matmul
    assert line == "experts: Pallas TPU"

    def once(x, sizes, turns, up, down):
        return matmul(matmul(x, up, sizes)[:, : down.shape[2]], down, sizes)

    def looped(x, sizes, turns, up, down):
        return lax.fori_loop(0, turns, lambda turn, x: once(x, sizes + turn, turns, up, down), x)

    x, weights = mesh.type((rows, shapes[0][1]), jnp.bfloat16), [mesh.type((experts, *s), jnp.bfloat16) for s in shapes]
    arguments = x, mesh.type((experts,), jnp.int32), mesh.type((), jnp.int32), *weights
    for layer in (once, looped):
        program = mesh.program(layer, arguments, x).lower(*arguments).compile()
        temporaries, activations = program.memory_analysis().temp_size_in_bytes, rows * sum(map(sum, shapes)) * 2
        print(f"  {layer.__name__}: {temporaries / 2**20:.1f} MiB of temporaries", flush=True)
        assert "tpu_custom_call" in program.as_text()
        assert temporaries < activations + weights[1].size / 10
        for matrix in weights:
            found = makers(program.as_text(), matrix.size)
            assert "parameter" in found and found <= {"parameter", "bitcast", "get-tuple-element"}, found


if __name__ == "__main__":
    topology, cases = sys.argv[1:]
    mesh = StageMesh(get_topology_desc(topology, "tpu").devices[:1])
    if cases == "recurrent":
        for name in POOLS:
            print(f"{name}: {assert_pool_stays_in_place(mesh, name) / 2**20:.1f} MiB of temporaries", flush=True)
    else:
        for case in EXPERTS[slice(*(int(bound) if bound else None for bound in cases.split(":")))]:
            print(case, flush=True)
            compile_experts(mesh, *case)
