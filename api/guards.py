"""What a request must pass before anything is spent on it."""

import hmac
from typing import Any

import pydantic_core
from starlette.requests import ClientDisconnect, Request

from ..config.limits import MAX_BODY_BYTES, MAX_JSON_DEPTH
from .errors import RequestError


def check_key(request: Request, key: str) -> None:
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not hmac.compare_digest(given.strip().encode("latin-1"), key.encode()):
        message = "The API key is missing or wrong. Send `Authorization: Bearer KEY`."
        raise RequestError(message, status=401, code="invalid_api_key")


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


def parse_json(text: str | bytearray) -> Any:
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
