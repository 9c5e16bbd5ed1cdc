"""The caches on a device. Those with equal specs form a group, with one kernel that owns their layout.

Between engines, blocks travel in a canonical form that no kernel or layout changes: an array of [blocks, heads, ...]
for each part of the cache.
"""

import itertools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from podserve.config.pools import most_moved
from podserve.config.sizes import Sizes
from podserve.kernels.attention.base import AttentionShape, Scoring
from podserve.kernels.attention.bidirectional import Images, attend_bidirectional
from podserve.kernels.indexer.base import locate_keys
from podserve.kernels.ragged import Spans, Tokens
from podserve.kernels.recurrent import xla as recurrent_xla
from podserve.worker.distributed.mesh import StageMesh
from podserve.worker.distributed.shard_specs import KVHeads, ShardSpec
from podserve.worker.layers.caches import (
    CacheSpec,
    ConvCacheSpec,
    IndexerCacheSpec,
    KVCacheSpec,
    LatentCacheSpec,
    StateCacheSpec,
)

AXES = ("blocks", "heads")
REPLICATED = KVHeads(1, 1)  # one head, which every TP rank has


class CanonicalPart(NamedTuple):
    heads: ShardSpec
    head_shape: tuple[int, ...]  # in one block
    dtype: jnp.dtype

    @property
    def bytes(self) -> int:
        """The size of a block in one cache, over all TP ranks."""
        return self.heads.size * math.prod(self.head_shape) * self.dtype.itemsize


class CacheGroup:
    kernel: Any
    choice: str  # of the kernel, with reasons
    cache_type: Any  # of each cache's arrays
    parts: list[CanonicalPart]

    def __init__(self, spec: CacheSpec, sizes: Sizes) -> None:
        self.spec, self.kind = spec, spec.kind.value
        self.blocks = sizes.pools[spec.kind]
        self.most_moved = most_moved(spec.kind, sizes.block_size)

    def build_metadata(self, spans: Spans, tokens: Tokens, table: Array) -> Any:
        """A step's indices, which all the group's layers share."""
        raise NotImplementedError

    def to_canonical(self, blocks: Any) -> list[Array]:
        raise NotImplementedError

    def from_canonical(self, parts: list[Array]) -> Any:
        raise NotImplementedError


def _kv_dtypes(fp8: bool, dtype: jnp.dtype, platform: str) -> tuple[jnp.dtype, jnp.dtype]:
    """That of a KV cache, and that of its canonical form. On a CPU, XLA would widen all of an FP8 array to slice it."""
    if not fp8:
        return dtype, dtype
    return jnp.dtype(jnp.uint8 if platform == "cpu" else jnp.float8_e4m3fn), jnp.dtype(jnp.uint8)


class AttentionGroup(CacheGroup):
    def __init__(self, spec: KVCacheSpec, sizes: Sizes, mesh: StageMesh, dtype: jnp.dtype) -> None:
        super().__init__(spec, sizes)
        self._shape = AttentionShape(
            spec.query_heads.width(mesh.tp_size),
            spec.kv_heads.width(mesh.tp_size),
            spec.head_dim,
            sizes.block_size,
            spec.sinks,
            spec.window,
            spec.chunked,
            key_group_size=spec.key_group_size,
        )
        cache_dtype, canonical_dtype = _kv_dtypes(spec.fp8, dtype, mesh.platform)
        self.kernel, self.choice = mesh.kernels.attention(self._shape, dtype, cache_dtype)
        if spec.fp8:
            self.choice += ", with an fp8 cache"
        self.cache_type = mesh.type(self.kernel.cache_shape(self.blocks, self._shape), cache_dtype, AXES)
        self.parts = [CanonicalPart(spec.kv_heads, (2, sizes.block_size, spec.head_dim), canonical_dtype)]

    def build_metadata(self, spans: Spans, tokens: Tokens, table: Array) -> Any:
        return self.kernel.build_metadata(spans, tokens, table, self.blocks, self._shape)

    def attend_bidirectional(
        self, table: Array, images: Images, q: Array, causal: Array, cache: Array, scoring: Scoring
    ) -> Array:
        def read(blocks: Array) -> Array:
            (found,) = self.to_canonical(cache.at[blocks].get(mode="clip"))
            return found.view(jnp.float8_e4m3fn) if found.dtype == jnp.uint8 else found

        shape = self._shape
        return attend_bidirectional(q, causal, read, table, images, scoring, shape.kv_heads, shape.block_size)

    def to_canonical(self, blocks: Array) -> list[Array]:
        return [self.kernel.to_canonical(blocks.view(self.parts[0].dtype), self._shape)]

    def from_canonical(self, parts: list[Array]) -> Array:
        return self.kernel.from_canonical(parts[0], self._shape).view(self.cache_type.dtype)


class LatentGroup(CacheGroup):
    def __init__(self, spec: LatentCacheSpec, sizes: Sizes, mesh: StageMesh, dtype: jnp.dtype) -> None:
        super().__init__(spec, sizes)
        self._shape = spec.shape(mesh.tp_size, sizes.block_size)
        cache_dtype, canonical_dtype = _kv_dtypes(spec.fp8, dtype, mesh.platform)
        self.kernel, self.choice = mesh.kernels.latent_attention(self._shape, dtype, cache_dtype)
        if spec.fp8:
            self.choice += ", with an fp8 cache"
        self.cache_type = mesh.type(self.kernel.cache_shape(self.blocks, self._shape), cache_dtype, AXES)
        self.parts = [CanonicalPart(REPLICATED, (1, sizes.block_size, self._shape.entry_dim), canonical_dtype)]

    def build_metadata(self, spans: Spans, tokens: Tokens, table: Array) -> Any:
        return self.kernel.build_metadata(spans, tokens, table, self.blocks, self._shape)

    def to_canonical(self, blocks: Array) -> list[Array]:
        return [self.kernel.to_canonical(blocks.view(self.parts[0].dtype), self._shape)]

    def from_canonical(self, parts: list[Array]) -> Array:
        return self.kernel.from_canonical(parts[0], self._shape).view(self.cache_type.dtype)


