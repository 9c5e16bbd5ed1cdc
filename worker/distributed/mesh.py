"""A stage's mesh, and the one table from logical axes to it. No layer or model names a mesh axis.

Programs are written for one device, and see only its piece of each array. So shapes here are those of a piece.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental.mesh_utils import create_device_mesh
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from podserve.config.cuts import Split
from podserve.config.options import KernelConfig
from podserve.kernels.registry import KernelSelector
from podserve.worker.distributed import collectives as shards
from podserve.worker.distributed.collectives import RANKS

Axes = tuple[str | None, ...]

MESH_AXIS: dict[str, str | tuple[str, str] | None] = {
    # Each rank has its own sequences and its own pools.
    "tokens": RANKS,
    "slots": RANKS,
    "blocks": RANKS,
    # Within a rank, each device has some of the heads, of the MLP and of the vocabulary.
    "heads": shards.AXIS,
    "mlp": shards.AXIS,
    "vocab": shards.AXIS,
    "share": shards.AXIS,  # of something that is divided only to travel
    "experts": None,
    "expert_mlp": shards.AXIS,
    "embed": None,
    "head_dim": None,
    "latent": None,
    "choices": None,
    "taps": None,
}
SPREAD_EXPERTS = {"experts": (RANKS, shards.AXIS), "expert_mlp": None}


class Place(NamedTuple):
    rank: int
    shard: int


class Share(NamedTuple):
    """Which part of an axis a device has."""

    part: int
    parts: int


def is_sharded(axis: str | None) -> bool:
    return axis is not None and MESH_AXIS[axis] == shards.AXIS


def piece_shape(type_: jax.ShapeDtypeStruct | Array) -> tuple[int, ...]:
    return type_.sharding.shard_shape(type_.shape)


def piece_bytes(type_: jax.ShapeDtypeStruct | Array) -> int:
    return math.prod(piece_shape(type_)) * type_.dtype.itemsize


class Grid:
    """A stage's devices as ranks by shards. A host's places follow from its devices, never from its number."""

    def __init__(
        self,
        devices: Sequence[jax.Device],
        ranks: int = 1,
        spread_experts: bool = False,
        kernel_config: KernelConfig | None = None,
    ) -> None:
        self.ranks, self.shards = ranks, len(devices) // ranks
        self.platform: str = devices[0].platform
        self.kernels = KernelSelector(devices[0], kernel_config or KernelConfig())
        self.split = Split(self.shards, spread_experts * len(devices))
        self._mesh_axes = MESH_AXIS | SPREAD_EXPERTS if spread_experts else MESH_AXIS
        try:  # This puts a rank's shards on neighbouring chips.
            table = create_device_mesh((self.ranks, self.shards), devices, allow_split_physical_axes=True)
        except AssertionError:  # They are some of a host's chips, and make no rectangle.
            table = np.array(devices).reshape(self.ranks, self.shards)
        self.mesh = Mesh(table, (RANKS, shards.AXIS))
        self.ranks_span_hosts = any(len({device.process_index for device in rank}) > 1 for rank in table)
        self.places = {  # of this host's devices
            device: Place(*place)
            for place, device in np.ndenumerate(table)
            if device.process_index == device.client.process_index()
        }

    def shares(self, axes: Axes, place: Place = Place(0, 0)) -> tuple[Share, ...]:  # noqa: B008
        by_mesh_axis = {
            None: Share(0, 1),
            RANKS: Share(place.rank, self.ranks),
            shards.AXIS: Share(place.shard, self.shards),
            (RANKS, shards.AXIS): Share(place.rank * self.shards + place.shard, self.ranks * self.shards),
        }
        return tuple(by_mesh_axis[self._mesh_axes[axis] if axis else None] for axis in axes)

    def type(self, piece: Sequence[int], dtype: Any, axes: Axes = ()) -> jax.ShapeDtypeStruct:
        """An array of which each device has such a piece. Axes that are left out, or None, are not split."""
        names = [axis and self._mesh_axes[axis] for axis in axes]
        shape = [size * share.parts for size, share in zip(piece, self.shares(axes), strict=False)]
        shape += piece[len(axes) :]
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(self.mesh, PartitionSpec(*names)))

    def put(self, type_: jax.ShapeDtypeStruct, piece: Callable[[Place], np.ndarray]) -> Array:
        """Each host supplies the pieces of its own devices, so nothing travels between hosts."""
        indices = type_.sharding.addressable_devices_indices_map(type_.shape)
        places = {index: self.places[device] for device, index in indices.items()}
        return jax.make_array_from_callback(type_.shape, type_.sharding, lambda index: piece(places[index]))

    def connect(self) -> None:
        """Open the links between shards while all hosts are here. Opening gives up on a late one, and use does not."""
        type_ = self.type((1,), np.int32)
        self.program(shards.total, (type_,), type_)(
            self.put(type_, lambda place: np.ones(1, np.int32))
        ).block_until_ready()

    def program(self, function: Callable[..., Any], arguments: tuple, results: Any, donate: tuple = ()) -> Any:
        """Jit a function of one device's pieces, given the types of its arguments and results."""
        inputs, outputs = jax.tree.map(lambda type_: type_.sharding.spec, (arguments, results))
        mapped = jax.shard_map(function, mesh=self.mesh, in_specs=inputs, out_specs=outputs, check_vma=False)
        shardings = jax.tree.map(lambda type_: type_.sharding, results)
        return jax.jit(mapped, donate_argnums=donate, out_shardings=shardings)
