"""`podserve bench scheduler`."""

import argparse
import dataclasses
import functools
import json
from typing import Any

from podserve.bench.simulator.head import CAPACITY, STREAMS, measure_head
from podserve.bench.simulator.rivals import SCHEDULERS
from podserve.bench.simulator.simulation import simulate
from podserve.bench.simulator.traffic import TRAFFIC, make_users
from podserve.cli.options import positive
from podserve.cli.progress import console
from podserve.cli.tables import print_table
from podserve.common.checkpoint.checkpoint import Checkpoint
from podserve.config.chips import GENERATIONS
from podserve.config.errors import SetupError
from podserve.config.settings import parse_settings
from podserve.scheduler.scheduler import Scheduler
from podserve.worker.distributed.device import keep_libtpu_idle

MAX_DP_SIZE = 64
RUNNING = (64, 256, 1024)


def register(kinds: Any) -> None:
    summary = "The scheduler against simulated workers, beside two rivals, and the engine's real CPU time."
    parser = kinds.add_parser("scheduler", help=summary, description=summary)
    add = parser.add_argument
    add("model", metavar="MODEL", nargs="?", help="Only its shape is used. Default: that of Llama-3.1-8B.")
    add(
        "--data-parallel-size",
        type=positive,
        default=8,
        metavar="N",
        help=f"DP ranks, up to {MAX_DP_SIZE}. Default: 8.",
    )
    add("--pipeline-parallel-size", type=positive, default=1, metavar="N", help="PP stages. Default: 1.")
    add("--prefill-ranks", type=positive, metavar="N", help="Also run with so many DP ranks in a prefill engine.")
    add("--chip", choices=GENERATIONS, default="v6e", help="Each DP rank has one in each PP stage. Default: v6e.")
    parts = [*TRAFFIC, "head"]
    add("--workload", choices=parts, nargs="+", default=parts, help="head is the CPU time. Default: all.")
    add("--seed", type=int, default=0, help="Seeds the workloads. Default: 0.")
    add("--json", action="store_true", help="Print the report as JSON.")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    keep_libtpu_idle()
    # These import JAX, which other commands need not wait for.
    from podserve.bench.reference_model import LLAMA_8B
    from podserve.bench.simulator.costs import CostModel
    from podserve.worker.loader.abstract_model import AbstractModel, build_model

    dp_size, pp_size = arguments.data_parallel_size, arguments.pipeline_parallel_size
    if dp_size > MAX_DP_SIZE:
        raise SetupError(
            f"--data-parallel-size {dp_size} is more than the {MAX_DP_SIZE} DP ranks that can be simulated."
        )
    prefill_dp_size = arguments.prefill_ranks or 0
    if prefill_dp_size >= dp_size:
        raise SetupError(f"--prefill-ranks {prefill_dp_size} leaves none of the {dp_size} DP ranks to decode.")
    is_default_model = arguments.model is None
    settings = parse_settings({"model": "Llama-3.1-8B" if is_default_model else arguments.model})
    model = AbstractModel.from_config(LLAMA_8B) if is_default_model else build_model(Checkpoint(settings))
    costs_of = functools.partial(CostModel, settings.model_name, model, GENERATIONS[arguments.chip], pp_size=pp_size)
    costs = costs_of(dp_size)
    report: dict[str, Any] = {
        "model": settings.model_name,
        "chip": arguments.chip,
        "ranks": dp_size,
        "stages": pp_size,
        "seed": arguments.seed,
        "cache_tokens": costs.cache_tokens,
        "workloads": [],
        "head": [],
    }
    for workload in dict.fromkeys(arguments.workload):
        console.print(f"Running {workload}")
        if workload == "head":
            report["head"] = [dataclasses.asdict(times) for times in measure_head(RUNNING)]
            continue
        users = make_users(workload, dp_size, arguments.seed)
        runs = {name: simulate(scheduler(costs.capacity), costs, users) for name, scheduler in SCHEDULERS.items()}
        if prefill_dp_size:
            decode = costs_of(dp_size - prefill_dp_size)
            runs["disaggregated"] = simulate(Scheduler(decode.capacity), decode, users, costs_of(prefill_dp_size))
        for name, figures in runs.items():
            report["workloads"].append({"workload": workload, "scheduler": name, **dataclasses.asdict(figures)})
    if arguments.json:
        print(json.dumps(report, indent=2))
    else:
        _print(report)
    return 0


def _print(report: dict[str, Any]) -> None:
    if report["workloads"]:
        print(
            "{model} on {chip}, DP {ranks}, PP {stages}, {cache_tokens:,} tokens of KV cache a DP rank.".format(
                **report
            )
        )
        columns = {
            "workload": "{workload}",
            "scheduler": "{scheduler}",
            "tokens/s": "{output_tokens_per_second:,.0f}",
            "p99\nTTFT, ms": "{first_token_p99_ms:,.0f}",
            "p99\nITL, ms": "{per_token_p99_ms:,.1f}",
            "padding": "{padding:.1%}",
            "cache\nhits": "{cache_hits:.1%}",
            "stages\nidle": "{idle:.1%}",
            "idle at\nfull load": "{idle_under_load:.1%}",
        }
        print_table(columns, report["workloads"])
    if report["head"]:
        print(f"The engine's real CPU time for a step, with {CAPACITY.dp_size} DP ranks and {STREAMS} gRPC streams.")
        columns = {"running": "{running}", "in all, ms": "{step_ms:.2f}", "scheduling, ms": "{scheduling_ms:.2f}"}
        print_table(columns, report["head"])
