"""What the attention kernels for NVIDIA Hopper share: a tile of queries, and the keys that it sees.

A wgmma takes two operands of one width, and queries and weights must not be rounded to FP8. So an FP8 cache is widened
on its way through shared memory. It becomes float16, which takes one instruction for a pair where bfloat16 takes four.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Int

from podserve.kernels.attention.base import WORD_BITS, Preparation, Scoring
from podserve.kernels.attention.hopper_qkv import LANES, ROWS, Qkv
from podserve.kernels.hopper import WGMMA, WGMMA_ROWS, Ref, iota, per_row, swizzled_smem
from podserve.kernels.hopper_gather import Rows, row_major_layout
from podserve.kernels.hopper_softmax import LOG2_E, MASKED, Softmax

KEYS = 64  # that one copy brings, at most
THREAD_BITS = 0b110  # of a column's number, which say what thread holds it in a wgmma's result


class Operands(NamedTuple):
    """What the kernels read beside the KV cache: arrays, and in a kernel their references."""

    qkv: Any  # as `Qkv.heads`
    preparation: Preparation
    table: Any
    last_seen: Any
    selection: Any  # [words, tokens], as from `pack_selection`
    sinks: Any


def _tile_columns(width: int) -> int:
    return math.gcd(width, 64)


def channels_smem(shape: tuple[int, ...], dtype: DTypeLike) -> Any:
    """Shared memory for rows of channels, in the widest tiles that divide a row."""
    return swizzled_smem(shape, dtype, _tile_columns(shape[-1]))


def copy_layout(rows: Ref) -> Any:
    """Eight neighbours to a thread, and no bank conflict."""
    return plgpu.Layout.SMEM_GMEM_COPY(rows.shape, rows.dtype, swizzle=2 * _tile_columns(rows.shape[1]))


def widen(fp8: Ref, float16: Ref) -> None:
    """Afterwards a wgmma may read `float16`, and a copy may overwrite `fp8`."""
    float16[...] = plgpu.load(fp8, layout=copy_layout(float16)).astype(float16.dtype)
    plgpu.commit_smem()


@dataclass(frozen=True)
class Tile:
    """In a kernel, some consecutive rows of one sequence and one KV head."""

    operands: Operands
    cache: Ref
    out: Ref  # [tokens, heads, head_dim]
    scoring: Scoring
    interpret: bool
    head: Array
    channels: pl.Slice  # of the output
    slot: Array
    batch_row: Array  # the first one's number in the batch
    first_row: Array  # and in the sequence
    rows: Array
    span_start: Array
    span_end: Array

    @property
    def group(self) -> int:
        return self.out.shape[1] // self.qkv.kv_heads

    @property
    def qkv(self) -> Qkv:
        return Qkv(self.operands.qkv, self.operands.preparation, self.cache.shape[1] // 2, self.interpret)

    @property
    def wgmma_rows(self) -> Rows:
        return Rows(WGMMA_ROWS, WGMMA, self.interpret)

    @property
    def factor(self) -> float:
        return (self.scoring.soft_cap or self.scoring.scale) * LOG2_E

    def part(self, first: Array, height: int) -> "Tile":
        """At most so many rows from this one on. It may have none."""
        rows = jnp.minimum(self.rows - first, height)
        return replace(self, batch_row=self.batch_row + first, first_row=self.first_row + first, rows=rows)

    def seen(self) -> tuple[Array, Array]:
        """The oldest key that any row sees, and the one after the last."""
        oldest = self.scoring.oldest(lax.div(self.first_row, self.group))
        if self.operands.last_seen is None:
            return oldest, lax.div(self.first_row + self.rows - 1, self.group) + 1
        return oldest, self.operands.last_seen[lax.div(self.batch_row + self.rows - 1, self.group)] + 1

    def written(self) -> tuple[Array, Array]:
        """The same for the whole span. Outside that, the KV cache may hold anything."""
        return self.scoring.oldest(self.span_start), self.span_end

    def locate(self, row: Int[Array, " rows"]) -> tuple[Array, Array]:
        """Each row's token in the batch, and its query head. Rows past the tile's end stand for its last."""
        in_batch = self.batch_row + jnp.minimum(row, self.rows - 1)
        return lax.div(in_batch, self.group), self.head * self.group + lax.rem(in_batch, self.group)

    def block(self, key: Array) -> Array:
        return self.operands.table[self.slot, lax.div(key, self.cache.shape[2])]

    def copy_keys(
        self, key: Array, oldest: Array, end: Array, half: Array | int, channels: Any, target: Ref, arrived: Ref
    ) -> None:
        """Starts to fill `target` with the keys from this one on, or if `half` is 1 with their values."""
        block_size = self.cache.shape[2]
        length = min(block_size, KEYS)
        for part in range(0, target.shape[0], length):
            offset = pl.multiple_of(lax.rem(key + part, block_size), length)
            block = self.block(jnp.clip(key + part, oldest, end - 1))
            source = self.cache.at[block, 2 * self.head + half, pl.ds(offset, length), channels]
            plgpu.copy_gmem_to_smem(source, target.at[pl.ds(part, length)], arrived)

    def start_softmax(self, has_sinks: Bool[Array, ""] | None = None) -> Softmax:
        """A sink is one more key, with a score of its own and no value. Only one split may count it."""
        zeros = plgpu.layout_cast(jnp.zeros(WGMMA_ROWS, jnp.float32), WGMMA.reduce(1))
        if self.operands.sinks is None:
            return Softmax(zeros + MASKED, zeros)
        # In a group of one, the rows' numbers would go unused, and Mosaic would then find no layout for them.
        head = self.head if self.group == 1 else self.locate(self.wgmma_rows.numbers())[1]
        weight = 1.0 if has_sinks is None else has_sinks.astype(jnp.float32)
        return Softmax(self.wgmma_rows.gather(self.operands.sinks, head) * LOG2_E, zeros + weight)

    def scores(self, products: Array, key: Array) -> Array:
        """Of the keys from this one on: masked, and yet to be multiplied by `factor`."""
        scoring, rows, keys = self.scoring, self.wgmma_rows, products.shape[1]
        scores = jnp.tanh(products * (scoring.scale / scoring.soft_cap)) if scoring.soft_cap else products
        if self.operands.selection is not None:
            scores = jnp.where(self._selected(key, scores), scores, MASKED)

        def masked() -> Array:
            position, column = lax.div(rows.numbers() + self.first_row, self.group), iota(scores.shape, 1)
            # A thread's columns differ by constants. Told so, the compiler keeps no register for each.
            own, constant = column & THREAD_BITS, column & ~THREAD_BITS
            last_seen = position
            if self.operands.last_seen is not None:
                token, _ = self.locate(rows.numbers())
                # The maximum changes nothing, but Mosaic finds no layouts for a kernel that leaves `position` unused.
                last_seen = jnp.maximum(position, rows.gather(self.operands.last_seen, token))
            seen = constant <= per_row(last_seen - key, scores) - own
            if scoring.window:
                seen &= constant >= per_row(scoring.oldest(position) - key, scores) - own
            return jnp.where(seen, scores, MASKED)

        at_edge = key + keys - 1 > lax.div(self.first_row, self.group)
        if scoring.window:
            at_edge |= key < scoring.oldest(lax.div(self.first_row + self.rows - 1, self.group))
        return lax.cond(at_edge, masked, lambda: scores)

    def _selected(self, key: Array, scores: Array) -> Array:
        """A round's groups of keys all have their bits in one word."""
        size, rows = self.scoring.key_group_size, self.wgmma_rows
        assert size
        key_group, (token, _) = lax.div(key, size), self.locate(rows.numbers())
        words = rows.gather(self.operands.selection, lax.div(key_group, WORD_BITS), token)
        bit = lax.div(iota(scores.shape, 1), size) + lax.rem(key_group, WORD_BITS)
        return (per_row(words, scores) >> bit) & 1 == 1

    def store(self, rows: Rows, row: Int[Array, " rows"], values: Array) -> None:
        """Writes those of these rows that the tile has into the output."""
        token, head = self.locate(row)
        gated = self.qkv.gate(rows, token, head, self.channels, values).astype(self.out.dtype)
        rows.scatter(self.out.at[:, :, self.channels], (token, head), gated, row < self.rows)


def zero_unseen(values: Ref, key: Array, oldest: Array, end: Array) -> None:
    """Values outside the context may be NaN, which a weight of zero would not remove."""
    layout = row_major_layout(LANES, _tile_columns(values.shape[1]))

    @pl.loop(0, values.shape[0] // ROWS)
    def _(index: Array) -> None:
        rows = values.at[pl.ds(index * ROWS, ROWS)]
        position = plgpu.broadcasted_iota(jnp.int32, (ROWS,), 0, layout=layout.reduce(1)) + key + index * ROWS
        stored = plgpu.load(rows, layout=layout, optimized=False)
        rows[...] = jnp.where(per_row((position < end) & (position >= oldest), stored), stored, jnp.zeros_like(stored))

    plgpu.commit_smem()
