"""What a grouped matmul provides, and how its kernels divide the rows into tiles."""

from typing import NamedTuple, Protocol

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from podserve.kernels.device import Device


class GroupedMatmulKernel(Protocol):
    """What a kernel's module provides."""

    def unsupported_reason(self, device: Device, outputs: int, inputs: int, dtype: jnp.dtype) -> str | None:
        """Why the kernel cannot serve experts' matrices of this shape and type, if it cannot."""

    def grouped_matmul(
        self,
        x: Float[Array, "rows inputs"],
        weights: Float[Array, "experts outputs inputs"],
        sizes: Int[Array, " experts"],
    ) -> Float[Array, "rows outputs"]:
        """Multiply each run of rows by its expert's matrix. Rows are sorted by expert.

        Those after `sizes.sum()` are padding, and may hold anything in both `x` and the result.
        """


class RowTiles(NamedTuple):
    """Each tile is some rows and one expert. Those that do not exist come last, and hold zeros."""

    expert: Int[Array, " tiles"]
    first: Int[Array, " tiles"]
    # The rows of the tile that are its expert's.
    start: Int[Array, " tiles"]
    end: Int[Array, " tiles"]


def tile_rows(sizes: Int[Array, " experts"], rows: int, height: int, alignment: int) -> RowTiles:
    """Cover each expert's rows with tiles that begin at multiples of `alignment`."""
    expert = jnp.arange(len(sizes))

    def sum_of_earlier(counts: Array) -> Array:
        # Masked sums fuse with their neighbours. A cumsum or a gather would each be more kernels to launch.
        return jnp.where(expert < expert[:, None], counts, 0).sum(axis=1)

    start = sum_of_earlier(sizes)
    first, end = start - start % alignment, start + sizes
    count = jnp.where(sizes > 0, (end - first + height - 1) // height, 0)
    # Each expert that has rows may waste almost an alignment before them, and almost a tile after them.
    most_patches = min(rows, (rows + min(rows, len(sizes)) * (alignment + height - 2)) // height)
    index = jnp.arange(most_patches)[:, None] - sum_of_earlier(count)  # [tiles, experts]: among that expert's tiles
    first += index * height
    fields = expert, first, jnp.maximum(start, first), jnp.minimum(end, first + height)
    return RowTiles(*(jnp.where((index >= 0) & (index < count), field, 0).sum(axis=1) for field in fields))
