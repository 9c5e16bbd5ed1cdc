"""What the attention kernels for NVIDIA Hopper share: the online softmax over a tile of queries.

One thread block takes one tile and one head, and a kernel's `Stream` brings it 64 keys and their values in each round.
A small batch cannot fill the chip, so its contexts are also split, and the parts merged afterwards.

Sums for 512 channels of the values would take 256 registers a thread, and a thread has 255. So two thread blocks share
such a head: both compute its scores, and each sums one band of its channels.

A wgmma takes two operands of one width, and queries and weights must not be rounded to FP8. So an FP8 cache is widened
on its way through shared memory. It becomes float16, which takes one instruction for a pair where bfloat16 takes four.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from podserve.kernels.attention.base import WORD_BITS, AttentionShape, Scoring, pack_selection, saturating_cast
from podserve.kernels.attention.hopper_merge import merge
from podserve.kernels.attention.hopper_metadata import HopperMetadata
from podserve.kernels.hopper import (
    WARPGROUP_THREADS,
    WGMMA,
    WGMMA_ROWS,
    Ref,
    iota,
    launch,
    matmul,
    matmul_through_smem,
    per_row,
    swizzled_smem,
)
from podserve.kernels.ragged import round_up

KEYS = 64  # in a round
DECODE_ROWS = 8  # A tile with no more rows than this writes only these.
MAX_SPLITS = 16
MAX_BAND = 256  # channels
MASKED = -(2.0**100)  # Its products are exact, so a fused multiply and add finds no difference between two.
LOG2_E = math.log2(math.e)
FP8 = jnp.float8_e4m3fn


class Softmax(NamedTuple):
    """The running softmax over the rounds so far, in base 2."""

    weighted_sum: Array
    max_score: Array
    total_weight: Array


def unsupported_cache_reason(shape: AttentionShape, dtype: jnp.dtype) -> str | None:
    if dtype not in (jnp.bfloat16, FP8):
        return f"it needs a cache of bfloat16 or float8_e4m3fn, not {dtype}"
    if shape.block_size not in (16, 32) and shape.block_size % KEYS:
        return f"it needs a --block-size of 16, 32 or a multiple of {KEYS}, not {shape.block_size}"
    if shape.key_group_size and shape.key_group_size not in (2, 4, 8, 16, 32, 64):  # A round takes bits of one word.
        return f"it needs keys selected in groups of a power of two from 2 to 64, not {shape.key_group_size}"
    return None


def split_channels(width: int) -> tuple[int, int]:
    """The number of bands of values this wide, and the width of each."""
    bands = pl.cdiv(width, MAX_BAND)
    return bands, width // bands


def _tile_columns(width: int) -> int:
    return math.gcd(width, 64)


def channels_smem(shape: tuple[int, ...], dtype: DTypeLike) -> Any:
    """Shared memory for rows of channels, in the widest tiles that divide a row."""
    return swizzled_smem(shape, dtype, _tile_columns(shape[-1]))


def cast_queries(q: Array, cache: Array) -> Array:
    """The queries in the type that they are multiplied in."""
    return saturating_cast(q, jnp.float16) if cache.dtype == FP8 else q


def widen(fp8: Ref, float16: Ref) -> None:
    """Afterwards a wgmma may read `float16`, and a copy may overwrite `fp8`."""
    # Eight neighbours to a thread, and no bank conflict on either side.
    layout = plgpu.Layout.SMEM_GMEM_COPY(float16.shape, float16.dtype, swizzle=2 * _tile_columns(float16.shape[1]))
    float16[...] = plgpu.load(fp8, layout=layout).astype(float16.dtype)
    plgpu.commit_smem()


def _update_softmax(state: Softmax, scores: Array, factor: float) -> tuple[Softmax, Array]:
    """Take in a round's `scores * factor`. The caller then adds the values, with the weights that this returns."""
    new_max = jnp.maximum(state.max_score, scores.max(axis=1) * factor)
    decay = jnp.exp2(state.max_score - new_max)
    weights = jnp.exp2(scores * factor - per_row(new_max, scores))
    weighted_sum = state.weighted_sum * per_row(decay, state.weighted_sum)
    return Softmax(weighted_sum, new_max, state.total_weight * decay + weights.sum(axis=1)), weights


