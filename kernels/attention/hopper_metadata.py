"""Divides a step's queries into tiles for the attention kernels of NVIDIA Hopper.

Queries are flattened to rows, one for each (token, head of a group), and each sequence's rows are divided into tiles. A
tile may begin in the middle of a token, so any group size fills it. A large step has tall tiles, since with 64 rows a
prefill is bound by reading its keys from the L2 cache.
"""

from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Int

from podserve.kernels.attention.base import AttentionShape, cache_addresses
from podserve.kernels.hopper import WGMMA_ROWS
from podserve.kernels.ragged import Spans, Tokens, expand_runs, run_starts

TALL_FROM = 2**14  # rows of all heads. Fewer would make too few tall tiles to fill the chip.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class HopperMetadata:
    height: int = field(metadata={"static": True})  # of a tile
    table: Int[Array, "slots blocks"]
    block: Int[Array, " tokens"]
    offset: Int[Array, " tokens"]
    # In the order in which they run: a tile's number, its slot, its first row in the batch, that row's number in the
    # sequence, and its row count.
    tiles: Int[Array, "tiles 5"]
    tile_of_row: Int[Array, "tokens group"]
    row_in_tile: Int[Array, "tokens group"]
    last_seen: Int[Array, " rows"] | None = None  # the position of each row's last key, if that may not be its own


def build_metadata(spans: Spans, tokens: Tokens, table: Array, blocks: int, shape: AttentionShape) -> HopperMetadata:
    group, token_count, span_count = shape.group, len(tokens.span), len(spans.length)
    # With wider heads, the sums of a tall tile would not fit in registers.
    is_tall = shape.head_dim <= 128 and token_count * shape.heads >= TALL_FROM
    height = 2 * WGMMA_ROWS if is_tall else WGMMA_ROWS

    rows_per_span = spans.length * group
    tiles_per_span = pl.cdiv(rows_per_span, height)
    max_tiles = min(token_count * pl.cdiv(group, height), (token_count * group + span_count * (height - 1)) // height)
    span, index, exists = expand_runs(tiles_per_span, max_tiles)
    earlier_rows = index * height
    row_counts = jnp.where(exists, jnp.minimum(rows_per_span[span] - earlier_rows, height), 0)
    batch_rows = spans.offset[span] * group + earlier_rows
    sequence_rows = spans.start[span] * group + earlier_rows
    tiles = jnp.stack([jnp.arange(max_tiles), spans.slot[span], batch_rows, sequence_rows, row_counts], axis=1)

    row_in_span = (tokens.position - spans.start[tokens.span])[:, None] * group + jnp.arange(group)
    return HopperMetadata(
        height,
        table,
        *cache_addresses(spans, tokens, table, blocks, shape.block_size),
        tiles=tiles[_running_order(row_counts)] if is_tall else tiles,
        tile_of_row=run_starts(tiles_per_span)[tokens.span, None] + row_in_span // height,
        row_in_tile=row_in_span % height,
    )


def see_ahead(metadata: HopperMetadata, last_seen: Int[Array, " tokens"]) -> HopperMetadata:
    by_row = last_seen.repeat(metadata.tile_of_row.shape[1])
    return replace(metadata, last_seen=jnp.pad(by_row, (0, metadata.height)))


def _running_order(rows: Int[Array, " tiles"]) -> Int[Array, " tiles"]:
    """Short tiles wait for memory and tall ones for the tensor cores, so each kind is spread evenly among the other.

    The longest must not end alone, so short tiles are done early, and a prompt's later tiles go first.
    """
    short, tall = (rows > 0) & (rows <= WGMMA_ROWS), rows > WGMMA_ROWS
    among_short = (jnp.cumsum(short) - 1) / short.sum() * 0.75
    among_tall = 1 - jnp.cumsum(tall) / tall.sum()
    return jnp.argsort(jnp.select([short, tall], [among_short, among_tall], 1))
