"""From logits to tokens, on the device, without sorting the vocabulary.

The order is vLLM's: a grammar's mask, bias and `min_tokens`, penalties, temperature, min-p, top-k, top-p.
Each TP rank works on its own part of the vocabulary, and only sums and winners travel between them.
"""

import enum
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from podserve.config.limits import MAX_LOGIT_BIASES, MAX_STOP_TOKENS
from podserve.config.limits import VOCABULARY_GROUP as GROUP
from podserve.protos.tokens import FAILED
from podserve.protos.worker_pb2 import Sampling, SlotReset
from podserve.worker.distributed import collectives

BARRED = -1e30  # Infinity would look like a fault of the model.
IN_PROMPT, PER_OUTPUT = 1, 2
GPU_BITS = 2  # of a threshold, decided in one pass over the vocabulary


class Truncation(enum.IntEnum):
    """A top-k or top-p threshold takes many passes over the vocabulary, so each of these has a program of its own.

    A step runs the first that serves all of its rows.
    """

    NONE = 0
    TOP_P = 1
    TOP_K_TOP_P = 2

    @classmethod
    def of(cls, sampling: Sampling) -> "Truncation":
        if sampling.temperature == 0:
            return cls.NONE
        if sampling.top_k > 0:
            return cls.TOP_K_TOP_P
        return cls.TOP_P if sampling.top_p < 1 else cls.NONE

    @property
    def program(self) -> str:
        return ("sample", "sample_top_p", "sample_truncated")[self]


def has_penalties(sampling: Sampling) -> bool:
    return bool(sampling.presence_penalty or sampling.frequency_penalty or sampling.repetition_penalty != 1)


def is_plain_greedy(sampling: Sampling) -> bool:
    """Whether the largest of the model's own logits is always the token."""
    return not (sampling.temperature or sampling.logit_bias or sampling.min_tokens or has_penalties(sampling))


class Slots(NamedTuple):
    """The sampler's state. On the device, each field has one row for each slot."""

    last_token: Any  # With drafts, `History` stands in for it.
    key: Any
    temperature: Any
    top_k: Any
    top_p: Any
    min_p: Any
    presence_penalty: Any
    frequency_penalty: Any
    repetition_penalty: Any
    biased_tokens: Any
    biases: Any
    stop_tokens: Any
    first_stop_position: Any
    # For each token: IN_PROMPT if it is, plus PER_OUTPUT for each time that it was sampled. Only penalties depend on
    # it, so a slot without them holds anything here.
    seen: Any


def slot_row(reset: SlotReset, vocab_size: int) -> Slots:
    """One slot's state but for `seen`, on the host. The vocabulary is that of all TP ranks, with its padding."""

    def padded(values: Any, length: int, fill: int, dtype: type) -> np.ndarray:
        row: np.ndarray = np.full(length, fill, dtype)
        row[: len(values)] = list(values)
        return row

    sampling = reset.sampling
    biases = dict(sampling.logit_bias)
    return Slots(
        last_token=np.int32(0),
        key=np.random.SeedSequence(sampling.seed, spawn_key=[sampling.choice]).generate_state(2),
        temperature=np.float32(sampling.temperature),
        top_k=np.int32(sampling.top_k),
        top_p=np.float32(sampling.top_p),
        min_p=np.float32(sampling.min_p),
        presence_penalty=np.float32(sampling.presence_penalty),
        frequency_penalty=np.float32(sampling.frequency_penalty),
        repetition_penalty=np.float32(sampling.repetition_penalty),
        biased_tokens=padded(biases.keys(), MAX_LOGIT_BIASES, vocab_size, np.int32),
        biases=padded(biases.values(), MAX_LOGIT_BIASES, 0, np.float32),
        stop_tokens=padded(sampling.stop_tokens, MAX_STOP_TOKENS, vocab_size, np.int32),
        first_stop_position=np.int32(reset.prompt_length + sampling.min_tokens),
        seen=None,
    )


