"""Ragged paged attention for TPUs, in Pallas.

Queries are flattened to rows, one for each (token, head of a group), and the batch's rows are cut into tiles.
A step of the grid takes one item: the rows of one sequence within one tile. It streams that sequence's blocks
through two buffers, and during its last pass it already fetches for the next item.

A token's key and value lie side by side in the cache, so that even a head_dim of 64 fills the 128 lanes. With
any other layout the compiler would copy the whole cache around the kernel. For the same reason a latent key,
which holds its own value, is padded to whole lanes.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float, Int

from podserve.kernels.attention.base import MASKED, AttentionShape, Scoring, cache_addresses, cast_for_cache
from podserve.kernels.attention.tpu_write import write_strips
from podserve.kernels.device import Device
from podserve.kernels.ragged import Spans, Tokens, expand_runs

LANES = 128
SUBLANES = 16  # Rows are sliced in such runs, since two of bfloat16 share each of a register's 8.
TILE_ROWS = 256
KEYS_PER_PASS = 512
BUFFER_BYTES = 2 * 2**20  # for one pass's keys and values, of as many heads as fit
MOST_HEADS = 8

Ref = Any


class Items(NamedTuple):
    tile: Any
    first: Any  # row within the tile
    end: Any
    shift: Any  # from a row's number in the tile to its number in the sequence
    slot: Any


class TpuMetadata(NamedTuple):
    table: Int[Array, "slots blocks"]
    block: Int[Array, " tokens"]
    offset: Int[Array, " tokens"]
    real: Array
    items: Items
    used: Int[Array, ""]


def unsupported_reason(device: Device, shape: AttentionShape, dtype: jnp.dtype) -> str | None:
    if not shape.latent and shape.head_dim not in (64, 128, 256):
        return f"it needs a head_dim of 64, 128 or 256, not {shape.head_dim}"
    if shape.block_size.bit_count() > 1 or shape.block_size < (least := 32 // dtype.itemsize):
        return f"it needs a --block-size that is a power of two from {least} up, not {shape.block_size}"
    return None


def _whole_lanes(width: int) -> int:
    return pl.cdiv(width, LANES) * LANES


def cache_shape(blocks: int, shape: AttentionShape) -> tuple[int, ...]:
    width = _whole_lanes(shape.head_dim) if shape.latent else 2 * shape.head_dim
    return (blocks, shape.kv_heads, shape.block_size, width)


def to_canonical(blocks: Array, shape: AttentionShape) -> Array:
    return jnp.stack([blocks[..., : shape.head_dim]] if shape.latent else jnp.split(blocks, 2, axis=-1), axis=2)


def from_canonical(blocks: Array, shape: AttentionShape) -> Array:
    joined = jnp.concatenate(jnp.unstack(blocks, axis=2), axis=-1)
    return jnp.pad(joined, [(0, 0)] * 3 + [(0, cache_shape(1, shape)[-1] - joined.shape[-1])])


def _tile_rows(rows: int) -> int:
    return min(TILE_ROWS, pl.cdiv(rows, SUBLANES) * SUBLANES)


def build_metadata(spans: Spans, tokens: Tokens, table: Array, blocks: int, shape: AttentionShape) -> TpuMetadata:
    group = shape.group
    height = _tile_rows(rows := len(tokens.span) * group)
    first, end = spans.offset * group, (spans.offset + spans.length) * group
    per_span = jnp.where(spans.length > 0, (end - 1) // height - first // height + 1, 0)
    span, index, exists = expand_runs(per_span, len(per_span) + pl.cdiv(rows, height))
    tile = first[span] // height + index
    items = Items(
        tile,
        first=jnp.maximum(first[span] - tile * height, 0),
        end=jnp.minimum(end[span] - tile * height, height),
        shift=tile * height + spans.start[span] * group - first[span],
        slot=spans.slot[span],
    )
    # A rank with nothing to do runs one item of one row, so that the grid is never empty.
    items = jax.tree.map(lambda field, idle: jnp.where(exists, field, idle), items, Items(0, 0, 1, 0, 0))
    block, place = cache_addresses(spans, tokens, table, blocks, shape.block_size)
    return TpuMetadata(table, block, place, tokens.real, items, used=jnp.maximum(per_span.sum(), 1))


def write_cache(cache: Array, k: Array, v: Array | None, block: Array, place: Array) -> Array:
    _, kv_heads, block_size, width = cache.shape
    fresh = jnp.concatenate(cast_for_cache(k, v, cache.dtype), axis=-1)
    fresh = jnp.pad(fresh, ((0, 0), (0, 0), (0, width - fresh.shape[2])))
    if cache.dtype.itemsize == 1:
        return write_strips(cache, fresh, block, place)
    rows = (block[:, None] * kv_heads + jnp.arange(kv_heads)) * block_size + place[:, None]
    return cache.reshape(-1, width).at[rows.reshape(-1)].set(fresh.reshape(-1, width), mode="drop").reshape(cache.shape)


class Pages:
    """Brings an item's blocks from the cache into the two buffers, a pass at a time."""

    def __init__(
        self,
        items: Items,
        table: Ref,
        cache: Ref,
        buffers: Ref,
        arrivals: Ref,
        width: int,
        group: int,
        scoring: Scoring,
    ) -> None:
        self._items, self._table, self._cache, self._buffers, self._arrivals = items, table, cache, buffers, arrivals
        self._width, self._group, self._scoring = width, group, scoring
        self._size, heads = cache.shape[2], buffers.shape[1]
        self._per_pass, self._heads = buffers.shape[2] // self._size, pl.ds(pl.program_id(0) * heads, heads)

    def keys(self, item: Array) -> tuple[Array, Array]:
        """The positions of the oldest and the newest key that any of the item's rows sees."""
        first, end, shift = self._items.first[item], self._items.end[item], self._items.shift[item]
        return self._scoring.oldest(lax.div(first + shift, self._group)), lax.div(end - 1 + shift, self._group)

    def blocks(self, item: Array) -> tuple[Array, Array]:
        oldest, newest = self.keys(item)
        return lax.div(oldest, self._size), lax.div(newest, self._size) + 1

    def passes(self, item: Array) -> Array:
        first, end = self.blocks(item)
        return lax.div(end - first + self._per_pass - 1, self._per_pass)

    def first_key(self, item: Array, number: Array) -> Array:
        return (self.blocks(item)[0] + number * self._per_pass) * self._size

    def copy(self, item: Array, number: Array | int, side: Array | int, wait: bool) -> None:
        """Start a pass's copies, or wait for them. Blocks outside the window or the context are left alone."""
        first, end = self.blocks(item)
        first += number * self._per_pass
        row = self._items.slot[item] * self._width

        @pl.loop(0, jnp.minimum(end - first, self._per_pass))
        def _(index: Array) -> None:
            place = pl.ds(pl.multiple_of(index * self._size, self._size), self._size)
            source = self._cache.at[self._table[row + first + index], self._heads]
            copy = pltpu.make_async_copy(source, self._buffers.at[side, :, place], self._arrivals.at[side])
            copy.wait() if wait else copy.start()


