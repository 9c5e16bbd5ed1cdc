"""Copies cache blocks between a device and its host, a layer and a chunk at a time, in the canonical form.

The programs run on one device's piece of a cache, with no collective, so no host waits for another. They replace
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

from podserve.config.model import ModelSpec
from podserve.worker.distributed.mesh import StageMesh, shard_shape
from podserve.worker.runner.kv_cache import Pool

CHUNK_BYTES = 4 * 2**20  # of one layer, over all shards
BATCH_BYTES = 32 * 2**20  # Each visit to a device waits behind its steps, so a visit takes several layers.


def _read(pool: Pool, cache: Any, blocks: Array) -> list[Array]:
    return pool.to_canonical(jax.tree.map(lambda array: array.at[blocks].get(mode="clip"), cache))


def _install(pool: Pool, platform: str, cache: Any, blocks: Array, parts: list[Array]) -> tuple[Any, Array]:
    """The second result tells when it is done, by which time a step may have taken the first."""

    def write(array: Array, fresh: Array) -> Array:
        if platform != "tpu" or array.dtype.itemsize > 1:
            return array.at[blocks].set(fresh, mode="drop")
        # A scatter would copy the whole cache to another tiling.
        real = (blocks < len(array)).sum()
        return lax.fori_loop(0, real, lambda n, it: lax.dynamic_update_index_in_dim(it, fresh[n], blocks[n], 0), array)

    return jax.tree.map(write, cache, pool.from_canonical(parts)), blocks[0]


class Mover:
    """For one pool. Its sizes depend on the model alone, so engines of any layout agree on them."""

    def __init__(self, pool: Pool, layers: Sequence[int], mesh: StageMesh) -> None:
        self.pool, self.layers, self._shards = pool, layers, mesh.tp_size
        block_bytes = sum(part.bytes for part in pool.parts)
        self.chunk = max(min(CHUNK_BYTES // block_bytes, pool.most_moved), 1)  # blocks
        self.batch = max(BATCH_BYTES // (self.chunk * block_bytes), 1)  # layers

    def shape(self, part: int) -> tuple[int, ...]:
        """Of a chunk on a device."""
        return self.chunk, self.pool.parts[part].cut.width(self._shards), *self.pool.parts[part].unit

    def compile(self, device: jax.Device, installs: bool) -> Any:
        return self.trace(device, installs).lower().compile()

    def trace(self, device: jax.Device | AbstractDevice, installs: bool) -> jax.stages.Traced:
        sharding = None if isinstance(device, AbstractDevice) else SingleDeviceSharding(device)
        type_ = functools.partial(jax.ShapeDtypeStruct, sharding=sharding)
        cache = jax.tree.map(lambda whole: type_(shard_shape(whole), whole.dtype), self.pool.cache_type)
        blocks = type_((self.chunk,), jnp.int32)
        if not installs:
            return jax.jit(_read, static_argnums=0).trace(self.pool, cache, blocks)
        parts = [type_(self.shape(index), part.dtype) for index, part in enumerate(self.pool.parts)]
        install = jax.jit(_install, static_argnums=(0, 1), donate_argnums=2)
        return install.trace(self.pool, device.platform, cache, blocks, parts)

    def check(self, blocks: Sequence[int]) -> None:
        if not all(0 <= block < self.pool.blocks for block in blocks):  # JAX would clamp it, or drop it.
            raise ValueError(f"A block is not among the pool's {self.pool.blocks}.")

    def padded(self, blocks: Sequence[int]) -> np.ndarray:
        return np.array([*blocks, *[self.pool.blocks] * (self.chunk - len(blocks))], np.int32)


class Caches(NamedTuple):
    """Those of one model on this stage."""

    spec: ModelSpec
    layers: range
    pools: Mapping[str, Pool]
    current: Callable[[], list[Any]]  # the list that steps use


class Blocks:
    """The caches of a host. A draft model's layers are numbered on from the model's."""

    def __init__(self, models: Sequence[Caches], mesh: StageMesh, reads: bool, installs: bool) -> None:
        self.mesh, self.movers = mesh, dict[str, Mover]()
        self.devices = {place.dp_rank * mesh.tp_size + place.tp_rank: device for device, place in mesh.places.items()}
        places = [(model, index) for model in models for index in range(len(model.layers))]
        self.layers = range(models[0].layers.start, models[0].layers.start + len(places))
        self._places = dict(zip(self.layers, places, strict=True))
        for model, prefix in zip(models, ("", "draft "), strict=False):
            own = {
                it: model.spec.layers[model.layers[at]].mixer for it, (of, at) in self._places.items() if of is model
            }
            for name, pool in model.pools.items():
                layers = [layer for layer, mixer in own.items() if mixer and mixer.cache == name]
                self.movers[prefix + name] = Mover(pool, layers, mesh)
        self._programs = {
            (mover, place, way): mover.compile(device, installs=way)
            for mover in self.movers.values()
            for place, device in self.devices.items()
            for way in [False] * reads + [True] * installs
        }

    def read(self, mover: Mover, layer: int, place: int, blocks: np.ndarray) -> list[Array]:
        piece = self._pieces(layer)[self.devices[place]]
        return jax.copy_to_host_async(self._programs[mover, place, False](piece, blocks))

    def install(self, mover: Mover, layer: int, blocks: np.ndarray, parts: Mapping[int, list[Array]]) -> list[Array]:
        """`parts` are by place. Returns arrays that are ready when the parts are no longer needed."""
        (model, index), pieces, done = self._places[layer], self._pieces(layer), []
        for place, fresh in parts.items():
            device = self.devices[place]
            pieces[device], sign = self._programs[mover, place, True](pieces[device], blocks, fresh)
            done.append(sign)
        model.current()[index] = jax.tree.map(
            lambda type_, *arrays: jax.make_array_from_single_device_arrays(type_.shape, type_.sharding, list(arrays)),
            mover.pool.cache_type,
            *pieces.values(),
        )
        return done

    def _pieces(self, layer: int) -> dict[jax.Device, Any]:
        model, index = self._places[layer]
        arrays, tree = jax.tree.flatten(model.current()[index])
        by_device = zip(*(array.addressable_shards for array in arrays), strict=True)
        return {pieces[0].device: jax.tree.unflatten(tree, [it.data for it in pieces]) for pieces in by_device}