class IndexerGroup(CacheGroup):
    def __init__(self, spec: IndexerCacheSpec, sizes: Sizes, mesh: StageMesh, dtype: jnp.dtype) -> None:
        super().__init__(spec, sizes)
        self._shape = spec.shape(sizes.block_size)
        self.kernel, self.choice = mesh.kernels.indexer(self._shape, dtype)
        self.cache_type = mesh.type(self._shape.cache_shape(self.blocks), dtype, AXES)
        self.parts = [CanonicalPart(REPLICATED, (sizes.block_size, spec.head_dim), dtype)]

    def build_metadata(self, spans: Spans, tokens: Tokens, table: Array) -> Any:
        """That of writing keys, and that of selecting them."""
        places = locate_keys(spans, tokens, table, self.blocks, self._shape)
        return places, self.kernel.build_metadata(spans, tokens, table, self._shape)

    def to_canonical(self, blocks: Array) -> list[Array]:
        return [blocks[:, None]]

    def from_canonical(self, parts: list[Array]) -> Array:
        return parts[0][:, 0]


class RecurrentGroup(CacheGroup):
    def __init__(self, spec: CacheSpec, sizes: Sizes, mesh: StageMesh, dtype: jnp.dtype) -> None:
        super().__init__(spec, sizes)
        self._block_size = sizes.block_size
        shape = sizes.draft_rows, sum(spec.input_widths(mesh.tp_size))
        self.draft_inputs_type = mesh.type(shape, dtype, ("slots", "heads"))

    def build_metadata(self, spans: Spans, tokens: Tokens, table: Array, committed: Array | None = None) -> Any:
        return self.kernel.build_metadata(spans, tokens, table, self.blocks, self._block_size, committed)


class ConvGroup(RecurrentGroup):
    def __init__(self, spec: ConvCacheSpec, sizes: Sizes, mesh: StageMesh, dtype: jnp.dtype) -> None:
        super().__init__(spec, sizes, mesh, dtype)
        width = (spec.conv_kernel - 1) * spec.channels
        self.kernel, self.choice = recurrent_xla, "convolution: XLA"
        self.cache_type = mesh.type((self.blocks, width), dtype, AXES)
        self.parts = [CanonicalPart(REPLICATED, (width,), dtype)]

    def to_canonical(self, blocks: Array) -> list[Array]:
        return [blocks[:, None]]

    def from_canonical(self, parts: list[Array]) -> Array:
        return parts[0][:, 0]


class StateGroup(RecurrentGroup):
    """A cache is two arrays: the convolution's last inputs, and each head's matrix."""

    def __init__(self, spec: StateCacheSpec, sizes: Sizes, mesh: StageMesh, dtype: jnp.dtype) -> None:
        super().__init__(spec, sizes, mesh, dtype)
        self._history = spec.conv_kernel - 1
        self._shape = spec.shape(mesh.tp_size)
        self.kernel, self.choice = mesh.kernels.recurrent(self._shape, dtype)
        history, matrices = self.kernel.cache_shapes(self.blocks, self._shape)
        self.cache_type = mesh.type(history, dtype, AXES), mesh.type(matrices, jnp.float32, AXES)
        self._conv_parts = [(part_heads.width(mesh.tp_size), size) for part_heads, size in spec.conv_parts]
        self.parts = [CanonicalPart(part_heads, (self._history, size), dtype) for part_heads, size in spec.conv_parts]
        self.parts.append(CanonicalPart(spec.heads, (spec.value_dim, spec.key_dim), jnp.dtype(jnp.float32)))

    def to_canonical(self, blocks: tuple[Array, Array]) -> list[Array]:
        history, matrices = self.kernel.to_canonical(blocks, self._shape)
        count = len(history)
        ends = list(itertools.accumulate(heads * size for heads, size in self._conv_parts))
        channels = jnp.split(history, ends[:-1], axis=2)
        parts = []
        for part, (heads, size) in zip(channels, self._conv_parts, strict=True):
            parts.append(part.reshape(count, self._history, heads, size).swapaxes(1, 2))
        return [*parts, matrices]

    def from_canonical(self, parts: list[Array]) -> tuple[Array, Array]:
        *conv_parts, matrices = parts
        channels = [part.swapaxes(1, 2).reshape(len(part), self._history, -1) for part in conv_parts]
        return self.kernel.from_canonical((jnp.concatenate(channels, axis=2), matrices), self._shape)


def make_groups(
    specs: Iterable[CacheSpec], sizes: Sizes, mesh: StageMesh, dtype: jnp.dtype
) -> dict[CacheSpec, CacheGroup]:
    groups: dict[CacheSpec, CacheGroup] = {}
    for spec in dict.fromkeys(specs):
        match spec:
            case LatentCacheSpec():
                groups[spec] = LatentGroup(spec, sizes, mesh, dtype)
            case KVCacheSpec():
                groups[spec] = AttentionGroup(spec, sizes, mesh, dtype)
            case IndexerCacheSpec():
                groups[spec] = IndexerGroup(spec, sizes, mesh, dtype)
            case ConvCacheSpec():
                groups[spec] = ConvGroup(spec, sizes, mesh, dtype)
            case StateCacheSpec():
                groups[spec] = StateGroup(spec, sizes, mesh, dtype)
            case _:
                raise TypeError(f"No group of caches takes a {type(spec).__name__}.")
    return groups
