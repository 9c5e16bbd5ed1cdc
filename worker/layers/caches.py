"""How a layer declares a cache.

A layer holds a `Cache` variable for each one that it needs, and several layers may hold the same. Caches with equal
specs share a kernel and its metadata. Whatever their specs, those of one `kind` share a block pool and a block table,
and the scheduler knows only the kinds.

An entry is what a cache holds for one token, or for a recurrent layer the state of a whole sequence. Sizes here are
those on one device, with its padding.
"""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from podserve.config.chips import LANES
from podserve.config.pools import CacheKind
from podserve.kernels.indexer.base import IndexerShape
from podserve.kernels.latent_attention.base import LatentShape
from podserve.kernels.recurrent.base import Recurrence, RecurrentShape
from podserve.kernels.recurrent.tpu_layout import Bands
from podserve.worker.distributed.shard_specs import Even, ShardSpec


@dataclass(frozen=True)
class CacheSpec:
    @property
    def kind(self) -> CacheKind:
        return CacheKind.FULL

    def entries_per_block(self, block_size: int) -> int:
        return block_size

    def entry_bytes(self, tp_size: int, itemsize: int, platform: str = "") -> int:
        """`itemsize` is that of the model's dtype."""
        raise NotImplementedError

    def entry_flops(self, tp_size: int) -> int:
        """The FLOPs for each entry that a token reads."""
        raise NotImplementedError

    def span_flops(self, tp_size: int, earlier: Any, pairs: Any) -> Any:
        """The FLOPs of a sequence's new tokens, which follow so many, and read so many entries between them."""
        return pairs * self.entry_flops(tp_size)

    def entries_read(self, context: Any) -> Any:
        """The entries read by the last token of a context of this length, or of each in an array."""
        return context

    def activation_width(self, tp_size: int) -> int:
        """About how many numbers the kernel holds for a token, beside its inputs."""
        raise NotImplementedError

    def input_widths(self, tp_size: int) -> list[int]:
        """Of the arrays from which a token updates a recurrent state. A draft's are kept until it is verified."""
        return []


@dataclass(frozen=True)
class KVCacheSpec(CacheSpec):
    """Keys and values."""

    query_heads: ShardSpec  # one entry a head, as is the next
    kv_heads: ShardSpec
    head_dim: int
    window: int | None = None
    chunked: bool = False  # The window does not slide, but starts again at each of its multiples.
    sinks: bool = False
    fp8: bool = False
    key_group_size: int | None = None  # An indexer selects each token's keys, in groups of so many.

    @property
    def kind(self) -> CacheKind:
        return CacheKind.WINDOW if self.window else CacheKind.FULL

    def entry_bytes(self, tp_size: int, itemsize: int, platform: str = "") -> int:
        width = 2 * self.head_dim
        if platform == "tpu":
            width = math.ceil(width / LANES) * LANES
        return self.kv_heads.width(tp_size) * width * (1 if self.fp8 else itemsize)

    def entry_flops(self, tp_size: int) -> int:
        return 4 * self.query_heads.width(tp_size) * self.head_dim

    def entries_read(self, context: Any) -> Any:
        if not self.window:
            return context
        if self.chunked:
            return (context - 1) % self.window + 1
        return np.minimum(context, self.window)

    def activation_width(self, tp_size: int) -> int:
        return 2 * self.query_heads.width(tp_size) * self.head_dim


@dataclass(frozen=True)
class LatentCacheSpec(CacheSpec):
    """MLA's one vector a token, of which every TP rank caches all."""

    query_heads: Even
    latent_dim: int
    rope_dim: int
    nope_dim: int
    value_dim: int
    fp8: bool = False

    def shape(self, tp_size: int, block_size: int) -> LatentShape:
        heads = self.query_heads.width(tp_size)
        return LatentShape(heads, self.latent_dim, self.rope_dim, self.nope_dim, self.value_dim, block_size)

    def entry_bytes(self, tp_size: int, itemsize: int, platform: str = "") -> int:
        width = self.latent_dim + self.rope_dim
        if platform == "tpu":
            width = math.ceil(width / LANES) * LANES
        return width * (1 if self.fp8 else itemsize)

    def entry_flops(self, tp_size: int) -> int:
        return 2 * self.query_heads.width(tp_size) * (2 * self.latent_dim + self.rope_dim)

    def span_flops(self, tp_size: int, earlier: Any, pairs: Any) -> Any:
        """In the cheaper form. The expanded one must also make the keys and values of the earlier tokens."""
        expanded_dim = self.nope_dim + self.value_dim
        expanded = pairs * (expanded_dim + self.rope_dim) + earlier * self.latent_dim * expanded_dim
        return np.minimum(2.0 * self.query_heads.width(tp_size) * expanded, pairs * float(self.entry_flops(tp_size)))

    def activation_width(self, tp_size: int) -> int:
        """A head's query and its output, both as given and absorbed."""
        return self.query_heads.width(tp_size) * (2 * self.latent_dim + 2 * self.rope_dim + self.nope_dim)


