"""Reads the body of a request, within its limits and the memory budget."""

import asyncio
from typing import Any

from starlette.requests import ClientDisconnect, Request

from podserve.api.errors import RequestError
from podserve.api.http.json_parser import parse_json, parsed_bytes
from podserve.api.memory_budget import MemoryAccount
from podserve.config.limits import MAX_BODY_BYTES

QUICK_BYTES = 2**14  # Parsing this much takes no longer than handing it to a thread.
PARSING_COPIES = 4  # of the body, while its values are counted and read
BODY_SECONDS = 300  # A client that stops sending would hold its memory for ever.


async def read_json(request: Request) -> Any:
    """The request's account goes on holding the value."""
    account: MemoryAccount = request.state.account
    body = await _read_body(request, account)
    if len(body) < QUICK_BYTES:
        await account.reserve(parsed_bytes(body))
        return parse_json(body)
    copies = PARSING_COPIES * len(body)
    value_bytes = await account.run_holding_gil(parsed_bytes, body)
    await account.reserve(value_bytes + copies)
    value = await account.run_holding_gil(parse_json, body)
    account.release(copies + len(body))
    return value


async def _read_body(request: Request, account: MemoryAccount) -> bytearray:
    body, declared = bytearray(), request.headers.get("content-length", "")
    if declared.isdecimal():
        _check_length(int(declared))
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for chunk in request.stream():
                _check_length(len(body) + len(chunk))
                account.reserve_now(len(chunk))
                body += chunk
    except ClientDisconnect:
        raise RequestError("The body was cut short.") from None
    except TimeoutError:
        raise RequestError(f"The body did not arrive within {BODY_SECONDS} s.", status=408) from None
    return body


def _check_length(length: int) -> None:
    if length > MAX_BODY_BYTES:
        raise RequestError(f"The body may have {MAX_BODY_BYTES} bytes at most.", status=413)
