"""Bidirectional attention among the tokens of an image.

A kernel that cannot see ahead first attends causally, and writes the KV cache. This computes the images' rows again,
reading the cache in its canonical layout. A step without images runs no pass of that.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from podserve.kernels.attention.base import Scoring
from podserve.kernels.attention.xla import attend_tile
from podserve.kernels.ragged import Spans


class Images(NamedTuple):
    slot: Int[Array, " images"]
    position: Int[Array, "images width"]
    token: Int[Array, "images width"]  # index in the batch; past its end for one that an earlier step computed
    used: Int[Array, ""]


def locate_images(spans: Spans, span: Int[Array, " images"], start: Array, width: int, total: int) -> Images:
    """Each image has `width` tokens from `start` in its span's sequence, and the batch has `total`.

    Unused entries come last, and have a negative `span`.
    """
    position, span_start = start[:, None] + jnp.arange(width), spans.start[span, None]
    in_this_step = (position >= span_start) & (span[:, None] >= 0)
    token = jnp.where(in_this_step, spans.offset[span, None] + position - span_start, total)
    return Images(spans.slot[span], jnp.maximum(position, span_start), token, (span >= 0).sum())


def last_seen(images: Images, positions: Int[Array, " tokens"]) -> Int[Array, " tokens"]:
    """The position of the last key that each token sees: its own, or the last of its image."""
    return positions.at[images.token].set(images.position[:, -1:], mode="drop")


@jax.named_scope("images")
def attend_bidirectional(
    q: Float[Array, "tokens heads head_dim"],
    attended: Float[Array, "tokens heads head_dim"],
    read: Callable[[Int[Array, " blocks"]], Float[Array, "blocks kv_heads 2 block_size head_dim"]],
    table: Int[Array, "slots blocks"],
    images: Images,
    scoring: Scoring,
    kv_heads: int,
    block_size: int,
) -> Float[Array, "tokens heads head_dim"]:
    def gather(blocks: Int[Array, "1 blocks"], half: int) -> Float[Array, "1 kv_heads keys head_dim"]:
        return read(blocks[0])[:, :, half].swapaxes(0, 1).reshape(1, kv_heads, -1, q.shape[-1]).astype(q.dtype)

    def fill(index: Array, out: Array) -> Array:
        token, position = images.token[index], images.position[index, None]
        blocks = table[images.slot[index], None]
        queries = q.at[token].get(mode="clip").reshape(1, len(token), kv_heads, -1, q.shape[-1]).swapaxes(1, 2)
        rows = attend_tile(queries, position, blocks, gather, block_size, scoring, None, bidirectional=True)
        return out.at[token].set(rows[0].swapaxes(0, 1).reshape(len(token), *out.shape[1:]), mode="drop")

    return lax.fori_loop(0, images.used, fill, attended)