def _attend_item(
    items: Items,
    table: Ref,
    q: Ref,
    sinks: Ref | None,
    cache: Ref,
    out: Ref,
    buffers: Ref,
    arrivals: Ref,
    next_side: Ref,
    summed: Ref,
    peak: Ref,
    total: Ref,
    *,
    table_width: int,
    group: int,
    scoring: Scoring,
) -> None:
    (heads, height, lanes), keys = out.shape, buffers.shape[2]
    key_lanes, value_lanes = slice(q.shape[2]), slice(lanes) if scoring.latent else slice(-lanes, None)
    item, pages = pl.program_id(1), Pages(items, table, cache, buffers, arrivals, table_width, group, scoring)
    is_last_item = item + 1 == pl.num_programs(1)

    @pl.when(item == 0)
    def _() -> None:
        next_side[0] = 0
        pages.copy(item, 0, 0, wait=False)

    first, end, shift = items.first[item], items.end[item], items.shift[item]
    (oldest, newest), passes, first_side = pages.keys(item), pages.passes(item), next_side[0]
    next_side[0] = (first_side + passes) % 2

    def attend_rows(top: Array | int, count: int) -> None:
        rows = pl.ds(top, count)
        row = top + lax.broadcasted_iota(jnp.int32, (count, 1), 0)
        # A sink is a key that every row sees, with a score of its own and no value.
        peak[:, rows] = jnp.full((heads, count, 1), MASKED) if sinks is None else sinks[:, rows]
        total[:, rows] = jnp.full((heads, count, 1), float(sinks is not None))
        summed[:, rows] = jnp.zeros((heads, count, lanes))
        horizon = row + shift - scoring.window_in_rows(row + shift, group) if scoring.window else None

        @pl.loop(0, passes)
        def _(number: Array) -> None:
            side, is_last = (first_side + number) % 2, number + 1 == passes

            @pl.when(~(is_last & is_last_item))
            def _() -> None:
                pages.copy(jnp.where(is_last, item + 1, item), jnp.where(is_last, 0, number + 1), 1 - side, wait=False)

            pages.copy(item, number, side, wait=True)
            down, across = (
                pages.first_key(item, number) + lax.broadcasted_iota(jnp.int32, *shape)
                for shape in (((keys, 1), 0), ((1, keys), 1))
            )
            # What was not fetched or never written may hold NaN, which a weight of zero would not remove.
            live = (down >= oldest) & (down <= newest)
            seen = across * group <= row + shift
            if horizon is not None:
                seen &= across * group > horizon
            for head in range(heads):
                k = buffers[side, head, :, key_lanes].astype(q.dtype)
                v = jnp.where(live, buffers[side, head, :, value_lanes].astype(jnp.float32), 0).astype(q.dtype)
                scores = lax.dot_general(q[head, rows], k, (((1,), (1,)), ((), ())), preferred_element_type=jnp.float32)
                scores = jnp.where(seen, scoring.scores(scores), MASKED)
                old_peak = peak[head, rows]
                new_peak = jnp.maximum(old_peak, scores.max(axis=1, keepdims=True))
                weights, decay = jnp.exp(scores - new_peak), jnp.exp(old_peak - new_peak)
                mixed = jnp.dot(weights.astype(q.dtype), v, preferred_element_type=jnp.float32)
                summed[head, rows] = summed[head, rows] * decay + mixed
                total[head, rows] = total[head, rows] * decay + weights.sum(axis=1, keepdims=True)
                peak[head, rows] = new_peak

        for head in range(heads):  # The tile's other rows belong to other items.
            result = summed[head, rows] * (1 / total[head, rows])
            kept = out[head, rows].astype(jnp.float32)
            out[head, rows] = jnp.where((row >= first) & (row < end), result, kept).astype(out.dtype)

    # A decode has only a group's rows, and would be slowed to the pace of a prefill by the whole tile.
    few = pl.cdiv(group + SUBLANES - math.gcd(group, SUBLANES), SUBLANES) * SUBLANES
    if few >= height:
        attend_rows(0, height)
    else:
        top = pl.multiple_of(jnp.minimum(first - first % SUBLANES, height - few), SUBLANES)
        lax.cond(end <= top + few, lambda: attend_rows(top, few), lambda: attend_rows(0, height))


