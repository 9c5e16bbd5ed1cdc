"""From the tiles that attention leaves on NVIDIA Hopper, each over a split of the context, to each token's output."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from podserve.kernels.hopper import Ref, launch


def merge(
    parts: Float[Array, "tiles heads splits height width"],
    log_sum_exps: Float[Array, "tiles heads splits height"],
    tile_of_row: Int[Array, "tokens group"],
    row_in_tile: Int[Array, "tokens group"],
    sinks: Float[Array, "heads group"] | None,
    interpret: bool,
) -> Float[Array, "tokens heads group width"]:
    """A sink is one more split, with a weight of its own and no value."""
    _, heads, splits, height, width = parts.shape
    tokens, group = tile_of_row.shape
    if splits == 1:  # As with the KV cache, a gather of whole rows needs no transposed copy.
        rows = (tile_of_row[:, None] * heads + jnp.arange(heads)[:, None]) * height + row_in_tile[:, None]
        parts, log_sum_exps = parts.reshape(-1, width), log_sum_exps.ravel()
        values, logs = parts.at[rows].get(mode="clip"), log_sum_exps.at[rows].get(mode="clip")
        return values if sinks is None else values * jax.nn.sigmoid(logs - sinks)[..., None]

    def run(parts: Ref, log_sum_exps: Ref, tile_of_row: Ref, row_in_tile: Ref, sinks: Ref, out: Ref) -> None:
        member, head, token = lax.axis_index("member"), lax.axis_index("head"), lax.axis_index("token")
        tile, row = tile_of_row[token, member], row_in_tile[token, member]
        values = [parts[tile, head, split, row].astype(jnp.float32) for split in range(splits)]
        logs = [log_sum_exps[tile, head, split, row] for split in range(splits)]
        if sinks is not None:
            logs.append(sinks[head, member])
        largest = functools.reduce(jnp.maximum, logs)
        weights = [jnp.exp(log - largest) for log in logs]
        weighted_sum = functools.reduce(jnp.add, map(jnp.multiply, values, weights))
        out[token, head, member] = (weighted_sum / sum(weights)).astype(out.dtype)

    grid = {"token": tokens, "head": heads, "member": group}
    out = jax.ShapeDtypeStruct((tokens, heads, group, width), parts.dtype)
    return launch(run, "merge_attention", grid, out, interpret)(parts, log_sum_exps, tile_of_row, row_in_tile, sinks)
