"""What Hopper computes for a chunk without the state, so that all chunks and heads do it at once.

With `D[t, s]` the decay from token `s` to token `t`, and `A` that from before the chunk to each token, a chunk is

    U = V  in Mamba-2
    U = inverse (V - A K S^T)  in the delta rule,  with  inverse = (I + beta tril(K K^T D, -1))^-1 beta
    Y = A Q S^T + scores U,  with  scores = tril(Q K^T D)
    S = A[-1] S + U^T D[-1] K

Queries and keys stay as the convolution wrote them. Their norms, and Mamba-2's dt, go into the scores and factors.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from podserve.kernels.hopper import (
    WGMMA,
    Ref,
    iota,
    launch,
    matmul,
    matmul_through_smem,
    per_column,
    per_row,
    swizzled_smem,
)
from podserve.kernels.recurrent.base import L2_NORM_EPS, RecurrentShape, RecurrentWeights
from podserve.kernels.recurrent.hopper_decode import key_channels
from podserve.kernels.recurrent.hopper_gates import GateColumns
from podserve.kernels.recurrent.hopper_metadata import CHUNK, HopperMetadata, Run, for_each_part, thread_blocks

SQUARE = CHUNK, CHUNK
# Nothing is left after such a decay. A faster one would cost the running sum the precision that slow ones need.
LEAST_LOG_DECAY = -30.0
# The rows of a chunk's factors, which have a number for each token. They scale S (by the last), Q S^T, K S^T and U.
OF_STATE, OF_OUTPUT, OF_RECALLED, OF_UPDATE = range(4)


class Prepared(NamedTuple):
    """Each has an entry for every chunk and head."""

    factors: Any  # [4, CHUNK]
    scores: Any  # [CHUNK, CHUNK], as is the next
    inverse: Any  # None in Mamba-2


def _invert_unit_lower(lower: Array, lower_smem: Ref, inverse_smem: Ref, interpret: bool) -> Array:
    """The inverse of the identity plus what lies below the diagonal, by joining inverted blocks in pairs.

    Every intermediate is a part of the result, whose entries lie within [-1, 1]. So float16 holds them well.
    """
    multiply = matmul_through_smem if interpret else matmul
    row, column = iota(SQUARE, 0), iota(SQUARE, 1)
    distance = row ^ column

    def corners(x: Array, size: Array | int) -> Array:
        return jnp.where(distance & -size == size, x, 0)

    def join(level: Array, inverse: Array) -> Array:
        inverse_smem[...] = rounded = inverse.astype(inverse_smem.dtype)
        plgpu.commit_smem()
        between = corners(multiply(rounded, lower_smem), 1 << level)
        return multiply(between.astype(rounded.dtype), inverse_smem, inverse)

    negated = jnp.where(row > column, -lower, 0)
    lower_smem[...] = negated.astype(lower_smem.dtype)
    return lax.fori_loop(1, (CHUNK - 1).bit_length(), join, jnp.where(row == column, 1, corners(negated, 1)))


def _prepare_head(
    shape: RecurrentShape,
    interpret: bool,
    rows: Ref,
    gates: Ref,
    out: Prepared,
    smem: tuple[Ref, ...],
    chunk: Run,
    head: Array,
) -> None:
    q, k, scores_smem, inverse_smem, vectors, arrived = smem
    number, tokens = lax.div(chunk.row, CHUNK), pl.ds(lax.div(chunk.row, CHUNK) * CHUNK, CHUNK)
    for channels, target in zip(key_channels(shape, head), (q, k), strict=True):
        plgpu.copy_gmem_to_smem(rows.at[tokens, channels], target, arrived)
    row, column = iota(SQUARE, 0), iota(SQUARE, 1)

    def along_columns(vector: Ref) -> Array:
        return per_column(plgpu.load(vector, layout=WGMMA.reduce(0), optimized=False), row)

    def inverse_norms(products: Array) -> Array:
        return lax.rsqrt(jnp.where(row == column, products, 0).sum(axis=1) + L2_NORM_EPS)

    def store(matrix: Array, staged: Ref, target: Ref) -> None:
        staged[...] = matrix.astype(staged.dtype)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(staged, target.at[number, head])

    log_decay = along_columns(gates.at[number, head, 0])
    strength = plgpu.load(gates.at[number, head, 1], layout=WGMMA.reduce(1), optimized=False)
    so_far, to_come = (jnp.where(mask, log_decay, 0).sum(axis=1) for mask in (column <= row, column > row))
    plgpu.barrier_wait(arrived)

    q_scale, k_scale = jnp.ones_like(strength), strength
    if shape.rule == "gated_delta":
        overlaps = matmul(k, k.transpose((1, 0)))
        q_scale, k_scale = inverse_norms(matmul(q, q.transpose((1, 0)))) * shape.key_dim**-0.5, inverse_norms(overlaps)
    vectors[0], vectors[1] = so_far, k_scale
    decays = jnp.exp(jnp.minimum(per_row(so_far, row) - along_columns(vectors.at[0]), 0))
    weights = jnp.where(row >= column, decays * along_columns(vectors.at[1]), 0)
    scores = matmul(q, k.transpose((1, 0))) * weights

    of_state, factors = jnp.exp(so_far), out.factors.at[number, head]
    factors[OF_STATE], factors[OF_OUTPUT] = of_state, of_state * q_scale
    factors[OF_RECALLED], factors[OF_UPDATE] = of_state * k_scale, jnp.exp(to_come) * k_scale
    if shape.rule == "gated_delta":
        lower = overlaps * weights * per_row(strength * k_scale, row)
        scores = (scores * per_row(q_scale, row)).astype(scores_smem.dtype)
        inverse = _invert_unit_lower(lower, scores_smem, inverse_smem, interpret)
        store(inverse * along_columns(gates.at[number, head, 1]), inverse_smem, out.inverse)
    store(scores, scores_smem, out.scores)
    plgpu.wait_smem_to_gmem(0)


def _gates_by_chunk(
    projection: Array, columns: GateColumns, weights: RecurrentWeights, metadata: HopperMetadata
) -> Float[Array, "chunks heads 2 CHUNK"]:
    """Padding neither decays nor writes."""

    def from_end(distance: int) -> Array:
        gates = projection[:, projection.shape[1] - distance :][:, : columns.shape.heads]
        return gates.at[metadata.token_of_row].get(mode="clip")

    log_decay, strength = columns.read(from_end, weights.a_log, weights.dt_bias)
    gates = jnp.stack([jnp.maximum(log_decay, LEAST_LOG_DECAY), strength], axis=-1)
    return jnp.where(metadata.token_of_row[..., None, None] < len(projection), gates, 0).transpose(0, 2, 3, 1)


def prepare_chunks(
    rows: Float[Array, "rows conv_channels"],
    projection: Float[Array, "tokens columns"],
    columns: GateColumns,
    weights: RecurrentWeights,
    metadata: HopperMetadata,
    interpret: bool,
) -> Prepared:
    shape = columns.shape
    # The delta rule's entries lie within [-1, 1], so they can have float16's precision. Mamba-2's have no bound.
    dtype = jnp.float16 if shape.rule == "gated_delta" else rows.dtype

    def run(rows: Ref, gates: Ref, chunks: Ref, out: Prepared, *smem: Ref) -> None:
        for_each_part(chunks, shape.heads, functools.partial(_prepare_head, shape, interpret, rows, gates, out, smem))

    matrices = jax.ShapeDtypeStruct((len(metadata.chunks), shape.heads, *SQUARE), dtype)
    factors = jax.ShapeDtypeStruct((len(metadata.chunks), shape.heads, 4, CHUNK), jnp.float32)
    outputs = [Prepared(factors, matrices, matrices if shape.rule == "gated_delta" else None)]
    keys, square = swizzled_smem((CHUNK, shape.key_dim), rows.dtype), swizzled_smem(SQUARE, dtype)
    scratch = [keys, keys, square, square, plgpu.SMEM((2, CHUNK), jnp.float32), plgpu.Barrier(num_arrivals=2)]
    grid = thread_blocks(metadata.chunks, shape.heads)
    kernel = launch(run, f"{shape.rule}_chunks", grid, outputs, interpret, scratch)
    (prepared,) = kernel(rows, _gates_by_chunk(projection, columns, weights, metadata), metadata.chunks)
    return prepared