@functools.partial(jax.jit, static_argnames="scoring")
def attend(
    q: Float[Array, "tokens heads head_dim"],
    k: Float[Array, "tokens kv_heads head_dim"],
    v: Float[Array, "tokens kv_heads head_dim"] | None,
    cache: Array,
    metadata: TpuMetadata,
    scoring: Scoring,
    sinks: Float[Array, " heads"] | None = None,
) -> tuple[Float[Array, "tokens heads value_dim"], Array]:
    cache = write_cache(cache, k, v, metadata.block, metadata.offset)
    (tokens, kv_heads, head_dim), group = k.shape, q.shape[1] // k.shape[1]
    height, keys, entry = _tile_rows(tokens * group), max(KEYS_PER_PASS, cache.shape[2]), cache.shape[3]
    key_lanes, lanes = _whole_lanes(head_dim), _whole_lanes(scoring.latent or head_dim)
    fitting = min(MOST_HEADS, BUFFER_BYTES // (keys * entry * max(cache.dtype.itemsize, q.dtype.itemsize)))
    heads = max(count for count in range(1, max(fitting, 1) + 1) if not kv_heads % count)

    def as_rows(x: Float[Array, "tokens heads width"], width: int) -> Float[Array, "kv_heads rows width"]:
        rows = x.reshape(tokens, kv_heads, group, -1).swapaxes(0, 1).reshape(kv_heads, tokens * group, -1)
        return jnp.pad(rows, ((0, 0), (0, -rows.shape[1] % height), (0, width - rows.shape[2])))

    def tiles(width: int) -> pl.BlockSpec:
        return pl.BlockSpec((heads, height, width), lambda part, item, items, _: (part, items.tile[item], 0))

    # With a head_dim of 64, the kernel takes key and value together for each. Zeros in the query then hide the
    # value, and the result is in the upper lanes.
    rows = as_rows(q, key_lanes)
    sinks = None if sinks is None else as_rows(jnp.broadcast_to(sinks.astype(jnp.float32), q.shape[:2]), 1)
    out = pl.pallas_call(
        functools.partial(_attend_item, table_width=metadata.table.shape[1], group=group, scoring=scoring),
        out_shape=jax.ShapeDtypeStruct((*rows.shape[:2], lanes), q.dtype),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=2,
            grid=(kv_heads // heads, metadata.used),
            in_specs=[tiles(key_lanes), None if sinks is None else tiles(1), pl.BlockSpec(memory_space=pl.ANY)],
            out_specs=tiles(lanes),
            scratch_shapes=[
                pltpu.VMEM((2, heads, keys, entry), cache.dtype),
                pltpu.SemaphoreType.DMA((2,)),
                pltpu.SMEM((1,), jnp.int32),
                *(pltpu.VMEM((heads, height, width), jnp.float32) for width in (lanes, 1, 1)),
            ],
        ),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "arbitrary"), vmem_limit_bytes=2**25),
        name="ragged_paged_attention",
    )(metadata.items, metadata.table.reshape(-1), rows, sinks, cache)
    channels = slice(scoring.latent) if scoring.latent else slice(-head_dim, None)
    out = out[:, : tokens * group, channels].reshape(kv_heads, tokens, group, -1).swapaxes(0, 1)
    return jnp.where(
        metadata.real[:, None, None], out.reshape(*q.shape[:2], -1), 0
    ), cache  # Padding was never written.