@dataclass(frozen=True)
class IndexerCacheSpec(CacheSpec):
    """The short key a token by which an indexer selects keys for attention. Every TP rank caches all of it."""

    num_heads: int
    head_dim: int
    group_size: int
    budget: int  # the keys that it selects

    def shape(self, block_size: int) -> IndexerShape:
        return IndexerShape(self.num_heads, self.head_dim, self.group_size, self.budget, block_size)

    def entry_bytes(self, tp_size: int, itemsize: int, platform: str = "") -> int:
        return self.head_dim * itemsize

    def entry_flops(self, tp_size: int) -> int:
        return 2 * self.num_heads * self.head_dim // self.group_size

    def entries_read(self, context: Any) -> Any:
        return np.where(context > self.budget, context, 0)

    def activation_width(self, tp_size: int) -> int:
        return 8 * self.budget  # for the scores of a pass, and the mask


@dataclass(frozen=True)
class ConvCacheSpec(CacheSpec):
    """Only the last inputs of a short convolution. Every TP rank caches all of them."""

    conv_kernel: int
    channels: int

    @property
    def kind(self) -> CacheKind:
        return CacheKind.STATE

    def entries_per_block(self, block_size: int) -> int:
        return 1

    def entry_bytes(self, tp_size: int, itemsize: int, platform: str = "") -> int:
        return (self.conv_kernel - 1) * self.channels * itemsize

    def entry_flops(self, tp_size: int) -> int:
        return self.conv_kernel * self.channels

    def entries_read(self, context: Any) -> Any:
        return np.full_like(context, 2)  # The state is read, and written.

    def activation_width(self, tp_size: int) -> int:
        return 5 * self.channels

    def input_widths(self, tp_size: int) -> list[int]:
        return [self.channels]


@dataclass(frozen=True)
class StateCacheSpec(CacheSpec):
    """The last inputs of a short convolution, and a float32 matrix for each head."""

    rule: Recurrence
    heads: ShardSpec  # one entry a head, as is the next
    key_heads: ShardSpec
    key_dim: int
    value_dim: int
    conv_kernel: int

    @property
    def kind(self) -> CacheKind:
        return CacheKind.STATE

    @property
    def conv_parts(self) -> list[tuple[ShardSpec, int]]:
        """The convolution's channels in their order: some heads, and the size of each."""
        keys, values = (self.key_heads, self.key_dim), (self.heads, self.value_dim)
        return [values, keys, keys] if self.rule == "mamba2" else [keys, keys, values]

    def shape(self, tp_size: int) -> RecurrentShape:
        heads, key_heads = self.heads.width(tp_size), self.key_heads.width(tp_size)
        return RecurrentShape(self.rule, heads, key_heads, self.key_dim, self.value_dim, self.conv_kernel)

    def entries_per_block(self, block_size: int) -> int:
        return 1

    def entry_bytes(self, tp_size: int, itemsize: int, platform: str = "") -> int:
        shape = self.shape(tp_size)
        history, matrices = (self.conv_kernel - 1) * shape.conv_channels, shape.value_channels * self.key_dim
        if platform == "tpu":
            history, matrices = math.prod(Bands(shape).history_shape), math.prod(Bands(shape).matrices_shape)
        return history * itemsize + matrices * np.float32().itemsize

    def entry_flops(self, tp_size: int) -> int:
        """Half of a token's, which adds to each matrix and reads it. The delta rule also reads it first."""
        products = 3 if self.rule == "gated_delta" else 2
        return products * self.heads.width(tp_size) * self.key_dim * self.value_dim

    def entries_read(self, context: Any) -> Any:
        return np.full_like(context, 2)  # The state is read, and written.

    def activation_width(self, tp_size: int) -> int:
        return 5 * self.shape(tp_size).conv_channels

    def input_widths(self, tp_size: int) -> list[int]:
        shape = self.shape(tp_size)
        if self.rule == "mamba2":
            return [shape.value_channels + shape.conv_channels + shape.heads]
        return [shape.conv_channels, 2 * shape.heads]


class Cache(nnx.Variable):
    """In a step, its value is the cache's arrays, which the layer replaces with the updated ones."""


def cache(spec: CacheSpec) -> Cache:
    """Its shape is unknown until the number of blocks and the kernel are."""
    return Cache(jax.ShapeDtypeStruct((), jnp.float32), spec=spec)