def seen_row(reset: SlotReset, vocab_size: int) -> np.ndarray:
    history, seen = np.array(reset.history, np.int32), np.zeros(vocab_size, np.int32)
    seen[history[: reset.prompt_length]] = IN_PROMPT
    np.add.at(seen, history[reset.prompt_length :], PER_OUTPUT)
    return seen


def grouped(x: Float[Array, " vocab"], fill: float) -> Float[Array, "groups group"]:
    return jnp.pad(x, (0, -len(x) % GROUP), constant_values=fill).reshape(-1, GROUP)


def _adjust(logits: Float[Array, " vocab"], row: Slots, position: Array) -> Float[Array, " vocab"]:
    """Apply `logit_bias`, `min_tokens` and the penalties."""
    stop_biases = jnp.full(MAX_STOP_TOKENS, jnp.where(position < row.first_stop_position, -jnp.inf, 0))
    tokens = jnp.concatenate([row.biased_tokens, row.stop_tokens])
    biases = jnp.concatenate([row.biases, stop_biases])
    logits = logits.at[collectives.local_indices(tokens, len(logits))].add(biases, mode="drop")

    penalized = jnp.where(logits > 0, logits / row.repetition_penalty, logits * row.repetition_penalty)
    logits = jnp.where(row.seen > 0, penalized, logits)
    times_sampled = row.seen // PER_OUTPUT
    return logits - row.frequency_penalty * times_sampled - row.presence_penalty * (times_sampled > 0)


