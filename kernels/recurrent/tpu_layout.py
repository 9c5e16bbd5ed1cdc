"""How the TPU kernel lays out a recurrent layer: in bands of 128 channels, each of which fills a register's lanes.

A key head's query is one band, and so is its key. A band of values holds one head, or several narrow ones. Its
matrices are stored transposed and side by side, as [key_dim, 128], so that a token's values and outputs are rows.
"""

from dataclasses import dataclass

import jax.numpy as jnp
from jaxtyping import Array, Float

from podserve.config.chips import LANES, SUBLANES
from podserve.kernels.ragged import round_up
from podserve.kernels.recurrent.base import RecurrentShape

ROW_ALIGNMENT = 2 * SUBLANES  # the rows of a tile of bfloat16 in memory


@dataclass(frozen=True)
class Bands:
    shape: RecurrentShape

    @property
    def values(self) -> int:
        return round_up(self.shape.value_channels, LANES) // LANES

    @property
    def values_per_key_head(self) -> int:
        return self.values // self.shape.key_heads

    @property
    def heads_per_band(self) -> int:
        return LANES // self.shape.value_dim

    @property
    def count(self) -> int:
        return round_up(self.shape.conv_channels, LANES) // LANES

    @property
    def rows(self) -> int:
        """Those of one token, with a band in each. XLA would copy a pool whose blocks did not fill whole tiles."""
        return round_up(self.count, ROW_ALIGNMENT)

    @property
    def first(self) -> tuple[int, int, int]:
        """Where the queries, the keys and the values begin."""
        q, k, v = (round_up(channel, LANES) // LANES for channel in self.shape.first_channels)
        return q, k, v

    @property
    def history_shape(self) -> tuple[int, int, int]:
        return self.shape.conv_kernel - 1, self.rows, LANES

    @property
    def matrices_shape(self) -> tuple[int, int, int]:
        return self.values, self.shape.key_dim, LANES

    @property
    def gap(self) -> slice:
        """The channels of padding that complete the last band of values."""
        first = self.first[2] * LANES
        return slice(first + self.shape.value_channels, first + self.values * LANES)

    def align(self, x: Float[Array, "... conv_channels"]) -> Float[Array, "... count*128"]:
        before, after = jnp.split(x, [self.gap.start], axis=-1)
        return jnp.concatenate([_pad_channels(before, self.gap.stop), after], axis=-1)

    def to_rows(self, x: Float[Array, "... conv_channels"]) -> Float[Array, "... rows 128"]:
        return _pad_channels(self.align(x), self.rows * LANES).reshape(*x.shape[:-1], self.rows, LANES)

    def from_rows(self, rows: Float[Array, "... rows 128"]) -> Float[Array, "... conv_channels"]:
        x = rows.reshape(*rows.shape[:-2], -1)
        return jnp.concatenate([x[..., : self.gap.start], x[..., self.gap.stop : self.count * LANES]], axis=-1)

    def to_matrices(self, heads: Float[Array, "blocks heads value_dim key_dim"]) -> Array:
        by_channel = _pad_channels(heads.reshape(len(heads), -1, self.shape.key_dim).mT, self.values * LANES)
        return by_channel.reshape(len(heads), self.shape.key_dim, self.values, LANES).swapaxes(1, 2)

    def from_matrices(self, matrices: Array) -> Float[Array, "blocks heads value_dim key_dim"]:
        shape = self.shape
        by_channel = matrices.mT.reshape(len(matrices), -1, shape.key_dim)[:, : shape.value_channels]
        return by_channel.reshape(len(matrices), shape.heads, shape.value_dim, shape.key_dim)


def _pad_channels(x: Array, width: int) -> Array:
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, width - x.shape[-1])])
