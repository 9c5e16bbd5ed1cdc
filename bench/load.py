"""Runs a workload's users against anything that can answer a prompt, and sums up the timings."""

import asyncio
import dataclasses
import time
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

import numpy as np

from podserve.bench.roofline import Workload
from podserve.config.errors import SetupError
from podserve.config.model import ModelSpec

WARM_UP_TOKENS = 4


class Answer(NamedTuple):
    first_token_at: float  # by time.perf_counter
    tokens: int
    cached_tokens: int


Ask = Callable[[list[int], int], Awaitable[Answer]]  # a prompt, and exactly how many tokens to produce


def _spread(seconds: list[float]) -> dict[str, float]:
    median, p99 = np.percentile(seconds, [50, 99]) * 1000
    return {"median": float(median), "p99": float(p99)}


async def run_workload(ask: Ask, workload: Workload, spec: ModelSpec, least: float) -> dict[str, Any]:
    """`least` is its roofline, in seconds."""
    rng = np.random.default_rng()  # Never seeded: a second run against one server would hit its prefix cache.
    for prompt in Workload(1, workload.input_len, 0).prompts(spec.vocab_size, rng):
        await ask(prompt, min(WARM_UP_TOKENS, workload.output_len))
    prompts = workload.prompts(spec.vocab_size, rng)
    first_token, per_token = [], []

    async def user() -> None:
        for _ in range(workload.rounds):
            sent = time.perf_counter()
            answer = await ask(prompts.pop(), workload.output_len)
            if answer.tokens != workload.output_len or answer.cached_tokens:
                raise SetupError(
                    f"A request got {answer.tokens} of {workload.output_len} tokens, with {answer.cached_tokens} "
                    "cached. The server must honour ignore_eos, and the prompts must be long enough to differ."
                )
            first_token.append(answer.first_token_at - sent)
            per_token.append((time.perf_counter() - answer.first_token_at) / max(answer.tokens - 1, 1))

    began = time.perf_counter()
    await asyncio.gather(*(user() for _ in range(workload.users)))
    seconds = time.perf_counter() - began
    return {
        **dataclasses.asdict(workload),
        "seconds": seconds,
        "output_tokens_per_second": workload.requests * workload.output_len / seconds,
        "first_token_ms": _spread(first_token),
        "per_token_ms": _spread(per_token),
        "roofline_seconds": least,
        "roofline_share": least / seconds,
    }
