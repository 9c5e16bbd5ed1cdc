"""What a device's program may ask of the other shards of its rank. Outside a mesh, it is the only shard."""

import jax
from jax import lax
from jaxtyping import Array

AXIS = "model"
RANKS = "data"  # Only experts and the tokens that were drawn cross this axis.


def count() -> int:
    return jax.sharding.get_abstract_mesh().shape.get(AXIS, 1)


def index() -> Array | int:
    return lax.axis_index(AXIS) if count() > 1 else 0


def total(x: Array) -> Array:
    return lax.psum(x, AXIS) if count() > 1 else x


def greatest(x: Array) -> Array:
    return lax.pmax(x, AXIS) if count() > 1 else x


def once(x: Array) -> Array:
    """Something that all shards have, as their parts of a total."""
    return jax.numpy.where(index() == 0, x, 0) if count() > 1 else x


def joined(x: Array, axis: int = 0) -> Array:
    return lax.all_gather(x, AXIS, axis=axis, tiled=True) if count() > 1 else x


def own(indices: Array, width: int) -> Array:
    """Indices into a whole of which each shard has `width`, as indices into this shard's part; or else `width`."""
    local = indices - index() * width
    return jax.numpy.where((local >= 0) & (local < width), local, width)


def look_up(table: Array, indices: Array) -> Array:
    """Rows of a table of which each shard has a part."""
    return total(table.at[own(indices, len(table))].get(mode="fill", fill_value=0))
