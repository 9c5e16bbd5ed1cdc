"""The indexer's selection against a sort of each token's scores, in a cache whose unused places hold NaN."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from podserve.kernels.attention import indexer
from podserve.kernels.ragged import Spans, locate_tokens

HEADS, DIM, GROUP, BUDGET = 2, 4, 4, 8
SPANS, TOKENS, LONGEST = 5, 24, 120


def pool(keys, positions):
    return keys.sum(axis=2) + (positions % 3)[:, None]


@jax.jit
def step(q, k, cache, spans, table):
    metadata = indexer.build_metadata(spans, locate_tokens(spans, TOKENS), table, len(cache), cache.shape[2], BUDGET)
    return indexer.select_keys(q, k, cache, metadata, pool, GROUP, BUDGET)


def wanted_groups(query, keys):
    """For the last token of these keys."""
    complete = len(keys) // GROUP
    (pooled,) = pool(keys[None, : complete * GROUP].reshape(1, complete, GROUP, DIM), np.arange(complete) * GROUP)
    scores = np.maximum(query @ pooled.T, 0).sum(axis=0)
    best = set(np.argsort(-scores, kind="stable")[: BUDGET // GROUP])
    return best | {complete} if len(keys) % GROUP else best


@pytest.mark.parametrize("block_size", [4, 6])
def test_each_token_gets_its_best_groups_however_its_sequence_is_chunked(block_size, monkeypatch):
    """The numbers are small integers, so scores are exact, and many tie."""
    monkeypatch.setattr(indexer, "TOKENS_PER_TILE", 8)
    monkeypatch.setattr(indexer, "DECODES_PER_TILE", 2)
    rng = np.random.default_rng(block_size)
    table = rng.permutation(SPANS * LONGEST // block_size).reshape(SPANS, -1)
    cache = jnp.full(indexer.cache_shape(table.size, block_size, DIM), jnp.nan)
    queries = rng.integers(-2, 3, (SPANS, LONGEST, HEADS, DIM)).astype(np.float32)
    keys = rng.integers(-2, 3, (SPANS, LONGEST, DIM)).astype(np.float32)
    done = np.zeros(SPANS, int)
    while (done < LONGEST).any():
        rows = []  # the slot and the position of each token
        for slot in rng.permutation(SPANS):
            length = min(rng.choice([0, 1, 1, 3, 11, 20]), LONGEST - done[slot], TOKENS - len(rows))
            rows += [(slot, position) for position in range(done[slot], done[slot] + length)]
        slots = [slot for slot, _ in rows]
        spans = [(slot, done[slot], slots.count(slot)) for slot in dict.fromkeys(slots)]
        spans = Spans(*np.array(spans + [(0, 0, 0)] * (SPANS - len(spans))).T)
        places = tuple(np.array(rows + [(0, 0)] * (TOKENS - len(rows))).T)
        selected, cache = step(queries[places], keys[places], cache, spans, table)
        for (slot, position), mask in zip(rows, np.asarray(selected), strict=False):
            found = set(np.flatnonzero(mask[: position // GROUP + 1]))
            assert found == wanted_groups(queries[slot, position], keys[slot, : position + 1])
            done[slot] = position + 1
