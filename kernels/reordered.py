"""Products with matrices that were quantized in act-order, where a group's inputs lie anywhere in the row.

The columns are sorted by group as they are loaded, so that the kernels see ordinary groups. Each product begins by
putting its inputs in the same order.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from podserve.kernels.quantized_matmul.base import QuantizedMatrix


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ReorderedMatrix:
    """It has one part, unless it fuses matrices with unlike orders. Their outputs then lie side by side."""

    parts: tuple[QuantizedMatrix, ...]
    orders: tuple[Int[Array, "*experts inputs"], ...]  # for each part, the input of each column
    # If devices share the inputs, each has a run of the sorted columns, which needs inputs from all along this axis.
    mesh_axis: str | None = field(metadata={"static": True})

    @classmethod
    def fuse(cls, matrices: Sequence["ReorderedMatrix"]) -> "ReorderedMatrix":
        parts = tuple(part for matrix in matrices for part in matrix.parts)
        orders = tuple(order for matrix in matrices for order in matrix.orders)
        return cls(parts, orders, matrices[0].mesh_axis)

    def linear(self, x: Float[Array, "tokens inputs"], dtype: DTypeLike) -> Float[Array, "tokens outputs"]:
        x, outputs = self._gather(x), []
        for part, order in zip(self.parts, self.orders, strict=True):
            outputs.append(part.kernel.linear(jnp.take(x, order, axis=1, mode="clip"), part, dtype))
        return jnp.concatenate(outputs, axis=1)

    def grouped_matmul(
        self, x: Float[Array, "rows inputs"], experts: Int[Array, " rows"], sizes: Int[Array, " experts"]
    ) -> Float[Array, "rows outputs"]:
        """`experts` has that of each row, since each expert has its own order."""
        x, outputs = self._gather(x), []
        for part, order in zip(self.parts, self.orders, strict=True):
            reordered = jnp.take_along_axis(x, jnp.take(order, experts, axis=0, mode="clip"), axis=1, mode="clip")
            outputs.append(part.kernel.grouped_matmul(reordered, part, sizes))
        return jnp.concatenate(outputs, axis=1)

    def _gather(self, x: Array) -> Array:
        return lax.all_gather(x, self.mesh_axis, axis=1, tiled=True) if self.mesh_axis else x
