"""The routes."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import pydantic_core
from fastapi import APIRouter, Depends, FastAPI, Request, Response
from starlette.exceptions import HTTPException

from ..config.settings import Settings
from .anthropic import MessageDelivery, count_tokens, open_message
from .bodies import Json
from .delivery import Delivery
from .embeddings import open_embeddings
from .errors import RequestError, from_exception
from .frontend import Frontend
from .guards import check_key, read_json
from .operations import add_operations
from .requests import open_chat, open_completion
from .tokenizing import detokenize, tokenize


def make_app(frontend: Frontend, settings: Settings) -> FastAPI:
    fleet, started, keys = frontend.dispatcher.fleet, int(time.time()), settings.keys

    async def guard(request: Request) -> AsyncIterator[None]:
        if keys:
            check_key(request, keys)
        try:
            yield
        except Exception as error:  # Past here, the web server would log its text.
            raise from_exception(error) from None

    async def answer(work: Callable[[Frontend, Any], Awaitable[Json]], http: Request) -> Response:
        reply = await work(frontend, await read_json(http))
        return Response(await asyncio.to_thread(pydantic_core.to_json, reply), media_type="application/json")

    def model_card(adapter: str) -> Json:
        card = {"id": adapter or frontend.name, "object": "model", "created": started, "owned_by": "podserve"}
        card["parent"] = frontend.name if adapter else None
        return card | {"max_model_len": fleet.capacity and fleet.capacity.max_model_len}

    app, guarded = FastAPI(openapi_url=None), APIRouter(dependencies=[Depends(guard)])

    @guarded.post("/v1/completions")
    async def completions(http: Request) -> Response:
        return Delivery(await open_completion(frontend, await read_json(http)))

    @guarded.post("/v1/chat/completions")
    async def chat_completions(http: Request) -> Response:
        return Delivery(await open_chat(frontend, await read_json(http)))

    @guarded.post("/v1/embeddings")
    async def embeddings(http: Request) -> Response:
        return await asyncio.to_thread(open_embeddings, frontend, await read_json(http))

    @guarded.post("/v1/messages")
    async def messages(http: Request) -> Response:
        return await open_message(frontend, await read_json(http))

    @guarded.post("/v1/messages/count_tokens")
    async def count(http: Request) -> Response:
        return await answer(count_tokens, http)

    @guarded.post("/tokenize")
    async def to_tokens(http: Request) -> Response:
        return await answer(tokenize, http)

    @guarded.post("/detokenize")
    async def to_text(http: Request) -> Response:
        return await answer(detokenize, http)

    @guarded.get("/v1/models")
    async def models() -> Json:
        return {"object": "list", "data": list(map(model_card, ["", *frontend.adapters]))}

    @guarded.get("/v1/models/{name:path}")
    async def model(name: str) -> Json:
        return model_card(frontend.check_model(name))

    @app.exception_handler(RequestError)
    @app.exception_handler(HTTPException)
    @app.exception_handler(Exception)
    async def fail(http: Request, error: Exception) -> Response:
        path = http.scope["path"]
        if isinstance(error, HTTPException):
            error = RequestError(f"{error.detail}: {http.method} {path}", status=error.status_code)
        return (MessageDelivery if "/v1/messages" in path else Delivery).refusal(from_exception(error))

    add_operations(app.router, guarded, frontend)
    app.include_router(guarded)
    return app
