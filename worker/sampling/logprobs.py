"""Log-probabilities, from the device to a step's result. They are the model's own, from before any sampling setting."""

import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from podserve.config.limits import MAX_LOGPROBS
from podserve.config.limits import VOCABULARY_GROUP as GROUP
from podserve.protos.worker_pb2 import DPRankStep, Logprobs
from podserve.worker.distributed import collectives
from podserve.worker.sampling.sampler import grouped


@jax.vmap
def log_probabilities(logits: Float[Array, " vocab"], token: Array) -> tuple[Array, Array, Array]:
    """For each row: the token's log-probability, the likeliest tokens, and theirs."""
    groups = grouped(logits, -jnp.inf)
    log_total = jax.nn.logsumexp(collectives.all_gather(jax.nn.logsumexp(logits)[None]))
    chosen = collectives.take_rows(logits, token)

    # This TP rank's k best tokens lie in the k groups that have the best maxima.
    _, best_groups = lax.top_k(groups.max(axis=1), min(MAX_LOGPROBS, len(groups)))
    own_best, index = lax.top_k(groups[best_groups].reshape(-1), min(MAX_LOGPROBS, len(logits)))
    own_tokens = collectives.tp_rank() * len(logits) + best_groups[index // GROUP] * GROUP + index % GROUP

    best, index = lax.top_k(collectives.all_gather(own_best), len(own_best))
    return chosen - log_total, collectives.all_gather(own_tokens)[index], best - log_total


class PendingLogprobs:
    """Logprobs on their way to the host. `alternatives` has the top tokens wanted, or None, by DP rank and row."""

    def __init__(self, arrays: tuple[Array, Array, Array], alternatives: list[list[int | None]]) -> None:
        self._arrays, self._alternatives = jax.copy_to_host_async(arrays), alternatives

    def read(self, dp_rank: int) -> dict[int, Logprobs]:
        """The logprobs of each row that wants them."""
        wanted = self._alternatives[dp_rank]
        chosen, tokens, top = (np.asarray(array)[dp_rank, : len(wanted)].tolist() for array in self._arrays)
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


def scored_rows(step: DPRankStep) -> list[ScoredRow]:
    offsets = [0, *itertools.accumulate(step.counts)] if step.scored else []
    return [
        ScoredRow(offsets[scored.span] + row, target, step.slots[scored.span])
        for scored in step.scored
        for row, target in enumerate(scored.targets, scored.first)
    ]
