"""Checks each kernel that the device can run against the XLA reference, and times it."""

import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from podserve.kernels.attention.base import AttentionKernel, AttentionShape, Scoring, cache_addresses
from podserve.kernels.ragged import Spans, locate_tokens
from podserve.kernels.registry import Operation
from podserve.worker.distributed.mesh import StageMesh

TOLERANCE = 0.02  # of a token's output. Two right kernels differ by about 0.004 in bfloat16.
BLOCK_SIZE = 128
DECODES = ((1023, 1),) * 64  # for each sequence: tokens already cached, and new ones
PREFILL = ((1024, 1024),)
MIXED = (*((61 * number, 1) for number in range(29)), (700, 300), (0, 183))


@dataclass(frozen=True)
class Case:
    name: str
    shape: AttentionShape
    batch: tuple[tuple[int, int], ...]
    soft_cap: float | None = None
    fp8: bool = False
    padding: int = 0  # tokens, after those of the batch

    @property
    def scoring(self) -> Scoring:
        shape = self.shape
        return Scoring(shape.head_dim**-0.5, shape.window, self.soft_cap, shape.chunked, shape.latent)

    @property
    def cache_dtype(self) -> jnp.dtype:
        return jnp.dtype(jnp.float8_e4m3fn if self.fp8 else jnp.bfloat16)

    def work(self) -> tuple[int, int]:
        """The bytes of cache that must be read, and the FLOPs."""
        shape, (starts, counts) = self.shape, np.array(self.batch).T
        positions = np.concatenate([np.arange(cached, cached + new) for cached, new in self.batch])
        read = int((starts + counts - np.asarray(self.scoring.oldest(jnp.asarray(starts)))).sum())
        pairs = int((positions + 1 - np.asarray(self.scoring.oldest(jnp.asarray(positions)))).sum())
        entry = shape.combined_kv_heads * shape.head_dim * self.cache_dtype.itemsize
        return read * entry, 2 * pairs * shape.heads * (shape.head_dim + (shape.latent or shape.head_dim))


LLAMA = AttentionShape(32, 8, 128, BLOCK_SIZE)
CASES = (
    Case("decode", LLAMA, DECODES),
    Case("prefill", LLAMA, PREFILL),
    Case("mixed, 1 KV head, window", AttentionShape(7, 1, 128, BLOCK_SIZE, window=300), MIXED),
    Case("mixed, head_dim 64, 3 KV heads", AttentionShape(9, 3, 64, BLOCK_SIZE), MIXED),
    Case("mixed, head_dim 256, window, cap", AttentionShape(8, 4, 256, BLOCK_SIZE, window=512), MIXED, soft_cap=5.0),
    Case("mixed, sinks", AttentionShape(16, 2, 64, BLOCK_SIZE, sinks=True, window=128), MIXED),
    Case("mixed, chunked", AttentionShape(10, 2, 128, BLOCK_SIZE, window=400, chunked=True), MIXED),
    Case("decode, far past a window", AttentionShape(32, 8, 128, BLOCK_SIZE, window=1024), ((4999, 1),) * 64),
    Case("decode, latent, 16 heads", AttentionShape(16, 1, 576, BLOCK_SIZE, latent=512), DECODES),
    Case("decode, latent, 128 heads", AttentionShape(128, 1, 576, BLOCK_SIZE, latent=512), DECODES),
    Case("mixed, latent, 64 heads", AttentionShape(64, 1, 576, BLOCK_SIZE, latent=512), MIXED),
    Case("decode, FP8 cache", LLAMA, DECODES, fp8=True),
    Case("prefill, FP8 cache", LLAMA, PREFILL, fp8=True),
    Case("decode, latent, FP8 cache", AttentionShape(16, 1, 576, BLOCK_SIZE, latent=512), DECODES, fp8=True),
    Case("mixed, FP8 cache", LLAMA, MIXED, fp8=True),
    Case("padded, blocks of 256", AttentionShape(32, 8, 128, 256), ((600, 1), (255, 2), (0, 0), (0, 0)), padding=1),
    Case("an idle rank", LLAMA, ((0, 0),) * 4, padding=4),
)


