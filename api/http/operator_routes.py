"""The routes for operators."""

import asyncio
import base64
import hashlib
import io
import re
import zipfile
from collections.abc import Mapping
from importlib import resources
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import HTMLResponse
from google.protobuf.message import Message

from podserve.api.errors import RequestError
from podserve.api.fleet_metrics import FleetMetrics
from podserve.api.frontend import Frontend
from podserve.api.http.auth import read_json
from podserve.api.http.schemas import Json
from podserve.config.limits import MAX_TRACE_SECONDS

PROMETHEUS_TEXT = "text/plain; version=0.0.4; charset=utf-8"


def _key(field: Any) -> str:
    """A field's own name, unless the `.proto` file gives it another for JSON."""
    is_camel_case_of_name = field.json_name.lower() == field.name.replace("_", "")
    return field.name if is_camel_case_of_name else field.json_name


def _plain(value: Any) -> Any:
    """A message as JSON. Protobuf's own mapping would turn 64-bit counts into strings."""
    if isinstance(value, Message):
        return {_key(field): _plain(getattr(value, field.name)) for field in value.DESCRIPTOR.fields}
    if isinstance(value, str | int | float):
        return value
    return dict(value) if hasattr(value, "items") else [_plain(item) for item in value]


def _zipped(files: Mapping[str, bytes]) -> bytes:
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def _policy(page: str) -> str:
    """Only the page's own script and style may run, they may reach only this server, and no text can become markup."""
    rules = ["default-src 'none'", "connect-src 'self'", "img-src data:", "require-trusted-types-for 'script'"]
    for tag, source in re.findall(r"<(script|style)>(.*?)</\1>", page, re.DOTALL):
        rules.append(f"{tag}-src 'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'")
    return "; ".join([*rules, "base-uri 'none'", "form-action 'none'", "frame-ancestors 'none'"])


def add_operations(public: APIRouter, guarded: APIRouter, frontend: Frontend) -> None:
    """Only the routes of `guarded` demand the key."""
    dispatcher, fleet = frontend.dispatcher, frontend.dispatcher.fleet
    fleet_metrics = FleetMetrics(dispatcher, frontend.name)
    page = resources.files(__package__).joinpath("page.html").read_text("utf-8")
    page_headers = {"Content-Security-Policy": _policy(page), "Cache-Control": "no-cache"}

    @public.get("/")
    async def index() -> Response:
        return HTMLResponse(page, headers=page_headers)

    @guarded.get("/metrics")
    async def metrics() -> Response:
        return Response(await fleet_metrics.scrape(), media_type=PROMETHEUS_TEXT)

    @guarded.get("/status")
    async def status() -> Json:
        engines = _plain(await fleet.statuses())
        return {"model": frontend.name, "requests_resumed": dispatcher.resumed, "engines": engines}

    @guarded.post("/profile")
    async def profile(http: Request) -> Response:
        body = await read_json(http)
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

    @public.get("/health")
    async def health() -> Json:
        if dispatcher.is_draining or not fleet.ready():
            raise RequestError(
                "The server is stopping." if dispatcher.is_draining else "No engine is ready.", status=503
            )
        return {"status": "ok"}
