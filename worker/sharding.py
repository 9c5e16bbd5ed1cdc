"""The one table from logical axes to the mesh. No layer or model names a mesh axis."""

from collections.abc import Sequence

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

Axes = tuple[str | None, ...]

MESH_AXIS = {
    # Each rank has its own sequences and its own pools.
    "tokens": "data",
    "slots": "data",
    "blocks": "data",
    # Within a rank, each device has some of the heads, of the MLP and of the vocabulary.
    "heads": "model",
    "mlp": "model",
    "vocab": "model",
    "embed": None,
    "head_dim": None,
}


def make_mesh(devices: Sequence[jax.Device], ranks: int = 1) -> Mesh:
    return Mesh(np.array(devices).reshape(ranks, -1), ("data", "model"))


def sharding(mesh: Mesh, axes: Axes) -> NamedSharding:
    """Axes that are left out, or None, are not split."""
    return NamedSharding(mesh, PartitionSpec(*(axis and MESH_AXIS[axis] for axis in axes)))
