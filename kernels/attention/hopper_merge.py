"""From the tiles that attention leaves on NVIDIA Hopper, each over a split of the context, to each token's output."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from podserve.kernels.hopper import Ref, launch

THREADS = 128  # Each takes some channels of a row, so a narrower part is stored this wide.


def merge(
    parts: Float[Array, "tiles heads splits height width"],
    log_totals: Float[Array, "tiles heads splits height"],
    tile_of_row: Int[Array, "tokens group"],
    row_in_tile: Int[Array, "tokens group"],
    sinks: Float[Array, "heads group"] | None,
    interpret: bool,
) -> Float[Array, "tokens heads group width"]:
    """A sink is one more split, with a total of its own and no value."""
    (_, heads, splits, height, width), (tokens, group) = parts.shape, tile_of_row.shape
    if splits == 1:  # As with the cache, a gather of whole rows needs no transposed copy.
        rows = (tile_of_row[:, None] * heads + jnp.arange(heads)[:, None]) * height + row_in_tile[:, None]
        values, logs = (it.at[rows].get(mode="clip") for it in (parts.reshape(-1, width), log_totals.ravel()))
        return values if sinks is None else values * jax.nn.sigmoid(logs - sinks)[..., None]

    def run(parts: Ref, log_totals: Ref, tile_of_row: Ref, row_in_tile: Ref, sinks: Ref, out: Ref) -> None:
        member, head, token = (lax.axis_index(name) for name in ("member", "head", "token"))
        tile, row = tile_of_row[token, member], row_in_tile[token, member]
        values = [parts[tile, head, split, row].astype(jnp.float32) for split in range(splits)]
        logs = [log_totals[tile, head, split, row] for split in range(splits)]
        logs += [] if sinks is None else [sinks[head, member]]
        peak = functools.reduce(jnp.maximum, logs)
        shares = [jnp.exp(log - peak) for log in logs]
        summed = functools.reduce(jnp.add, map(jnp.multiply, values, shares))
        out[token, head, member] = (summed / sum(shares)).astype(out.dtype)

    grid = {"token": tokens, "head": heads, "member": group}
    out = jax.ShapeDtypeStruct((tokens, heads, group, width), parts.dtype)
    return launch(run, "merge_attention", grid, out, interpret)(parts, log_totals, tile_of_row, row_in_tile, sinks)
