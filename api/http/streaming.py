"""Sends a reply over HTTP, whole or as events, and ends its work when the client hangs up."""

import abc
import asyncio
import contextlib
import time
from collections.abc import Iterator
from typing import Any

from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from podserve.api.errors import RequestError, from_exception
from podserve.api.generation import Generation
from podserve.api.http.json_writer import BODY, EVENT, fragments, next_piece
from podserve.api.http.schemas import Json
from podserve.api.memory_budget import MemoryAccount
from podserve.api.openai.response_builders import ResponseBuilder

# Serve's proxy spends about half a millisecond on a chunk, and gives no back-pressure.
CHUNKS_PER_SECOND = 2000
KEEP_ALIVE_SECONDS = 10.0  # Load balancers and clients give up on a silent connection, some after 30 s.
RETRY_SECONDS = 1
QUICK_VALUES = 2000  # The event loop itself writes a reply with so few tokens and numbers, in a millisecond or two.
JSON_HEADERS = [(b"content-type", b"application/json")]
EVENT_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


def data_event(data: Json) -> str:
    return f"data: {EVENT.encode(data)}\n\n"


def _event_fragments(chunks: list[Json]) -> Iterator[str]:
    for chunk in chunks:
        yield "data: "
        yield from fragments(chunk, EVENT)
        yield "\n\n"


async def _send_pieces(texts: Iterator[str], account: MemoryAccount, send: Send) -> None:
    more = True
    while more:
        piece, more = await account.run(0, next_piece, texts)
        await send({"type": "http.response.body", "body": piece, "more_body": True})


async def _wait(event: asyncio.Event, seconds: float) -> None:
    if event.is_set():  # Under load a token is always waiting, and a timer for each chunk would be wasted.
        return
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()


class PiecewiseJson(Response):
    """Written in a thread, and sent as it is written."""

    def __init__(self, value: Json, account: MemoryAccount) -> None:
        super().__init__()
        self._texts, self._account = fragments(value), account

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        first, more = await self._account.run(0, next_piece, self._texts)
        if not more:
            await Response(first, media_type="application/json")(scope, receive, send)
            return
        await send({"type": "http.response.start", "status": 200, "headers": list(JSON_HEADERS)})
        await send({"type": "http.response.body", "body": first, "more_body": True})
        await _send_pieces(self._texts, self._account, send)
        await send({"type": "http.response.body"})


async def run_to_end(generation: Generation, account: MemoryAccount) -> None:
    await generation.start(account)
    with contextlib.closing(generation):
        account.mark_sent()
        await generation.ended.wait()
    if generation.error:
        raise generation.error


class WholeDelivery(Response, abc.ABC):
    def __init__(self, generation: Generation, account: MemoryAccount) -> None:
        super().__init__()
        self._generation, self._account = generation, account

    @abc.abstractmethod
    def whole(self) -> Json: ...

    @abc.abstractmethod
    def unsent_values(self) -> int:
        """About how many tokens and numbers are yet to be written."""

    @staticmethod
    def error_body(error: RequestError) -> Json:
        return error.body()

    @classmethod
    def refusal(cls, error: RequestError) -> Response:
        headers = {"Retry-After": str(RETRY_SECONDS)} if error.status in (429, 503) else None
        return JSONResponse(cls.error_body(error), error.status, headers)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def hang_up() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        tasks = asyncio.create_task(self._answer(scope, receive, send)), asyncio.create_task(hang_up())
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
        finally:
            for task in tasks:
                task.cancel()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._respond(scope, receive, send)
        except RequestError as error:
            await self.refusal(error)(scope, receive, send)

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        await run_to_end(self._generation, self._account)
        await (await self._response())(scope, receive, send)

    async def _response(self) -> Response:
        if self.unsent_values() <= QUICK_VALUES:
            return Response(BODY.encode(self.whole()), media_type="application/json")
        return PiecewiseJson(await self._account.run(0, self.whole), self._account)


class Delivery(WholeDelivery):
    """In OpenAI's dialect. Another overrides the public methods."""

    open_streams = 0  # in this process

    def __init__(self, reply: ResponseBuilder[Any]) -> None:
        super().__init__(reply.generation, reply.account)
        self.reply = reply

    def whole(self) -> Json:
        return self.reply.whole()

    def unsent_values(self) -> int:
        return self.reply.unsent_values()

    def news(self) -> str:
        return "".join(map(data_event, self.reply.chunks()))

    def keep_alive(self) -> str:
        return ": keep-alive\n\n"

    def ending(self, error: RequestError | None) -> str:
        if error:
            last = data_event(error.body())
        else:
            last = data_event(self.reply.usage_chunk()) if self.reply.request.stream_options.include_usage else ""
        return last + "data: [DONE]\n\n"

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not self.reply.request.stream:
            return await super()._respond(scope, receive, send)
        await self._generation.start(self._account)
        with contextlib.closing(self._generation):
            self._account.mark_sent()
            return await self._stream(send)

    async def _stream(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": list(EVENT_HEADERS)})
        Delivery.open_streams += 1
        try:
            await self._follow(send)
            if self._has_much_news():
                await self._send_much_news(send)
            last = self.news() + self.ending(self._generation.error)
        except Exception as error:
            last = self.ending(from_exception(error))
        finally:
            Delivery.open_streams -= 1
        await send({"type": "http.response.body", "body": last.encode()})

    async def _follow(self, send: Send) -> None:
        generation, due = self._generation, time.monotonic() + KEEP_ALIVE_SECONDS
        while True:
            await _wait(generation.changed, due - time.monotonic())
            if generation.ended.is_set():
                return
            generation.changed.clear()
            if self._has_much_news():
                await self._send_much_news(send)
                due = time.monotonic() + KEEP_ALIVE_SECONDS
            # Tokens may come and yet give no news, as while text is held back.
            elif events := self.news() or (time.monotonic() >= due and self.keep_alive()):
                await send({"type": "http.response.body", "body": events.encode(), "more_body": True})
                due = time.monotonic() + KEEP_ALIVE_SECONDS
            await _wait(generation.ended, Delivery.open_streams / CHUNKS_PER_SECOND)

    def _has_much_news(self) -> bool:
        return self.reply.is_detailed and self.reply.unsent_values() > QUICK_VALUES

    async def _send_much_news(self, send: Send) -> None:
        await _send_pieces(_event_fragments(self.reply.chunks()), self._account, send)
