"""Sees each request through to its end, in as many engines as that takes.

A dead worker, a dead engine, a drained one and a finished prefill have one remedy: submit the request again, with its
tokens so far.
"""

import asyncio
import functools
import secrets
import time
from collections.abc import Callable, Collection, Iterable

from podserve.api.engine_client.fleet import Fleet
from podserve.api.engine_client.link import EngineLink
from podserve.api.engine_client.request_state import Origin, RequestState
from podserve.api.engine_client.router import Router
from podserve.api.engine_client.weights import can_share_cache
from podserve.api.errors import RequestError
from podserve.api.metrics import Metrics
from podserve.common.capacity import fits_queue
from podserve.config.settings import Settings
from podserve.protos.engine_pb2 import Masks, Output, Receipt

MOST_MOVES = 20  # with no token between them


def queue_full() -> RequestError:
    return RequestError("Too many requests are waiting. Try again shortly.", status=429, code="queue_full")


def _cannot_go_on(reason: str) -> RequestError:
    return RequestError(f"The answer cannot go on. {reason}", status=503)


def _fulfil(future: asyncio.Future[Receipt], receipt: Receipt) -> None:
    if not future.cancelled():
        future.set_result(receipt)


class Dispatcher:
    def __init__(self, settings: Settings) -> None:
        self.fleet = Fleet(settings.model, self._take_outputs, self._take_status)
        self.request_states: dict[int, RequestState] = {}
        self.submitted, self.resumed, self.metrics = 0, 0, Metrics(settings)
        self.is_draining = False
        self._settings, self._router = settings, Router(settings.enable_prefix_caching)
        self._stranded: dict[
            RequestState, asyncio.TimerHandle
        ] = {}  # those that wait for an engine, with their deadlines
        self._draining: set[EngineLink] = set()

    def check_open(self) -> None:
        """While engines recover, new requests wait with the others."""
        if self.is_draining:
            raise RequestError("The server is stopping.", status=503)
        if not (self.fleet.ready() or self.fleet.may_recover):
            raise self.fleet.unavailable()

    async def submit(self, request_states: list[RequestState]) -> None:
        """Give each choice of one request its id, and return once they are all accepted."""
        self.check_open()
        if self._stranded or self._settings.prefill_engines:
            self._check_room(len(request_states))
        group, origin = self.submitted, Origin()
        for state in request_states:
            state.request.group, state.origin = group, origin
            state.request.id, self.submitted = self.submitted, self.submitted + 1
            self.request_states[state.request.id] = state
            if self._settings.prefill_engines and not self._settings.enable_prefix_caching:
                state.request.cache_salt = secrets.token_hex(16)
        try:
            await self._offer(request_states)
        except BaseException:
            self.cancel([state.request.id for state in request_states])
            raise

    def cancel(self, ids: list[int]) -> None:
        by_link: dict[EngineLink, list[int]] = {}
        for state in filter(None, map(self.request_states.get, ids)):
            if state.link:
                by_link.setdefault(state.link, []).append(state.request.id)
            self._close(state)
        for link, theirs in by_link.items():
            link.cancel(theirs)

    async def drain(self) -> None:
        """Refuse new requests, and end with an error those that are not done in time."""
        self.is_draining, deadline = True, time.monotonic() + self._settings.drain_seconds
        while self.request_states and time.monotonic() < deadline:
            await asyncio.sleep(0.1)
        for state in list(self.request_states.values()):
            self._fail(state, RequestError("The server stopped before the answer was complete.", status=503))

    def _check_room(self, size: int) -> None:
        """No engine's queue bounds those that are stranded, or that have been handed over."""
        groups = [state.request.group for state in self.request_states.values() if state.is_moving]
        limit = self._settings.max_queued_requests * (len(self.fleet.ready()) or 1)
        if not fits_queue(size, len(groups), len(set(groups)), limit):
            raise queue_full()

    async def _offer(self, request_states: list[RequestState]) -> None:
        """To one engine after another, while their queues are full."""
        refusals: dict[EngineLink, Receipt] = {}
        longest = max(request_states, key=lambda state: len(state.request.prompt))
        while link := self._choose(longest, self.fleet.ready(), refusals):
            receipt: asyncio.Future[Receipt] = asyncio.get_running_loop().create_future()
            self._send(link, request_states, functools.partial(_fulfil, receipt))
            if (await receipt).verdict in (Receipt.QUEUED, Receipt.NOT_READY):
                return
            refusals[link] = receipt.result()
        if answers := [receipt for link, receipt in refusals.items() if link.status.role != "prefill"]:
            raise RequestError(answers[-1].reason) if answers[-1].verdict == Receipt.INVALID else queue_full()
        for state in request_states:
            self._place(state)

    def _choose(
        self, state: RequestState, links: list[EngineLink], excluded: Collection[EngineLink]
    ) -> EngineLink | None:
        """One of `links`, or a prefill engine on the way to it."""
        link = self._best(state, links, excluded)
        if link and link.status.role == "decode" and not state.tokens and self._router.is_worth_a_detour(link, state):
            prefills, adapter = self.fleet.ready(prefill=True), state.request.adapter
            prefills = [prefill for prefill in prefills if can_share_cache(prefill.status, link.status, adapter)]
            return self._best(state, prefills, excluded) or link
        return link

    def _best(
        self, state: RequestState, links: list[EngineLink], excluded: Collection[EngineLink]
    ) -> EngineLink | None:
        links = [link for link in links if link not in excluded]
        return self._router.choose(links, state, self.request_states.values()) if links else None

    def _suitable(self, state: RequestState, links: list[EngineLink]) -> list[EngineLink]:
        return [link for link in links if not self.fleet.validation_error(link.status, state)]

    def _send(
        self, link: EngineLink, request_states: list[RequestState], tell: Callable[[Receipt], object] | None = None
    ) -> None:
        """`tell` hears the receipt for requests that are new, and may still be refused."""
        requests = [state.next_attempt(link) for state in request_states]
        attempts = [request.attempt for request in requests]
        for state in request_states:
            self._remember(link, state)
            self._router.count(state)

        def take(receipt: Receipt) -> None:
            refused = zip(request_states, attempts, strict=True) if receipt.verdict != Receipt.QUEUED else ()
            for state, attempt in refused:
                if state.link is not link or state.request.attempt != attempt:
                    continue
                state.link = None
                if receipt.verdict == Receipt.NOT_READY:
                    self._place(state, [link])
                elif not tell and link.status.role == "prefill":
                    self._place(state, self.fleet.ready(prefill=True))
                elif not tell:
                    self._fail(state, _cannot_go_on(receipt.reason))
            if tell:
                tell(receipt)

        link.submit(requests, accepted=not tell, on_receipt=take)

    def _place(self, state: RequestState, excluded: Collection[EngineLink] = ()) -> None:
        if state.request.id not in self.request_states:
            return
        state.link, state.is_moving = None, True
        if state.moves >= MOST_MOVES:
            self._fail(state, RequestError(f"{MOST_MOVES} engines in a row failed with this request.", status=503))
        elif link := self._next_engine(state, excluded):
            self._stop_waiting(state)
            self._send(link, [state])
        elif not self.fleet.may_recover:
            self._fail(state, self.fleet.unavailable())
        elif reason := self.fleet.final_validation_error(state):
            self._fail(state, _cannot_go_on(reason))
        elif state not in self._stranded:
            self._start_waiting(state)

    def _next_engine(self, state: RequestState, excluded: Collection[EngineLink]) -> EngineLink | None:
        """A draining engine is the last resort. New requests never go there, or it might never end."""
        link = self._choose(state, self._suitable(state, self.fleet.ready()), excluded)
        if link or not state.request.attempt:
            return link
        return self._best(state, self._suitable(state, self.fleet.draining()), excluded)

    def _start_waiting(self, state: RequestState) -> None:
        self._stop_waiting(state)
        loop = asyncio.get_running_loop()
        self._stranded[state] = loop.call_later(self._settings.recovery_seconds, self._give_up, state)

    def _stop_waiting(self, state: RequestState) -> None:
        if timer := self._stranded.pop(state, None):
            timer.cancel()

    def _give_up(self, state: RequestState) -> None:
        if self.fleet.draining():  # Its successor may be waiting for its hosts. The clock starts again when it ends.
            return
        cause = "" if self.fleet.ready() else f" {self.fleet.unavailable()}"
        said = f"No engine went on with this request within {self._settings.recovery_seconds:g} s.{cause}"
        self._fail(state, RequestError(said, status=503))

    def _take_status(self, link: EngineLink) -> None:
        engine_state = link.status.state
        if engine_state == "draining" and link not in self._draining:
            self._draining.add(link)
            if link.status.role == "decode":
                self._recall_from_prefill()
        elif engine_state != "draining" and link in self._draining:
            self._draining.remove(link)
            for state in list(self._stranded):
                self._start_waiting(state)
        if engine_state not in ("ready", "draining"):
            self._evacuate(link)
        if not link.status.HasField("progress"):  # Those come often, and change nothing.
            for state in list(self._stranded):
                self._place(state)
        for draining in list(self._draining):
            if draining.status.overdue:
                self._move_overdue(draining)

    def _evacuate(self, link: EngineLink) -> None:
        """The engine has forgotten its requests."""
        self._router.forget(link)
        is_silent = link.status.state == "unreachable"  # Then nobody knows which of them were running.
        for state in self.request_states.values():
            if state.lender is link:
                state.end_lease()
            if state.link is link and (is_silent or state.request.id in link.interrupted):
                state.strikes += link.status.crashed
                state.moves += 1
        self._move(link, self._requests_on(link))

    def _move_overdue(self, link: EngineLink) -> None:
        ready = self.fleet.ready()
        self._move(link, [state for state in self._requests_on(link) if self._suitable(state, ready)])

    def _recall_from_prefill(self) -> None:
        """The last engine that could take a prompt over would be gone by the time that it is handed over."""
        ready = self.fleet.ready()
        for link in [link for link in self.fleet.links if link.status.role == "prefill"]:
            orphans = []
            for state in self._requests_on(link):
                if not any(can_share_cache(link.status, other.status, state.request.adapter) for other in ready):
                    orphans.append(state)
            self._move(link, orphans)

    def _requests_on(self, link: EngineLink) -> list[RequestState]:
        return [state for state in self.request_states.values() if state.link is link]

    def _move(self, link: EngineLink, request_states: list[RequestState]) -> None:
        if request_states:  # Even a failed engine may still get their submissions, after a restart.
            link.cancel([state.request.id for state in request_states])
        self.resumed += len(request_states)
        for state in request_states:
            self._place(state)

    def _take_outputs(self, link: EngineLink, outputs: Iterable[Output]) -> None:
        for output in outputs:
            state = self.request_states.get(output.id)
            if not (state and state.link is link and state.request.attempt == output.attempt):
                continue
            if output.finish == Output.ERROR:
                self._fail(state, RequestError(output.error, status=500))
                continue
            if not state.tokens and state.difference(link.status):  # Another choice has begun elsewhere meanwhile.
                self._move(link, [state])
                continue
            state.add(output.token, link)
            interject = None if output.finish else state.interject
            added = interject(state.tokens, state.request.max_tokens) if interject else []
            if state.guide and output.finish in (Output.RUNNING, Output.HANDED_OVER):
                state.request.mask = b""
                state.guide.advance([output.token, *added], functools.partial(self._take_mask, state))
            if output.finish == Output.HANDED_OVER:
                self._hand_over(link, state, output)
                continue
            if output.finish:
                self._remember(link, state)
                self._close(state)
            state.listener(output)
            if added:
                self._interject(link, state, added)

    def _interject(self, link: EngineLink, state: RequestState, tokens: list[int]) -> None:
        link.cancel([state.request.id])
        for token in tokens:
            if state.request.id in self.request_states:
                state.tokens.append(token)
                state.listener(Output(id=state.request.id, position=len(state.tokens) - 1, token=token))
        self._place(state)

    def _take_mask(self, state: RequestState, mask: bytes | RequestError) -> None:
        if isinstance(mask, RequestError):
            self._fail(state, mask)
        elif state.request.id in self.request_states:
            state.request.mask = mask
            if state.link:
                state.link.send_mask(Masks.Mask(id=state.request.id, position=len(state.tokens), mask=mask))

    def _hand_over(self, link: EngineLink, state: RequestState, output: Output) -> None:
        if output.HasField("lease"):
            state.lender = link
            state.request.lease.CopyFrom(output.lease)
        state.link, output.finish = None, Output.RUNNING
        state.listener(output)
        self._place(state)

    def _remember(self, link: EngineLink, state: RequestState) -> None:
        if len(self.fleet.links) > 1 or self._settings.max_engines:
            self._router.remember(link, state)

    def _fail(self, state: RequestState, error: RequestError) -> None:
        if state.request.id in self.request_states:
            self.cancel([state.request.id])
            state.listener(error)

    def _close(self, state: RequestState) -> None:
        del self.request_states[state.request.id]
        state.end_lease()
        self._stop_waiting(state)
