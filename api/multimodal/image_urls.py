"""From an image's URL to the bytes of its file."""

import asyncio
import base64
from collections.abc import Collection, Sequence

import aiohttp
from yarl import URL

from podserve.api.errors import RequestError
from podserve.api.memory_budget import MemoryAccount
from podserve.api.openai.conversation import ImageSource
from podserve.config.limits import MAX_FETCH_SECONDS, MAX_FETCHED_BYTES, MAX_REDIRECTS

CONNECTIONS = 8  # for one request
REDIRECTS = 301, 302, 303, 307, 308
# Images are compressed already, and a body that is never unpacked cannot outgrow the limit.
HEADERS = {"Accept": "image/png,image/jpeg,image/webp,*/*;q=0.5", "Accept-Encoding": "identity"}


def is_data_url(source: ImageSource) -> bool:
    return source.url[:5].lower() == "data:"


def read_data_url(source: ImageSource) -> bytes:
    head, _, data = source.url.partition(",")
    try:
        if head.lower().endswith(";base64"):
            return base64.b64decode(data + "==", altchars=b"-_")
    except ValueError:
        pass
    raise RequestError("Give data:image/png;base64,DATA or the like, with valid base64.", source.field)


class ImageFetcher:
    """Fetches the images of one request, which share its bytes and its time."""

    def __init__(self, hosts: Collection[str], account: MemoryAccount) -> None:
        self._account = account
        self._hosts = {host.lower().strip("[]") for host in hosts}
        self._fetched_bytes = 0

    async def fetch(self, sources: Sequence[ImageSource]) -> dict[ImageSource, bytes]:
        if not sources:
            return {}
        urls = {source: self._checked_url(source.url, source.field) for source in sources}
        session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=CONNECTIONS),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers=HEADERS,
            auto_decompress=False,
            trust_env=False,
        )
        try:
            async with session, asyncio.TaskGroup() as group:
                tasks = {
                    source: group.create_task(self._fetch_in_time(session, url, source.field))
                    for source, url in urls.items()
                }
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        return {source: task.result() for source, task in tasks.items()}

    def _checked_url(self, given: str, field: str, base: URL | None = None) -> URL:
        """The client gets the very object that was checked, so no second parser can find another host in it."""
        subject = "It redirects to a URL that" if base else "This URL"
        try:
            url = base.join(URL(given)) if base else URL(given)
            names = {url.host, url.raw_host}
        except ValueError:
            raise RequestError(f"{subject} is not valid.", field) from None
        if url.scheme not in ("http", "https"):
            raise RequestError(f"{subject} is not supported. Give a data:, http: or https: URL.", field)
        if not names & self._hosts:
            cure = "Send the image as a data: URL, or name its host in --allowed-media-domains."
            raise RequestError(f"{subject} has a host that this server does not fetch from. {cure}", field)
        if url.raw_user or url.raw_password:
            raise RequestError(f"{subject} holds credentials, which this server does not send.", field)
        return url

    async def _fetch_in_time(self, session: aiohttp.ClientSession, url: URL, field: str) -> bytes:
        try:
            async with asyncio.timeout(MAX_FETCH_SECONDS):
                return await self._follow_redirects(session, url, field)
        except RequestError:
            raise
        except TimeoutError:
            raise RequestError(f"It was not fetched within {MAX_FETCH_SECONDS} s.", field) from None
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise RequestError(f"It could not be fetched ({type(error).__name__}).", field) from None

    async def _follow_redirects(self, session: aiohttp.ClientSession, url: URL, field: str) -> bytes:
        for _ in range(MAX_REDIRECTS + 1):
            async with session.get(url, allow_redirects=False) as response:
                if response.status not in REDIRECTS or "Location" not in response.headers:
                    return await self._read(response, field)
                url = self._checked_url(response.headers["Location"], field, url)
        raise RequestError(f"It redirects more than {MAX_REDIRECTS} times.", field)

    async def _read(self, response: aiohttp.ClientResponse, field: str) -> bytes:
        if response.status != 200:
            raise RequestError(f"Its host responded with status {response.status}.", field)
        if response.headers.get("Content-Encoding", "").lower() not in ("", "identity"):
            raise RequestError("Its host sent it with a Content-Encoding. Send it as a data: URL.", field)
        body = bytearray()
        async for chunk in response.content.iter_any():
            self._fetched_bytes += len(chunk)
            if max(self._fetched_bytes, response.content_length or 0) > MAX_FETCHED_BYTES:
                raise RequestError(f"A request's fetched images may have {MAX_FETCHED_BYTES} bytes at most.", field)
            self._account.reserve_now(2 * len(chunk))  # It is copied once it is whole.
            body += chunk
        self._account.release(len(body))
        return bytes(body)
