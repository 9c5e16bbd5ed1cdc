"""Stores a step's keys and values in the cache on NVIDIA Hopper, in Pallas Mosaic GPU. A thread block takes one token.

With the rotation fused into it, XLA's scatter takes seven times as long over a prompt.
"""

import jax
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int

from podserve.kernels.hopper import Ref, launch


def write_rows(
    cache: Array,
    rows: Float[Array, "kv_heads rows head_dim"],
    first: int,
    blocks: Int[Array, " tokens"],
    places: Int[Array, " tokens"],
    interpret: bool,
) -> Array:
    """From `first` on, the rows hold each token's key and then its value. A block past the end drops its token."""
    target = jax.new_ref(cache.reshape(len(cache), len(rows), 2, *cache.shape[2:]))

    def run(rows: Ref, blocks: Ref, places: Ref) -> None:
        token = lax.axis_index("token")
        block, place, pair = blocks[token], places[token], rows[:, pl.ds(first + 2 * token, 2)]

        @pl.when(block < len(cache))
        def _() -> None:
            target[block, :, :, place] = pair.astype(cache.dtype)

    launch(run, "write_cache", {"token": len(blocks)}, [], interpret)(rows, blocks, places)
    return jax.freeze(target).reshape(cache.shape)
