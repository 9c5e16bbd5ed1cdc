"""Moves the spans' states between a pool and a ring of slots in a TPU's vector memory.

While a span updates its slot, the states of the next few arrive, and those of the last few leave.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array

from podserve.kernels.tpu import Ref

SHARE_AHEAD = 1 / 16  # of vector memory, for states that are arriving. Small ones need several to hide their latency.
MAX_SPANS_AHEAD = 4


class SpanTable(NamedTuple):
    """Arrays by span, which the kernel reads from scalar memory. The last three are those of `StateBlocks`."""

    offset: Any
    length: Any
    source: Any
    target: Any
    committed: Any


def ring_slots(state_bytes: int, vmem_bytes: int) -> int:
    return 2 * min(max(int(SHARE_AHEAD * vmem_bytes / state_bytes), 1), MAX_SPANS_AHEAD) + 1


class StateRing:
    """`pools` and `slots` each hold the history and the matrices. `history` is the current span's, in float32."""

    def __init__(
        self,
        spans: SpanTable,
        span_count: Array,
        pools: tuple[Ref, Ref],
        slots: tuple[Ref, Ref],
        semaphores: Ref,
        history: Ref,
    ) -> None:
        self._spans, self._span_count, self._history = spans, span_count, history
        self._pools, self._slots, self._semaphores = pools, slots, semaphores
        self._blocks, self._size = pools[0].shape[0], slots[0].shape[0]

    def matrices(self, span: Array) -> Ref:
        return self._slots[1].at[self._slot(span)]

    def load(self, span: Array) -> None:
        """Wait for the span's state, and fetch ahead."""
        newest = span + self._size // 2

        @pl.loop(jnp.where(span == 0, 0, newest), jnp.minimum(newest + 1, self._span_count))
        def _(later: Array) -> None:
            pl.when(later >= self._size)(lambda: self._wait_until_saved(later - self._size))
            self._fetch(later)

        @pl.when(self._spans.source[span] < self._blocks)
        def _() -> None:
            for copy in self._copies(span, to_pool=False):
                copy.wait()

        self._history[...] = self._slots[0][self._slot(span)].astype(jnp.float32)

    def save(self, span: Array) -> None:
        """Start to write the state as it is now."""
        self._slots[0][self._slot(span)] = self._history[...].astype(self._slots[0].dtype)
        copies = self._copies(span, to_pool=True)
        for copy in copies:
            copy.start()

        @pl.when(self._spans.committed[span] < self._spans.length[span])  # The drafts that follow change the slot.
        def _() -> None:
            for copy in copies:
                copy.wait()

    def drain(self) -> None:
        pl.loop(jnp.maximum(self._span_count - self._size, 0), self._span_count)(self._wait_until_saved)

    def _slot(self, span: Array) -> Array:
        return lax.rem(span, self._size)

    def _copies(self, span: Array, to_pool: bool) -> list[Any]:
        slot, block = self._slot(span), (self._spans.target if to_pool else self._spans.source)[span]
        copies = []
        for part, (pool, slots) in enumerate(zip(self._pools, self._slots, strict=True)):
            source, target = (slots.at[slot], pool.at[block]) if to_pool else (pool.at[block], slots.at[slot])
            copies.append(pltpu.make_async_copy(source, target, self._semaphores.at[part, slot]))
        return copies

    def _fetch(self, span: Array) -> None:
        def start() -> None:
            for copy in self._copies(span, to_pool=False):
                copy.start()

        def clear() -> None:
            for slots in self._slots:
                _clear(slots.at[self._slot(span)])

        lax.cond(self._spans.source[span] < self._blocks, start, clear)

    def _wait_until_saved(self, span: Array) -> None:
        @pl.when(self._spans.committed[span] == self._spans.length[span])
        def _() -> None:
            for copy in self._copies(span, to_pool=True):
                copy.wait()


def _clear(slot: Ref) -> None:
    @pl.loop(0, slot.shape[0])
    def _(index: Array) -> None:
        slot[index] = jnp.zeros(slot.shape[1:], slot.dtype)
