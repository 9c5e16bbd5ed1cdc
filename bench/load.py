"""Runs a workload's users against anything that can complete a prompt, and sums up the timings."""

import asyncio
import dataclasses
import time
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

import numpy as np

from podserve.config.errors import SetupError

WARM_UP_TOKENS = 4


@dataclasses.dataclass(frozen=True)
class Workload:
    """Each user sends `rounds` requests, one after another."""

    users: int
    input_len: int
    output_len: int
    rounds: int = 1

    @property
    def requests(self) -> int:
        return self.users * self.rounds

    def prompts(self, vocab_size: int, rng: np.random.Generator) -> list[list[int]]:
        return rng.integers(vocab_size, size=(self.requests, self.input_len)).tolist()


class Completion(NamedTuple):
    first_token_at: float  # by time.perf_counter
    tokens: int
    cached_tokens: int


Client = Callable[[list[int], int], Awaitable[Completion]]  # a prompt, and exactly how many tokens to produce


def _percentiles_ms(seconds: list[float]) -> dict[str, float]:
    median, p99 = np.percentile(seconds, [50, 99]) * 1000
    return {"median": float(median), "p99": float(p99)}


async def run_workload(client: Client, workload: Workload, vocab_size: int, roofline: float) -> dict[str, Any]:
    """`roofline` is the least time that it could take, in seconds."""
    rng = np.random.default_rng()  # Never seeded: a second run against one server would hit its prefix cache.
    for prompt in Workload(1, workload.input_len, 0).prompts(vocab_size, rng):
        await client(prompt, min(WARM_UP_TOKENS, workload.output_len))
    prompts = workload.prompts(vocab_size, rng)
    ttfts, tpots = [], []

    async def user() -> None:
        for _ in range(workload.rounds):
            sent = time.perf_counter()
            completion = await client(prompts.pop(), workload.output_len)
            if completion.tokens != workload.output_len or completion.cached_tokens:
                raise SetupError(
                    f"A request got {completion.tokens} of {workload.output_len} tokens, with "
                    f"{completion.cached_tokens} cached. The server must honour ignore_eos, and the prompts must be "
                    "long enough to differ."
                )
            ttfts.append(completion.first_token_at - sent)
            tpots.append((time.perf_counter() - completion.first_token_at) / max(completion.tokens - 1, 1))

    began = time.perf_counter()
    await asyncio.gather(*(user() for _ in range(workload.users)))
    seconds = time.perf_counter() - began
    return {
        **dataclasses.asdict(workload),
        "seconds": seconds,
        "output_tokens_per_second": workload.requests * workload.output_len / seconds,
        "first_token_ms": _percentiles_ms(ttfts),
        "per_token_ms": _percentiles_ms(tpots),
        "roofline_seconds": roofline,
        "roofline_share": roofline / seconds,
    }
