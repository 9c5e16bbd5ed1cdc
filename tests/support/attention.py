"""An attention kernel against a dense float64 computation, on a cache whose unused places hold NaN."""

import jax
import jax.numpy as jnp
import numpy as np

from podserve.kernels.attention.base import Scoring
from podserve.kernels.ragged import Spans, locate_tokens


def scoring_of(shape, soft_cap=None):
    shared = {name: getattr(shape, name) for name in ("window", "chunked", "latent", "key_group_size")}
    return Scoring(shape.head_dim**-0.5, soft_cap=soft_cap, **shared)


def dense_attention(q, k, v, scoring, sinks, selected, last_seen=None):
    """The last len(q) tokens of one sequence. A sink is one more score, whose weight is then thrown away."""
    (new, heads, _), kv_heads = q.shape, k.shape[1]
    queries, keys, values = (x.swapaxes(0, 1).astype(np.float64, order="C") for x in (q, k, v))
    scores = (queries.reshape(kv_heads, -1, q.shape[2]) @ keys.mT).reshape(heads, new, -1) * scoring.scale
    if scoring.soft_cap:
        scores = scoring.soft_cap * np.tanh(scores / scoring.soft_cap)
    distance = np.arange(len(k) - len(q), len(k))[:, None] - np.arange(len(k))
    seen = distance >= 0 if last_seen is None else np.arange(len(k)) <= last_seen[:, None]
    seen &= distance < (scoring.window or len(k))
    if scoring.chunked:
        chunk = np.arange(len(k)) // scoring.window
        seen &= chunk[-len(q) :, None] == chunk
    if selected is not None:
        seen &= selected.repeat(scoring.key_group_size, axis=1)[:, : len(k)]
    scores = np.where(seen, scores, -np.inf)
    sink = np.broadcast_to(-np.inf if sinks is None else sinks[:, None, None], (*scores.shape[:2], 1))
    scores = np.concatenate([scores, sink], axis=-1)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    weights = (weights / weights.sum(-1, keepdims=True))[..., :-1]
    return (weights.reshape(kv_heads, -1, len(k)) @ values).reshape(heads, new, -1).swapaxes(0, 1)


def random_selection(rng, positions, context, scoring):
    """Each token selects one group that it sees, and few or many of the rest, so some skip long stretches."""
    size = scoring.key_group_size
    selected = rng.random((len(positions), -(-context // size))) < rng.choice([0.02, 0.3, 0.8], (len(positions), 1))
    seen = rng.integers(np.asarray(scoring.oldest(positions)), positions + 1)
    selected[np.arange(len(positions)), seen // size] = True
    return selected


@jax.jit
def _count_finite(cache):
    return jnp.isfinite(cache.astype(jnp.float32)).sum()


def worst_error(
    kernel, attend, shape, scoring, batch, dtype, padding=3, seed=0, cache_dtype=None, whole_blocks=False, image=0
):
    """`batch` lists (tokens already cached, new tokens). Returns the worst relative error of any token.

    What has slid out of the window is NaN too, and blocks that a span cannot see are past the cache's end, where
    the TPU's interpreter refuses to read. With `whole_blocks`, the block in which the window begins keeps all its keys.
    With `image`, the new tokens see each other in runs of so many.
    """
    rng, cache_dtype = np.random.default_rng(seed), cache_dtype or dtype
    size, width = shape.block_size, max(-(-sum(pair) // shape.block_size) for pair in batch) + 1
    slots = rng.permutation(len(batch) + 1)
    blocks = len(slots) * width
    table = rng.permutation(blocks).reshape(len(slots), width).astype(np.int32)
    sinks = (3 + 2 * rng.standard_normal(shape.heads)).astype(np.float32) if shape.sinks else None

    def normal(tokens, heads, spread=1, dtype=cache_dtype):
        return (spread * rng.standard_normal((tokens, heads, shape.head_dim), np.float32)).astype(dtype)

    old, fresh, selections, last_seen, expected = [], [], [], [], []
    for slot, (cached, new) in zip(slots, batch, strict=False):
        q = normal(new, shape.heads, spread=2, dtype=dtype)
        k, v = (normal(cached + new, shape.kv_heads) for _ in range(2))
        oldest = max(0, cached - (scoring.window or cached + 1) + 1)
        if scoring.chunked:
            oldest = cached // scoring.window * scoring.window
        kept = np.arange(oldest // size * size if whole_blocks else oldest, cached)
        old.append((k[kept], v[kept], table[slot, kept // size], kept % size))
        table[slot, : oldest // size] = table[slot, (cached + new - 1) // size + 1 :] = blocks
        fresh.append((q, k[cached:], v[cached:]))
        if scoring.key_group_size:
            selections.append(random_selection(rng, np.arange(cached, cached + new), width * size, scoring))
        values = k[..., : scoring.latent] if scoring.latent else v
        last_seen.append(cached + np.minimum((np.arange(new) // (image or 1) + 1) * (image or 1), new) - 1)
        selected = selections[-1] if selections else None
        expected.append(dense_attention(q, k, values, scoring, sinks, selected, last_seen[-1] if image else None))

    k, v, block, offset = map(np.concatenate, zip(*old, strict=True))
    cache = jnp.full(kernel.cache_shape(blocks, shape), np.nan, cache_dtype)
    if len(block):
        cache = jax.jit(kernel.write_cache)(cache, k, None if scoring.latent else v, block, offset)
    q, k, v = (
        jnp.asarray(np.pad(np.concatenate(parts), ((0, padding), (0, 0), (0, 0)), constant_values=np.nan), dtype)
        for parts in zip(*fresh, strict=True)
    )
    starts, counts = np.array([*batch, (0, 0)], np.int32).T
    spans = Spans(jnp.asarray(slots), jnp.asarray(starts), jnp.asarray(counts))
    build_metadata = jax.jit(
        lambda spans, table: kernel.build_metadata(spans, locate_tokens(spans, len(q)), table, blocks, shape)
    )
    selected = np.pad(np.concatenate(selections), ((0, padding), (0, 0))) if selections else None
    with jax.default_matmul_precision("highest" if dtype == jnp.float32 else "default"):
        metadata = build_metadata(spans, table)
        if image:
            metadata = kernel.see_ahead(metadata, jnp.pad(np.concatenate(last_seen), (0, padding)))
        out, written = attend(q, k, None if scoring.latent else v, cache, metadata, scoring, sinks, selected)

    filled = int(_count_finite(written))
    entry = cache.size // (blocks * size)  # with any padding
    assert filled == (len(block) + counts.sum()) * entry
    expected = np.concatenate(expected)
    difference = np.asarray(out, np.float64)[: len(expected)] - expected
    return (np.linalg.norm(difference, axis=(1, 2)) / np.linalg.norm(expected, axis=(1, 2))).max()
