"""Sends a reply over HTTP, whole or as events, and ends its work when the client hangs up."""

import asyncio
import contextlib
import json
from typing import Any

from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from .errors import RequestError
from .replies import Json, Reply

# Serve's proxy spends about half a millisecond on a chunk, and gives no back-pressure.
CHUNKS_PER_SECOND = 2000
RETRY_SECONDS = 1
EVENT_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


def error_response(error: RequestError) -> Response:
    headers = {"Retry-After": str(RETRY_SECONDS)} if error.status in (429, 503) else None
    return JSONResponse(error.body(), error.status, headers)


class Delivery(Response):
    open_streams = 0  # in this process

    def __init__(self, reply: Reply[Any]) -> None:
        super().__init__()
        self._reply, self._generation = reply, reply.generation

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
            if self._reply.request.stream:
                await self._generation.start()
                with contextlib.closing(self._generation):
                    return await self._stream(send)
            await self._generation.run()
            response: Response = JSONResponse(self._reply.whole())
        except RequestError as error:
            response = error_response(error)
        return await response(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        generation = self._generation

        async def flush(events: list[Json], last: bool = False) -> None:
            lines = [json.dumps(event, separators=(",", ":")) for event in events] + ["[DONE]"] * last
            if body := "".join(f"data: {line}\n\n" for line in lines).encode():
                await send({"type": "http.response.body", "body": body, "more_body": not last})

        await send({"type": "http.response.start", "status": 200, "headers": EVENT_HEADERS})
        Delivery.open_streams += 1
        try:
            while await generation.changed.wait() and not generation.ended.is_set():
                generation.changed.clear()
                await flush(self._reply.chunks())
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(Delivery.open_streams / CHUNKS_PER_SECOND):
                        await generation.ended.wait()
        finally:
            Delivery.open_streams -= 1
        events = self._reply.chunks()
        if generation.error:
            events.append(generation.error.body())
        elif self._reply.request.stream_options.include_usage:
            events.append(self._reply.usage_chunk())
        await flush(events, last=True)
