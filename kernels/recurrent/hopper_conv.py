"""The causal convolution and its SiLU for Hopper. A thread block takes some channels of a chunk or a short span.

It is a launch of its own because many thread blocks of a rule share one key. Were it fused, one of them would overwrite
that key's history while the others still read it.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from podserve.kernels.hopper import WARPGROUP_THREADS, Ref, launch
from podserve.kernels.recurrent.base import RecurrentWeights
from podserve.kernels.recurrent.hopper_metadata import HopperMetadata, Run, for_each_part, thread_blocks

TOKENS_IN_FLIGHT = 4  # Their reads are issued together.
MOST_NEIGHBOURS = 4  # channels of a thread


def _convolve_part(
    x: Ref,
    weight: Ref,
    bias: Ref | None,
    history: Ref,
    out: Ref,
    taps_smem: Ref,
    first_column: int,
    run: Run,
    part: Array,
) -> None:
    kernel_size, width = taps_smem.shape
    channels, columns = pl.ds(part * width, width), pl.ds(first_column + part * width, width)
    layout = plgpu.Layout.WG_STRIDED((width,), width // WARPGROUP_THREADS)
    zeros, kept = plgpu.layout_cast(jnp.zeros(width, x.dtype), layout), range(kernel_size - 1)

    def load(ref: Ref) -> Array:
        return plgpu.load(ref, layout=layout, optimized=False)

    def choose(first: Array, one: Array, other: Array) -> Array:
        return lax.select(lax.broadcast(first, one.shape), one, other)

    def input_at(index: Array | int) -> Array:
        return load(x.at[jnp.maximum(run.first + index, 0), columns])

    # A tap's weights are not neighbours in memory, so they change their layout on the way through shared memory.
    one_each = plgpu.Layout.WG_STRIDED((width,), 1)
    strided = [plgpu.load(weight.at[channels, tap], layout=one_each, optimized=False) for tap in range(kernel_size)]
    offset = load(bias.at[channels]).astype(jnp.float32) if bias is not None else 0
    earlier = lax.switch(
        jnp.where(run.depth > 0, 2, (run.source < history.shape[0]).astype(jnp.int32)),
        [
            lambda: [zeros for _ in kept],
            lambda: [load(history.at[run.source, index, channels]) for index in kept],
            lambda: [input_at(index - len(kept)) for index in kept],
        ],
    )

    @pl.when((run.depth == 0) & (run.committed > 0))  # Only the thread block that read the history may replace it.
    def _() -> None:
        latest = [input_at(run.committed - len(kept) + index) for index in kept]
        for index, row in enumerate(latest):
            for older in kept[index + 1 :]:  # A short span leaves some of the earlier inputs.
                row = choose(run.committed == older - index, earlier[older], row)
            history[run.target, index, channels] = row

    for tap, weights in enumerate(strided):
        taps_smem[tap] = weights
    taps = [load(taps_smem.at[tap]).astype(jnp.float32) for tap in range(kernel_size)]
    in_flight = min(TOKENS_IN_FLIGHT, x.shape[0])

    def write_row(index: Array, window: list[Array]) -> None:
        y = offset + functools.reduce(jnp.add, map(jnp.multiply, taps, window))
        out[run.row + index, channels] = choose(index < run.length, jax.nn.silu(y).astype(out.dtype), zeros)

    def convolve(group: Array, inputs: list[Array]) -> list[Array]:
        indices = [group * in_flight + later for later in range(in_flight)]
        inputs = inputs + [input_at(jnp.minimum(index, run.length - 1)).astype(jnp.float32) for index in indices]
        for later, index in enumerate(indices):
            pl.when(index < run.rows)(functools.partial(write_row, index, inputs[later : later + kernel_size]))
        return inputs[in_flight:]

    groups = lax.div(run.rows + in_flight - 1, in_flight)
    lax.fori_loop(0, groups, convolve, [old.astype(jnp.float32) for old in earlier])


def causal_conv1d(
    x: Float[Array, "tokens columns"],
    first_column: int,
    weights: RecurrentWeights,
    history: Float[Array, "blocks history*channels"],
    metadata: HopperMetadata,
    interpret: bool,
) -> tuple[Float[Array, "rows channels"], Array]:
    """The channels are the columns of `x` from `first_column` on."""
    channels, kernel_size = weights.conv_weight.shape
    # A thread reads its neighbouring channels as one vector, which must be aligned in every row of `x`.
    width = WARPGROUP_THREADS * math.gcd(MOST_NEIGHBOURS, channels // WARPGROUP_THREADS, x.shape[1], first_column)
    pool = jax.new_ref(history.reshape(len(history), kernel_size - 1, channels))

    def run(x: Ref, weight: Ref, bias: Ref | None, pieces: Ref, out: Ref, taps_smem: Ref) -> None:
        convolve = functools.partial(_convolve_part, x, weight, bias, pool, out, taps_smem, first_column)
        for_each_part(pieces, channels // width, convolve)

    grid = thread_blocks(metadata.pieces, channels // width)
    output = jax.ShapeDtypeStruct((metadata.rows, channels), x.dtype)
    scratch = [plgpu.SMEM((kernel_size, width), weights.conv_weight.dtype)]
    kernel = launch(run, "causal_conv1d", grid, output, interpret, scratch)
    rows = kernel(x, weights.conv_weight, weights.conv_bias, metadata.pieces)
    return rows, jax.freeze(pool).reshape(history.shape)
