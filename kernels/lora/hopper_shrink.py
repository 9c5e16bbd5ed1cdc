"""Each token's product with its adapter's A, on NVIDIA Hopper.

Several thread blocks take a visit and split its inputs, since few multiprocessors would be slow to read A. Each
multiplies the whole tile, and keeps the rows of the tokens that have this adapter.
"""

import functools

import jax
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int

from podserve.kernels.hopper import MULTIPROCESSORS, WGMMA, Ref, launch
from podserve.kernels.hopper_gather import Rows
from podserve.kernels.lora.hopper_metadata import TILE_TOKENS, Metadata
from podserve.kernels.lora.hopper_ring import Ring, chunk_size

BANDS = range(128, 0, -16)  # the rows of A that a thread block may take
SHRINK_RING_BYTES = 108 * 1024  # Two thread blocks fit in a multiprocessor.
SHRINK_SPLITS = 8


@functools.partial(jax.jit, static_argnames="interpret")
def shrink(
    x: Float[Array, "tokens inputs"],
    lora_a: Float[Array, "slots matrices parts rank inputs"],
    index: Int[Array, " 1"],
    metadata: Metadata,
    interpret: bool,
) -> Float[Array, "splits tokens ranks"]:
    """`ranks` are those of all parts. The splits are still to be summed. Tokens without an adapter get anything."""
    lora_a = lora_a.reshape(*lora_a.shape[:2], -1, x.shape[1])
    (num_slots, _, ranks, inputs), most_visits = lora_a.shape, len(metadata.visits) - 1
    band = next(size for size in BANDS if ranks % size == 0)
    bands = ranks // band
    splits = min(SHRINK_SPLITS if metadata.tiles <= 16 else 4, inputs // chunk_size(inputs))
    lanes = min(most_visits, max(2 * MULTIPROCESSORS // (splits * bands), 1))  # They take the visits in turn.
    ring = Ring(inputs, splits, band, SHRINK_RING_BYTES, interpret)

    def run(x: Ref, lora_a: Ref, index: Ref, metadata: Metadata, out: Ref, buffers: Ref, arrived: Ref) -> None:
        lane, own_band, split = (lax.axis_index(name) for name in ("lane", "band", "split"))
        matrix, rows = index[0], Rows(TILE_TOKENS, WGMMA, interpret)

        @pl.loop(lane, metadata.visits[0], step=lanes)
        def _(number: Array) -> None:
            visit = metadata.visits[1 + number]
            tile, slot = lax.div(visit, num_slots), lax.rem(visit, num_slots)
            token = tile * TILE_TOKENS + rows.numbers()
            slot_of_row = rows.gather(metadata.slot_of_token, token)
            own_rows = lora_a.at[slot, matrix, pl.ds(pl.multiple_of(own_band * band, band), band)]
            product = ring.multiply(x, tile, [own_rows], split, buffers, arrived)
            rows.scatter(out, [split, token, own_band], product.astype(out.dtype), slot_of_row == slot)

    grid = {"lane": lanes, "band": bands, "split": splits}
    out_type = jax.ShapeDtypeStruct((splits, len(x), bands, band), x.dtype)
    kernel = launch(run, "lora_shrink", grid, out_type, interpret, [ring.buffers(), ring.barriers(1)])
    return kernel(x, lora_a, index, metadata).reshape(splits, len(x), ranks)
