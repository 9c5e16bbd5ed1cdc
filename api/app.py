"""The routes."""

import asyncio
import io
import time
import zipfile
from collections.abc import Mapping
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from google.protobuf.message import Message
from starlette.exceptions import HTTPException

from ..config.limits import MAX_TRACE_SECONDS
from .delivery import Delivery, error_response
from .errors import RequestError
from .frontend import Frontend
from .guards import check_key, parse_json, read_body
from .replies import Json
from .requests import check_model, open_chat, open_completion


def _plain(value: Any) -> Any:
    """A message as JSON. Protobuf's own mapping would turn 64-bit counts into strings."""
    if isinstance(value, Message):
        return {field.name: _plain(getattr(value, field.name)) for field in value.DESCRIPTOR.fields}
    if isinstance(value, str | int | float):
        return value
    return dict(value) if hasattr(value, "items") else [_plain(item) for item in value]


def _zipped(files: Mapping[str, bytes]) -> bytes:
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def make_app(frontend: Frontend, api_key: str | None = None) -> FastAPI:
    dispatcher, fleet, started = frontend.dispatcher, frontend.dispatcher.fleet, int(time.time())

    async def authorize(request: Request) -> None:
        if api_key:
            check_key(request, api_key)

    def model_card() -> Json:
        card = {"id": frontend.name, "object": "model", "created": started, "owned_by": "podserve"}
        return card | {"max_model_len": fleet.capacity and fleet.capacity.max_model_len}

    app, guarded = FastAPI(openapi_url=None), APIRouter(dependencies=[Depends(authorize)])

    @guarded.post("/v1/completions")
    async def completions(http: Request) -> Response:
        return Delivery(await open_completion(frontend, parse_json(await read_body(http))))

    @guarded.post("/v1/chat/completions")
    async def chat_completions(http: Request) -> Response:
        return Delivery(await open_chat(frontend, parse_json(await read_body(http))))

    @guarded.get("/v1/models")
    async def models() -> Json:
        return {"object": "list", "data": [model_card()]}

    @guarded.get("/v1/models/{name:path}")
    async def model(name: str) -> Json:
        check_model(frontend, name)
        return model_card()

    @guarded.get("/status")
    async def status() -> Json:
        engines = _plain(await fleet.statuses())
        return {"model": frontend.name, "requests_resumed": dispatcher.resumed, "engines": engines}

    @guarded.post("/profile")
    async def profile(http: Request) -> Response:
        body = parse_json(await read_body(http))
        seconds = body.get("seconds") if isinstance(body, dict) else None
        if not (isinstance(seconds, int | float) and 0 < seconds <= MAX_TRACE_SECONDS):
            raise RequestError(f"This must be above 0 and at most {MAX_TRACE_SECONDS}.", "seconds")
        if not (links := fleet.ready() + fleet.ready(prefill=True)):
            raise fleet.unavailable()
        traces = await asyncio.gather(*(link.trace(seconds) for link in links))
        prefixes = [f"engine{index}-" for index in range(len(links))] if links[1:] else [""]
        files = {
            prefix + name: data for prefix, trace in zip(prefixes, traces, strict=True) for name, data in trace.items()
        }
        return Response(await asyncio.to_thread(_zipped, files), media_type="application/zip")

    @app.get("/health")
    async def health() -> Json:
        if dispatcher.is_draining or not fleet.ready():
            raise RequestError(
                "The server is stopping." if dispatcher.is_draining else "No engine is ready.", status=503
            )
        return {"status": "ok"}

    @app.exception_handler(RequestError)
    @app.exception_handler(HTTPException)
    @app.exception_handler(Exception)
    async def fail(http: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            error = RequestError(f"{error.detail}: {http.method} {http.url.path}", status=error.status_code)
        elif not isinstance(error, RequestError):
            error = RequestError("The server failed; its log has the cause.", status=500)
        return error_response(error)

    app.include_router(guarded)
    return app