def _run(kernel: AttentionKernel, case: Case, mesh: StageMesh, repeats: int) -> tuple[np.ndarray, float]:
    """The output, and the seconds of one call with its write to the cache. Unused and stale places hold NaN."""
    shape, rng = case.shape, np.random.default_rng(0)
    starts, counts = np.array(case.batch, np.int32).T
    width = int(max(starts + counts)) // shape.block_size + 1
    table = rng.permutation(len(starts) * width).reshape(-1, width).astype(np.int32)
    spans, context = Spans(np.arange(len(starts), dtype=np.int32), starts, counts), int(starts.sum()) or 1  # type: ignore[arg-type]
    blocks = table.size + 1  # The last is never written, and stands for those that a window has freed.

    def normal(seed: int, tokens: int, heads: int) -> Array:
        return jax.random.normal(jax.random.key(seed), (tokens, heads, shape.head_dim), jnp.bfloat16)

    def keys_and_values(seed: int, tokens: int) -> tuple[Array, Array | None]:
        k, v = (normal(seed + half, tokens, shape.kv_heads) for half in (0, 1))
        return k, None if shape.latent else v

    @jax.jit
    def prepare(spans: Spans, table: Array) -> tuple[Array, Any]:
        old = Spans(spans.slot, jnp.zeros_like(spans.start), spans.start)
        cache = jnp.full(kernel.cache_shape(blocks, shape), jnp.nan, case.cache_dtype)
        block, place = cache_addresses(old, locate_tokens(old, context), table, blocks, shape.block_size)
        cache = kernel.write_cache(cache, *keys_and_values(0, context), block, place)
        freed = jnp.arange(width) < case.scoring.oldest(spans.start)[:, None] // shape.block_size
        table = jnp.where(freed, blocks - 1, table)
        tokens = int(counts.sum()) + case.padding
        q, k, v = 2 * normal(2, tokens, shape.heads), *keys_and_values(3, tokens)
        sinks = jnp.linspace(0, 8, shape.heads) if shape.sinks else None
        return cache, (q, k, v, kernel.build_metadata(spans, locate_tokens(spans, tokens), table, blocks, shape), sinks)

    def repeated(cache: Array, inputs: Any) -> tuple[Array, Array]:
        q, k, v, plan, sinks = inputs
        first = q[..., : shape.latent], cache
        return jax.lax.fori_loop(
            0, repeats, lambda _, last: kernel.attend(q, k, v, last[1], plan, case.scoring, sinks), first
        )

    cache, inputs = prepare(spans, table)
    types = jax.tree.map(lambda array: mesh.type(array.shape, array.dtype), (cache, inputs))
    cache, inputs = jax.device_put((cache, inputs), types[0].sharding)
    output = mesh.type((*inputs[0].shape[:2], shape.latent or shape.head_dim), jnp.bfloat16)
    program, seconds = mesh.program(repeated, types, (output, types[0]), donate=(0,)), []
    for _ in range(3):  # The median leaves out the one that compiles.
        began = time.perf_counter()
        out, cache = jax.block_until_ready(program(cache, inputs))
        seconds.append((time.perf_counter() - began) / repeats)
    return np.asarray(out, np.float32)[: counts.sum()], statistics.median(seconds)


def check_kernels(device: jax.Device, cases: tuple[Case, ...] = CASES) -> Iterator[dict[str, Any]]:
    """A result for each case and kernel. Its verdict is reference, right, wrong, failed or skipped."""
    mesh, repeats = StageMesh([device]), 1 if device.platform == "cpu" else 20
    for case in cases:
        reference, (cache_bytes, flops) = None, case.work()
        for row in reversed(mesh.kernels.rows(Operation.ATTENTION)):
            result: dict[str, Any] = {"case": case.name, "kernel": row.title}
            if reason := row.load().unsupported_reason(device, case.shape, case.cache_dtype):
                yield result | {"verdict": "skipped", "reason": reason}
                continue
            try:
                out, seconds = _run(row.load(), case, mesh, repeats)
            except Exception as error:  # The other kernels are still worth knowing about.
                yield result | {"verdict": "failed", "reason": " ".join(repr(error).split())[:500]}
                if reference is None:
                    break
                continue
            result |= {
                "seconds": seconds,
                "bytes_per_second": cache_bytes / seconds,
                "flops_per_second": flops / seconds,
            }
            if not np.isfinite(out).all():
                yield result | {"verdict": "wrong", "reason": "its output is not finite"}
            elif reference is None:
                yield result | {"verdict": "reference"}
            else:
                worst = float(
                    (np.linalg.norm(out - reference, axis=(1, 2)) / np.linalg.norm(reference, axis=(1, 2))).max(
                        initial=0
                    )
                )
                yield result | {"verdict": "right" if worst < TOLERANCE else "wrong", "error": worst}
            reference = out if reference is None else reference
