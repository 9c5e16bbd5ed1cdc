"""The TPU kernel's arithmetic: the convolution and either rule, for one token and for a chunk.

Mosaic takes a row at a computed index, or every so many rows, only from a 32-bit buffer of exactly 128 lanes. So all
the buffers here are such, and all values are whole tiles, single rows or single columns.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Bool, Float

from podserve.config.chips import LANES
from podserve.kernels.recurrent.base import L2_NORM_EPS
from podserve.kernels.recurrent.tpu_layout import Bands
from podserve.kernels.tpu import Ref

TILE_TOKENS = LANES  # Every matrix of a chunk is then square, and fills whole registers.
BIAS, SKIP, FIRST_TAP = 0, 1, 2  # among the weights. The convolution's taps come last, the oldest input's first.
LOG_DECAY, GAIN = 0, 1  # among the gates. The gain is dt in Mamba-2, and beta in the delta rule.


def band_rows(band: Array, count: int = TILE_TOKENS) -> pl.Slice:
    return pl.ds(pl.multiple_of(band * TILE_TOKENS, TILE_TOKENS), count)


def _row_and_lane(rows: int) -> tuple[Array, Array]:
    return lax.broadcasted_iota(jnp.int32, (rows, LANES), 0), lax.broadcasted_iota(jnp.int32, (rows, LANES), 1)


def _column(by_head: Float[Array, "rows 128"], head: Array) -> Float[Array, "rows 1"]:
    _, lane = _row_and_lane(len(by_head))
    return jnp.where(lane == head, by_head, 0).sum(axis=1, keepdims=True)


def _inverse_norm(x: Array) -> Array:
    return lax.rsqrt((x * x).sum(axis=1, keepdims=True) + L2_NORM_EPS)


def _matmul(left: Array, right: Array, dtype: jnp.dtype) -> Array:
    """The operands are rounded to `dtype`. In float32, the matrix unit takes six passes."""
    precision = lax.Precision.HIGHEST if dtype == jnp.float32 else lax.Precision.DEFAULT
    return jnp.dot(left.astype(dtype), right.astype(dtype), precision=precision, preferred_element_type=jnp.float32)


def _sum_rows(chosen: Bool[Array, "tokens tokens"], x: Float[Array, "tokens 128"]) -> Array:
    """`chosen @ x` to float32's precision in three passes, since zeros and ones need no more than bfloat16."""
    ones, total = jnp.where(chosen, 1.0, 0.0), jnp.zeros_like(x)
    for _ in range(3):
        part = x.astype(jnp.bfloat16).astype(jnp.float32)
        total, x = total + _matmul(ones, part, jnp.dtype(jnp.bfloat16)), x - part
    return total


def _solve_unit_lower(overlaps: Array, right: Array, dtype: jnp.dtype) -> Array:
    """Solve `(I + L) x = right`, where L is what lies below the diagonal, by joining inverted blocks in pairs.

    The inverse is only as precise as `dtype`. One correction by the exact residual squares its error, and costs far
    less than an inverse in float32 would.
    """
    row, column = _row_and_lane(TILE_TOKENS)
    lower = jnp.where(row > column, overlaps, 0)

    def corners(level: Array | int) -> Array:
        return jnp.where((row ^ column) >> level == 1, lower, 0)

    def join(level: Array, inverse: Array) -> Array:
        return inverse - _matmul(_matmul(inverse, corners(level), dtype), inverse, dtype)

    levels = (TILE_TOKENS - 1).bit_length()
    inverse = lax.fori_loop(1, levels, join, jnp.where(row == column, 1.0, -corners(0)), unroll=True)
    x = _matmul(inverse, right, dtype)
    return x + _matmul(inverse, right - x - _matmul(lower, x, jnp.dtype(jnp.float32)), dtype)


