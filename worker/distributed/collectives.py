"""Collectives among the TP ranks of one DP rank, for use in a device's program. Outside a mesh, `tp_size` is 1."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

TP_AXIS = "model"
DP_AXIS = "data"  # Only experts' inputs and outputs, and sampled tokens, cross this axis.


def tp_size() -> int:
    return jax.sharding.get_abstract_mesh().shape.get(TP_AXIS, 1)


def tp_rank() -> Array | int:
    return lax.axis_index(TP_AXIS) if tp_size() > 1 else 0


def all_reduce(x: Array) -> Array:
    return lax.psum(x, TP_AXIS) if tp_size() > 1 else x


def all_reduce_max(x: Array) -> Array:
    return lax.pmax(x, TP_AXIS) if tp_size() > 1 else x


def all_gather(x: Array, axis: int = 0) -> Array:
    return lax.all_gather(x, TP_AXIS, axis=axis, tiled=True) if tp_size() > 1 else x


def on_first_tp_rank(x: Array) -> Array:
    """Zero on the other TP ranks, so that a replicated value, such as a bias, counts once in an all-reduce."""
    return jnp.where(tp_rank() == 0, x, 0) if tp_size() > 1 else x


def local_indices(indices: Array, shard_size: int) -> Array:
    """Turn indices into a sharded axis into indices into this rank's shard. Other ranks' become `shard_size`."""
    local = indices - tp_rank() * shard_size
    return jnp.where((local >= 0) & (local < shard_size), local, shard_size)


def take_rows(shard: Array, indices: Array) -> Array:
    """Rows of a table that is sharded by rows. Every TP rank gets all of them."""
    return all_reduce(shard.at[local_indices(indices, len(shard))].get(mode="fill", fill_value=0))
