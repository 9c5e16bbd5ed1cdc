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
from podserve.api.engine_client.request_state import Origin, Ticket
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
        self.tickets: dict[int, Ticket] = {}
        self.submitted, self.resumed, self.metrics = 0, 0, Metrics(settings)
        self.is_draining = False
        self._settings, self._router = settings, Router(settings.enable_prefix_caching)
        self._stranded: dict[Ticket, asyncio.TimerHandle] = {}  # those that wait for an engine, with their deadlines
        self._draining: set[EngineLink] = set()

    def check_open(self) -> None:
        """While engines recover, new requests wait with the others."""
        if self.is_draining:
            raise RequestError("The server is stopping.", status=503)
        if not (self.fleet.ready() or self.fleet.may_recover):
            raise self.fleet.unavailable()

    async def submit(self, tickets: list[Ticket]) -> None:
        """Give each choice of one request its id, and return once they are all accepted."""
        self.check_open()
        if self._stranded or self._settings.prefill_engines:
            self._check_room(len(tickets))
        group, origin = self.submitted, Origin()
        for ticket in tickets:
            ticket.request.group, ticket.origin = group, origin
            ticket.request.id, self.submitted = self.submitted, self.submitted + 1
            self.tickets[ticket.request.id] = ticket
            if self._settings.prefill_engines and not self._settings.enable_prefix_caching:
                ticket.request.cache_salt = secrets.token_hex(16)
        try:
            await self._offer(tickets)
        except BaseException:
            self.cancel([ticket.request.id for ticket in tickets])
            raise

    def cancel(self, ids: list[int]) -> None:
        by_link: dict[EngineLink, list[int]] = {}
        for ticket in filter(None, map(self.tickets.get, ids)):
            if ticket.link:
                by_link.setdefault(ticket.link, []).append(ticket.request.id)
            self._close(ticket)
        for link, theirs in by_link.items():
            link.cancel(theirs)

    async def drain(self) -> None:
        """Refuse new requests, and end with an error those that are not done in time."""
        self.is_draining, deadline = True, time.monotonic() + self._settings.drain_seconds
        while self.tickets and time.monotonic() < deadline:
            await asyncio.sleep(0.1)
        for ticket in list(self.tickets.values()):
            self._fail(ticket, RequestError("The server stopped before the answer was complete.", status=503))

    def _check_room(self, size: int) -> None:
        """No engine's queue bounds those that are stranded, or that have been handed over."""
        groups = [ticket.request.group for ticket in self.tickets.values() if ticket.is_moving]
        limit = self._settings.max_queued_requests * (len(self.fleet.ready()) or 1)
        if not fits_queue(size, len(groups), len(set(groups)), limit):
            raise queue_full()

    async def _offer(self, tickets: list[Ticket]) -> None:
        """To one engine after another, while their queues are full."""
        refusals: dict[EngineLink, Receipt] = {}
        longest = max(tickets, key=lambda ticket: len(ticket.request.prompt))
        while link := self._choose(longest, self.fleet.ready(), refusals):
            receipt: asyncio.Future[Receipt] = asyncio.get_running_loop().create_future()
            self._send(link, tickets, functools.partial(_fulfil, receipt))
            if (await receipt).verdict in (Receipt.QUEUED, Receipt.NOT_READY):
                return
            refusals[link] = receipt.result()
        if answers := [receipt for link, receipt in refusals.items() if link.status.role != "prefill"]:
            raise RequestError(answers[-1].reason) if answers[-1].verdict == Receipt.INVALID else queue_full()
        for ticket in tickets:
            self._place(ticket)

    def _choose(self, ticket: Ticket, links: list[EngineLink], excluded: Collection[EngineLink]) -> EngineLink | None:
        """One of `links`, or a prefill engine on the way to it."""
        link = self._best(ticket, links, excluded)
        if link and link.status.role == "decode" and not ticket.tokens and self._router.is_worth_a_detour(link, ticket):
            prefills, adapter = self.fleet.ready(prefill=True), ticket.request.adapter
            prefills = [prefill for prefill in prefills if can_share_cache(prefill.status, link.status, adapter)]
            return self._best(ticket, prefills, excluded) or link
        return link

    def _best(self, ticket: Ticket, links: list[EngineLink], excluded: Collection[EngineLink]) -> EngineLink | None:
        links = [link for link in links if link not in excluded]
        return self._router.choose(links, ticket, self.tickets.values()) if links else None

    def _suitable(self, ticket: Ticket, links: list[EngineLink]) -> list[EngineLink]:
        return [link for link in links if not self.fleet.objection(link.status, ticket)]

    def _send(self, link: EngineLink, tickets: list[Ticket], tell: Callable[[Receipt], object] | None = None) -> None:
        """`tell` hears the receipt for requests that are new, and may still be refused."""
        requests = [ticket.next_attempt(link) for ticket in tickets]
        attempts = [request.attempt for request in requests]
        for ticket in tickets:
            self._remember(link, ticket)
            self._router.count(ticket)

        def take(receipt: Receipt) -> None:
            refused = zip(tickets, attempts, strict=True) if receipt.verdict != Receipt.QUEUED else ()
            for ticket, attempt in refused:
                if ticket.link is not link or ticket.request.attempt != attempt:
                    continue
                ticket.link = None
                if receipt.verdict == Receipt.NOT_READY:
                    self._place(ticket, [link])
                elif not tell and link.status.role == "prefill":
                    self._place(ticket, self.fleet.ready(prefill=True))
                elif not tell:
                    self._fail(ticket, _cannot_go_on(receipt.reason))
            if tell:
                tell(receipt)

        link.submit(requests, accepted=not tell, on_receipt=take)

    def _place(self, ticket: Ticket, excluded: Collection[EngineLink] = ()) -> None:
        if ticket.request.id not in self.tickets:
            return
        ticket.link, ticket.is_moving = None, True
        if ticket.moves >= MOST_MOVES:
            self._fail(ticket, RequestError(f"{MOST_MOVES} engines in a row failed with this request.", status=503))
        elif link := self._next_engine(ticket, excluded):
            self._stop_waiting(ticket)
            self._send(link, [ticket])
        elif not self.fleet.may_recover:
            self._fail(ticket, self.fleet.unavailable())
        elif reason := self.fleet.final_objection(ticket):
            self._fail(ticket, _cannot_go_on(reason))
        elif ticket not in self._stranded:
            self._start_waiting(ticket)

    def _next_engine(self, ticket: Ticket, excluded: Collection[EngineLink]) -> EngineLink | None:
        """A draining engine is the last resort. New requests never go there, or it might never end."""
        link = self._choose(ticket, self._suitable(ticket, self.fleet.ready()), excluded)
        if link or not ticket.request.attempt:
            return link
        return self._best(ticket, self._suitable(ticket, self.fleet.draining()), excluded)

    def _start_waiting(self, ticket: Ticket) -> None:
        self._stop_waiting(ticket)
        loop = asyncio.get_running_loop()
        self._stranded[ticket] = loop.call_later(self._settings.recovery_seconds, self._give_up, ticket)

    def _stop_waiting(self, ticket: Ticket) -> None:
        if timer := self._stranded.pop(ticket, None):
            timer.cancel()

    def _give_up(self, ticket: Ticket) -> None:
        if self.fleet.draining():  # Its successor may be waiting for its hosts. The clock starts again when it ends.
            return
        cause = "" if self.fleet.ready() else f" {self.fleet.unavailable()}"
        said = f"No engine went on with this request within {self._settings.recovery_seconds:g} s.{cause}"
        self._fail(ticket, RequestError(said, status=503))

    def _take_status(self, link: EngineLink) -> None:
        state = link.status.state
        if state == "draining" and link not in self._draining:
            self._draining.add(link)
            if link.status.role == "decode":
                self._recall_from_prefill()
        elif state != "draining" and link in self._draining:
            self._draining.remove(link)
            for ticket in list(self._stranded):
                self._start_waiting(ticket)
        if state not in ("ready", "draining"):
            self._evacuate(link)
        if not link.status.HasField("progress"):  # Those come often, and change nothing.
            for ticket in list(self._stranded):
                self._place(ticket)
        for draining in list(self._draining):
            if draining.status.overdue:
                self._move_overdue(draining)

    def _evacuate(self, link: EngineLink) -> None:
        """The engine has forgotten its requests."""
        self._router.forget(link)
        is_silent = link.status.state == "unreachable"  # Then nobody knows which of them were running.
        for ticket in self.tickets.values():
            if ticket.lender is link:
                ticket.end_lease()
            if ticket.link is link and (is_silent or ticket.request.id in link.interrupted):
                ticket.strikes += link.status.crashed
                ticket.moves += 1
        self._move(link, self._tickets_on(link))

    def _move_overdue(self, link: EngineLink) -> None:
        ready = self.fleet.ready()
        self._move(link, [ticket for ticket in self._tickets_on(link) if self._suitable(ticket, ready)])

    def _recall_from_prefill(self) -> None:
        """The last engine that could take a prompt over would be gone by the time that it is handed over."""
        ready = self.fleet.ready()
        for link in [link for link in self.fleet.links if link.status.role == "prefill"]:
            orphans = []
            for ticket in self._tickets_on(link):
                if not any(can_share_cache(link.status, other.status, ticket.request.adapter) for other in ready):
                    orphans.append(ticket)
            self._move(link, orphans)

    def _tickets_on(self, link: EngineLink) -> list[Ticket]:
        return [ticket for ticket in self.tickets.values() if ticket.link is link]

    def _move(self, link: EngineLink, tickets: list[Ticket]) -> None:
        if tickets:  # Even a failed engine may still get their submissions, after a restart.
            link.cancel([ticket.request.id for ticket in tickets])
        self.resumed += len(tickets)
        for ticket in tickets:
            self._place(ticket)

    def _take_outputs(self, link: EngineLink, outputs: Iterable[Output]) -> None:
        for output in outputs:
            ticket = self.tickets.get(output.id)
            if not (ticket and ticket.link is link and ticket.request.attempt == output.attempt):
                continue
            if output.finish == Output.ERROR:
                self._fail(ticket, RequestError(output.error, status=500))
                continue
            if not ticket.tokens and ticket.difference(link.status):  # Another choice has begun elsewhere meanwhile.
                self._move(link, [ticket])
                continue
            ticket.add(output.token, link)
            interject = None if output.finish else ticket.interject
            added = interject(ticket.tokens, ticket.request.max_tokens) if interject else []
            if ticket.guide and output.finish in (Output.RUNNING, Output.HANDED_OVER):
                ticket.request.mask = b""
                ticket.guide.advance([output.token, *added], functools.partial(self._take_mask, ticket))
            if output.finish == Output.HANDED_OVER:
                self._hand_over(link, ticket, output)
                continue
            if output.finish:
                self._remember(link, ticket)
                self._close(ticket)
            ticket.listener(output)
            if added:
                self._interject(link, ticket, added)

    def _interject(self, link: EngineLink, ticket: Ticket, tokens: list[int]) -> None:
        link.cancel([ticket.request.id])
        for token in tokens:
            if ticket.request.id in self.tickets:
                ticket.tokens.append(token)
                ticket.listener(Output(id=ticket.request.id, position=len(ticket.tokens) - 1, token=token))
        self._place(ticket)

    def _take_mask(self, ticket: Ticket, mask: bytes | RequestError) -> None:
        if isinstance(mask, RequestError):
            self._fail(ticket, mask)
        elif ticket.request.id in self.tickets:
            ticket.request.mask = mask
            if ticket.link:
                ticket.link.send_mask(Masks.Mask(id=ticket.request.id, position=len(ticket.tokens), mask=mask))

    def _hand_over(self, link: EngineLink, ticket: Ticket, output: Output) -> None:
        if output.HasField("lease"):
            ticket.lender = link
            ticket.request.lease.CopyFrom(output.lease)
        ticket.link, output.finish = None, Output.RUNNING
        ticket.listener(output)
        self._place(ticket)

    def _remember(self, link: EngineLink, ticket: Ticket) -> None:
        if len(self.fleet.links) > 1 or self._settings.max_engines:
            self._router.remember(link, ticket)

    def _fail(self, ticket: Ticket, error: RequestError) -> None:
        if ticket.request.id in self.tickets:
            self.cancel([ticket.request.id])
            ticket.listener(error)

    def _close(self, ticket: Ticket) -> None:
        del self.tickets[ticket.request.id]
        ticket.end_lease()
        self._stop_waiting(ticket)
