"""Chooses the groups of keys that each token attends to, in plain XLA.

The cache holds one short key a token, and a group's are pooled as they are read. So a step that stops inside a group
leaves no state behind. The loops' trip counts come from the batch, and a context that fits the budget takes none.
"""

import functools
import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from podserve.kernels.attention.base import cache_addresses
from podserve.kernels.attention.xla import Tiles, XlaMetadata, make_tiles, write_cache
from podserve.kernels.ragged import Spans, Tokens, round_up

TOKENS_PER_TILE = 512
DECODES_PER_TILE = 32
BUDGETS_PER_PASS = 4  # A pass sorts the best groups so far together with so many times as many new ones.

# From each group's keys, and the position at which it begins, to the one key that stands for it.
Pool = Callable[[Float[Array, "lanes groups group_size dim"], Int[Array, " groups"]], Float[Array, "lanes groups dim"]]


def cache_shape(blocks: int, block_size: int, head_dim: int) -> tuple[int, ...]:
    return blocks, 1, block_size, head_dim


def build_metadata(
    spans: Spans, tokens: Tokens, table: Array, blocks: int, block_size: int, budget: int
) -> XlaMetadata:
    token_count, span_count = len(tokens.span), len(spans.length)
    is_decode, must_choose = spans.length == 1, spans.start + spans.length > budget
    return XlaMetadata(
        table,
        *cache_addresses(spans, tokens, table, blocks, block_size),
        decodes=make_tiles(spans, must_choose & is_decode, token_count, min(DECODES_PER_TILE, span_count), width=1),
        prefills=make_tiles(spans, must_choose & ~is_decode, token_count, 1, min(TOKENS_PER_TILE, token_count)),
    )


def select_keys(
    q: Float[Array, "tokens heads dim"],
    k: Float[Array, "tokens dim"],
    cache: Array,
    metadata: XlaMetadata,
    pool: Pool,
    group_size: int,
    budget: int,
) -> tuple[Bool[Array, "tokens groups"], Array]:
    """Write `k` into the cache, and return each token's groups and the cache.

    A token gets the complete groups with the highest scores, `budget` keys in all, and its own group while that is
    incomplete. A group's score is the sum, over the heads, of its positive products with their queries. Of equal scores
    the earlier wins. Groups after a token's own may be marked too.
    """
    cache = write_cache(cache, k[:, None], None, metadata.block, metadata.offset)
    block_size = cache.shape[2]
    num_groups = math.ceil(metadata.table.shape[1] * block_size / group_size)

    def fill(tiles: Tiles, index: Array, selected: Array) -> Array:
        token, position = tiles.token[index], tiles.position[index]
        table = metadata.table[tiles.slot[index]]
        best = _best_groups(q.at[token].get(mode="clip"), position, table, cache, pool, group_size, budget)
        chosen = jnp.concatenate([best, (position[..., None] + 1) // group_size], axis=-1).reshape(token.size, -1)
        rows = jnp.zeros((token.size, num_groups), bool)
        rows = rows.at[jnp.arange(token.size)[:, None], chosen].set(True, mode="drop")
        return selected.at[token.ravel()].set(rows, mode="drop")

    selected = jnp.ones((len(q), num_groups), bool)
    selected = lax.fori_loop(0, metadata.decodes.used, functools.partial(fill, metadata.decodes), selected)
    if len(q) > 1:
        selected = lax.fori_loop(0, metadata.prefills.used, functools.partial(fill, metadata.prefills), selected)
    return selected, cache


def _best_groups(
    q: Float[Array, "lanes width heads dim"],
    position: Int[Array, "lanes width"],
    table: Int[Array, "lanes blocks"],
    cache: Array,
    pool: Pool,
    group_size: int,
    budget: int,
) -> Int[Array, "lanes width count"]:
    """A token with too few complete groups gets the first one in the places that are left."""
    _, _, block_size, head_dim = cache.shape
    count = budget // group_size
    keys_per_pass = round_up(BUDGETS_PER_PASS * budget, math.lcm(block_size, group_size))
    blocks_per_pass, groups_per_pass = keys_per_pass // block_size, keys_per_pass // group_size
    complete = (position + 1) // group_size

    def run_pass(number: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
        best_scores, best_groups = best
        blocks = table.at[:, number * blocks_per_pass + jnp.arange(blocks_per_pass)].get(mode="clip")
        keys = cache.at[blocks].get(mode="clip").reshape(len(table), groups_per_pass, group_size, head_dim)
        groups = number * groups_per_pass + jnp.arange(groups_per_pass)
        products = jnp.einsum("lwhd,lgd->lwhg", q, pool(keys, groups * group_size), preferred_element_type=jnp.float32)
        scores = jnp.where(groups < complete[..., None], jnp.maximum(products, 0).sum(axis=2), -jnp.inf)
        candidates = jnp.concatenate([best_groups, jnp.broadcast_to(groups, scores.shape)], axis=-1)
        best_scores, places = lax.top_k(jnp.concatenate([best_scores, scores], axis=-1), count)
        return best_scores, jnp.take_along_axis(candidates, places, axis=-1)

    shape = (*position.shape, count)
    nothing = jnp.full(shape, -jnp.inf, jnp.float32), jnp.zeros(shape, jnp.int32)
    _, best_groups = lax.fori_loop(0, -(-complete.max() // groups_per_pass), run_pass, nothing)
    return best_groups