class Tile:
    """A thread block's rows, its split of the keys that they see, and its band of the values."""

    def __init__(
        self,
        tiles: Ref,
        table: Ref,
        last_seen: Ref | None,
        group: int,
        block_size: int,
        splits: int,
        width: int,
        scoring: Scoring,
    ) -> None:
        self._table, self._group, self._block_size, self._scoring = table, group, block_size, scoring
        order, head_and_band, self.split = lax.axis_index("order"), lax.axis_index("head"), lax.axis_index("split")
        self.bands, self._band_width = split_channels(width)
        self.head, self.band = lax.div(head_and_band, self.bands), lax.rem(head_and_band, self.bands)
        fields = [tiles[order, column] for column in range(tiles.shape[1])]
        self.number, self._slot, self._batch_row, self._first_row, self.rows = fields
        self.factor = (scoring.soft_cap or scoring.scale) * LOG2_E
        self._first_position = lax.div(self._first_row, group)
        self._last_seen = last_seen
        if last_seen is None:
            self._end = lax.div(self._first_row + self.rows - 1, group) + 1
        else:
            self._end = last_seen[jnp.maximum(self._batch_row + self.rows - 1, 0)] + 1
        self._oldest = scoring.oldest(self._first_position) if scoring.window else 0

        all_rounds = lax.div(self._end + KEYS - 1, KEYS) - lax.div(self._oldest, KEYS)
        rounds_per_split = lax.div(all_rounds + splits - 1, splits)
        self.first_key = (lax.div(self._oldest, KEYS) + self.split * rounds_per_split) * KEYS
        rounds_left = jnp.maximum(lax.div(self._end - self.first_key + KEYS - 1, KEYS), 0)
        self.rounds = jnp.minimum(rounds_per_split, rounds_left)

    def channels(self, later: Array | int = 0) -> pl.Slice:
        """Those of the thread block's own band, or of one so many after it, in a circle."""
        first = lax.rem(self.band + later, self.bands) * self._band_width if self.bands > 1 else 0
        return pl.Slice(first, self._band_width)

    def load_queries(self, q: Ref, channels: pl.Slice, target: Ref) -> None:
        """Through registers: the copy engine cannot start at an arbitrary row."""
        source = q.at[self.head, pl.ds(self._batch_row, target.shape[0]), channels]
        target[...] = plgpu.load(source, layout=WGMMA, optimized=False)

    def load_selection(self, selection: Ref, key: Array, height: int) -> Array:
        """A word for each row, whose lowest bits say which groups of a round's keys it has selected."""
        assert self._scoring.key_group_size
        key_group = lax.div(key, self._scoring.key_group_size)
        source = selection.at[lax.div(key_group, WORD_BITS), pl.ds(self._batch_row, height)]
        return plgpu.load(source, layout=WGMMA.reduce(1), optimized=False) >> lax.rem(key_group, WORD_BITS)

    def segment(self, key: Array, cached_heads: int, cached_head: Array | int) -> Array:
        """Where a key lies in the KV cache. A segment is one head's part of a block, and one round's keys at most."""
        block_size, length = self._block_size, min(self._block_size, KEYS)
        block = self._table[self._slot, lax.div(jnp.minimum(key, self._end - 1), block_size)]
        return (block * cached_heads + cached_head) * (block_size // length) + lax.div(lax.rem(key, block_size), length)

    def scores(self, products: Array, key: Array, selected: Array | None) -> Array:
        """Masked, and yet to be multiplied by `factor`."""
        scoring = self._scoring
        scores = jnp.tanh(products * (scoring.scale / scoring.soft_cap)) if scoring.soft_cap else products
        if selected is not None:
            assert scoring.key_group_size
            bit = lax.div(iota(scores.shape, 1), scoring.key_group_size)
            scores = jnp.where((per_row(selected, scores) >> bit) & 1 == 1, scores, MASKED)

        def masked() -> Array:
            row = plgpu.broadcasted_iota(jnp.int32, scores.shape[:1], 0, layout=WGMMA.reduce(1))
            position, column = lax.div(row + self._first_row, self._group), iota(scores.shape, 1)
            last_seen = position
            if self._last_seen is not None:
                source = self._last_seen.at[pl.ds(self._batch_row, len(scores))]
                # The maximum changes nothing, but Mosaic finds no layouts for a kernel that leaves `position` unused.
                last_seen = jnp.maximum(position, plgpu.load(source, layout=WGMMA.reduce(1), optimized=False))
            seen = column <= per_row(last_seen - key, scores)
            if scoring.window:
                seen &= column >= per_row(scoring.oldest(position) - key, scores)
            return jnp.where(seen, scores, MASKED)

        at_edge = key + KEYS - 1 > self._first_position
        if scoring.window:
            at_edge |= key < scoring.oldest(self._end - 1)
        return lax.cond(at_edge, masked, lambda: scores)

    def zero_unseen(self, values: Ref, key: Array) -> None:
        """Values outside the context may be NaN, which a weight of zero would not remove."""

        @pl.when((key + KEYS > self._end) | (key < self._oldest))
        def _() -> None:
            position = iota(values.shape, 0) + key
            stored = plgpu.load(values, layout=WGMMA)
            values[...] = jnp.where((position < self._end) & (position >= self._oldest), stored, jnp.zeros_like(stored))
            plgpu.commit_smem()


class Stream(Protocol):
    """Brings a tile's keys and values through shared memory. Making one starts its first copies."""

    output_buffer: Ref  # It holds queries, as wide as a band, until the last round is over.

    def products(self, index: Array) -> Array:
        """The queries times a round's keys."""

    def values(self, index: Array) -> Ref:
        """A round's values, once they have arrived."""

    def release(self, index: Array) -> None:
        """The round is over, so a later one may have its buffers."""


def _attend_tile(
    tile: Tile,
    stream: Stream,
    selection: Ref | None,
    out: Ref,
    log_sum_exp: Ref,
    log_sum_exp_smem: Ref,
    multiply: Callable[..., Array],
) -> None:
    height, width = stream.output_buffer.shape

    def run_round(index: Array, state: Softmax) -> Softmax:
        key = tile.first_key + index * KEYS
        selected = None if selection is None else tile.load_selection(selection, key, height)
        state, weights = _update_softmax(state, tile.scores(stream.products(index), key, selected), tile.factor)
        values = stream.values(index)
        tile.zero_unseen(values, key)
        weighted_sum = multiply(weights.astype(values.dtype), values, state.weighted_sum)
        stream.release(index)
        return state._replace(weighted_sum=weighted_sum)

    empty = Softmax(
        plgpu.layout_cast(jnp.zeros((height, width), jnp.float32), WGMMA),
        plgpu.layout_cast(jnp.full(height, MASKED, jnp.float32), WGMMA.reduce(1)),
        plgpu.layout_cast(jnp.zeros(height, jnp.float32), WGMMA.reduce(1)),
    )
    weighted_sum, max_score, total_weight = lax.fori_loop(0, tile.rounds, run_round, empty)
    total_weight = jnp.maximum(total_weight, 1e-30)  # A split may have no keys.
    stream.output_buffer[...] = (weighted_sum * per_row(1 / total_weight, weighted_sum)).astype(out.dtype)
    log_sum_exp_smem[:height] = max_score / LOG2_E + jnp.log(total_weight)
    plgpu.commit_smem()
    part = tile.number, tile.head, tile.split
    pl.when(tile.band == 0)(functools.partial(plgpu.copy_smem_to_gmem, log_sum_exp_smem, log_sum_exp.at[part]))
    for count, applies in ((DECODE_ROWS, tile.rows <= DECODE_ROWS), (height, tile.rows > DECODE_ROWS)):
        rows = pl.ds(0, count)
        source, target = stream.output_buffer.at[rows], out.at[*part, rows, tile.channels()]
        pl.when(applies)(functools.partial(plgpu.copy_smem_to_gmem, source, target))
    plgpu.wait_smem_to_gmem(0)


def attend_tiles(
    make_stream: Callable[..., Stream],
    scratch: list[Any],
    rows: Float[Array, "heads rows head_dim"],
    cache: Array,
    metadata: HopperMetadata,
    scoring: Scoring,
    sinks: Float[Array, " heads*group"] | None,
    selected: Bool[Array, "tokens key_groups"] | None,
    thread_blocks_to_fill_chip: int,
    interpret: bool,
) -> Float[Array, "tokens heads group width"]:
    """Runs `make_stream(tile, height, rows, segments, *scratch)` in each thread block.

    At least a tile's height of any rows must follow the last query.
    """
    _, _, block_size, head_dim = cache.shape
    heads, width = len(rows), scoring.latent or head_dim
    bands, _ = split_channels(width)
    tile_count, group = len(metadata.tiles), metadata.tile_of_row.shape[1]
    splits = max(1, min(MAX_SPLITS, thread_blocks_to_fill_chip // (tile_count * heads * bands)))
    multiply = matmul_through_smem if interpret else matmul

    def run(
        q: Ref, segments: Ref, table: Ref, tiles: Ref, last_seen: Ref | None, selection: Ref | None, *rest: Ref
    ) -> None:
        tile = Tile(tiles, table, last_seen, group, block_size, splits, width, scoring)
        out, log_sum_exp, *stream_smem, log_sum_exp_smem = rest

        def attend(height: int) -> None:
            stream = make_stream(tile, height, q, segments, *stream_smem)
            _attend_tile(tile, stream, selection, out, log_sum_exp, log_sum_exp_smem, multiply)

        for height in range(WGMMA_ROWS, metadata.height + 1, WGMMA_ROWS):
            pl.when((tile.rows > height - WGMMA_ROWS) & (tile.rows <= height))(functools.partial(attend, height))

    # In the merge, each thread takes some channels of a row, so a part is stored with as many for each.
    stored_width = round_up(width, WARPGROUP_THREADS) if splits > 1 else width
    shape = tile_count, heads, splits, metadata.height
    outputs = [jax.ShapeDtypeStruct((*shape, stored_width), rows.dtype), jax.ShapeDtypeStruct(shape, jnp.float32)]
    grid = {"order": tile_count, "head": heads * bands, "split": splits}
    scratch = [*scratch, plgpu.SMEM((metadata.height,), jnp.float32)]
    segments = cache.reshape(-1, min(block_size, KEYS), head_dim)
    kernel = launch(run, "ragged_paged_attention", grid, outputs, interpret, scratch)
    if sinks is not None:
        sinks = sinks.astype(jnp.float32).reshape(heads, group)
    selection = None
    if selected is not None:
        selection = jnp.pad(pack_selection(selected, group, lanes=1)[..., 0], ((0, 0), (0, metadata.height)))
    parts, log_sum_exps = kernel(rows, segments, metadata.table, metadata.tiles, metadata.last_seen, selection)
    return merge(parts, log_sum_exps, metadata.tile_of_row, metadata.row_in_tile, sinks, interpret)[..., :width]
