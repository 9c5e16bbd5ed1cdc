"""Which web pages may call a server that has no key. A browser lets any site post to any address, loopback included."""

import ipaddress
import re
from collections.abc import Collection

from starlette.requests import Request

from podserve.api.errors import RequestError

# The status page sends it. A page of another site could only do so after a preflight, which is refused.
OWN_PAGE_HEADER = "x-podserve-page"


def check_origin(request: Request, allowed: Collection[str]) -> None:
    origin, host = request.headers.get("origin"), request.headers.get("host", "").lower()
    if "*" in allowed or origin in allowed:
        return
    if origin is not None and not _is_same_origin(request, origin):
        raise origin_error(origin)
    if _may_be_rebound(request, host) and f"http://{host}" not in allowed:
        raise origin_error(f"http://{host}")


def origin_error(origin: str) -> RequestError:
    message = f"Pages from {origin[:200]} may not call this server. Name that origin in --allowed-origins."
    return RequestError(message, status=403, code="origin_not_allowed")


def _is_same_origin(request: Request, origin: str) -> bool:
    """A reverse proxy may have changed `Host`. Browsers send `Sec-Fetch-Site` only over HTTPS and to loopback."""
    headers = request.headers
    if "sec-fetch-site" in headers:
        return headers["sec-fetch-site"] == "same-origin"
    hosts = [headers.get("host", ""), *headers.get("x-forwarded-host", "").split(",")]
    _, _, origin_host = origin.lower().partition("://")
    return OWN_PAGE_HEADER in headers or origin_host in {host.strip().lower() for host in hosts if host}


def _may_be_rebound(request: Request, host: str) -> bool:
    """In DNS rebinding, a site points its own name at loopback, and its page then has the server's origin.

    That needs plain HTTP, over which a browser sends no `Sec-` header. A page can neither add one nor add `Via`,
    and cannot leave out `Accept-Language`. So other clients, and proxies that end TLS or say `Via`, are unaffected.
    """
    headers = request.headers
    from_browser = "origin" in headers or "accept-language" in headers
    if not from_browser or "sec-fetch-mode" in headers or "sec-fetch-site" in headers or "via" in headers:
        return False
    name = re.sub(r":\d+$", "", host).strip("[]")
    if _address(name) or name == "localhost" or name.endswith(".localhost"):
        return False
    reached, _ = request.scope.get("server") or ("", None)
    address = _address(reached)
    return address is not None and address.is_loopback


def _address(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(text.removeprefix("::ffff:"))
    except ValueError:
        return None
