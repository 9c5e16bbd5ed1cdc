"""Compiles the TPU kernels for a topology. It is a process of its own, since libtpu reads its variables once."""

import os
import sys

os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1", ALLOW_MULTIPLE_LIBTPU_LOAD="1")
os.environ.update(TPU_ACCELERATOR_TYPE="v6e-4", TPU_WORKER_HOSTNAMES="localhost", TPU_WORKER_ID="0")

import jax.numpy as jnp
from jax.experimental.topologies import get_topology_desc

from podserve.kernels.attention.base import AttentionShape, Scoring
from podserve.kernels.ragged import Spans, locate_tokens
from podserve.worker.distributed.mesh import StageMesh

FP8 = jnp.float8_e4m3fn
CASES = [  # with the types of the queries and of the cache, the tokens, and the kernel
    (AttentionShape(32, 8, 128, 256), jnp.bfloat16, jnp.bfloat16, 2048, "JAX's"),
    (AttentionShape(7, 1, 128, 512), jnp.bfloat16, jnp.bfloat16, 4, "JAX's"),
    (AttentionShape(8, 2, 128, 128), jnp.bfloat16, FP8, 192, "JAX's"),
    (AttentionShape(9, 3, 64, 128, sinks=True), jnp.bfloat16, FP8, 128, "Pallas"),
    (AttentionShape(16, 8, 256, 256), jnp.bfloat16, jnp.bfloat16, 2048, "Pallas"),
    (AttentionShape(5, 1, 128, 32), jnp.bfloat16, FP8, 4, "Pallas"),
    (AttentionShape(10, 10, 256, 128), jnp.bfloat16, FP8, 512, "Pallas"),
    (AttentionShape(4, 2, 128, 2048), jnp.bfloat16, jnp.bfloat16, 512, "Pallas"),
    (AttentionShape(2, 1, 64, 8), jnp.float32, jnp.float32, 100, "Pallas"),
    (AttentionShape(8, 4, 128, 128, window=1024), jnp.bfloat16, jnp.bfloat16, 512, "JAX's"),
    (AttentionShape(10, 2, 128, 128, window=8192, chunked=True), jnp.bfloat16, jnp.bfloat16, 2048, "Pallas"),
    (AttentionShape(3, 1, 64, 32, window=100, chunked=True), jnp.bfloat16, FP8, 4, "Pallas"),
    (AttentionShape(16, 1, 576, 128, latent=512), jnp.bfloat16, jnp.bfloat16, 512, "Pallas"),
    (AttentionShape(128, 1, 576, 64, latent=512), jnp.bfloat16, jnp.bfloat16, 64, "Pallas"),
    (AttentionShape(1, 1, 576, 16, latent=512), jnp.bfloat16, jnp.bfloat16, 4, "Pallas"),
    (AttentionShape(64, 1, 576, 2048, latent=512), jnp.bfloat16, FP8, 32, "Pallas"),
]


def compile_case(mesh, geometry, dtype, cache_dtype, tokens, name):
    kernel, line = mesh.kernels.attention(geometry, jnp.dtype(cache_dtype), jnp.dtype(cache_dtype))
    assert line.startswith(f"attention: {name}"), line
    window = None if geometry.latent else geometry.window or 100
    scoring = Scoring(0.1, window, 30.0, geometry.chunked, geometry.latent)

    def step(q, k, cache, spans, table, sinks):
        plan = kernel.build_metadata(spans, locate_tokens(spans, tokens), table, len(cache), geometry)
        return kernel.attend(
            q, k, None if geometry.latent else -k, cache, plan, scoring, sinks if geometry.sinks else None
        )

    q, k = (mesh.type((tokens, heads, geometry.head_dim), dtype) for heads in (geometry.heads, geometry.kv_heads))
    cache = mesh.type(kernel.cache_shape(2**20 // geometry.block_size, geometry), cache_dtype)
    spans, table = Spans(*[mesh.type((min(tokens, 256),), jnp.int32)] * 3), mesh.type((256, 512), jnp.int32)
    arguments = q, k, cache, spans, table, mesh.type((geometry.heads,), jnp.float32)
    program = mesh.program(step, arguments, (q, cache), donate=(2,)).lower(*arguments).compile()
    assert "tpu_custom_call" in program.as_text()
    assert program.memory_analysis().temp_size_in_bytes < cache.size * cache.dtype.itemsize / 20, geometry


first, end = (int(bound) if bound else None for bound in sys.argv[2].split(":"))
for case in CASES[first:end]:
    print(case, flush=True)
    compile_case(StageMesh(get_topology_desc(sys.argv[1], "tpu").devices[:1]), *case)
