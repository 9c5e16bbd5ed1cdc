"""Writes tokens into a TPU's FP8 KV cache in place. XLA's scatter would copy the whole cache to another tiling.

Four rows share each word of memory, so a row cannot be written alone. The kernel reads a strip of rows, puts in
those of a run of tokens, and writes the strip back.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float, Int

from podserve.kernels.tpu import BYTE_SUBLANES, Ref

ROWS = BYTE_SUBLANES  # of a strip, which is one tile of memory


class Runs(NamedTuple):
    """Runs of consecutive tokens, each within one strip."""

    strip: Any
    first: Any  # row within the strip
    count: Any
    source: Any  # the row of the padded tokens that lines up with the strip's first


def _write_run(runs: Runs, lower: Ref, upper: Ref, old: Ref, new: Ref) -> None:
    """A run's tokens lie somewhere in two consecutive tiles, `lower` and `upper`."""
    run = pl.program_id(0)
    tokens = jnp.concatenate([lower[...].astype(jnp.int32), upper[...].astype(jnp.int32)], axis=1)
    lined_up = pltpu.roll(tokens, (2 * ROWS - runs.source[run] % ROWS) % (2 * ROWS), axis=1)[:, :ROWS]
    row = lax.broadcasted_iota(jnp.int32, old.shape, 1) - runs.first[run]
    kept = lax.bitcast_convert_type(old[...], jnp.int8).astype(jnp.int32)
    merged = jnp.where((row >= 0) & (row < runs.count[run]), lined_up, kept)
    new[...] = lax.bitcast_convert_type(merged.astype(jnp.int8), new.dtype)


def write_fp8_cache(
    cache: Float[Array, "blocks kv_heads block_size width"],
    fresh: Float[Array, "tokens kv_heads width"],
    block: Int[Array, " tokens"],
    offset: Int[Array, " tokens"],
) -> Array:
    """The tokens of one block must follow each other. A block past the end drops its token."""
    blocks, kv_heads, block_size, width = cache.shape
    real, strips_per_block = block < blocks, block_size // ROWS
    strip = block * strips_per_block + offset // ROWS
    begins_run = real & (strip != jnp.roll(strip, 1).at[0].set(-1))
    (token,) = jnp.nonzero(begins_run, size=len(block))
    first = offset[token] % ROWS
    count = jnp.zeros_like(token).at[jnp.cumsum(begins_run) - 1].add(real.astype(token.dtype))
    runs = Runs(jnp.where(count > 0, strip[token], 0), first, count, source=ROWS + token - first)
    tokens = jnp.pad(lax.bitcast_convert_type(fresh, jnp.int8).swapaxes(0, 1), ((0, 0), (ROWS, 2 * ROWS), (0, 0)))

    def tile_of_tokens(later: int) -> pl.BlockSpec:
        return pl.BlockSpec((kv_heads, ROWS, width), lambda run, runs: (0, runs.source[run] // ROWS + later, 0))

    strip_of_cache = pl.BlockSpec(
        (None, kv_heads, ROWS, width),
        lambda run, runs: (runs.strip[run] // strips_per_block, 0, runs.strip[run] % strips_per_block, 0),
    )
    return pl.pallas_call(
        _write_run,
        out_shape=jax.ShapeDtypeStruct(cache.shape, cache.dtype),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(jnp.maximum(begins_run.sum(), 1),),
            in_specs=[tile_of_tokens(0), tile_of_tokens(1), strip_of_cache],
            out_specs=strip_of_cache,
        ),
        input_output_aliases={len(runs) + 2: 0},
        name="write_cache",
    )(runs, tokens, tokens, cache)
