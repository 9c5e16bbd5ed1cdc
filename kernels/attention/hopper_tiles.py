"""What the attention kernels for NVIDIA Hopper share: the softmax over a tile.

One thread block takes one tile and one head, and a kernel's `Stream` brings it 64 keys and their values in each round.
A small batch cannot fill the chip, so its contexts are also split, and the parts merged afterwards.

A wgmma takes two operands of one width, and queries and weights must not be rounded to FP8. So an FP8 cache is widened
on its way through shared memory. It becomes float16, which takes one instruction for a pair where bfloat16 takes four.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from podserve.kernels.attention.base import AttentionShape, Scoring, saturating_cast
from podserve.kernels.attention.hopper_merge import THREADS, merge
from podserve.kernels.attention.hopper_metadata import HopperMetadata
from podserve.kernels.hopper import ROWS, SWIZZLED, WGMMA, Ref, launch

KEYS = 64
DECODE_ROWS = 8  # a tile with no more rows than this writes only these
MOST_SPLITS = 16
MASKED = -(2.0**100)  # Its products are exact, so a fused multiply and add finds no difference between two.
LOG2_E = math.log2(math.e)
SWIZZLED_FP8 = (plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(64))  # type: ignore[abstract]
FP8 = jnp.float8_e4m3fn

Softmax = tuple[Array, Array, Array]  # weighted values, the highest score, and the sum of weights


def unsupported_cache_reason(shape: AttentionShape, dtype: jnp.dtype) -> str | None:
    if dtype not in (jnp.bfloat16, FP8):
        return f"it needs a cache of bfloat16 or float8_e4m3fn, not {dtype}"
    if shape.block_size not in (16, 32) and shape.block_size % KEYS:
        return f"it needs a --block-size of 16, 32 or a multiple of {KEYS}, not {shape.block_size}"
    return None


def operand(q: Array, cache: Array) -> Array:
    """The queries in the type that they are multiplied in."""
    return saturating_cast(q, jnp.float16) if cache.dtype == FP8 else q


def shared(shape: tuple[int, ...], dtype: jnp.dtype) -> Any:
    return plgpu.SMEM(shape, dtype, transforms=SWIZZLED_FP8 if dtype == FP8 else SWIZZLED)


def widen(narrow: Ref, wide: Ref) -> None:
    """Afterwards a wgmma may read `wide`, and a copy may overwrite `narrow`."""
    # Eight neighbours to a thread, and no bank conflict on either side.
    layout = plgpu.Layout.SMEM_GMEM_COPY(wide.shape, wide.dtype, swizzle=128)
    wide[...] = plgpu.load(narrow, layout=layout).astype(wide.dtype)
    plgpu.commit_smem()


def product(a: Array | Ref, b: Ref, onto: Array | None = None) -> Array:
    """`onto + a @ b`, with the sum in registers."""

    def run(sum_: Ref) -> Array:
        plgpu.wgmma(sum_, a, b)
        return sum_[...]

    if onto is None:
        return pl.run_scoped(run, plgpu.ACC((a.shape[0], b.shape[1]), jnp.float32))
    return pl.run_state(lambda sum_: plgpu.wgmma(sum_, a, b))(plgpu.ACC.init(onto))


def staged_product(a: Array, b: Ref, onto: Array) -> Array:
    """The same through shared memory. The interpreter takes operands only from there, and starts sums at zero."""

    def run(staged: Ref) -> Array:
        staged[...] = a
        plgpu.commit_smem()
        return product(staged, b)

    return onto + pl.run_scoped(run, shared(a.shape, a.dtype))


def _per_row(x: Array, like: Array) -> Array:
    return lax.broadcast_in_dim(x, like.shape, [0])


def _iota(shape: tuple[int, ...], axis: int) -> Array:
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=WGMMA)


def _fold(state: Softmax, scores: Array, factor: float) -> tuple[Softmax, Array]:
    """One round of online softmax of `scores * factor`, in base 2. The caller adds the values, with these weights."""
    summed, peak, total = state
    new_peak = jnp.maximum(peak, scores.max(axis=1) * factor)
    decay = jnp.exp2(peak - new_peak)
    weights = jnp.exp2(scores * factor - _per_row(new_peak, scores))
    return (summed * _per_row(decay, summed), new_peak, total * decay + weights.sum(axis=1)), weights


class Tile:
    """A thread block's rows, and its share of the keys that they see."""

    def __init__(self, tiles: Ref, table: Ref, group: int, block_size: int, splits: int, scoring: Scoring) -> None:
        self._table, self._group, self._block_size, self._scoring = table, group, block_size, scoring
        turn, self.head, self.split = (lax.axis_index(name) for name in ("turn", "head", "split"))
        self.number, self._slot, self._batch_row, self._first_row, self.rows = (tiles[turn, it] for it in range(5))
        self.factor = (scoring.soft_cap or scoring.scale) * LOG2_E
        self._first_position = lax.div(self._first_row, group)
        self._end = lax.div(self._first_row + self.rows - 1, group) + 1
        self._oldest = scoring.oldest(self._first_position) if scoring.window else 0
        share = lax.div(lax.div(self._end + KEYS - 1, KEYS) - lax.div(self._oldest, KEYS) + splits - 1, splits)
        self.first_key = (lax.div(self._oldest, KEYS) + self.split * share) * KEYS
        self.rounds = jnp.minimum(share, jnp.maximum(lax.div(self._end - self.first_key + KEYS - 1, KEYS), 0))

    def load_queries(self, q: Ref, head: Array | int, target: Ref) -> None:
        """Through registers: the copy engine cannot start at an arbitrary row."""
        target[...] = plgpu.load(q.at[head, pl.ds(self._batch_row, target.shape[0])], layout=WGMMA, optimized=False)

    def piece(self, key: Array, planes: int, plane: Array | int) -> Array:
        """Where a key lies in the cache, seen as pieces: the blocks of each plane, cut to one round's keys at most."""
        size, piece = self._block_size, min(self._block_size, KEYS)
        block = self._table[self._slot, lax.div(jnp.minimum(key, self._end - 1), size)]
        return (block * planes + plane) * (size // piece) + lax.div(lax.rem(key, size), piece)

    def scores(self, products: Array, key: Array) -> Array:
        """Masked, and yet to be multiplied by `factor`."""
        scoring = self._scoring
        scores = jnp.tanh(products * (scoring.scale / scoring.soft_cap)) if scoring.soft_cap else products

        def masked() -> Array:
            row = plgpu.broadcasted_iota(jnp.int32, scores.shape[:1], 0, layout=WGMMA.reduce(1))
            position, column = lax.div(row + self._first_row, self._group), _iota(scores.shape, 1)
            seen = column <= _per_row(position - key, scores)
            if scoring.window:
                seen &= column >= _per_row(scoring.oldest(position) - key, scores)
            return jnp.where(seen, scores, MASKED)

        at_edge = key + KEYS - 1 > self._first_position
        if scoring.window:
            at_edge |= key < scoring.oldest(self._end - 1)
        return lax.cond(at_edge, masked, lambda: scores)

    def clean(self, values: Ref, key: Array) -> None:
        """Places outside the context may hold NaN, which a weight of zero would not remove."""

        @pl.when((key + KEYS > self._end) | (key < self._oldest))
        def _() -> None:
            position = _iota(values.shape, 0) + key
            stored = plgpu.load(values, layout=WGMMA)
            values[...] = jnp.where((position < self._end) & (position >= self._oldest), stored, jnp.zeros_like(stored))
            plgpu.commit_smem()


class Stream(Protocol):
    """Brings a tile's keys and values through shared memory. Making one starts its first copies."""

    outlet: Ref  # Queries, as wide as the values. After the last round, the output leaves through it.

    def products(self, index: Array) -> Array:
        """The queries times a round's keys."""

    def values(self, index: Array) -> Ref:
        """A round's values, once they have arrived."""

    def release(self, index: Array) -> None:
        """The round is over, so a later one may have its buffers."""


def _attend_tile(
    tile: Tile, stream: Stream, out: Ref, log_total: Ref, log_total_smem: Ref, multiply: Callable[..., Array]
) -> None:
    def step(index: Array, state: Softmax) -> Softmax:
        key = tile.first_key + index * KEYS
        (summed, peak, total), weights = _fold(state, tile.scores(stream.products(index), key), tile.factor)
        values = stream.values(index)
        tile.clean(values, key)
        summed = multiply(weights.astype(values.dtype), values, summed)
        stream.release(index)
        return summed, peak, total

    height, width = stream.outlet.shape
    empty = (
        plgpu.layout_cast(jnp.zeros(stream.outlet.shape, jnp.float32), WGMMA),
        plgpu.layout_cast(jnp.full(height, MASKED, jnp.float32), WGMMA.reduce(1)),
        plgpu.layout_cast(jnp.zeros(height, jnp.float32), WGMMA.reduce(1)),
    )
    summed, peak, total = lax.fori_loop(0, tile.rounds, step, empty)
    total = jnp.maximum(total, 1e-30)
    stream.outlet[...] = (summed * _per_row(1 / total, summed)).astype(out.dtype)
    log_total_smem[:height] = peak / LOG2_E + jnp.log(total)
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(log_total_smem, log_total.at[tile.number, tile.head, tile.split])
    for count, chosen in ((DECODE_ROWS, tile.rows <= DECODE_ROWS), (height, tile.rows > DECODE_ROWS)):
        rows = pl.ds(0, count)
        source, target = stream.outlet.at[rows], out.at[tile.number, tile.head, tile.split, rows, :width]
        pl.when(chosen)(functools.partial(plgpu.copy_smem_to_gmem, source, target))
    plgpu.wait_smem_to_gmem(0)


def attend_tiles(
    stream: Callable[..., Stream],
    scratch: list[Any],
    rows: list[Float[Array, "_ rows _"]],
    cache: Array,
    metadata: HopperMetadata,
    scoring: Scoring,
    sinks: Float[Array, "#heads group"] | None,
    blocks_to_fill_chip: int,
    interpret: bool,
) -> Float[Array, "tokens heads group width"]:
    """Runs `stream(tile, height, rows, pieces, *scratch)` in each thread block.

    `rows[0]` has the output's heads and width. At least a tile's height of any rows must follow the last query.
    """
    (heads, _, width), tiles, group = rows[0].shape, len(metadata.tiles), metadata.tile_of_row.shape[1]
    splits = max(1, min(MOST_SPLITS, blocks_to_fill_chip // (tiles * heads)))
    block_size, multiply = cache.shape[2], staged_product if interpret else product

    def run(q: list[Ref], pieces: Ref, table: Ref, tiles: Ref, out: Ref, log_total: Ref, *smem: Ref) -> None:
        tile = Tile(tiles, table, group, block_size, splits, scoring)
        *own, log_total_smem = smem

        def attend(height: int) -> None:
            _attend_tile(tile, stream(tile, height, q, pieces, *own), out, log_total, log_total_smem, multiply)

        for height in range(ROWS, metadata.height + 1, ROWS):
            pl.when((tile.rows > height - ROWS) & (tile.rows <= height))(functools.partial(attend, height))

    shape = tiles, heads, splits, metadata.height
    outputs = [
        jax.ShapeDtypeStruct((*shape, max(width, THREADS) if splits > 1 else width), rows[0].dtype),
        jax.ShapeDtypeStruct(shape, jnp.float32),
    ]
    grid, scratch = {"turn": tiles, "head": heads, "split": splits}, [*scratch, plgpu.SMEM(shape[3:], jnp.float32)]
    pieces = cache.reshape(-1, min(block_size, KEYS), cache.shape[3])
    kernel = launch(run, "ragged_paged_attention", grid, outputs, interpret, scratch)
    sinks = None if sinks is None else jnp.broadcast_to(sinks.astype(jnp.float32), (heads, group))
    parts, log_totals = kernel(rows, pieces, metadata.table, metadata.tiles)
    return merge(parts, log_totals, metadata.tile_of_row, metadata.row_in_tile, sinks, interpret)[..., :width]
