"""What the last PP stage remembers of each slot, so that it can verify and propose drafts without the host.

These are functions of one device's arrays. A padding row has a slot past the end, which reads anything and writes
nothing.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from podserve.kernels.ragged import expand_runs, run_starts
from podserve.protos.tokens import REJECTED
from podserve.worker.runner.inputs import Inputs
from podserve.worker.sampling.sampler import Drafts


class History(NamedTuple):
    """Each field has a row for each slot. `tokens` and `features` are rings, indexed by a token's position."""

    tokens: Any  # the latest, and then the drafts
    length: Any  # of the sequence, up to the token that it sampled last
    filled: Any  # the same, with the drafts proposed so far
    # Only for a draft model or a head:
    consumed: Any = None  # the first position whose token it has not seen
    hidden: Any = None  # what it made of the last token that it saw
    features: Any = None  # Only for a head: the hidden state from which each token came.

    def tokens_at(self, slots: Array, positions: Array) -> Array:
        return self.tokens[slots, positions % self.tokens.shape[1]]

    def read(self, slots: Array, positions: Array) -> tuple[Array, Array | None]:
        """The tokens, and any features."""
        places = slots, positions % self.tokens.shape[1]
        return self.tokens[places], None if self.features is None else self.features[places]

    def drafts(self, slots: Int[Array, " rows"], count: int) -> Int[Array, "rows count"]:
        return self.tokens_at(slots[:, None], self.length[slots][:, None] + jnp.arange(count))

    def write(self, slots: Array, positions: Array, tokens: Array, features: Array | None = None) -> "History":
        places = slots, positions % self.tokens.shape[1]
        written = self._replace(tokens=self.tokens.at[places].set(tokens, mode="drop"))
        if features is None:
            return written
        return written._replace(features=self.features.at[places].set(features, mode="drop"))


def resolve(inputs: Inputs, history: History) -> Inputs:
    """Fill in the tokens that the scheduler did not have, and move their spans back by the rejected drafts."""
    is_unknown = (inputs.tokens[run_starts(inputs.counts)] < 0) & (inputs.counts > 0)
    starts = jnp.where(is_unknown, history.length[inputs.slots] - 1, inputs.starts)
    span, depth, _ = expand_runs(inputs.counts, len(inputs.rows))  # Decodes come first, and have a row for each token.
    given = inputs.tokens[: len(span)]
    found = jnp.maximum(history.tokens_at(inputs.slots[span], starts[span] + depth), 0)
    return inputs._replace(
        tokens=jnp.concatenate([jnp.where(given < 0, found, given), inputs.tokens[len(span) :]]),
        starts=starts,
        row_positions=inputs.row_positions + (starts - inputs.starts)[inputs.row_spans],
    )


class Verified(NamedTuple):
    tokens: Int[Array, " rows"]  # REJECTED after a wrong draft
    counts: Int[Array, " spans"]  # of the rows that each span keeps
    history: History


def verify(
    sampled: Int[Array, " rows"],
    features: Float[Array, "rows features"] | None,
    inputs: Inputs,
    history: History,
    most_drafts: int,
) -> Verified:
    """Append each sequence's tokens, up to the first that differs from its draft."""
    size, no_slot = len(sampled), len(history.length)
    slots, positions, spans = inputs.row_slots[:size], inputs.row_positions[:size], inputs.row_spans[:size]
    drafts = Drafts.find(slots, inputs.tokens[inputs.rows[:size]], most_drafts)
    is_accepted = drafts.are_accepted(sampled) & (slots < no_slot)
    kept_slots = jnp.where(is_accepted, slots, no_slot)
    history = history.write(kept_slots, positions, sampled, features)

    last_slots = jnp.where(kept_slots == jnp.append(kept_slots[1:], no_slot), no_slot, kept_slots)
    history = history._replace(
        length=history.length.at[last_slots].set(positions + 1, mode="drop"),
        filled=history.filled.at[last_slots].set(positions + 1, mode="drop"),
    )
    if history.consumed is not None:  # What it made of the drafts is made again of the tokens.
        first_slots = jnp.where(drafts.is_real[:, 0], no_slot, slots)
        consumed = jnp.where(inputs.is_prompt[spans], positions, jnp.minimum(history.consumed[slots], positions))
        history = history._replace(consumed=history.consumed.at[first_slots].set(consumed, mode="drop"))
    counts = jnp.zeros(no_slot, jnp.int32).at[spans].add(is_accepted.astype(jnp.int32), mode="drop")
    return Verified(jnp.where(is_accepted, sampled, REJECTED), counts, history)
