"""Prompt lookup: the drafts are what followed a sequence's last tokens when they came before."""

import itertools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int

from podserve.protos.tokens import NO_DRAFT
from podserve.protos.worker_pb2 import SlotReset
from podserve.worker.compilation.program_set import Key, Program
from podserve.worker.distributed.collectives import DP_AXIS
from podserve.worker.runner.programs import Programs
from podserve.worker.spec_decode.history import History
from podserve.worker.spec_decode.proposer import Proposer, TargetStep


def look_up(ring: Int[Array, " ring"], length: Array, lengths: range, count: int) -> Int[Array, " count"]:
    """What followed the latest of the longest earlier matches. The ring's last `count` entries may be old drafts."""
    size = len(ring)
    known = jnp.minimum(length, size - count)
    distance = (length - 1 - jnp.arange(size)) % size  # of each entry from the last token
    is_match, matched = distance > 0, jnp.zeros(size, jnp.int32)
    for back in range(max(lengths)):
        is_match &= (jnp.roll(ring, back) == ring[(length - 1 - back) % size]) & (distance + back < known)
        matched += is_match
    best = jnp.where(matched >= min(lengths), matched * size - distance, 0).max()
    period = -best % size
    drafts = ring[(length - period + jnp.arange(count) % jnp.maximum(period, 1)) % size]  # A short one repeats.
    return jnp.where(best > 0, drafts, NO_DRAFT)


class NgramProposer(Proposer):
    def __init__(self, target: Programs, lengths: range) -> None:
        self._lengths = lengths
        self._ring_size = target.sizes.lookup_tokens + target.sizes.num_speculative_tokens
        super().__init__(target, [], self._ring_size, identity=lengths)
        self._prompt_type = self.mesh.type((1, 1 + self._ring_size), jnp.int32, ("slots",))  # a slot, and its ring

    def reset(self, resets: list[list[SlotReset]]) -> None:
        for one_of_each in itertools.zip_longest(*resets):
            self._write_prompts(one_of_each)

    def propose(self, step: TargetStep) -> Array | None:
        return self._find_drafts(step.rows, step.decodes) if step.num_drafts else None

    def warm_up(self, step: TargetStep) -> None:
        for size in self._decode_buckets():
            self._find_drafts(size, step.decodes)

    def _find_drafts(self, rows: int, decodes: Array) -> Array:
        drafts, self.history = self["lookup", rows](self.history, decodes)
        return drafts

    def _write_prompts(self, resets: tuple[SlotReset | None, ...]) -> None:
        """At most one slot of each DP rank."""

        def pack(reset: SlotReset) -> np.ndarray:
            words, latest = np.zeros((1, 1 + self._ring_size), np.int32), reset.history[-self._ring_size :]
            positions = np.arange(len(reset.history) - len(latest), len(reset.history))
            words[0, 0], words[0, 1 + positions % self._ring_size] = reset.slot, latest
            return words

        nowhere = SlotReset(slot=self.sizes.max_num_seqs)
        words = self.mesh.put(self._prompt_type, lambda place: pack(resets[place.dp_rank] or nowhere))
        self.history = self["prompt", 0](self.history, words)

    def _own_programs(self) -> Iterator[tuple[Key, Program]]:
        history = self.history_types
        yield self._program("prompt", 0, self._set_prompt, (history, self._prompt_type), history, donate=(0,))
        for size in self._decode_buckets():
            results = self._drafts_type(size), history
            yield self._program("lookup", size, self._look_up, (history, self._decodes_type), results, donate=(0,))

    @staticmethod
    def _set_prompt(size: int, history: History, words: Array) -> History:
        return history._replace(tokens=history.tokens.at[words[0, 0]].set(words[0, 1:], mode="drop"))

    def _look_up(self, size: int, history: History, decodes: Array) -> tuple[Array, History]:
        slots, count = self._slots_of(decodes, size), self.sizes.num_speculative_tokens
        lengths = history.length[slots]
        drafts = jax.vmap(look_up, (0, 0, None, None))(history.tokens[slots], lengths, self._lengths, count)
        history = history.write(slots[:, None], lengths[:, None] + jnp.arange(count), drafts)
        return lax.all_gather(drafts, DP_AXIS), history
