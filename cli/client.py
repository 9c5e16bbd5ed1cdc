"""What the commands that talk to a running server share."""

import argparse
import contextlib
import os
import re
import zipfile
from collections.abc import Iterator
from typing import Any

import httpx

from podserve.config.errors import SetupError
from podserve.config.settings import API_KEY_VARIABLE

CONNECT_SECONDS = 10
CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all but tab and newline


def add_url(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--url",
        default="http://127.0.0.1:8000",
        help=f"The server, whose key is read from ${API_KEY_VARIABLE}. Default: %(default)s.",
    )


def escape_controls(text: str) -> str:
    """Text from a model or a server, with whatever a terminal would obey spelled out."""
    return CONTROLS.sub(lambda match: f"\\x{ord(match[0]):02x}", text.replace("\r", ""))


def one_line(text: str) -> str:
    return escape_controls(" ".join(text.split()))


@contextlib.contextmanager
def request(url: str, route: str, body: Any = None, seconds: float | None = 30) -> Iterator[httpx.Response]:
    """A successful reply, still to be read. Any failure becomes a SetupError, even one to parse it in the block."""
    url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
    key = os.environ.get(API_KEY_VARIABLE, "").strip()
    if not key.isprintable():  # httpx would quote it in its error.
        raise SetupError(f"${API_KEY_VARIABLE} must be one line of printable characters.")
    headers = {b"Authorization": f"Bearer {key}".encode()} if key else {}
    method = "GET" if body is None else "POST"
    timeout = httpx.Timeout(seconds, connect=CONNECT_SECONDS)
    try:
        with httpx.stream(method, url + route, json=body, headers=headers, timeout=timeout) as reply:
            if reply.status_code == httpx.codes.UNAUTHORIZED:
                problem = "refuses this API key" if key else "wants its API key"
                raise SetupError(f"{url} {problem}. Put the right one in ${API_KEY_VARIABLE}.")
            if not reply.is_success:
                reply.read()
                raise SetupError(f"{url} returned {reply.status_code}. {_error_message(reply)}")
            yield reply
    except SetupError:
        raise
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        cause = one_line(str(error) or type(error).__name__).rstrip(".")
        raise SetupError(f"The connection to {url} failed: {cause}. Is the server running, and --url right?") from None
    except (ValueError, LookupError, TypeError, zipfile.BadZipFile):
        raise SetupError(f"{url} does not reply as podserve does. Check --url.") from None


def _error_message(reply: httpx.Response) -> str:
    try:
        return one_line(reply.json()["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return "Is --url a podserve server, with its --route-prefix?"
