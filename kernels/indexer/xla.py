"""The indexer in plain XLA. Its loops follow the batch, and a context that fits the budget takes no pass."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from podserve.kernels.attention.xla import Tiles, make_tiles
from podserve.kernels.device import Device
from podserve.kernels.indexer.base import IndexerShape
from podserve.kernels.ragged import Spans, Tokens

TOKENS_PER_TILE = 512
DECODES_PER_TILE = 32
BUDGETS_PER_PASS = 4  # A pass sorts the best groups so far together with so many times as many new ones.


class XlaMetadata(NamedTuple):
    table: Int[Array, "slots blocks"]
    decodes: Tiles
    prefills: Tiles


def unsupported_reason(device: Device, shape: IndexerShape, dtype: jnp.dtype) -> None:
    """The reference supports every shape."""


def build_metadata(spans: Spans, tokens: Tokens, table: Array, shape: IndexerShape) -> XlaMetadata:
    token_count, span_count = len(tokens.span), len(spans.length)
    is_decode, must_choose = spans.length == 1, spans.start + spans.length > shape.budget
    return XlaMetadata(
        table,
        decodes=make_tiles(spans, must_choose & is_decode, token_count, min(DECODES_PER_TILE, span_count), width=1),
        prefills=make_tiles(spans, must_choose & ~is_decode, token_count, 1, min(TOKENS_PER_TILE, token_count)),
    )


def select_keys(
    q: Float[Array, "tokens heads dim"], cache: Array, metadata: XlaMetadata, shape: IndexerShape
) -> Bool[Array, "tokens groups"]:
    num_groups = shape.num_groups(metadata.table)

    def fill(tiles: Tiles, index: Array, selected: Array) -> Array:
        token, complete = tiles.token[index], (tiles.position[index] + 1) // shape.group_size
        best = _best_groups(q.at[token].get(mode="clip"), complete, metadata.table[tiles.slot[index]], cache, shape)
        chosen = jnp.concatenate([best, complete[..., None]], axis=-1).reshape(token.size, -1)
        rows = jnp.zeros((token.size, num_groups), bool)
        rows = rows.at[jnp.arange(token.size)[:, None], chosen].set(True, mode="drop")
        return selected.at[token.ravel()].set(rows, mode="drop")

    selected = jnp.ones((len(q), num_groups), bool)
    selected = lax.fori_loop(0, metadata.decodes.used, functools.partial(fill, metadata.decodes), selected)
    if len(q) > 1:
        selected = lax.fori_loop(0, metadata.prefills.used, functools.partial(fill, metadata.prefills), selected)
    return selected


def _best_groups(
    q: Float[Array, "lanes width heads dim"],
    complete: Int[Array, "lanes width"],
    table: Int[Array, "lanes blocks"],
    cache: Array,
    shape: IndexerShape,
) -> Int[Array, "lanes width count"]:
    """A token with too few complete groups gets the first one in the places that are left."""
    count = shape.budget // shape.group_size
    groups_per_pass = BUDGETS_PER_PASS * count

    def run_pass(number: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
        best_scores, best_groups = best
        groups = number * groups_per_pass + jnp.arange(groups_per_pass)
        block, offset = jnp.divmod((groups + 1) * shape.group_size - 1, shape.block_size)
        keys = cache.at[table.at[:, block].get(mode="clip"), offset].get(mode="clip")
        products = jnp.einsum("lwhd,lgd->lwhg", q, keys, preferred_element_type=jnp.float32)
        scores = jnp.where(groups < complete[..., None], jnp.maximum(products, 0).sum(axis=2), -jnp.inf)
        candidates = jnp.concatenate([best_groups, jnp.broadcast_to(groups, scores.shape)], axis=-1)
        best_scores, places = lax.top_k(jnp.concatenate([best_scores, scores], axis=-1), count)
        return best_scores, jnp.take_along_axis(candidates, places, axis=-1)

    size = (*complete.shape, count)
    nothing = jnp.full(size, -jnp.inf, jnp.float32), jnp.zeros(size, jnp.int32)
    _, best_groups = lax.fori_loop(0, -(-complete.max() // groups_per_pass), run_pass, nothing)
    return best_groups
