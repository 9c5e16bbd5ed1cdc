"""What a request must pass before anything is spent on it."""

import asyncio
import hmac
from typing import Any

import pydantic_core
from starlette.requests import ClientDisconnect, Request

from ..config.limits import MAX_BODY_BYTES, MAX_JSON_DEPTH, MAX_JSON_PARTS, MAX_JSON_VALUES
from .errors import RequestError

QUICK_BYTES = 2**14  # Parsing this much takes no longer than handing it to a thread.


def check_key(request: Request, key: str) -> None:
    """OpenAI's clients send it in one header, and Anthropic's in another."""
    scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
    offers = bearer if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")
    if not any(hmac.compare_digest(offer.strip(" \t").encode("latin-1"), key.encode()) for offer in offers):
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


def _count_values(text: bytes) -> None:
    """The parser holds the GIL, and 16 MiB of `[],` would cost it a second and 400 MB. So count without it."""
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    parts = unescaped.count(b'"') // 2
    if parts <= MAX_JSON_PARTS:
        outside_strings = b"".join(unescaped.split(b'"')[::2])
        parts += outside_strings.count(b"[") + outside_strings.count(b"{")
        if parts <= MAX_JSON_PARTS and outside_strings.count(b",") < MAX_JSON_VALUES:
            return
    most = f"{MAX_JSON_VALUES} values at most, and {MAX_JSON_PARTS} of them may be strings, arrays or objects"
    raise RequestError(f"The JSON may hold {most}.", status=413)


def parse_json(text: str | bytes | bytearray) -> Any:
    text = text.encode(errors="surrogatepass") if isinstance(text, str) else text
    if len(text) > MAX_JSON_PARTS:
        _count_values(bytes(text))
    try:
        # NaN is let through, so that the schema can name its field.
        value = pydantic_core.from_json(text, allow_inf_nan=True)
    except ValueError as error:
        raise RequestError(f"This is not valid JSON: {error}.") from None
    level = [value]
    for _ in range(MAX_JSON_DEPTH):
        children = (
            item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)
        )
        if not (level := [child for group in children for child in group if type(child) in (dict, list)]):
            return value
    raise RequestError(f"The JSON may be nested {MAX_JSON_DEPTH} deep at most.")
