"""The API server's memory budget, and the threads in which it does a request's heavy work.

Each request has a `MemoryAccount`. It reserves bytes before it allocates them, and closing it releases them all.

A request waits only while its own need does not fit, so it never queues behind a larger one. A share of the budget is
kept for small requests, and each size of request has its own threads. If the waiting requests hold so much that none of
them could ever go on, the newest gets 429.
"""

import asyncio
import bisect
import itertools
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Self

from podserve.api.errors import RequestError
from podserve.common.allocator import trim_host_memory
from podserve.config.chips import MIB

QUICK_BYTES = MIB // 4  # Checking a request that holds this much takes no longer than handing it to a thread.
SMALL_BYTES = 32 * MIB  # A request that holds no more is small.
SMALL_SHARE = 1 / 8  # of the budget, which only small requests may use
SIZE_CLASSES = SMALL_BYTES, 128 * MIB, 512 * MIB  # and all that is larger
SMALL_THREADS, LARGE_THREADS = 4, 2  # for each class; few, since they compete with the event loop for the GIL
GIL_TURN_BYTES = 2 * MIB  # Requests that hold more take turns at work that keeps the GIL.
CATCH_UP_SECONDS = 0.005  # between two such turns
MEMORY_FULL = "memory_full"


@dataclass
class _Wait:
    size: int
    granted: asyncio.Future[None]


class MemoryBudget:
    """Only the event loop's thread may use it, or its accounts."""

    def __init__(self, capacity: int, max_waiting: int, on_full: Callable[[], object] = lambda: None) -> None:
        self.capacity, self.used = capacity, 0
        self.waiting: dict[MemoryAccount, _Wait] = {}
        self._max_waiting, self._on_full = max_waiting, on_full
        self._large_capacity = int(capacity * (1 - SMALL_SHARE))
        self.gil_turn = asyncio.Lock()
        self._numbers = itertools.count()  # A lower one is an older account.
        self._pools = [ThreadPoolExecutor(SMALL_THREADS, "podserve-small")]
        self._pools += [ThreadPoolExecutor(LARGE_THREADS, "podserve-large") for _ in SIZE_CLASSES]

    def account(self) -> "MemoryAccount":
        return MemoryAccount(self, next(self._numbers))

    def threads(self, size: int) -> ThreadPoolExecutor:
        return self._pools[bisect.bisect_left(SIZE_CLASSES, size)]

    def try_grant(self, account: "MemoryAccount", size: int) -> bool:
        limit = self._limit(account, size)
        if account.held + size > limit:
            needed = math.ceil((account.held + size) / MIB)
            cause = f"This request needs {needed:,} MiB in the API server, where one may have {limit // MIB:,}."
            raise RequestError(f"{cause} Send less at once, or raise --api-memory-gb.", status=413)
        if size and self.used + size > limit:
            return False
        self.used += size
        account.held += size
        return True

    async def wait_for(self, account: "MemoryAccount", size: int) -> None:
        if len(self.waiting) >= self._max_waiting:
            raise self.full_error()
        wait = _Wait(size, asyncio.get_running_loop().create_future())
        self.waiting[account] = wait
        try:
            self._break_deadlock()
            await wait.granted
        finally:
            self.waiting.pop(account, None)
            del wait  # Its future may hold the exception that holds this frame.
            self._break_deadlock()

    def release(self, account: "MemoryAccount", size: int) -> None:
        self.used -= size
        account.held -= size
        if not (size and self.waiting):
            return
        for waiter in self._waiters():
            if self.try_grant(waiter, self.waiting[waiter].size):
                self.waiting.pop(waiter).granted.set_result(None)
        self._break_deadlock()

    def full_error(self) -> RequestError:
        self._on_full()
        message = "Other requests fill the API server's memory (--api-memory-gb). Try again shortly."
        return RequestError(message, status=429, code=MEMORY_FULL)

    def _limit(self, account: "MemoryAccount", size: int) -> int:
        return self.capacity if account.held + size <= SMALL_BYTES else self._large_capacity

    def _waiters(self) -> list["MemoryAccount"]:
        """The oldest first. One that was cancelled stays in `waiting` until its task runs again."""
        waiters = [account for account, wait in self.waiting.items() if not wait.granted.done()]
        return sorted(waiters, key=lambda account: account.number)

    def _break_deadlock(self) -> None:
        """Whatever the other requests hold comes back in the end, but not what the waiting ones do."""
        holders = [account for account in self._waiters() if account.held]
        while holders and not self._any_could_fit(holders):
            self.waiting.pop(holders.pop()).granted.set_exception(self.full_error())

    def _any_could_fit(self, holders: list["MemoryAccount"]) -> bool:
        stuck = sum(account.held for account in holders)
        for account in holders:
            size = self.waiting[account].size
            if stuck + size <= self._limit(account, size):
                return True
        return False


class MemoryAccount:
    """What one request holds. It does one thing at a time."""

    def __init__(self, budget: MemoryBudget, number: int) -> None:
        self.number, self.held = number, 0
        self.held_for_sending = 0  # the part that is needed only until an engine has the request
        self._budget, self._closed = budget, False
        self._job: asyncio.Future[Any] | None = None

    async def reserve(self, size: int) -> None:
        """Wait until it fits."""
        assert not self._closed
        if not self._budget.try_grant(self, size):
            await self._budget.wait_for(self, size)

    def reserve_now(self, size: int) -> None:
        """Reserve for bytes from the network or from an engine, which would pile up unseen during a wait."""
        if not self._closed and not self._budget.try_grant(self, size):
            raise self._budget.full_error()

    def release(self, size: int) -> None:
        if not (self._closed or self._job):  # Otherwise the request was cancelled, and `close` releases all.
            self._budget.release(self, size)

    def mark_sent(self) -> None:
        """An engine has the request."""
        self.release(self.held_for_sending)
        self.held_for_sending = 0

    async def run[T](self, size: int, work: Callable[..., T], *arguments: Any) -> T:
        """Run it in a thread, with `size` more bytes for as long as it takes."""

        def job() -> Any:
            try:
                return None if self._closed else work(*arguments)
            finally:
                if size > SMALL_BYTES:
                    trim_host_memory()  # Each thread's arena would keep its own peak.

        await self.reserve(size)
        self._job = asyncio.get_running_loop().run_in_executor(self._budget.threads(self.held), job)
        try:
            return await asyncio.shield(self._job)
        finally:
            if self._job and self._job.done():
                self._job = None
                self.release(size)

    async def run_holding_gil[T](self, work: Callable[..., T], *arguments: Any) -> T:
        """Run native code that keeps the GIL. Large requests take turns, and streams catch up between any two."""
        if self.held <= GIL_TURN_BYTES:
            return await self.run(0, work, *arguments)
        async with self._budget.gil_turn:
            try:
                return await self.run(0, work, *arguments)
            finally:
                await asyncio.sleep(CATCH_UP_SECONDS)

    async def run_unless_quick[T](self, work: Callable[..., T], *arguments: Any) -> T:
        """Run work whose time is in proportion to what the request holds."""
        return work(*arguments) if self.held <= QUICK_BYTES else await self.run(0, work, *arguments)

    def close(self) -> None:
        self._closed = True
        if wait := self._budget.waiting.get(self):
            wait.granted.cancel()
        job, self._job = self._job, None
        if job and not job.done():  # A thread cannot be stopped, and uses the memory until it ends.
            job.add_done_callback(lambda _: self.close())
            return
        if self.held > SMALL_BYTES:
            self._budget.threads(self.held).submit(trim_host_memory)
        self._budget.release(self, self.held)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
