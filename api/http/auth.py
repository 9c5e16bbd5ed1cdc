"""The check of the API key."""

import hmac
from collections.abc import Sequence

from starlette.requests import Request

from podserve.api.errors import RequestError


def check_key(request: Request, keys: Sequence[str]) -> None:
    """OpenAI's clients send it in one header, and Anthropic's in another."""
    offered = [request.headers.get("x-api-key", "")]
    scheme, _, credentials = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        offered.append(credentials)
    for offer in offered:
        offer_bytes = offer.strip(" \t").encode("latin-1")
        if any(hmac.compare_digest(offer_bytes, key.encode()) for key in keys):
            return
    message = "The API key is missing or wrong. Send `Authorization: Bearer KEY` or `x-api-key: KEY`."
    raise RequestError(message, status=401, code="invalid_api_key")
