"""Each kind of cache on a device: its arrays, the kernel that owns their layout, and a step's indices into them.

Between engines, blocks travel in a canonical form that no kernel or layout changes: an array of [blocks, units, ...]
for each part of the cache, where a unit is a head or a group of them.
"""

import itertools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from podserve.config.cuts import Cut, Keys
from podserve.config.mixers import AttentionSpec, LatentSpec, MambaSpec, MixerSpec, RecurrentSpec
from podserve.config.pools import most_moved
from podserve.config.sizing import Sizes
from podserve.kernels.attention.base import AttentionShape, Scoring
from podserve.kernels.attention.bidirectional import Images, attend_bidirectional
from podserve.kernels.ragged import Spans, Tokens
from podserve.kernels.recurrent.base import RecurrentShape
from podserve.worker.distributed.mesh import StageMesh

AXES = ("blocks", "heads")


class Part(NamedTuple):
    cut: Cut  # of its units
    unit: tuple[int, ...]
    dtype: jnp.dtype

    @property
    def bytes(self) -> int:
        """Of a block in one layer, over all shards."""
        return self.cut.size * math.prod(self.unit) * self.dtype.itemsize


def _geometry(spec: AttentionSpec | LatentSpec, shards: int, block_size: int) -> AttentionShape:
    heads = spec.per_head(1).width(shards)
    if isinstance(spec, LatentSpec):
        return AttentionShape(heads, 1, spec.latent + spec.rope_dim, block_size, latent=spec.latent)
    kv_heads = spec.keys.width(shards) // spec.head_dim
    return AttentionShape(heads, kv_heads, spec.head_dim, block_size, spec.sinks, spec.window, spec.chunked)


class PagedPool:
    def __init__(self, spec: AttentionSpec | LatentSpec, sizes: Sizes, mesh: StageMesh, dtype: jnp.dtype) -> None:
        self._geometry, self.blocks = _geometry(spec, mesh.tp_size, sizes.block_size), sizes.pools[spec.cache]
        device = next(iter(mesh.places))
        cached = jnp.dtype(jnp.uint8 if device.platform == "cpu" else jnp.float8_e4m3fn) if spec.fp8_cache else dtype
        self.kernel, self.choice = mesh.kernels.attention(self._geometry, dtype, cached)
        self.choice += ", with an fp8 cache" * spec.fp8_cache
        self.cache_type = mesh.type(self.kernel.cache_shape(self.blocks, self._geometry), cached, AXES)
        heads, planes = (1, 1) if isinstance(spec, LatentSpec) else (spec.kv_heads, 2)
        unit = planes, sizes.block_size, self._geometry.head_dim
        self.parts = [Part(Keys(heads, 1), unit, jnp.dtype(jnp.uint8) if spec.fp8_cache else dtype)]
        self.kind, self.most_moved = spec.cache.value, most_moved(spec.cache, sizes.block_size)

    def plan(self, spans: Spans, tokens: Tokens, table: Array) -> Any:
        return self.kernel.build_metadata(spans, tokens, table, self.blocks, self._geometry)

    def attend_bidirectional(
        self, table: Array, images: Images, q: Array, attended: Array, cache: Array, scoring: Scoring
    ) -> Array:
        def read(blocks: Array) -> Array:
            (found,) = self.to_canonical(cache.at[blocks].get(mode="clip"))
            return found.view(jnp.float8_e4m3fn) if found.dtype == jnp.uint8 else found

        shape = self._geometry.kv_heads, self._geometry.block_size
        return attend_bidirectional(q, attended, read, table, images, scoring, *shape)

    def to_canonical(self, blocks: Array) -> list[Array]:
        return [self.kernel.to_canonical(blocks.view(self.parts[0].dtype), self._geometry)]

    def from_canonical(self, parts: list[Array]) -> Array:
        return self.kernel.from_canonical(parts[0], self._geometry).view(self.cache_type.dtype)


class StatePool:
    def __init__(self, spec: RecurrentSpec, sizes: Sizes, mesh: StageMesh, dtype: jnp.dtype) -> None:
        self.blocks, self._block_size = sizes.pools[spec.cache], sizes.block_size
        self.kind, self.most_moved = spec.cache.value, most_moved(spec.cache, sizes.block_size)
        rule: Any = "mamba2" if isinstance(spec, MambaSpec) else "gated_delta"
        shape = RecurrentShape(rule, spec.per_head(1).width(mesh.tp_size), spec.key_dim, spec.value_dim)
        self.kernel, self.choice = mesh.kernels.recurrent(shape, dtype)
        matrix = (spec.value_dim, spec.key_dim) if isinstance(spec, MambaSpec) else (spec.key_dim, spec.value_dim)
        self.cache_type: tuple[jax.ShapeDtypeStruct, ...] = (
            mesh.type((self.blocks, (spec.taps - 1) * spec.channels(mesh.tp_size)), dtype, AXES),
            mesh.type((self.blocks, spec.per_head(1).width(mesh.tp_size), *matrix), jnp.float32, AXES),
        )
        values = Part(spec.per_head(1), (spec.taps - 1, spec.value_dim), dtype)
        keys = Part(spec.per_group(1), (spec.taps - 1, spec.key_dim), dtype)
        self._convolved = [values, keys, keys] if isinstance(spec, MambaSpec) else [keys, keys, values]
        self._ends = list(itertools.accumulate(it.cut.width(mesh.tp_size) * it.unit[1] for it in self._convolved))
        self.parts = [*self._convolved, Part(spec.per_head(1), matrix, jnp.dtype(jnp.float32))]

    def plan(self, spans: Spans, tokens: Tokens, table: Array) -> Any:
        return self.kernel.build_metadata(spans, tokens, table, self.blocks, self._block_size)

    def to_canonical(self, blocks: tuple[Array, Array]) -> list[Array]:
        recent, matrices = blocks
        runs = jnp.split(recent.reshape(len(recent), -1, self._ends[-1]), self._ends[:-1], axis=2)
        by_unit = (run.reshape(*run.shape[:2], -1, it.unit[1]) for run, it in zip(runs, self._convolved, strict=True))
        return [*(run.swapaxes(1, 2) for run in by_unit), matrices]

    def from_canonical(self, parts: list[Array]) -> tuple[Array, Array]:
        *runs, matrices = parts
        recent = jnp.concatenate([run.swapaxes(1, 2).reshape(len(run), run.shape[2], -1) for run in runs], axis=2)
        return recent.reshape(len(recent), -1), matrices


Pool = PagedPool | StatePool


def make_pools(mixers: list[MixerSpec], sizes: Sizes, mesh: StageMesh, dtype: jnp.dtype) -> dict[str, Pool]:
    """The layers of one pool have the same shapes."""
    return {
        kind.value: StatePool(spec, sizes, mesh, dtype)
        if isinstance(spec, RecurrentSpec)
        else PagedPool(spec, sizes, mesh, dtype)
        for kind, spec in {mixer.cache: mixer for mixer in mixers}.items()
    }
