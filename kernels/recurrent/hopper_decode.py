"""Both rules token by token for Hopper, for decodes, drafts and short prompts.

A thread block reads a band of one matrix into its registers, takes it through the span's tokens, and writes it once.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from podserve.kernels.hopper import MULTIPROCESSORS, Ref, launch, per_column, per_row
from podserve.kernels.recurrent.base import L2_NORM_EPS, RecurrentShape, RecurrentWeights
from podserve.kernels.recurrent.hopper_gates import GateColumns, Gates
from podserve.kernels.recurrent.hopper_metadata import HopperMetadata, Run, for_each_part, thread_blocks

# Eight threads share a row, and move 128 bytes of it in one instruction.
LAYOUT = plgpu.Layout.TILED(plgpu.Tiling(((16, 32), (4, 32), (4,))), warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1)
ROWS = 32  # of a band. Four thread blocks then fit in a multiprocessor, and some read while the others compute.
MOST_THREAD_BLOCKS = 32 * MULTIPROCESSORS


class Band:
    """Some rows of a head's matrix, which need none of the others, and the channels of their inputs."""

    def __init__(self, shape: RecurrentShape, height: int, number: Array) -> None:
        self.head = lax.div(number, shape.value_dim // height)
        self.rows = pl.Slice(number * height, height)  # among those of all heads
        self.q, self.k = key_channels(shape, self.head)
        self.v = pl.ds(shape.first_channels[2] + number * height, height)

    def load(self, pool: Ref, block: Array, layout: Any) -> Array:
        zeros = plgpu.layout_cast(jnp.zeros((self.rows.size, pool.shape[2]), jnp.float32), layout)
        stored = functools.partial(plgpu.load, pool.at[block, self.rows], layout=layout, optimized=False)
        return lax.cond(block < pool.shape[0], stored, lambda: zeros)


def key_channels(shape: RecurrentShape, head: Array) -> list[pl.Slice]:
    """Those of a head's query, and of its key."""
    offset = lax.div(head, shape.heads // shape.key_heads) * shape.key_dim
    return [pl.Slice(first + offset, shape.key_dim) for first in shape.first_channels[:2]]


def _mamba2_token(state: Array, q: Array, k: Array, v: Array, gates: Gates) -> tuple[Array, Array]:
    state = state * jnp.exp(gates.log_decay) + per_row(v * gates.strength, state) * per_column(k, state)
    return (state * per_column(q, state)).sum(axis=1), state


def _delta_token(state: Array, q: Array, k: Array, v: Array, gates: Gates) -> tuple[Array, Array]:
    q, k, decay = per_column(q, state), per_column(k, state), jnp.exp(gates.log_decay)
    q_scale, k_scale = (lax.rsqrt((x * x).sum(axis=1) + L2_NORM_EPS) for x in (q, k))
    added = (v - (state * k).sum(axis=1) * k_scale * decay) * gates.strength
    state = state * decay + per_row(added * k_scale, state) * k
    return (state * q).sum(axis=1) * q_scale * state.shape[1] ** -0.5, state


def decode(
    rows: Float[Array, "rows conv_channels"],
    projection: Float[Array, "tokens columns"],
    columns: GateColumns,
    weights: RecurrentWeights,
    pool: Ref,
    metadata: HopperMetadata,
    interpret: bool,
) -> Float[Array, "rows value_channels"]:
    """The short spans' outputs. Other rows hold anything. `pool` is [blocks, value_channels, key_dim]."""
    shape = columns.shape
    token_rule = _mamba2_token if shape.rule == "mamba2" else _delta_token

    def run(rows: Ref, projection: Ref, a_log: Ref, dt_bias: Ref, skip: Ref | None, spans: Ref, out: Ref) -> None:
        def run_band(span: Run, number: Array) -> None:
            band = Band(shape, ROWS, number)

            def run_token(index: Array, state: Array) -> Array:
                def load(channels: pl.Slice, reduced_axis: int) -> Array:
                    source = rows.at[span.row + index, channels]
                    return plgpu.load(source, layout=LAYOUT.reduce(reduced_axis), optimized=False).astype(jnp.float32)

                def from_end(distance: int) -> Array:
                    return projection[span.first + index, projection.shape[1] - distance + band.head]

                q, k, v = load(band.q, 0), load(band.k, 0), load(band.v, 1)
                y, state = token_rule(state, q, k, v, columns.read(from_end, a_log[band.head], dt_bias[band.head]))
                if skip is not None:
                    y += v * skip[band.head]

                @pl.when(index + 1 == span.committed)
                def _() -> None:
                    pool[span.target, band.rows] = state

                out[span.row + index, band.rows] = y.astype(out.dtype)
                return state

            lax.fori_loop(0, span.length, run_token, band.load(pool, span.source, LAYOUT))

        for_each_part(spans, shape.value_channels // ROWS, run_band)

    grid = thread_blocks(metadata.short_spans, shape.value_channels // ROWS, MOST_THREAD_BLOCKS)
    output = jax.ShapeDtypeStruct((len(rows), shape.value_channels), rows.dtype)
    kernel = launch(run, f"{shape.rule}_decode", grid, output, interpret)
    return kernel(rows, projection, weights.a_log, weights.dt_bias, weights.skip, metadata.short_spans)
