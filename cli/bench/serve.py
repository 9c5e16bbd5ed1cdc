"""`podserve bench`."""

import argparse
import asyncio
import contextlib
import dataclasses
import json
import math
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any

from podserve.api.errors import RequestError
from podserve.bench.load import Ask, run_workload
from podserve.bench.rates import measure_rates
from podserve.bench.roofline import Rates, Workload, roofline_seconds
from podserve.cli.bench import kernels as bench_kernels
from podserve.cli.bench import scheduler as bench_scheduler
from podserve.cli.generate import start_local_engine
from podserve.cli.options import add_settings, positive, read_settings
from podserve.cli.progress import console
from podserve.cli.serve import serving
from podserve.cli.tables import print_table
from podserve.common.checkpoint.checkpoint import Checkpoint
from podserve.config.errors import SetupError
from podserve.config.parallel import choose_layout, engine_roles
from podserve.config.settings import Settings

Results = list[dict[str, Any]]
Load = Callable[[Ask], Coroutine[Any, Any, Results]]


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
    from podserve.api.openai.protocol import CompletionRequest

    settings, workloads = read_settings(arguments), _workloads(arguments)
    try:
        arguments.sampling = {"temperature": 0, **arguments.sampling}
        CompletionRequest.parse({**arguments.sampling, "prompt": ""})
    except (RequestError, TypeError) as error:
        raise SetupError(f"--sampling must be an object of request parameters. {error}") from None
    layouts = {role: choose_layout(own) for role, own in engine_roles(settings).items()}
    checkpoint = Checkpoint(settings)  # A wrong name should not wait for the measurement.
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
    spec, together, weights = checkpoint.spec, rates.times(devices), _weights_dtype(checkpoint, settings, rates)

    async def load(ask: Ask) -> Results:
        return [await run_workload(ask, it, spec, roofline_seconds(spec, it, together, weights)) for it in workloads]

    results = arguments.measure(arguments, settings, load)
    if arguments.json:
        print(
            json.dumps(
                {"model": settings.model_name, "rates": dataclasses.asdict(rates), "workloads": results}, indent=2
            )
        )
    else:
        _print(settings, together, results)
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


def _weights_dtype(checkpoint: Checkpoint, settings: Settings, rates: Rates) -> str:
    """A CPU does not widen what is stored in bfloat16."""
    stored = checkpoint.config.get("dtype") or checkpoint.config.get("torch_dtype")
    narrow = rates.device == "cpu" and settings.load_format != "dummy" and stored == "bfloat16"
    return "bfloat16" if narrow else rates.dtype


def _measure_in_process(arguments: argparse.Namespace, settings: Settings, load: Load) -> Results:
    from podserve.bench.clients import local_client

    with contextlib.closing(start_local_engine(settings)) as engine:
        return engine.call(load(local_client(engine.frontend, arguments.sampling))).result()


def _measure_over_http(arguments: argparse.Namespace, settings: Settings, load: Load) -> Results:
    from podserve.bench.clients import http_client

    async def measure(url: str) -> Results:
        async with http_client(url, settings.model_name, settings.key, arguments.sampling) as ask:
            return await load(ask)

    if arguments.url:
        return asyncio.run(measure(arguments.url))
    with serving(settings) as server:
        return asyncio.run(measure(server.url))


def _print(settings: Settings, rates: Rates, results: Results) -> None:
    print(
        f"{settings.model_name} in {rates.dtype}. Roofline of {rates.device}: "
        f"copy {rates.copy_bytes_per_second / 1e9:,.1f} GB/s, "
        f"matmul {rates.matmul_flops_per_second / 1e12:.4g} TFLOP/s."
    )
    columns = {
        "users": "{users}",
        "in": "{input_len}",
        "out": "{output_len}",
        "tokens/s": "{output_tokens_per_second:.1f}",
        "first token ms\nmedian, p99": "{first_token_ms[median]:.0f}, {first_token_ms[p99]:.0f}",
        "per token ms\nmedian, p99": "{per_token_ms[median]:.2f}, {per_token_ms[p99]:.2f}",
        "share of\nroofline": "{roofline_share:.1%}",
    }
    print_table(columns, results)
