"""What a DP rank asks of each kind of cache.

Boundary n is the position after a sequence's first n blocks. A step is scheduled in this order: `advance` for each
running sequence at a boundary, `admit` for newcomers, `allocate_chunk` for each chunk of a prompt, and `seal`.
A decode inside a block asks nothing of any cache.

A sequence with drafts does not stop at boundaries, and only the workers know where it is. It gets its blocks ahead of
time from `reserve`, in place of `advance`, and `settle` follows once results show that it has passed a boundary.
"""

import sys
from abc import ABC, abstractmethod
from collections import abc
from typing import ClassVar, NamedTuple

from podserve.protos.worker_pb2 import Capacity, DPRankStep
from podserve.scheduler.kv_cache.block_pool import BlockPool
from podserve.scheduler.sequence import Sequence

UNLIMITED = sys.maxsize

Keys = abc.Container[bytes]


class Hit(NamedTuple):
    """What a DP rank has of a sequence."""

    keys: list[bytes]  # of all the blocks that it may skip
    boundary: int  # the last that every pool can serve
    shared: int  # the last that it is known to share with an earlier sequence


class Grant(NamedTuple):
    """A new entry in a slot's block table."""

    slot: int
    table_index: int
    block: int


class CacheManager(ABC):
    """One pool, and the rules by which sequences hold its blocks. A sequence's are in `allocation.blocks[name]`."""

    name: ClassVar[str]

    def __init__(self, capacity: Capacity) -> None:
        self.pool = BlockPool(capacity.blocks[self.name])
        self.block_size = capacity.block_size
        self._grants: list[Grant] = []  # in the step that is being scheduled

    @abstractmethod
    def servable(self, keys: list[bytes], boundaries: abc.Sequence[int], cached: Keys) -> abc.Sequence[int]:
        """Those of `boundaries`, which rise from 0, at which a sequence with these keys could start."""

    @abstractmethod
    def needed(self, boundary: int) -> range:
        """The indices of the keys whose blocks a hit at a boundary needs."""

    @abstractmethod
    def free_tokens(self, newcomers: int, running: int) -> int:
        """How many tokens that many more sequences could have between them."""

    @abstractmethod
    def can_admit(self, sequence: Sequence, hit: Hit, running: int) -> bool:
        """Whether the pool has room for it, beside so many running sequences."""

    @abstractmethod
    def admit(self, sequence: Sequence, hit: Hit) -> list[int]:
        """Hold the hit, and a block for the token after it. Returns the start of the sequence's block table."""

    @abstractmethod
    def can_advance(self, sequence: Sequence) -> bool:
        """Whether a sequence at a boundary could have a block for its next token."""

    @abstractmethod
    def advance(self, sequence: Sequence) -> None:
        """Give it that block. This is called in every step until the sequence moves on."""

    @abstractmethod
    def can_reserve(self, sequence: Sequence, index: int) -> bool:
        """Whether a sequence that has the blocks before this index of its table could have that one too."""

    @abstractmethod
    def reserve(self, sequence: Sequence, index: int) -> None:
        """Give it that block."""

    def settle(self, sequence: Sequence) -> None:  # noqa: B027
        """Let go of what it needed only in case its drafts were rejected."""

    def max_chunk_end(self, sequence: Sequence) -> int:
        """The position at which the sequence's span in this step must end, at the latest."""
        return UNLIMITED

    def allocate_chunk(self, sequence: Sequence, end: int) -> None:  # noqa: B027
        """Provide for a span that ends at `end`."""

    def publish(self, sequence: Sequence, first: int, keys: list[bytes]) -> None:  # noqa: B027
        """The blocks from index `first` on are full, and have these keys."""

    def unpublish(self, sequence: Sequence) -> None:
        """Forget all that a failed sequence wrote or read, whether or not it still holds it."""
        self.pool.forget_keys(sequence.block_keys(0, len(sequence.tokens) // self.block_size, self.block_size))

    def release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.allocation.blocks.pop(self.name))
        if self._grants:  # It was preempted while a step was being scheduled.
            self._grants = [grant for grant in self._grants if grant.slot != sequence.allocation.slot]

    def seal(self, message: DPRankStep) -> None:
        """End the scheduling of a step. A block that is freed here is written by the next step at the earliest."""
        if self._grants:
            grants = message.grants[self.name]
            slots, indices, blocks = zip(*self._grants, strict=True)
            grants.slots.extend(slots)
            grants.indices.extend(indices)
            grants.blocks.extend(blocks)
            self._grants.clear()

    def _grant(self, sequence: Sequence, table_index: int, block: int) -> None:
        self._grants.append(Grant(sequence.allocation.slot, table_index, block))

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)
