"""The two things that a load can be put on: an OpenAI URL, and an engine in this process."""

import asyncio
import contextlib
import json
import time
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any

import aiohttp

from podserve.api.frontend import Frontend
from podserve.api.sampling_params import SamplingParams
from podserve.bench.load import Completion, StepCounts
from podserve.config.errors import SetupError

Statuses = list[dict[str, Any]]  # of the engines, as /status has them

READ_SECONDS = 600
POLL_SECONDS = 0.02


class HttpClient:
    def __init__(self, session: aiohttp.ClientSession, url: str, model: str, sampling: Mapping[str, Any]) -> None:
        self._session, self._root = session, url.rstrip("/").removesuffix("/v1")
        streaming = {"stream": True, "stream_options": {"include_usage": True}}
        self._common = {"model": model, **streaming, "ignore_eos": True, **sampling}

    async def complete(self, prompt: list[int], tokens: int) -> Completion:
        return await self.stream("/v1/completions", {"prompt": prompt, "max_tokens": tokens})

    async def stream(self, route: str, fields: Mapping[str, Any]) -> Completion:
        url = self._root + route
        first_token_at, usage = None, None
        async with self._session.post(url, json={**self._common, **fields}) as response:
            if response.status != 200:
                raise SetupError(f"{url} returned {response.status}: {(await response.text())[:300]}")
            async for line in response.content:
                data = line.removeprefix(b"data:").strip()
                if not line.startswith(b"data:") or data == b"[DONE]":
                    continue
                chunk = json.loads(data)
                if "error" in chunk:
                    raise SetupError(f"{url} sent an error: {chunk['error']}")
                if chunk.get("choices") and not first_token_at:
                    first_token_at = time.perf_counter()
                usage = chunk.get("usage") or usage
        if not (first_token_at and usage):
            raise SetupError(f"{url} ended a stream with no tokens or no usage.")
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
        return Completion(first_token_at, usage["completion_tokens"], cached)

    async def step_counts(self) -> StepCounts:
        try:
            engines = await self.engines()
            return StepCounts(*(sum(engine[name] for engine in engines) for name in StepCounts._fields))
        except (aiohttp.ClientResponseError, ValueError, KeyError, TypeError):  # It is another kind of server.
            return StepCounts(0, 0)

    async def engines(self) -> Statuses:
        """Only podserve has this route, and /profile."""
        async with self._session.get(f"{self._root}/status", raise_for_status=True) as response:
            return (await response.json())["engines"]

    async def wait_for_engines(self, condition: Callable[[Statuses], bool]) -> Statuses:
        while True:
            engines = await self.engines()
            if condition(engines):
                return engines
            for engine in engines:
                if engine["state"] == "failed":
                    raise SetupError(f"An engine has failed: {engine['error']}")
            await asyncio.sleep(POLL_SECONDS)

    async def profile(self, seconds: float) -> bytes:
        """The zipped traces of all workers."""
        async with self._session.post(f"{self._root}/profile", json={"seconds": seconds}) as response:
            if response.status != 200:
                raise SetupError(f"The server could not be traced: {(await response.text())[:300]}")
            return await response.read()


@contextlib.asynccontextmanager
async def http_client(
    url: str, model: str, api_key: str | None, sampling: Mapping[str, Any]
) -> AsyncIterator[HttpClient]:
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(sock_connect=30, sock_read=READ_SECONDS),
        headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
    ) as session:
        try:
            yield HttpClient(session, url, model, sampling)
        except aiohttp.ClientError as error:
            raise SetupError(f"The request to {url} failed: {error}") from None


class LocalClient:
    """For use on the engine's own event loop."""

    def __init__(self, frontend: Frontend, sampling: Mapping[str, Any]) -> None:
        self._frontend, self._sampling = frontend, sampling

    async def complete(self, prompt: list[int], tokens: int) -> Completion:
        params = SamplingParams(max_tokens=tokens, ignore_eos=True, **self._sampling)
        generation = self._frontend.prepare(self._frontend.encode([prompt], n=1), params)
        await generation.start()
        with contextlib.closing(generation):
            await generation.changed.wait()
            first_token_at = time.perf_counter()
            await generation.ended.wait()
        if generation.error:
            raise generation.error
        (choice,) = generation.choices
        return Completion(first_token_at, len(choice.tokens), choice.cached_tokens)

    async def step_counts(self) -> StepCounts:
        (engine,) = await self._frontend.dispatcher.fleet.statuses()
        return StepCounts(engine.steps, engine.experts_read)
