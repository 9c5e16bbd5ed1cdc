"""The progress of every sequence that holds a slot, in columns.

Nearly every sequence advances by one token in every step, and to visit each would take longer than all else
that the scheduler does. So what changes with each token is kept here and nowhere else, where one array operation
advances the sequences of all DP ranks. `SlotProgress` is one sequence's entry, for code that deals with one at a time.

A sequence outlives its slot, so it owns its tokens and its request. The other columns only let array operations see
those: `length` is always `len(sequence.tokens)`, since `append_tokens` is the only writer of either, and the rest are
constants of the request.

Drafts in flight count as if they will be accepted, and those that were not are taken back when their result comes.
"""

import itertools
import operator
from collections import Counter, abc
from typing import TYPE_CHECKING

import numpy as np

from podserve.protos.worker_pb2 import Capacity

if TYPE_CHECKING:
    from podserve.scheduler.sequence import Sequence


class SlotTable:
    """The entry for a slot has the index `dp_rank * slots_per_dp_rank + slot`."""

    def __init__(self, capacity: Capacity) -> None:
        self.slots_per_dp_rank = capacity.max_num_seqs
        size = capacity.dp_size * capacity.max_num_seqs
        self._first_indices = np.arange(0, size, capacity.max_num_seqs)

        self.clients: Counter[object] = Counter()  # with how many entries each has

        # Written as steps are scheduled, and as their results come:
        self.length = np.zeros(size, np.int64)  # how many tokens it has
        self.in_flight = np.zeros(size, np.int64)  # how many more are being sampled
        self.scheduled = np.zeros(size, np.int64)  # how many are in the KV cache, once the steps in flight have run
        self.last_step = np.zeros(size, np.int64)  # the latest that it is in
        self.is_discarding = np.zeros(size, bool)  # Its tokens in flight are dropped: it has finished, or starts over.
        self.drafts_in_flight = np.zeros(size, np.int64)
        self.reserved = np.zeros(size, np.int64)  # the boundary up to which it has been given blocks ahead of time

        # Fixed while it holds the slot:
        self.sequences = np.full(size, None)
        self.tokens = np.full(size, None)  # the sequence's own array, and no copy
        self.stop_tokens = np.full(size, None)
        self.client_ids = np.zeros(size, np.uint64)
        self.ids = np.zeros(size, np.int64)
        self.attempts = np.zeros(size, np.int64)
        self.prompt_length = np.zeros(size, np.int64)
        self.submitted_length = np.zeros(size, np.int64)
        self.max_length = np.zeros(size, np.int64)
        self.is_guided = np.zeros(size, bool)

    def occupy(self, sequence: "Sequence", dp_rank: int, slot: int, cached_tokens: int) -> "SlotProgress":
        index, params = self.index(dp_rank, slot), sequence.params
        self.length[index] = len(sequence.tokens)
        self.in_flight[index] = 0
        self.scheduled[index] = cached_tokens
        self.last_step[index] = -1
        self.is_discarding[index] = False
        self.drafts_in_flight[index] = self.reserved[index] = 0
        self.sequences[index] = sequence
        self.tokens[index] = sequence.tokens
        self.stop_tokens[index] = params.stop_tokens
        self.client_ids[index] = id(sequence.client)
        self.clients[sequence.client] += 1
        self.ids[index] = params.id
        self.attempts[index] = params.attempt
        self.prompt_length[index] = params.prompt_length
        self.submitted_length[index] = params.submitted_length
        self.max_length[index] = params.max_length
        self.is_guided[index] = sequence.guide is not None
        return SlotProgress(self, index)

    def vacate(self, dp_rank: int, slot: int) -> None:
        """So that the request's memory is freed."""
        index = self.index(dp_rank, slot)
        client = self.sequences[index].client
        self.clients[client] -= 1
        if not self.clients[client]:
            del self.clients[client]
        self.sequences[index] = self.tokens[index] = None
        self.is_guided[index] = False

    def index(self, dp_rank: int, slot: int) -> int:
        return dp_rank * self.slots_per_dp_rank + slot

    def indices(self, slots_by_dp_rank: abc.Sequence[abc.Sequence[int]]) -> np.ndarray:
        """The indices of some slots of each DP rank, end to end."""
        counts = [len(slots) for slots in slots_by_dp_rank]
        slots = np.fromiter(itertools.chain.from_iterable(slots_by_dp_rank), np.int64, sum(counts))
        return self._first_indices.repeat(counts) + slots

    def sequences_where(self, indices: np.ndarray, condition: np.ndarray) -> abc.Iterable[tuple[int, "Sequence"]]:
        """Those of `indices` for which `condition` holds, each with its position among them."""
        (positions,) = condition.nonzero()
        if not len(positions):
            return ()
        return zip(positions.tolist(), self.sequences[indices[positions]].tolist(), strict=True)

    def schedulable_tokens(self, indices: np.ndarray) -> np.ndarray:
        """How many tokens of each a step could take now."""
        length = self.length[indices] + self.in_flight[indices]
        counts = length - self.scheduled[indices]
        counts[length >= self.max_length[indices]] = 0
        for position, sequence in self.sequences_where(indices, self.is_guided[indices]):
            if sequence.awaits_mask:
                counts[position] = 0
        return counts

    def append_tokens(self, indices: np.ndarray, tokens: np.ndarray) -> None:
        """An index may come several times."""
        np.add.at(self.length, indices, 1)
        for own_tokens, token in zip(self.tokens[indices].tolist(), tokens.tolist(), strict=True):
            own_tokens.append(token)

    def are_stop_tokens(self, indices: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        found = map(operator.contains, self.stop_tokens[indices].tolist(), tokens.tolist())
        return np.fromiter(found, bool, len(tokens))


class SlotProgress:
    """One entry of the table. It is valid only while its sequence holds the slot."""

    __slots__ = "_index", "_table"

    def __init__(self, table: SlotTable, index: int) -> None:
        self._table = table
        self._index = index

    @property
    def in_flight(self) -> int:
        return self._table.in_flight.item(self._index)

    @property
    def scheduled(self) -> int:
        return self._table.scheduled.item(self._index)

    @property
    def earliest(self) -> int:
        """Where its next span starts if all its drafts in flight are rejected."""
        return self.scheduled - self._table.drafts_in_flight.item(self._index)

    @property
    def last_step(self) -> int:
        return self._table.last_step.item(self._index)

    @property
    def is_discarding(self) -> bool:
        return self._table.is_discarding.item(self._index)

    def advance(self, step_id: int, tokens: int, sampled: int) -> None:
        """A step takes so many more of its tokens, and samples so many."""
        self._table.last_step[self._index] = step_id
        self._table.scheduled[self._index] += tokens
        self._table.in_flight[self._index] += sampled

    def discard_in_flight(self) -> None:
        self._table.is_discarding[self._index] = True
