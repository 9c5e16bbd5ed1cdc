"""Keeps a server at a workload's typical step, and traces it through `POST /profile`."""

import asyncio
import io
import zipfile
from collections.abc import Callable
from typing import Any

from podserve.bench.benchmark import Benchmark
from podserve.bench.clients import HttpClient
from podserve.bench.load import Workload
from podserve.bench.profile.trace import Trace
from podserve.bench.profile.xplane import read_events, read_programs
from podserve.bench.rates import Rates
from podserve.config.limits import MAX_TRACE_SECONDS
from podserve.protos.profile_pb2 import XSpace

TRACED_STEPS = 6
LEAST_SECONDS = 0.1
POLL_SECONDS = 0.02
MOST_OUTPUT_TOKENS = 4096


async def record_steps(
    client: HttpClient, benchmark: Benchmark, workload: Workload, figures: dict[str, Any], rates: Rates
) -> Trace:
    """Full prefill steps if the workload is mostly those, and otherwise decodes. `figures` are from its timed run."""
    from podserve.bench.roofline import step_seconds  # It imports JAX.

    idle = await _wait_for(client, lambda engine: not _running(engine))
    capacity, model = idle["capacity"], benchmark.model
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
        prefilled = idle["prompt_tokens_computed"] + tokens_first
        await _wait_for(client, lambda engine: engine["prompt_tokens_computed"] >= prefilled)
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
    programs = read_programs(space, {kernel.get("hlo_module", "") for kernel in kernels})
    rooflines = step_seconds(model, workload, benchmark.total_rates(rates), step_tokens)
    return Trace(str(workload), model.num_layers, *rooflines, kernels, events, programs, seconds_per_step)


def _running(engine: dict[str, Any]) -> int:
    return engine["waiting"] + sum(rank["running"] for rank in engine["ranks"])


async def _wait_for(client: HttpClient, condition: Callable[[dict[str, Any]], bool]) -> dict[str, Any]:
    """The first engine's status, once it meets the condition."""
    while True:
        engine, *_ = await client.engines()
        if condition(engine):
            return engine
        await asyncio.sleep(POLL_SECONDS)
