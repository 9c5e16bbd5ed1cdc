"""The grouped matmul in plain XLA: the reference for the other kernels, and what a CPU runs.

`lax.ragged_dot` would multiply every row by every expert there. These loops visit only the experts that have rows.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from podserve.kernels.device import Device
from podserve.kernels.matmul import linear
from podserve.kernels.ragged import expand_runs, run_starts

MIN_TILE_ROWS, MAX_TILE_ROWS = 4, 64


def unsupported_reason(device: Device, outputs: int, inputs: int, dtype: jnp.dtype) -> None:
    """The reference supports every shape."""


@jax.jit
def grouped_matmul(
    x: Float[Array, "rows inputs"], weights: Float[Array, "experts outputs inputs"], sizes: Int[Array, " experts"]
) -> Float[Array, "rows outputs"]:
    return multiply_by_expert(x, lambda expert: weights[expert], weights.shape[1], sizes)


def multiply_by_expert(
    x: Float[Array, "rows inputs"], matrix_of: Callable[[Array], Array], outputs: int, sizes: Int[Array, " experts"]
) -> Float[Array, "rows outputs"]:
    rows, experts = len(x), len(sizes)
    height = min(max(MIN_TILE_ROWS, 2 * rows // experts), MAX_TILE_ROWS, rows)
    firsts = run_starts(sizes)

    def multiply_rows(expert: Array, out: Array) -> Array:
        weight = matrix_of(expert)  # XLA copies it for a product of matrices, so all the tiles share the copy.

        def fill(tile: Array, out: Array) -> Array:
            wanted = firsts[expert] + tile * height
            first = jnp.minimum(wanted, rows - height)
            y = linear(lax.dynamic_slice_in_dim(x, first, height), weight, jnp.float32).astype(x.dtype)
            # Rows after the expert's own are written again later.
            earlier = (first + jnp.arange(height) < wanted)[:, None]
            y = jnp.where(earlier, lax.dynamic_slice_in_dim(out, first, height), y)
            return lax.dynamic_update_slice_in_dim(out, y, first, 0)

        return lax.fori_loop(0, -(-sizes[expert] // height), fill, out)

    def multiply_one_row(expert: Array, out: Array) -> Array:
        # A product with a vector reads the matrix where it lies.
        y = jnp.matmul(matrix_of(expert), x[firsts[expert]], preferred_element_type=jnp.float32)
        return lax.dynamic_update_index_in_dim(out, y.astype(x.dtype), firsts[expert], 0)

    def for_each_expert(chosen: Array, visit: Callable[[Array, Array], Array], out: Array) -> Array:
        order, _, _ = expand_runs(chosen.astype(jnp.int32), experts)
        return lax.fori_loop(0, chosen.sum(), lambda index, out: visit(order[index], out), out)

    out = for_each_expert(sizes > 1, multiply_rows, jnp.zeros((rows, outputs), x.dtype))
    return for_each_expert(sizes == 1, multiply_one_row, out)
