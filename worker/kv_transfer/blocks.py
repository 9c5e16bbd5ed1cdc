"""Copies KV cache blocks between a device and its host, a layer and a chunk at a time, in the canonical form.

The programs run on one device's shard of a cache, with no collective, so no host waits for another. They replace
the arrays that steps use, so only the thread that dispatches steps may call them.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AbstractDevice, SingleDeviceSharding
from jaxtyping import Array

from podserve.worker.distributed.mesh import StageMesh, shard_shape
from podserve.worker.runner.kv_cache import CacheGroup

CHUNK_BYTES = 4 * 2**20  # of one layer, over all TP ranks
BATCH_BYTES = 32 * 2**20  # Each visit to a device waits behind its steps, so a visit takes several layers.


def _read(group: CacheGroup, cache: Any, blocks: Array) -> list[Array]:
    return group.to_canonical(jax.tree.map(lambda array: array.at[blocks].get(mode="clip"), cache))


def _install(group: CacheGroup, platform: str, cache: Any, blocks: Array, parts: list[Array]) -> tuple[Any, Array]:
    """The second result tells when it is done, by which time a step may have taken the first."""

    def write(array: Array, fresh: Array) -> Array:
        if platform != "tpu" or array.dtype.itemsize > 1:
            return array.at[blocks].set(fresh, mode="drop")
        # A scatter would copy the whole cache to another tiling.
        real = (blocks < len(array)).sum()

        def write_one(index: Array, array: Array) -> Array:
            return lax.dynamic_update_index_in_dim(array, fresh[index], blocks[index], 0)

        return lax.fori_loop(0, real, write_one, array)

    return jax.tree.map(write, cache, group.from_canonical(parts)), blocks[0]


class Mover:
    """Moves the blocks of one group of caches. Its sizes depend on the model alone, so all layouts agree on them."""

    def __init__(self, group: CacheGroup, layers: Sequence[int], mesh: StageMesh) -> None:
        self.group, self.layers, self._tp_size = group, layers, mesh.tp_size
        block_bytes = sum(part.bytes for part in group.parts)
        self.chunk = max(min(CHUNK_BYTES // block_bytes, group.most_moved), 1)  # blocks
        self.batch = max(BATCH_BYTES // (self.chunk * block_bytes), 1)  # layers

    def shape(self, part: int) -> tuple[int, ...]:
        """The shape of a chunk on a device."""
        return self.chunk, self.group.parts[part].heads.width(self._tp_size), *self.group.parts[part].head_shape

    def compile(self, device: jax.Device, installs: bool) -> Any:
        return self.trace(device, installs).lower().compile()

    def trace(self, device: jax.Device | AbstractDevice, installs: bool) -> jax.stages.Traced:
        sharding = None if isinstance(device, AbstractDevice) else SingleDeviceSharding(device)
        type_ = functools.partial(jax.ShapeDtypeStruct, sharding=sharding)
        cache = jax.tree.map(lambda whole: type_(shard_shape(whole), whole.dtype), self.group.cache_type)
        blocks = type_((self.chunk,), jnp.int32)
        if not installs:
            return jax.jit(_read, static_argnums=0).trace(self.group, cache, blocks)
        parts = [type_(self.shape(index), part.dtype) for index, part in enumerate(self.group.parts)]
        install = jax.jit(_install, static_argnums=(0, 1), donate_argnums=2)
        return install.trace(self.group, device.platform, cache, blocks, parts)

    def check(self, blocks: Sequence[int]) -> None:
        if not all(0 <= block < self.group.blocks for block in blocks):  # JAX would clamp it, or drop it.
            raise ValueError(f"A block is not among the pool's {self.group.blocks}.")

    def padded(self, blocks: Sequence[int]) -> np.ndarray:
        """To a whole chunk, with blocks past the end, which reads clip and writes drop."""
        return np.array([*blocks, *[self.group.blocks] * (self.chunk - len(blocks))], np.int32)


class Caches(NamedTuple):
    """Those of one model on this stage."""

    first: int  # the number of the first, among those of all stages
    groups: list[CacheGroup]  # of each
    current: Callable[[], list[Any]]  # the list that steps use


class Blocks:
    """The KV caches of a host.

    A `layer` here and on the wire is the number of a cache. Those of a draft model follow those of the model.
    """

    def __init__(self, models: Sequence[Caches], mesh: StageMesh, reads: bool, installs: bool) -> None:
        self.mesh = mesh
        self.devices = {mesh.number(place): device for device, place in mesh.places.items()}
        # By layer: its model, and its index in that model's caches.
        self._owners = {model.first + index: (model, index) for model in models for index in range(len(model.groups))}
        self.layers = range(models[0].first, models[0].first + len(self._owners))
        layers_of_group: dict[CacheGroup, list[int]] = {}
        for layer, (model, index) in self._owners.items():
            layers_of_group.setdefault(model.groups[index], []).append(layer)
        self.movers = [Mover(group, layers, mesh) for group, layers in layers_of_group.items()]
        self._reads = self._compile(installs=False) if reads else {}
        self._installs = self._compile(installs=True) if installs else {}

    def places_of(self, dp_rank: int) -> list[int]:
        """The numbers of this host's devices that belong to a DP rank."""
        return [self.mesh.number(place) for place in self.mesh.places.values() if place.dp_rank == dp_rank]

    def read(self, mover: Mover, layer: int, place: int, blocks: np.ndarray) -> list[Array]:
        shard = self._shards(layer)[self.devices[place]]
        return jax.copy_to_host_async(self._reads[mover, place](shard, blocks))

    def install(self, mover: Mover, layer: int, blocks: np.ndarray, parts: Mapping[int, list[Array]]) -> list[Array]:
        """`parts` are by place. Returns arrays that are ready when the parts are no longer needed."""
        shards, markers = self._shards(layer), []
        for place, fresh in parts.items():
            device = self.devices[place]
            shards[device], marker = self._installs[mover, place](shards[device], blocks, fresh)
            markers.append(marker)
        model, index = self._owners[layer]
        model.current()[index] = jax.tree.map(
            lambda type_, *arrays: jax.make_array_from_single_device_arrays(type_.shape, type_.sharding, list(arrays)),
            mover.group.cache_type,
            *shards.values(),
        )
        return markers

    def _compile(self, installs: bool) -> dict[tuple[Mover, int], Any]:
        return {
            (mover, place): mover.compile(device, installs)
            for mover in self.movers
            for place, device in self.devices.items()
        }

    def _shards(self, layer: int) -> dict[jax.Device, Any]:
        """What each of this host's devices has of a layer's cache."""
        model, index = self._owners[layer]
        arrays, tree = jax.tree.flatten(model.current()[index])
        by_device = zip(*(array.addressable_shards for array in arrays), strict=True)
        return {shards[0].device: jax.tree.unflatten(tree, [shard.data for shard in shards]) for shards in by_device}
