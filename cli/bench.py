"""`podserve bench`."""

import argparse
import asyncio
import contextlib
import dataclasses
import json
import math
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

from ..api.errors import RequestError
from ..bench.load import run_workload
from ..bench.rates import measure_rates
from ..bench.roofline import Rates, Workload
from ..config.checkpoint import Checkpoint
from ..config.errors import SetupError
from ..config.layout import choose_layout, engine_roles
from ..config.settings import Settings
from . import bench_kernels, bench_scheduler
from .generate import start_local_engine
from .options import add_settings, positive, read_settings
from .progress import console
from .serve import serving

Results = list[dict[str, Any]]


def register(commands: Any) -> None:
    summary = "Measure speed, as a share of the device's roofline."
    kinds = commands.add_parser("bench", help=summary, description=summary).add_subparsers(
        required=True, metavar="KIND"
    )
    for name, measure, summary in (
        ("step", _measure_in_process, "The scheduler and the worker in this process, with no HTTP."),
        ("serve", _measure_over_http, "A server of MODEL, over HTTP: the one at --url, or else one started here."),
    ):
        parser = kinds.add_parser(name, help=summary, description=summary)
        for flag, default, meaning in (
            ("--users", 1, "Requests at once. Several values make several workloads."),
            ("--input-len", 128, "Tokens in a prompt: one value, or one for each workload."),
            ("--output-len", 64, "Tokens in an answer, likewise."),
            ("--rounds", 1, "Requests from each user, likewise."),
        ):
            parser.add_argument(flag, type=positive, nargs="+", default=[default], metavar="N", help=meaning)
        parser.add_argument("--sampling", type=json.loads, default={}, metavar="JSON", help="Default: greedy.")
        parser.add_argument("--rates", metavar="FILE", help="Take the device's rates from an earlier --json report.")
        parser.add_argument("--json", action="store_true", help="Print the report as JSON.")
        if name == "serve":
            parser.add_argument("--url", help="Any OpenAI-compatible server. For another machine, give --rates.")
        parser.set_defaults(run=run, measure=measure)
        add_settings(parser)
    bench_kernels.register(kinds)
    bench_scheduler.register(kinds)


def run(arguments: argparse.Namespace) -> int:
    from ..api.schemas import CompletionRequest

    settings, workloads = read_settings(arguments), _workloads(arguments)
    try:
        arguments.sampling = {"temperature": 0, **arguments.sampling}
        CompletionRequest.parse({**arguments.sampling, "prompt": ""})
    except (RequestError, TypeError) as error:
        raise SetupError(f"--sampling must be an object of request parameters. {error}") from None
    layouts = {role: choose_layout(own) for role, own in engine_roles(settings).items()}
    Checkpoint(settings)  # A wrong name should not wait for the measurement.
    rates = _read_rates(arguments.rates) if arguments.rates else None
    if rates and settings.dtype not in ("auto", rates.dtype):
        raise SetupError(f"{arguments.rates} was measured in {rates.dtype}, not {settings.dtype}.")
    if not rates:
        console.print("Measuring this machine's copy bandwidth and matmul rate")
        rates = measure_rates(settings)
    # A CPU's virtual devices are all the same cores.
    counts = (settings.prefill_engines if role == "prefill" else settings.engines for role in layouts)
    each = (layout.devices_per_host * layout.workers for layout in layouts.values())
    devices = 1 if rates.device == "cpu" else int(math.sumprod(counts, each))
    results = arguments.measure(arguments, settings, workloads, rates.times(devices))
    if arguments.json:
        print(
            json.dumps(
                {"model": settings.model_name, "rates": dataclasses.asdict(rates), "workloads": results}, indent=2
            )
        )
    else:
        _print(settings, rates.times(devices), results)
    return 0


def _workloads(arguments: argparse.Namespace) -> list[Workload]:
    columns = arguments.users, arguments.input_len, arguments.output_len, arguments.rounds
    count = max(map(len, columns))
    if any(len(column) not in (1, count) for column in columns):
        raise SetupError(f"--users, --input-len, --output-len and --rounds must each have 1 or {count} values.")
    return [Workload(*(column[index % len(column)] for column in columns)) for index in range(count)]


def _read_rates(path: str) -> Rates:
    try:
        return Rates(**json.loads(Path(path).read_bytes())["rates"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise SetupError(f"{path} is not a report of `podserve bench --json`: {error!r}") from None


def _measure_in_process(
    arguments: argparse.Namespace, settings: Settings, workloads: list[Workload], rates: Rates
) -> Results:
    from ..bench.clients import local_client

    spec = Checkpoint(settings).spec
    with contextlib.closing(start_local_engine(settings)) as engine:
        ask = local_client(engine.frontend, arguments.sampling)
        return [engine.call(run_workload(ask, workload, spec, rates)).result() for workload in workloads]


def _measure_over_http(
    arguments: argparse.Namespace, settings: Settings, workloads: list[Workload], rates: Rates
) -> Results:
    from ..bench.clients import http_client

    spec = Checkpoint(settings).spec

    async def measure(url: str) -> Results:
        async with http_client(url, settings.model_name, settings.key, arguments.sampling) as ask:
            return [await run_workload(ask, workload, spec, rates) for workload in workloads]

    if arguments.url:
        return asyncio.run(measure(arguments.url))
    with serving(settings) as server:
        return asyncio.run(measure(server.url))


def _print(settings: Settings, rates: Rates, results: Results) -> None:
    headings = (
        "users",
        "in",
        "out",
        "tokens/s",
        "first token ms\nmedian, p99",
        "per token ms\nmedian, p99",
        "share of\nroofline",
    )
    table = Table(*headings, box=None)
    for result in results:
        table.add_row(
            *(str(result[name]) for name in ("users", "input_len", "output_len")),
            f"{result['output_tokens_per_second']:.1f}",
            "{median:.0f}, {p99:.0f}".format(**result["first_token_ms"]),
            "{median:.2f}, {p99:.2f}".format(**result["per_token_ms"]),
            f"{result['roofline_share']:.1%}",
        )
    print(
        f"{settings.model_name} in {rates.dtype}. Roofline of {rates.device}: "
        f"copy {rates.copy_bytes_per_second / 1e9:,.1f} GB/s, "
        f"matmul {rates.matmul_flops_per_second / 1e12:.4g} TFLOP/s."
    )
    Console().print(table)
