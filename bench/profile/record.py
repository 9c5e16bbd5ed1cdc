"""Keeps a server at a workload's typical step, and traces it through `POST /profile`."""

import asyncio
import io
import zipfile
from typing import Any

from podserve.bench.benchmark import Benchmark
from podserve.bench.clients import HttpClient, Statuses
from podserve.bench.load import Workload
from podserve.bench.profile.trace import Trace
from podserve.bench.profile.xplane import read_events, read_programs
from podserve.bench.rates import Rates
from podserve.config.limits import MAX_TRACE_SECONDS
from podserve.protos.profile_pb2 import XSpace

TRACED_STEPS = 6
LEAST_SECONDS = 0.1
MOST_OUTPUT_TOKENS = 4096


async def record_steps(
    client: HttpClient, benchmark: Benchmark, workload: Workload, figures: dict[str, Any], rates: Rates
) -> Trace:
    """Full prefill steps if the workload is mostly those, and otherwise decodes. `figures` are from its timed run."""
    from podserve.bench.roofline import step_seconds  # It imports JAX.

    idle = await client.wait_for_engines(lambda engines: not any(map(_running, engines)))
    capacity, model = idle[0]["capacity"], benchmark.model
    step_tokens = min(capacity["max_num_batched_tokens"], workload.users * workload.input_len)
    if workload.is_mostly_prefill:
        seconds_per_step = figures["seconds"] * step_tokens / (workload.requests * workload.input_len)
        output_len, tokens_first = 1, 1
    else:
        seconds_per_step = figures["per_token_ms"]["median"] / 1000
        output_len = min(MOST_OUTPUT_TOKENS, capacity["max_model_len"] - workload.input_len)
        tokens_first = workload.users * workload.input_len

    async def user() -> None:
        while True:
            await client.complete(workload.prompt(model.network.vocab_size), output_len)

    async def trace() -> bytes:
        await client.wait_for_engines(lambda engines: _prefilled(engines) >= _prefilled(idle) + tokens_first)
        return await client.profile(min(max(TRACED_STEPS * seconds_per_step, LEAST_SECONDS), MAX_TRACE_SECONDS))

    tracing = asyncio.create_task(trace())
    tasks: list[asyncio.Task] = [tracing, *(asyncio.create_task(user()) for _ in range(workload.users))]
    try:
        await next(asyncio.as_completed(tasks))  # A user ends only by failing.
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    with zipfile.ZipFile(io.BytesIO(tracing.result())) as archive:
        space = XSpace.FromString(archive.read(min(name for name in archive.namelist() if name.endswith(".pb"))))
    kernels, events = read_events(space)
    programs = read_programs(space, kernels)
    rooflines = step_seconds(model, workload, benchmark.total_rates(rates), step_tokens)
    return Trace(str(workload), model.num_layers, *rooflines, kernels, events, programs, seconds_per_step)


def _running(engine: dict[str, Any]) -> int:
    return engine["waiting"] + sum(rank["running"] for rank in engine["ranks"])


def _prefilled(engines: Statuses) -> int:
    """By all together, since any of them may get a prompt."""
    return sum(engine["prompt_tokens_computed"] for engine in engines)