@dataclass(frozen=True)
class Tile:
    """Consecutive tokens of the batch. Each token's outputs take the place of its values."""

    bands: Bands
    dtype: jnp.dtype  # of the activations, and so of the matmuls' operands
    tokens: Ref  # [bands.rows * TILE_TOKENS, 128]: all the tokens' first band, then their second, and so on
    gates: Ref  # [2, TILE_TOKENS, 128], with a lane for each head
    weights: Ref  # [2 + conv_kernel, bands.rows, 128]
    history: Ref  # [conv_kernel - 1, bands.rows, 128], of the current span
    prepared: Ref  # [3, bands.rows, 128]: one token after the convolution, and its decays and gains

    @property
    def _is_delta(self) -> bool:
        return self.bands.shape.rule == "gated_delta"

    def _join_heads(self, band: Array, of_head: Callable[[Array], Array]) -> Array:
        """Each head's own lanes of what `of_head` gives for it. `band` counts from the first of the values."""
        first = band * self.bands.heads_per_band
        joined = of_head(first)
        _, lane = _row_and_lane(len(joined))
        for index in range(1, self.bands.heads_per_band):
            joined = jnp.where(lane >= index * self.bands.shape.value_dim, of_head(first + index), joined)
        return jnp.broadcast_to(joined, lane.shape)

    def _spread(self, band: Array, by_head: Array) -> Array:
        """From a lane for each head to one for each of the band's channels."""
        return self._join_heads(band, functools.partial(_column, by_head))

    def _prepare_token(self, token: Array) -> None:
        """The convolution, the norms and the gates, for all the bands at once."""
        shape, (_, first_k, first_v) = self.bands.shape, self.bands.first
        x = self.tokens[pl.ds(token, self.bands.rows, stride=TILE_TOKENS), :]
        history, weights = self.history[...], self.weights[...]
        window = [*(history[index] for index in range(len(history))), x]
        x = jax.nn.silu(sum((weights[tap] * old for tap, old in enumerate(window, FIRST_TAP)), weights[BIAS]))
        for index, old in enumerate(window[1:]):
            self.history[index] = old

        band, _ = _row_and_lane(self.bands.rows)
        if self._is_delta:
            x = jnp.where(band < first_v, x * _inverse_norm(x), x)
            x = jnp.where(band < first_k, x * shape.key_dim**-0.5, x)
        log_decay, gain = (self.gates[gate, pl.ds(token, 1), :] for gate in (LOG_DECAY, GAIN))
        self.prepared[0] = x
        self.prepared[1] = self._spread(band - first_v, jnp.broadcast_to(jnp.exp(log_decay), x.shape))
        self.prepared[2] = self._spread(band - first_v, jnp.broadcast_to(gain, x.shape))

    def run_token(self, token: Array, matrices: Ref) -> None:
        """One pass over the matrices, on the vector unit and in float32."""
        first_q, first_k, first_v = self.bands.first
        self._prepare_token(token)

        def down_each_lane(band: Array) -> Array:
            return jnp.broadcast_to(self.prepared[0, pl.ds(band, 1), :], (LANES, LANES)).T

        # Unrolled, so that one head's transposes and sums overlap with the next one's.
        @pl.loop(0, self.bands.shape.key_heads, unroll=True)
        def _(key_head: Array) -> None:
            q, k = down_each_lane(first_q + key_head), down_each_lane(first_k + key_head)

            @pl.loop(0, self.bands.values_per_key_head, unroll=True)
            def _(index: Array) -> None:
                band = key_head * self.bands.values_per_key_head + index
                own_row = pl.ds(first_v + band, 1)
                v, decay, gain = (self.prepared[part, own_row, :] for part in range(3))
                state = matrices[band] * decay
                added = v - (state * k).sum(axis=0, keepdims=True) if self._is_delta else v
                state += k * (gain * added)
                matrices[band] = state
                y = (state * q).sum(axis=0, keepdims=True)
                if not self._is_delta:
                    y += self.weights[SKIP, own_row, :] * v
                self.tokens[pl.ds((first_v + band) * TILE_TOKENS + token, 1), :] = y

    def _convolve_chunk(self, first: Array, end: Array) -> None:
        """In place. Each lag shifts the tokens by a row, and lets in one of the history before the first."""
        row = lax.broadcasted_iota(jnp.int32, (TILE_TOKENS, LANES), 0)
        taps = self.bands.shape.conv_kernel

        @pl.loop(0, self.bands.count)
        def _(band: Array) -> None:
            own_row = pl.ds(band, 1)
            shifted = x = self.tokens[band_rows(band), :]
            total = self.weights[FIRST_TAP + taps - 1, own_row, :] * x + self.weights[BIAS, own_row, :]
            for tap in reversed(range(taps - 1)):
                last = jnp.where(row == end - 1, shifted, 0).sum(axis=0, keepdims=True)
                shifted = jnp.where(row == first, self.history[tap, own_row, :], pltpu.roll(shifted, 1, axis=0))
                self.history[tap, own_row, :] = last
                total += self.weights[FIRST_TAP + tap, own_row, :] * shifted
            self.tokens[band_rows(band), :] = jnp.where((row >= first) & (row < end), jax.nn.silu(total), x)

    def run_chunk(self, first: Array, end: Array, matrices: Ref) -> None:
        """The tokens from `first` to `end`, by matmuls over the whole tile."""
        first_q, first_k, first_v = self.bands.first
        matmul = functools.partial(_matmul, dtype=self.dtype)
        row, column = _row_and_lane(TILE_TOKENS)
        own = (row >= first) & (row < end)
        self._convolve_chunk(first, end)

        # Other spans' rows may hold NaN, which a factor of zero would not remove.
        log_decays, gains = jnp.where(own, self.gates[LOG_DECAY], 0), jnp.where(own, self.gates[GAIN], 0)
        # How much of the old state is left at each token, and how much of what each adds is left at the end.
        of_state, at_end = (jnp.exp(_sum_rows(chosen, log_decays)) for chosen in (column <= row, column > row))

        def of_token(head: Array) -> Array:
            # Each stretch is summed by itself: a difference of two long sums would lose a slow decay after a fast one.
            between = _sum_rows(column <= row, jnp.where(row > column, _column(log_decays, head), 0))
            return jnp.where(column <= row, jnp.exp(between), 0)

        @pl.loop(0, self.bands.shape.key_heads)
        def _(key_head: Array) -> None:
            q, k = (jnp.where(own, self.tokens[band_rows(part + key_head), :], 0) for part in (first_q, first_k))
            if self._is_delta:
                q, k = q * (_inverse_norm(q) * self.bands.shape.key_dim**-0.5), k * _inverse_norm(k)
            k_transposed = k.T
            scores = matmul(q, k_transposed)
            overlaps = matmul(k, k_transposed) if self._is_delta else None

            # Unrolled for the delta rule, whose matmuls for one head each wait for the one before.
            @pl.loop(0, self.bands.values_per_key_head, unroll=self._is_delta)
            def _(index: Array) -> None:
                band = key_head * self.bands.values_per_key_head + index
                stored, state = self.tokens[band_rows(first_v + band), :], matrices[band]
                v, gain, kept = jnp.where(own, stored, 0), self._spread(band, gains), self._spread(band, of_state)
                y = kept * matmul(q, state)
                if overlaps is None:
                    added = gain * v
                    y += self._join_heads(band, lambda head: matmul(scores * of_token(head), added))
                    y += self.weights[SKIP, pl.ds(first_v + band, 1), :] * v
                else:  # What a token adds depends on what the earlier ones added, which makes a triangular system.
                    decays, recalled = of_token(band), kept * matmul(k, state)
                    added = _solve_unit_lower(gain * overlaps * decays, gain * (v - recalled), self.dtype)
                    y += matmul(scores * decays, added)
                kept_at_end = jnp.where(row == end - 1, kept, 0).sum(axis=0, keepdims=True)
                matrices[band] = kept_at_end * state + matmul(k_transposed, self._spread(band, at_end) * added)
                self.tokens[band_rows(first_v + band), :] = jnp.where(own, y, stored)
