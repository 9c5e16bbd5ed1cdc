"""The parts of a layer that look at earlier tokens: their shapes, and what they cache.

Each counts what one device holds, padding included: its matrices, by their paths in the worker's layer, and the bytes
of its other weights. `size` is the bytes of a number. An entry of a cache is a token's keys and values, or a
sequence's whole state.
"""

import enum
import math
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from podserve.config.cuts import Even, Keys, Queries
from podserve.config.rope import Rope
from podserve.config.schemes import Matrix

FLOAT32 = 4  # bytes, of the few numbers that keep this precision in any model
TPU_LANES = 128


class CacheKind(enum.StrEnum):
    """Each kind of cache has its own pool of blocks, and its own block table on the workers."""

    FULL = "full"
    WINDOW = "window"  # Its blocks are freed as the window slides.
    STATE = "state"  # A block is one recurrent state.


@dataclass(frozen=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope | None
    window: int | None = None
    chunked: bool = False  # The window does not slide, but starts again at each of its multiples.
    scale: float | None = None  # of the scores, if it is not the usual one
    soft_cap: float | None = None
    sinks: bool = False
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False
    qk_unit_norm: bool = False  # with no weights, after the rotation
    gated: bool = False  # Each head's query is followed by a gate for its output.
    sharpening: tuple[int, float] | None = None  # Queries grow with the logarithm of such steps, by this weight.
    fp8_cache: bool = False

    @property
    def cache(self) -> CacheKind:
        return CacheKind.WINDOW if self.window else CacheKind.FULL

    @property
    def keys(self) -> Keys:
        return Keys(self.kv_heads, self.head_dim)

    @property
    def queries(self) -> Queries:
        return self.per_head(self.head_dim)

    def per_head(self, width: int) -> Queries:
        return Queries(Keys(self.kv_heads, width), self.heads // self.kv_heads)

    def matrices(self, embed: int, shards: int) -> dict[str, Matrix]:
        qkv = self.queries.width(shards) * (1 + self.gated) + 2 * self.keys.width(shards)
        return {"qkv": Matrix(qkv, Even(embed)), "output": Matrix(embed, self.queries, shards)}

    def vector_bytes(self, embed: int, shards: int, size: int) -> int:
        qkv = self.matrices(embed, shards)["qkv"].outputs
        vectors = self.qkv_bias * qkv + self.output_bias * embed + self.qk_norm * 2 * self.head_dim
        return vectors * size + self.sinks * self.per_head(1).width(shards) * FLOAT32

    def entry_bytes(self, shards: int, size: int, platform: str = "") -> int:
        return 2 * self.keys.width(shards) * (1 if self.fp8_cache else size)

    def entry_products(self, shards: int) -> int:
        """The multiplications for each entry that a token uses."""
        return 2 * self.queries.width(shards)

    def entries_used(self, context: Any) -> Any:
        """By the last token of a context, or of each in an array."""
        if not self.window:
            return context
        return (context - 1) % self.window + 1 if self.chunked else np.minimum(context, self.window)

    def activations(self, shards: int) -> int:
        """About how many numbers a token has in the layer at once."""
        return (4 + self.gated) * self.queries.width(shards)


@dataclass(frozen=True)
class LatentSpec:
    """Attention whose keys and values are projections of one short vector a token. Every shard caches all of it."""

    heads: int
    query_rank: int | None
    latent: int
    plain_dim: int  # a query's channels that are not rotated
    rope_dim: int
    value_dim: int
    rope: Rope
    scale: float
    fp8_cache: bool = False

    cache: ClassVar = CacheKind.FULL

    def per_head(self, width: int) -> Even:
        return Even(self.heads * width, width)

    def matrices(self, embed: int, shards: int) -> dict[str, Matrix]:
        rank, heads = self.query_rank, self.per_head(1).width(shards)
        queries = Matrix(heads * (self.plain_dim + self.rope_dim), Even(rank or embed))
        return {
            **({"q_down": Matrix(rank, Even(embed)), "q_up": queries} if rank else {"q": queries}),
            "kv_down": Matrix(self.latent + self.rope_dim, Even(embed)),
            "kv_up": Matrix(heads * (self.plain_dim + self.value_dim), Even(self.latent)),
            "output": Matrix(embed, self.per_head(self.value_dim), shards),
        }

    def vector_bytes(self, embed: int, shards: int, size: int) -> int:
        return ((self.query_rank or 0) + self.latent) * size

    def entry_bytes(self, shards: int, size: int, platform: str = "") -> int:
        width = self.latent + self.rope_dim
        return (width + -width % TPU_LANES * (platform == "tpu")) * (1 if self.fp8_cache else size)

    def entry_products(self, shards: int) -> int:
        return self.per_head(2 * self.latent + self.rope_dim).width(shards)

    def entries_used(self, context: Any) -> Any:
        return context

    def activations(self, shards: int) -> int:
        return 2 * self.entry_products(shards)


@dataclass(frozen=True)
class RecurrentSpec:
    """Heads that each keep a matrix. Groups of them share keys and queries, which pass a short convolution."""

    heads: int
    groups: int
    key_dim: int
    value_dim: int
    taps: int

    cache: ClassVar = CacheKind.STATE

    def per_head(self, width: int) -> Even | Queries:
        raise NotImplementedError

    def per_group(self, width: int) -> Even | Keys:
        raise NotImplementedError

    def channels(self, shards: int) -> int:
        """Of the convolution."""
        return self.per_head(self.value_dim).width(shards) + 2 * self.per_group(self.key_dim).width(shards)

    def entry_bytes(self, shards: int, size: int, platform: str = "") -> int:
        return self.entry_products(shards) * FLOAT32 + (self.taps - 1) * self.channels(shards) * size

    def entry_products(self, shards: int) -> int:
        return self.per_head(self.key_dim * self.value_dim).width(shards)

    def entries_used(self, context: Any) -> Any:
        return np.full_like(context, 2)  # The state is read, and written.

    def activations(self, shards: int) -> int:
        return 6 * self.channels(shards)


@dataclass(frozen=True)
class MambaSpec(RecurrentSpec):
    conv_bias: bool = True
    time_step_limit: tuple[float, float] = (0.0, math.inf)

    def per_head(self, width: int) -> Queries:
        return Queries(self.per_group(width), self.heads // self.groups)

    def per_group(self, width: int) -> Keys:
        return Keys(self.groups, width)

    def matrices(self, embed: int, shards: int) -> dict[str, Matrix]:
        inputs = self.per_head(self.value_dim + 1).width(shards) + self.channels(shards)
        return {"inputs": Matrix(inputs, Even(embed)), "readout": Matrix(embed, self.per_head(self.value_dim), shards)}

    def vector_bytes(self, embed: int, shards: int, size: int) -> int:
        heads = self.per_head(1).width(shards)
        numbers = self.channels(shards) * (self.taps + self.conv_bias) + heads * self.value_dim
        return numbers * size + 3 * heads * FLOAT32


@dataclass(frozen=True)
class DeltaSpec(RecurrentSpec):
    """Its checkpoints pack the projections group by group, so a shard has whole groups."""

    def per_head(self, width: int) -> Even:
        return self.per_group(width * self.heads // self.groups)

    def per_group(self, width: int) -> Even:
        return Even(self.groups * width, width)

    def matrices(self, embed: int, shards: int) -> dict[str, Matrix]:
        values = self.per_head(self.value_dim)
        return {
            "inputs": Matrix(values.width(shards) + self.channels(shards), Even(embed)),
            "gates": Matrix(self.per_head(2).width(shards), Even(embed), spared=True),
            "readout": Matrix(embed, values, shards),
        }

    def vector_bytes(self, embed: int, shards: int, size: int) -> int:
        numbers = self.channels(shards) * self.taps + self.value_dim
        return numbers * size + self.per_head(2).width(shards) * FLOAT32


MixerSpec = AttentionSpec | LatentSpec | MambaSpec | DeltaSpec
