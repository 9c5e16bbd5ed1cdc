"""The indexer's selection against a sort of each token's scores, in a cache whose unused places hold NaN."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from podserve.kernels.indexer import hopper, xla
from podserve.kernels.indexer.base import IndexerShape, locate_keys, write_keys
from podserve.kernels.ragged import Spans, locate_tokens

ON_GPU = jax.default_backend() == "gpu"


def pool(keys, positions):
    return keys.sum(axis=1) + (positions % 3)[:, None].astype(keys.dtype)


def wanted_groups(query, keys, shape):
    """For the last token of these keys."""
    size = shape.group_size
    complete = len(keys) // size
    pooled = pool(keys[: complete * size].reshape(complete, size, shape.head_dim), np.arange(complete) * size)
    scores = np.maximum(query @ pooled.T, 0).sum(axis=0)
    best = set(np.argsort(-scores, kind="stable")[: shape.budget // size])
    return best | {complete} if len(keys) % size else best


class Sequences:
    """The numbers are small integers, so scores are exact. Most channels of a query are 0, so that many scores tie."""

    def __init__(self, kernel, shape, count, longest, dtype, **options):
        self.shape, self.dtype, self.rng = shape, dtype, np.random.default_rng(shape.block_size)
        self.table = self.rng.permutation(count * -(-longest // shape.block_size)).reshape(count, -1)
        self.cache = jnp.full(shape.cache_shape(self.table.size), jnp.nan, dtype)
        self.keys = self.rng.integers(-2, 3, (count, longest, shape.head_dim)).astype(np.float32)

        @jax.jit
        def write(k, cache, spans):
            places = locate_keys(spans, locate_tokens(spans, len(k)), jnp.array(self.table), len(cache), shape)
            return write_keys(cache, k, places, pool)

        @jax.jit
        def select(q, cache, spans):
            metadata = kernel.build_metadata(spans, locate_tokens(spans, len(q)), jnp.array(self.table), shape)
            return kernel.select_keys(q, cache, metadata, shape, **options)

        self._write, self._select = write, select

    def write(self, spans, tokens, wrong=False):
        """`spans` has the slot, the start and the length of each. Returns them, and each token's slot and position."""
        rows = [(slot, position) for slot, start, length in spans for position in range(start, start + length)]
        spans = Spans(*np.array(spans + [(0, 0, 0)] * (len(self.table) - len(spans))).T)
        keys = self.keys[tuple(np.array(rows + [(0, 0)] * (tokens - len(rows))).T)] + wrong
        self.cache = self._write(keys.astype(self.dtype), self.cache, spans)
        return spans, rows

    def check(self, spans, tokens):
        (spans, rows), shape = self.write(spans, tokens), self.shape
        q = self.rng.integers(-2, 3, (tokens, shape.heads, shape.head_dim)).astype(np.float32)
        q *= self.rng.random(q.shape) < 4 / shape.head_dim
        selected = np.asarray(self._select(q.astype(self.dtype), self.cache, spans))
        for (slot, position), query, mask in zip(rows, q, selected, strict=False):
            found = set(np.flatnonzero(mask[: position // shape.group_size + 1]))
            assert found == wanted_groups(query, self.keys[slot, : position + 1], shape)


@pytest.mark.parametrize("block_size", [4, 6])
def test_each_token_gets_its_best_groups_in_any_chunks_and_after_wrong_drafts(block_size, monkeypatch):
    monkeypatch.setattr(xla, "TOKENS_PER_TILE", 8)
    monkeypatch.setattr(xla, "DECODES_PER_TILE", 2)
    count, tokens, longest = 5, 24, 120
    sequences = Sequences(xla, IndexerShape(2, 4, 4, 8, block_size), count, longest, jnp.float32)
    rng, done = sequences.rng, np.zeros(count, int)
    while (done < longest).any():
        spans, room = [], tokens
        for slot in rng.permutation(count):
            if length := min(rng.choice([0, 1, 1, 3, 11, 20]), longest - done[slot], room):
                spans.append((slot, done[slot], length))
                done[slot] += length
                room -= length
        sequences.write(spans, tokens, wrong=True)
        sequences.check(spans, tokens)


def check_hopper(shape, batch):
    """`batch` lists (tokens already cached, new tokens)."""
    sequences = Sequences(hopper, shape, len(batch), max(map(sum, batch)), jnp.bfloat16, interpret=not ON_GPU)
    cached, new = np.array(batch).T
    sequences.write([(slot, 0, length) for slot, length in enumerate(cached)], cached.sum())
    sequences.check([(slot, *pair) for slot, pair in enumerate(batch)], new.sum() + 1)


@pytest.mark.parametrize("block_size", [64, pytest.param(512, marks=pytest.mark.full)])
def test_hopper_kernel_gives_each_token_its_best_groups(block_size, monkeypatch):
    if not ON_GPU:  # The interpreter is slow.
        monkeypatch.setattr(hopper, "MAX_SPLITS", 2)
        monkeypatch.setattr(hopper, "RING_SIZE", 2)
    check_hopper(IndexerShape(3, 64, 4, 32, block_size), [(1100, 1), (34, 2)])


@pytest.mark.skipif(not ON_GPU, reason="too large for the interpreter")
@pytest.mark.parametrize("batch", [[(40_000, 1)], [(8190, 3), (5, 1), (20_000, 1), (1900, 600)]], ids=["one", "mixed"])
def test_hopper_kernel_gives_them_over_long_contexts(batch):
    check_hopper(IndexerShape(4, 128, 4, 2048, 64), batch)
