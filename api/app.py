"""The routes.

A request passes `guard`, and its body is read and parsed. The `prepare_` function of its API validates it, renders and
tokenizes its prompt, and has `Frontend` build a `Generation`. The response starts that, which sends each choice to an
engine through `engine_client/`, and turns the tokens that come back into a body or into events.
"""

import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from podserve.api.anthropic.messages import MessagesResponse, count_tokens, prepare_message
from podserve.api.errors import RequestError, from_exception
from podserve.api.frontend import Frontend
from podserve.api.http import origins
from podserve.api.http.auth import check_key
from podserve.api.http.operator_routes import add_operator_routes
from podserve.api.http.request_body import read_json
from podserve.api.http.schemas import Json
from podserve.api.http.streaming import LargeJsonResponse
from podserve.api.memory_budget import MemoryAccount, MemoryBudget
from podserve.api.openai.embeddings import prepare_embeddings
from podserve.api.openai.serving import prepare_chat, prepare_completion
from podserve.api.openai.sse import OpenAIResponse
from podserve.api.openai.tokenization import detokenize, tokenize
from podserve.config.settings import Settings

# While a thread works, the event loop waits this long for the GIL after each system call. Python's default is 5 ms.
GIL_SWITCH_SECONDS = 0.0005


class MemoryAccountMiddleware:
    """Gives each request an account in the memory budget, and closes it however the request ends."""

    def __init__(self, app: ASGIApp, budget: MemoryBudget) -> None:
        self._app, self._budget = app, budget

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        with self._budget.account() as account:
            scope["state"] = {**scope.get("state", {}), "account": account}
            await self._app(scope, receive, send)


def make_app(frontend: Frontend, settings: Settings) -> FastAPI:
    started, keys = int(time.time()), settings.keys
    sys.setswitchinterval(GIL_SWITCH_SECONDS)

    async def guard(request: Request) -> AsyncIterator[None]:
        if keys:
            check_key(request, keys)
        else:
            origins.check_origin(request, settings.allowed_origins)
        try:
            yield
        except Exception as error:  # Past here, the web server would log its text.
            raise from_exception(error) from None

    async def handle[T](handler: Callable[[Frontend, MemoryAccount, Any], Awaitable[T]], http: Request) -> T:
        return await handler(frontend, http.state.account, await read_json(http))

    def model_card(adapter: str) -> Json:
        return {
            "id": adapter or frontend.name,
            "object": "model",
            "created": started,
            "owned_by": "podserve",
            "parent": frontend.name if adapter else None,
            "max_model_len": frontend.max_model_len,
        }

    app = FastAPI(openapi_url=None)
    guarded = APIRouter(dependencies=[Depends(guard)])
    app.add_middleware(MemoryAccountMiddleware, budget=frontend.budget)
    if settings.allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.allowed_origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["Retry-After"],
        )

    @guarded.post("/v1/completions")
    async def completions(http: Request) -> Response:
        return OpenAIResponse(await handle(prepare_completion, http))

    @guarded.post("/v1/chat/completions")
    async def chat_completions(http: Request) -> Response:
        return OpenAIResponse(await handle(prepare_chat, http))

    @guarded.post("/v1/embeddings")
    async def embeddings(http: Request) -> Response:
        return await handle(prepare_embeddings, http)

    @guarded.post("/v1/messages")
    async def messages(http: Request) -> Response:
        return await handle(prepare_message, http)

    @guarded.post("/v1/messages/count_tokens")
    async def count_tokens_route(http: Request) -> Response:
        return LargeJsonResponse(await handle(count_tokens, http), http.state.account)

    @guarded.post("/tokenize")
    async def tokenize_route(http: Request) -> Response:
        return LargeJsonResponse(await handle(tokenize, http), http.state.account)

    @guarded.post("/detokenize")
    async def detokenize_route(http: Request) -> Response:
        return LargeJsonResponse(await handle(detokenize, http), http.state.account)

    @guarded.get("/v1/models")
    async def models() -> Json:
        return {"object": "list", "data": [model_card(adapter) for adapter in ("", *frontend.adapters)]}

    @guarded.get("/v1/models/{name:path}")
    async def model(name: str) -> Json:
        return model_card(frontend.check_model(name))

    @app.exception_handler(RequestError)
    @app.exception_handler(HTTPException)
    @app.exception_handler(Exception)
    async def fail(http: Request, error: Exception) -> Response:
        path = http.scope["path"]
        if http.method == "OPTIONS" and "origin" in http.headers:  # a preflight that no middleware answered
            error = origins.origin_error(http.headers["origin"])
        elif isinstance(error, HTTPException):
            error = RequestError(f"{error.detail}: {http.method} {path}", status=error.status_code)
        response_type = MessagesResponse if "/v1/messages" in path else OpenAIResponse
        return response_type.error_response(from_exception(error))

    add_operator_routes(app.router, guarded, frontend)
    app.include_router(guarded)
    return app
