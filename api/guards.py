"""What a request must pass before anything is spent on it."""

import asyncio
import hmac
from collections.abc import Sequence
from typing import Any

from starlette.requests import ClientDisconnect, Request

from ..config.limits import MAX_BODY_BYTES
from .errors import RequestError
from .parsing import parse_json

QUICK_BYTES = 2**14  # Parsing this much takes no longer than handing it to a thread.


def check_key(request: Request, keys: Sequence[str]) -> None:
    """OpenAI's clients send it in one header, and Anthropic's in another."""
    scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
    offers = bearer if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")
    offered = [offer.strip(" \t").encode("latin-1") for offer in offers]
    if not any(hmac.compare_digest(offer, key.encode()) for offer in offered for key in keys):
        message = "The API key is missing or wrong. Send `Authorization: Bearer KEY` or `x-api-key: KEY`."
        raise RequestError(message, status=401, code="invalid_api_key")


async def read_json(request: Request) -> Any:
    body = await read_body(request)
    return parse_json(body) if len(body) < QUICK_BYTES else await asyncio.to_thread(parse_json, body)


async def read_body(request: Request) -> bytearray:
    body, declared = bytearray(), request.headers.get("content-length", "")
    too_large = RequestError(f"The body may have {MAX_BODY_BYTES} bytes at most.", status=413)
    if declared.isdecimal() and int(declared) > MAX_BODY_BYTES:
        raise too_large
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_BODY_BYTES:
                raise too_large
    except ClientDisconnect:
        raise RequestError("The body was cut short.") from None
    return body
