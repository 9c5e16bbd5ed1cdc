"""What an indexer's kernel provides, and the cache that all of them share.

The cache has one short key a token. The last token of a group stores the pooled key of the whole group in place of its
own, which nothing needs again. So a step may stop inside a group, and rejected drafts may be overwritten.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from podserve.kernels.attention.base import cache_addresses
from podserve.kernels.device import Device
from podserve.kernels.ragged import Spans, Tokens

# From each group's keys, and the position at which it begins, to the one key that stands for it.
Pool = Callable[[Float[Array, "groups group_size dim"], Int[Array, " groups"]], Float[Array, "groups dim"]]


@dataclass(frozen=True)
class IndexerShape:
    heads: int
    head_dim: int
    group_size: int
    budget: int  # the keys that a token selects
    block_size: int

    def cache_shape(self, blocks: int) -> tuple[int, ...]:
        return blocks, self.block_size, self.head_dim

    def num_groups(self, table: Int[Array, "slots blocks"]) -> int:
        """Those of the longest sequence."""
        return -(-table.shape[1] * self.block_size // self.group_size)


class KeyPlaces(NamedTuple):
    """Where each token's key goes, and where to find those of the group that it may be the last of."""

    block: Int[Array, " tokens"]
    offset: Int[Array, " tokens"]
    positions: Int[Array, "tokens group_size"]
    blocks: Int[Array, "tokens group_size"]
    is_cached: Bool[Array, "tokens group_size"]  # The others are in this step.


def locate_keys(spans: Spans, tokens: Tokens, table: Array, blocks: int, shape: IndexerShape) -> KeyPlaces:
    positions = tokens.position[:, None] + jnp.arange(1 - shape.group_size, 1)
    return KeyPlaces(
        *cache_addresses(spans, tokens, table, blocks, shape.block_size),
        positions,
        blocks=table[spans.slot[tokens.span, None], jnp.maximum(positions, 0) // shape.block_size],
        is_cached=positions < spans.start[tokens.span, None],
    )


def write_keys(cache: Array, k: Float[Array, "tokens dim"], places: KeyPlaces, pool: Pool) -> Array:
    (tokens, group_size), block_size = places.positions.shape, cache.shape[1]
    cached = cache.at[places.blocks, places.positions % block_size].get(mode="clip")
    cached = lax.optimization_barrier(cached)  # Fused into the write, this read would make XLA copy the cache.
    fresh = k.at[jnp.arange(tokens)[:, None] + jnp.arange(1 - group_size, 1)].get(mode="clip")
    first = places.positions[:, 0]
    pooled = pool(jnp.where(places.is_cached[..., None], cached, fresh), first)
    keys = jnp.where((first % group_size == 0)[:, None], pooled, k)
    return cache.at[places.block, places.offset].set(keys.astype(cache.dtype), mode="drop")


class IndexerKernel(Protocol):
    """What a kernel's module provides."""

    def unsupported_reason(self, device: Device, shape: IndexerShape, dtype: jnp.dtype) -> str | None:
        """Why the kernel cannot serve this shape with a cache of this type, if it cannot."""

    def build_metadata(
        self, spans: Spans, tokens: Tokens, table: Int[Array, "slots width"], shape: IndexerShape
    ) -> Any:
        """The indices of one step, which all the layers with this shape share."""

    def select_keys(
        self, q: Float[Array, "tokens heads dim"], cache: Array, metadata: Any, shape: IndexerShape
    ) -> Bool[Array, "tokens groups"]:
        """Each token's groups, from a cache that already holds this step's keys.

        A token gets the complete groups with the highest scores, `budget` keys in all, and its own group while that is
        incomplete. A group's score is the sum, over the heads, of its positive products with their queries. Of equal
        scores the earlier wins. Groups after a token's own may be marked too.
        """
