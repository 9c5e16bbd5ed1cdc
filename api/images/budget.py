"""Bounds the pixels of all open requests. A tiny file can make tens of megabytes, which a request keeps to its end."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from ...config.limits import MAX_OPEN_TILE_BYTES
from ..dispatcher import Dispatcher, queue_full

POLL_SECONDS = 0.05


class Budget:
    def __init__(self, dispatcher: Dispatcher, most_waiting: int) -> None:
        self._dispatcher, self._most_waiting = dispatcher, most_waiting
        self._turn, self._waiting = asyncio.Lock(), 0
        self._making = 0  # tiles

    @contextlib.asynccontextmanager
    async def room(self, tiles: int, tile_bytes: int) -> AsyncIterator[None]:
        """Wait for it, in order of arrival. Once the tiles are made, their tickets account for them."""
        if self._waiting >= self._most_waiting:
            self._dispatcher.metrics.rejected.inc()
            raise queue_full()
        self._waiting += 1
        try:
            async with self._turn:
                while (held := self._held()) and (held + tiles) * tile_bytes > MAX_OPEN_TILE_BYTES:
                    await asyncio.sleep(POLL_SECONDS)
        finally:
            self._waiting -= 1
        self._making += tiles
        try:
            yield
        finally:
            self._making -= tiles

    def _held(self) -> int:
        return self._making + sum(len(ticket.request.tiles) for ticket in self._dispatcher.tickets.values())