def find_threshold(bits: Int[Array, " vocab"], worth: Array, target: Array, per_pass: int) -> Array:
    """The highest number below 2^30 such that the `bits` that reach it are worth `target`, or else 0."""

    def decide_next_bits(index: Array, threshold: Array) -> Array:
        shift = 30 - per_pass * (index + 1)
        candidates = [threshold | (digit << shift) for digit in range(1, 2**per_pass)]
        worths = [jnp.where(bits >= candidate, worth, 0) for candidate in candidates]
        # As one reduction, they read the vocabulary once.
        sums = lax.reduce(worths, [0.0] * len(worths), lambda a, b: list(map(jnp.add, a, b)), (0,))
        digit = (collectives.all_reduce(jnp.stack(sums)) >= target).sum()
        return threshold | (digit << shift)

    return lax.fori_loop(0, 30 // per_pass, decide_next_bits, jnp.int32(0), unroll=per_pass > 1)


def _keep_largest(weights: Float[Array, " vocab"], worth: Array | float, target: Array) -> Float[Array, " vocab"]:
    """Keep the fewest of the largest weights whose `worth` adds up to `target`; all, if that is out of reach.

    Floats from 0 to 1 order as their 30 low bits do, so the threshold is found from its highest bit down. A GPU pays
    for passes and not for comparisons, so it decides several bits in each.
    """
    bits = lax.bitcast_convert_type(weights, jnp.int32)
    threshold = lax.platform_dependent(
        bits,
        jnp.float32(worth),
        target,
        cuda=functools.partial(find_threshold, per_pass=GPU_BITS),
        default=functools.partial(find_threshold, per_pass=1),
    )
    return jnp.where((bits >= threshold) | (weights == 1), weights, 0)  # The best stays, even for a target of 0.


def token_weights(logits: Float[Array, " vocab"], row: Slots, position: Array, truncation: Truncation) -> Array:
    """Each token's chance, up to a factor. The likeliest has a weight of 1."""
    logits = _adjust(logits, row, position)
    gap = logits - collectives.all_reduce_max(logits.max())
    is_greedy = row.temperature == 0
    weights = jnp.where(is_greedy, gap == 0, jnp.exp(gap / jnp.where(is_greedy, 1, row.temperature)))
    weights = jnp.where(weights >= row.min_p, weights, 0)
    if truncation == Truncation.TOP_K_TOP_P:
        weights = _keep_largest(weights, 1.0, jnp.where(row.top_k > 0, row.top_k, jnp.inf))
    if truncation != Truncation.NONE:
        mass = row.top_p * collectives.all_reduce(weights.sum())
        weights = _keep_largest(weights, weights, jnp.where(row.top_p < 1, mass, jnp.inf))
    return weights


def _draw(logits: Float[Array, " vocab"], row: Slots, position: Array, truncation: Truncation) -> Array:
    """The Gumbel-max trick, twice: for a group of tokens, and then within it.

    Unlike a cumulative sum, it seldom changes its pick when logits round differently, as they do in another batch.
    """
    groups = grouped(token_weights(logits, row, position, truncation), 0)
    key = jax.random.fold_in(jax.random.wrap_key_data(row.key, impl="threefry2x32"), position)
    sums = collectives.all_gather(groups.sum(axis=1))
    noise = jax.random.gumbel(key, (GROUP + len(sums),))  # Its first values do not depend on its length.

    def pick(weights: Array, noise: Array) -> Array:
        return jnp.argmax(jnp.where(row.temperature == 0, weights > 0, jnp.log(weights) + noise))

    group = pick(sums, noise[GROUP:])
    return group * GROUP + pick(collectives.take_rows(groups, group), noise[:GROUP])


def greedy(logits: Float[Array, " vocab"]) -> Array:
    """What `sample` gives a plain greedy row, in one pass over the vocabulary."""
    groups = grouped(jnp.where(jnp.isfinite(logits), logits, jnp.inf), -jnp.inf)
    maxima = collectives.all_gather(groups.max(axis=1))
    group = jnp.argmax(maxima)
    token = group * GROUP + jnp.argmax(collectives.take_rows(groups, group))
    return jnp.where(maxima.max() == jnp.inf, FAILED, token)


class Drafts(NamedTuple):
    """For each row, the rows up to it whose tokens are drafts of its sequence."""

    rows: Int[Array, "rows most"]
    tokens: Int[Array, "rows most"]
    is_real: Array

    @classmethod
    def find(cls, slots: Int[Array, " rows"], tokens: Int[Array, " rows"], most: int) -> "Drafts":
        """A sequence's rows are consecutive, and each but the first follows a draft."""
        rows = jnp.maximum(jnp.arange(len(slots))[:, None] - jnp.arange(most), 0)
        return cls(rows, tokens[rows], (rows > 0) & (slots[rows - 1] == slots[:, None]))

    def are_accepted(self, sampled: Int[Array, " rows"]) -> Array:
        """For each row, whether every draft up to it is the token that was sampled in its place."""
        return (~self.is_real | (self.tokens == sampled[self.rows - 1])).all(axis=1)


def sample(
    logits: Float[Array, "rows vocab"],
    state: Slots,
    slots: Int[Array, " rows"],
    positions: Int[Array, " rows"],
    truncation: Truncation,
    drafts: Drafts | None = None,
) -> tuple[Int[Array, " rows"], Slots]:
    """Draw each row's token, and record it in its slot. A padding row has a slot past the end."""
    width, no_slot = logits.shape[1], len(state.last_token)
    rows = jax.tree.map(lambda field: field.at[slots].get(mode="clip"), state)
    if drafts:  # A row's penalties count the drafts before it.
        drafted = jnp.where(drafts.is_real, collectives.local_indices(drafts.tokens, width), width)
        row_numbers = jnp.arange(len(drafted))[:, None]
        rows = rows._replace(seen=rows.seen.at[row_numbers, drafted].add(PER_OUTPUT, mode="drop"))
    tokens = jax.vmap(_draw, (0, 0, 0, None))(logits, rows, positions, truncation)

    if drafts:
        slots = jnp.where(drafts.are_accepted(tokens), slots, no_slot)
    state = state._replace(
        last_token=state.last_token.at[slots].set(tokens, mode="drop"),
        seen=state.seen.at[slots, collectives.local_indices(tokens, width)].add(PER_OUTPUT, mode="drop"),
    )
    not_finite = collectives.all_reduce((~jnp.isfinite(logits).all(axis=1)).astype(jnp.int32))
    return jnp.where(not_finite, FAILED, tokens), state
