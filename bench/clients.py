"""The two things that a load can be put on: an OpenAI URL, and an engine in this process."""

import contextlib
import json
import time
from collections.abc import AsyncIterator, Mapping
from typing import Any

import aiohttp

from podserve.api.frontend import Frontend
from podserve.api.sampling_params import SamplingParams
from podserve.bench.load import Client, Completion
from podserve.config.errors import SetupError

READ_SECONDS = 600


@contextlib.asynccontextmanager
async def http_client(url: str, model: str, api_key: str | None, sampling: Mapping[str, Any]) -> AsyncIterator[Client]:
    url = url.rstrip("/").removesuffix("/v1") + "/v1/completions"
    common = {"model": model, "stream": True, "stream_options": {"include_usage": True}, "ignore_eos": True, **sampling}

    async def complete(prompt: list[int], tokens: int) -> Completion:
        first_token_at, usage = None, None
        async with session.post(url, json={"prompt": prompt, "max_tokens": tokens, **common}) as response:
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

    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(sock_connect=30, sock_read=READ_SECONDS),
        headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
    ) as session:
        try:
            yield complete
        except aiohttp.ClientError as error:
            raise SetupError(f"The request to {url} failed: {error}") from None


def local_client(frontend: Frontend, sampling: Mapping[str, Any]) -> Client:
    """A client for use on the engine's own event loop."""

    async def complete(prompt: list[int], tokens: int) -> Completion:
        params = SamplingParams(max_tokens=tokens, ignore_eos=True, **sampling)
        generation = frontend.prepare(frontend.encode([prompt], n=1), params)
        await generation.start()
        with contextlib.closing(generation):
            await generation.changed.wait()
            first_token_at = time.perf_counter()
            await generation.ended.wait()
        if generation.error:
            raise generation.error
        (choice,) = generation.choices
        return Completion(first_token_at, len(choice.tokens), choice.cached_tokens)

    return complete
