"""Takes a band of a matrix through a long span's chunks on Hopper, by the formulas of `hopper_chunks.py`.

They are transposed here, with values down and tokens across. Then all that depends on the state is the left operand of
its next product, and stays in registers, while the right operands stream through a ring of buffers.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from podserve.kernels.hopper import (
    MULTIPROCESSORS,
    WGMMA,
    WGMMA_ROWS,
    Ref,
    launch,
    matmul,
    matmul_through_smem,
    per_column,
    swizzled_smem,
)
from podserve.kernels.recurrent.base import RecurrentShape
from podserve.kernels.recurrent.hopper_chunks import OF_OUTPUT, OF_RECALLED, OF_STATE, OF_UPDATE, Prepared
from podserve.kernels.recurrent.hopper_decode import Band
from podserve.kernels.recurrent.hopper_metadata import CHUNK, HopperMetadata, Run, for_each_part, thread_blocks

BAND = WGMMA_ROWS  # rows of a matrix
RING_SIZE = 3  # It takes most of a multiprocessor's shared memory.
TRANSPOSED = plgpu.Layout.WGMMA_TRANSPOSED


class Operands(NamedTuple):
    q: Ref
    k: Ref
    v: Ref
    factors: Ref
    scores: Ref
    inverse: Ref | None = None


def _matmuls(interpret: bool, *products: tuple[Array, Ref, Array | None]) -> list[Array]:
    """Several of `matmul`, with one wait for all."""
    if interpret:
        return [matmul_through_smem(*product) for product in products]

    def run(accumulators: list[Ref]) -> None:
        for accumulator, (a, b, _) in zip(accumulators, products, strict=True):
            plgpu.wgmma(accumulator, a, b)

    zeros = plgpu.layout_cast(jnp.zeros((BAND, CHUNK), jnp.float32), WGMMA)
    return pl.run_state(run)([plgpu.ACC.init(zeros if onto is None else onto) for _, _, onto in products])


def _run_chunk(state: Array, chunk: Operands, skip: Array | None, interpret: bool) -> tuple[Array, Array]:
    multiply = matmul_through_smem if interpret else matmul
    multiply_together = functools.partial(_matmuls, interpret)

    def scaled(x: Array, factor: int) -> Array:
        return x * per_column(plgpu.load(chunk.factors.at[factor], layout=WGMMA.reduce(0), optimized=False), x)

    def to_float16(x: Array) -> Array:
        largest = jnp.finfo(jnp.float16).max
        return jnp.minimum(jnp.maximum(x.astype(jnp.float16), -largest), largest)

    q, k, scores = (operand.transpose((1, 0)) for operand in (chunk.q, chunk.k, chunk.scores))
    rounded = state.astype(k.dtype)
    v = plgpu.layout_cast(plgpu.load(chunk.v.transpose((1, 0)), layout=TRANSPOSED), WGMMA)
    if chunk.inverse is None:
        added, narrow = v.astype(jnp.float32), v
        y = scaled(multiply(rounded, q), OF_OUTPUT) + added * skip
    else:
        y, recalled = multiply_together((rounded, q, None), (rounded, k, None))
        residual = to_float16(v.astype(jnp.float32) - scaled(recalled, OF_RECALLED))
        added = multiply(residual, chunk.inverse.transpose((1, 0)))
        y, narrow = scaled(y, OF_OUTPUT), to_float16(added)
    update, decayed = scaled(added, OF_UPDATE).astype(k.dtype), state * chunk.factors[OF_STATE, CHUNK - 1]
    y, state = multiply_together((narrow, scores, y), (update, chunk.k, decayed))
    return y, state


def scan_chunks(
    rows: Float[Array, "rows conv_channels"],
    prepared: Prepared,
    skip: Float[Array, " heads"] | None,
    shape: RecurrentShape,
    pool: Ref,
    out: Ref,
    metadata: HopperMetadata,
    interpret: bool,
) -> None:
    """Writes the long spans' rows of `out`, and their blocks of `pool`."""

    def run(
        rows: Ref, prepared: Prepared, skip: Ref | None, spans: Ref, ring: list[Ref], arrived: Ref, staged: Ref
    ) -> None:
        def run_band(span: Run, number: Array) -> None:
            band = Band(shape, BAND, number)
            first, count = lax.div(span.row, CHUNK), lax.div(span.length + CHUNK - 1, CHUNK)
            own_skip = None if skip is None else skip[band.head]

            def fetch(index: Array | int) -> None:
                tokens, buffer = pl.ds((first + index) * CHUNK, CHUNK), lax.rem(index, RING_SIZE)
                sources = [rows.at[tokens, channels] for channels in (band.q, band.k, band.v)]
                sources += [array.at[first + index, band.head] for array in prepared if array is not None]
                for source, buffers in zip(sources, ring, strict=True):
                    plgpu.copy_gmem_to_smem(source, buffers.at[buffer], arrived.at[buffer])

            def run_chunk(index: Array, state: Array) -> Array:
                buffer = lax.rem(index, RING_SIZE)
                plgpu.barrier_wait(arrived.at[buffer])
                y, state = _run_chunk(state, Operands(*(buffers.at[buffer] for buffers in ring)), own_skip, interpret)
                plgpu.wait_smem_to_gmem(0, wait_read_only=True)
                staged.transpose((1, 0))[...] = plgpu.layout_cast(y.astype(staged.dtype), TRANSPOSED)
                plgpu.commit_smem()
                plgpu.copy_smem_to_gmem(staged, out.at[pl.ds((first + index) * CHUNK, CHUNK), band.rows])
                pl.when(index + RING_SIZE < count)(functools.partial(fetch, index + RING_SIZE))
                return state

            pl.loop(0, jnp.minimum(count, RING_SIZE))(fetch)
            pool[span.target, band.rows] = lax.fori_loop(0, count, run_chunk, band.load(pool, span.source, WGMMA))

        for_each_part(spans, shape.value_channels // BAND, run_band)
        plgpu.wait_smem_to_gmem(0)

    keys = swizzled_smem((RING_SIZE, CHUNK, shape.key_dim), rows.dtype)
    values = swizzled_smem((RING_SIZE, CHUNK, BAND), rows.dtype)
    factors = plgpu.SMEM((RING_SIZE, *prepared.factors.shape[2:]), jnp.float32)
    squares = swizzled_smem((RING_SIZE, CHUNK, CHUNK), prepared.scores.dtype)
    ring = [keys, keys, values, factors, squares] + ([] if prepared.inverse is None else [squares])
    arrived = plgpu.Barrier(num_arrivals=len(ring), num_barriers=RING_SIZE)
    scratch = [ring, arrived, swizzled_smem((CHUNK, BAND), rows.dtype)]
    grid = thread_blocks(metadata.long_spans, shape.value_channels // BAND, MULTIPROCESSORS)
    launch(run, f"{shape.rule}_scan", grid, [], interpret, scratch)(rows, prepared, skip, metadata.long_spans)
