"""Cuts a step's queries into tiles for the attention kernels of NVIDIA Hopper.

Queries are flattened to rows, one for each (token, head of a group), and each sequence's rows are cut into tiles. A
tile may begin in the middle of a token, so any group size fills it. A large step has tall tiles, since with 64 rows a
prefill is bound by reading its keys from the L2 cache.
"""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Int

from podserve.kernels.attention.base import AttentionShape, cache_addresses
from podserve.kernels.hopper import ROWS
from podserve.kernels.ragged import Spans, Tokens, expand_runs, run_starts

TALL_FROM = 2**14  # rows of all heads. Fewer would make too few tall tiles to fill the chip.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class HopperMetadata:
    height: int = field(metadata={"static": True})  # of a tile
    table: Int[Array, "slots blocks"]
    block: Int[Array, " tokens"]
    offset: Int[Array, " tokens"]
    # In the order of their turns: a tile's number, its slot, its first row in the batch, that row's number in the
    # sequence, and its row count.
    tiles: Int[Array, "tiles 5"]
    tile_of_row: Int[Array, "tokens group"]
    row_in_tile: Int[Array, "tokens group"]


def build_metadata(spans: Spans, tokens: Tokens, table: Array, blocks: int, shape: AttentionShape) -> HopperMetadata:
    group, total = shape.group, len(tokens.span)
    tall = shape.head_dim <= 128 and total * shape.heads >= TALL_FROM  # Wider sums would not fit in registers.
    rows, height = spans.length * group, 2 * ROWS if tall else ROWS
    per_span = pl.cdiv(rows, height)
    most = min(total * pl.cdiv(group, height), (total * group + len(rows) * (height - 1)) // height)
    span, index, exists = expand_runs(per_span, most)
    done = index * height
    counts = jnp.where(exists, jnp.minimum(rows[span] - done, height), 0)
    firsts = spans.offset[span] * group + done, spans.start[span] * group + done
    tiles = jnp.stack([jnp.arange(most), spans.slot[span], *firsts, counts], axis=1)
    row = (tokens.position - spans.start[tokens.span])[:, None] * group + jnp.arange(group)
    return HopperMetadata(
        height,
        table,
        *cache_addresses(spans, tokens, table, blocks, shape.block_size),
        tiles=tiles[_turns(counts)] if tall else tiles,
        tile_of_row=run_starts(per_span)[tokens.span, None] + row // height,
        row_in_tile=row % height,
    )


def _turns(rows: Int[Array, " tiles"]) -> Int[Array, " tiles"]:
    """Short tiles wait for memory and tall ones for the tensor cores, so each kind is spread evenly among the other.

    The longest must not end alone, so short tiles are done early, and a prompt's later tiles go first.
    """
    short, tall = (rows > 0) & (rows <= ROWS), rows > ROWS
    among_short = (jnp.cumsum(short) - 1) / short.sum() * 0.75
    among_tall = 1 - jnp.cumsum(tall) / tall.sum()
    return jnp.argsort(jnp.select([short, tall], [among_short, among_tall], 1))
