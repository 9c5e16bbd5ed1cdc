"""JSON from a client, parsed within limits of size and depth."""

from typing import Any

import pydantic_core

from podserve.api.errors import RequestError
from podserve.config.limits import MAX_JSON_DEPTH, MAX_JSON_PARTS, MAX_JSON_VALUES

PART_BYTES = 400  # for a string, an array or an object
VALUE_BYTES = 48  # for any value


def _check_size(text: bytes | bytearray) -> None:
    """The parser holds the GIL, and 16 MiB of `[],` would cost it a second and 400 MB. So count without it."""
    if sum(map(text.count, b'"[{,')) <= MAX_JSON_PARTS:
        return
    unescaped = bytes(text).replace(b"\\\\", b"").replace(b'\\"', b"")
    parts = unescaped.count(b'"') // 2
    if parts <= MAX_JSON_PARTS:
        outside_strings = b"".join(unescaped.split(b'"')[::2])
        parts += outside_strings.count(b"[") + outside_strings.count(b"{")
        if parts <= MAX_JSON_PARTS and outside_strings.count(b",") < MAX_JSON_VALUES:
            return
    limits = f"{MAX_JSON_VALUES} values at most, and {MAX_JSON_PARTS} of them may be strings, arrays or objects"
    raise RequestError(f"The JSON may hold {limits}.", status=413)


def parsed_bytes(text: bytes | bytearray) -> int:
    """At most what its value and the models made of it take. Marks within strings are counted too."""
    # One emoji makes every character of its string four bytes wide.
    is_ascii = text.isascii() and b"\\u" not in text
    string_bytes = len(text) * (2 if is_ascii else 4)
    parts = text.count(b'"') // 2 + text.count(b"[") + text.count(b"{")
    values = text.count(b",")
    return string_bytes + PART_BYTES * min(parts, MAX_JSON_PARTS) + VALUE_BYTES * min(values, MAX_JSON_VALUES)


def parse_json(text: str | bytes | bytearray) -> Any:
    text = text.encode(errors="surrogatepass") if isinstance(text, str) else text
    if len(text) > MAX_JSON_PARTS:
        _check_size(text)
    try:
        # NaN is let through, so that the schema can name its field.
        value = pydantic_core.from_json(text, allow_inf_nan=True)
    except ValueError as error:
        raise RequestError(f"This is not valid JSON: {error}.") from None
    _check_depth(value)
    return value


def _check_depth(value: Any) -> None:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_JSON_DEPTH):
        deeper = []
        for container in level:
            children = container.values() if isinstance(container, dict) else container
            deeper += [child for child in children if type(child) in (dict, list)]
        if not deeper:
            return
        level = deeper
    raise RequestError(f"The JSON may be nested {MAX_JSON_DEPTH} deep at most.")
