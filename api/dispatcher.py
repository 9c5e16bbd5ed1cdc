"""Sees each request through to its end, in as many engines as that takes.

A dead worker, a dead engine, a drained one and a finished prefill have one remedy: submit the request again, with its
tokens so far.
"""

import asyncio
import functools
import secrets
import time
from collections.abc import Callable, Collection, Iterable

from ..config.settings import Settings
from ..protos.engine_pb2 import Masks, Output, Receipt, Submission
from .errors import RequestError
from .fleet import Fleet
from .link import EngineLink
from .metrics import Metrics
from .router import Router
from .tickets import Ticket

MOST_MOVES = 20  # with no token between them


def queue_full() -> RequestError:
    return RequestError("Too many requests are waiting. Try again shortly.", status=429, code="queue_full")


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

    def check_open(self) -> None:
        """While engines recover, new requests wait with the others."""
        if self.is_draining:
            raise RequestError("The server is stopping.", status=503)
        if not (self.fleet.ready() or self.fleet.may_recover):
            raise self.fleet.unavailable()

    async def submit(self, tickets: list[Ticket]) -> None:
        """Give each request its id, and return once they are all accepted."""
        self.check_open()
        # No engine's queue bounds those that are stranded, or that have been handed over.
        if self._stranded or self._settings.prefill_engines:
            between = sum(bool(ticket.moves) for ticket in self.tickets.values())
            if between >= self._settings.max_queued_requests * (len(self.fleet.ready()) or 1):
                raise queue_full()
        for ticket in tickets:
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

    async def _offer(self, tickets: list[Ticket]) -> None:
        """To one engine after another, while their queues are full."""
        refusals: dict[EngineLink, Receipt] = {}
        longest = max(tickets, key=lambda ticket: len(ticket.request.prompt))
        while link := self._choose(longest, refusals):
            receipt: asyncio.Future[Receipt] = asyncio.get_running_loop().create_future()
            self._send(link, tickets, functools.partial(_fulfil, receipt))
            if (await receipt).verdict in (Receipt.QUEUED, Receipt.NOT_READY):
                return
            refusals[link] = receipt.result()
        if answers := [receipt for link, receipt in refusals.items() if link.status.role != "prefill"]:
            raise RequestError(answers[-1].reason) if answers[-1].verdict == Receipt.INVALID else queue_full()
        for ticket in tickets:
            self._place(ticket)

    def _choose(self, ticket: Ticket, excluded: Collection[EngineLink] = ()) -> EngineLink | None:
        def best(prefill: bool, weights: str) -> EngineLink | None:
            links = [link for link in self.fleet.ready(prefill, weights) if link not in excluded]
            return self._router.choose(links, ticket, self.tickets.values()) if links else None

        link = best(False, ticket.weights)
        if link and link.status.role == "decode" and not ticket.tokens and self._router.is_worth_a_detour(link, ticket):
            return best(True, link.status.weights) or link
        return link

    def _send(self, link: EngineLink, tickets: list[Ticket], tell: Callable[[Receipt], object] | None = None) -> None:
        """`tell` hears the receipt for requests that are new, and may still be refused."""
        submission = Submission(requests=[ticket.next_attempt(link) for ticket in tickets], accepted=not tell)
        for ticket in tickets:
            self._remember(link, ticket)
            self._router.count(ticket)

        def take(receipt: Receipt) -> None:
            sent = zip(tickets, submission.requests, strict=True) if receipt.verdict != Receipt.QUEUED else ()
            for ticket in [it for it, request in sent if it.link is link and it.request.attempt == request.attempt]:
                ticket.link = None
                if receipt.verdict == Receipt.NOT_READY:
                    self._place(ticket, [link])
                elif not tell and link.status.role == "prefill":
                    self._place(ticket, self.fleet.ready(prefill=True))
                elif not tell:
                    self._fail(ticket, RequestError(f"The answer cannot go on. {receipt.reason}", status=503))
            if tell:
                tell(receipt)

        link.submit(submission, take)

    def _place(self, ticket: Ticket, excluded: Collection[EngineLink] = ()) -> None:
        if ticket.request.id not in self.tickets:
            return
        ticket.link, ticket.moves = None, ticket.moves or 1
        if ticket.moves > MOST_MOVES:
            self._fail(ticket, RequestError(f"{MOST_MOVES} engines in a row failed with this request.", status=503))
        elif link := self._choose(ticket, excluded):
            if timer := self._stranded.pop(ticket, None):
                timer.cancel()
            self._send(link, [ticket])
        elif not self.fleet.may_recover:
            self._fail(ticket, self.fleet.unavailable())
        elif ticket not in self._stranded:
            wait = asyncio.get_running_loop().call_later
            self._stranded[ticket] = wait(self._settings.recovery_seconds, self._give_up, ticket)

    def _give_up(self, ticket: Ticket) -> None:
        cause = "" if self.fleet.ready() else f" {self.fleet.unavailable()}"
        said = f"No engine went on with this request within {self._settings.recovery_seconds:g} s.{cause}"
        self._fail(ticket, RequestError(said, status=503))

    def _take_status(self, link: EngineLink) -> None:
        if link.status.state not in ("ready", "draining"):
            self._router.forget(link)
            for ticket in list(self.tickets.values()):
                if ticket.lender is link:
                    ticket.end_lease()
                if ticket.link is link:
                    ticket.strikes, ticket.moves = ticket.strikes + link.status.crashed, ticket.moves + 1
                    self.resumed += 1
                    link.cancel([ticket.request.id])  # Its submission may still arrive, after a restart.
                    self._place(ticket)
        if link.status.state in ("ready", "failed"):
            for ticket in list(self._stranded):
                self._place(ticket)

    def _take_outputs(self, link: EngineLink, outputs: Iterable[Output]) -> None:
        for output in outputs:
            ticket = self.tickets.get(output.id)
            if not (ticket and ticket.link is link and ticket.request.attempt == output.attempt):
                continue
            if output.finish == Output.ERROR:
                self._fail(ticket, RequestError(output.error, status=500))
                continue
            ticket.add(output.token, link.status.weights)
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
        if timer := self._stranded.pop(ticket, None):
            timer.cancel()
