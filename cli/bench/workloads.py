"""`podserve bench step` and `podserve bench serve`: the same workloads, in this process and over HTTP."""

import argparse
import asyncio
import contextlib
import dataclasses
import json
from collections.abc import Callable, Coroutine
from typing import Any

from podserve.api.errors import RequestError
from podserve.bench.benchmark import Benchmark, read_rates
from podserve.bench.load import Client, Workload
from podserve.bench.rates import Rates, measure_rates
from podserve.cli.generate import start_local_engine
from podserve.cli.options import add_settings, positive, read_settings
from podserve.cli.progress import console
from podserve.cli.serve import serving
from podserve.cli.tables import print_table
from podserve.config.errors import SetupError
from podserve.config.settings import Settings

Results = list[dict[str, Any]]
Run = Callable[[Client], Coroutine[Any, Any, Results]]
COLUMNS = {
    "users": "{users}",
    "in": "{input_len}",
    "out": "{output_len}",
    "tokens/s": "{output_tokens_per_second:.1f}",
    "TTFT ms\nmedian, p99": "{first_token_ms[median]:.0f}, {first_token_ms[p99]:.0f}",
    "TPOT ms\nmedian, p99": "{per_token_ms[median]:.2f}, {per_token_ms[p99]:.2f}",
    "share of\nroofline": "{roofline_share:.1%}",
}
EXPERT_COLUMNS = {"experts read a step,\nand if random": "{experts_read_share:.1%}, {experts_random_share:.1%}"}


def register(kinds: Any) -> None:
    _add_kind(kinds, "step", "The scheduler and the worker in this process, with no HTTP.", _measure_in_process)
    summary = "A server of MODEL, over HTTP: the one at --url, or else one started here."
    parser = _add_kind(kinds, "serve", summary, _measure_over_http)
    parser.add_argument("--url", help="Any OpenAI-compatible server. For another machine, give --rates.")


def _add_kind(kinds: Any, name: str, summary: str, measure: Callable[..., Results]) -> argparse.ArgumentParser:
    parser = kinds.add_parser(name, help=summary, description=summary)
    for flag, default, meaning in (
        ("--users", 1, "Requests at once. Several values make several workloads."),
        ("--input-len", 128, "Tokens in a prompt: one value, or one for each workload."),
        ("--output-len", 64, "Tokens in a completion, likewise."),
        ("--rounds", 1, "Requests from each user, likewise."),
    ):
        parser.add_argument(flag, type=positive, nargs="+", default=[default], metavar="N", help=meaning)
    parser.add_argument("--sampling", type=json.loads, default={}, metavar="JSON", help="Default: greedy.")
    parser.add_argument("--rates", metavar="FILE", help="Take the device's rates from an earlier --json report.")
    parser.add_argument("--json", action="store_true", help="Print the report as JSON.")
    parser.set_defaults(run=run, measure=measure)
    add_settings(parser)
    return parser


def run(arguments: argparse.Namespace) -> int:
    settings = read_settings(arguments)
    workloads = _read_workloads(arguments)
    arguments.sampling = _read_sampling(arguments.sampling)
    benchmark = Benchmark(settings)
    rates = get_rates(arguments.rates, settings)

    async def run_workloads(client: Client) -> Results:
        return [await benchmark.run(client, workload, rates) for workload in workloads]

    results = arguments.measure(arguments, settings, run_workloads)
    if arguments.json:
        report = {"model": settings.model_name, "rates": dataclasses.asdict(rates), "workloads": results}
        print(json.dumps(report, indent=2))
    else:
        _print(settings, benchmark.total_rates(rates), results)
    return 0


def get_rates(path: str | None, settings: Settings) -> Rates:
    if path:
        return read_rates(path, settings)
    console.print("Measuring this machine's copy bandwidth and matmul rate")
    return measure_rates(settings)


def _read_workloads(arguments: argparse.Namespace) -> list[Workload]:
    columns = arguments.users, arguments.input_len, arguments.output_len, arguments.rounds
    count = max(map(len, columns))
    if any(len(column) not in (1, count) for column in columns):
        raise SetupError(f"--users, --input-len, --output-len and --rounds must each have 1 or {count} values.")
    full_columns = [column * count if len(column) == 1 else column for column in columns]
    return [Workload(*row) for row in zip(*full_columns, strict=True)]


def _read_sampling(given: Any) -> dict[str, Any]:
    from podserve.api.openai.protocol import CompletionRequest

    try:
        sampling = {"temperature": 0, **given}
        CompletionRequest.parse({**sampling, "prompt": ""})
    except (RequestError, TypeError) as error:
        raise SetupError(f"--sampling must be an object of request parameters. {error}") from None
    return sampling


def _measure_in_process(arguments: argparse.Namespace, settings: Settings, run_workloads: Run) -> Results:
    from podserve.bench.clients import LocalClient

    with contextlib.closing(start_local_engine(settings)) as engine:
        return engine.call(run_workloads(LocalClient(engine.frontend, arguments.sampling))).result()


def _measure_over_http(arguments: argparse.Namespace, settings: Settings, run_workloads: Run) -> Results:
    from podserve.bench.clients import http_client

    async def measure(url: str) -> Results:
        async with http_client(url, settings.model_name, settings.key, arguments.sampling) as client:
            return await run_workloads(client)

    if arguments.url:
        return asyncio.run(measure(arguments.url))
    with serving(settings) as server:
        return asyncio.run(measure(server.url))


def _print(settings: Settings, rates: Rates, results: Results) -> None:
    print(f"{settings.model_name} in {rates.dtype}. {rates.describe()}")
    has_counts = all("experts_read_share" in figures for figures in results)
    print_table(COLUMNS | EXPERT_COLUMNS if has_counts else COLUMNS, results)
