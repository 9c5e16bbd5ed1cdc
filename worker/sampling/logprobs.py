"""Log-probabilities, from the device to a step's result. They are the model's own, from before any sampling setting."""

import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from podserve.config.cuts import VOCABULARY_GROUP as GROUP
from podserve.config.limits import MAX_LOGPROBS
from podserve.protos.worker_pb2 import Logprobs, RankStep
from podserve.worker.distributed import collectives
from podserve.worker.sampling.sampler import grouped


@jax.vmap
def log_probabilities(logits: Float[Array, " vocab"], token: Array) -> tuple[Array, Array, Array]:
    """For each row: the token's log-probability, the likeliest tokens, and theirs."""
    groups, total = grouped(logits, -jnp.inf), jax.nn.logsumexp(collectives.all_gather(jax.nn.logsumexp(logits)[None]))
    # The k best tokens lie in the k groups with the best leaders.
    _, best_groups = lax.top_k(groups.max(axis=1), min(MAX_LOGPROBS, len(groups)))
    best, index = lax.top_k(groups[best_groups].reshape(-1), min(MAX_LOGPROBS, len(logits)))
    tokens = collectives.tp_rank() * len(logits) + best_groups[index // GROUP] * GROUP + index % GROUP
    best, index = lax.top_k(collectives.all_gather(best), len(best))
    return collectives.take_rows(logits, token) - total, collectives.all_gather(tokens)[index], best - total


class PendingLogprobs:
    def __init__(self, arrays: tuple[Array, Array, Array], alternatives: list[list[int | None]]) -> None:
        self._arrays, self._alternatives = jax.copy_to_host_async(arrays), alternatives

    def read(self, rank: int) -> dict[int, Logprobs]:
        """By row, for the rows that want them."""
        wanted = self._alternatives[rank]
        chosen, tokens, top = (np.asarray(array)[rank, : len(wanted)].tolist() for array in self._arrays)
        return {
            row: Logprobs(logprob=chosen[row], top_tokens=tokens[row][:count], top_logprobs=top[row][:count])
            for row, count in enumerate(wanted)
            if count is not None
        }


class ScoredRow(NamedTuple):
    """A token of a prompt whose successor is to be scored."""

    token: int  # its index in the batch
    target: int
    slot: int


def scored_rows(rank: RankStep) -> list[ScoredRow]:
    offsets = [0, *itertools.accumulate(rank.counts)] if rank.scored else []
    return [
        ScoredRow(offsets[scored.span] + row, target, rank.slots[scored.span])
        for scored in rank.scored
        for row, target in enumerate(scored.targets, scored.first)
    ]
