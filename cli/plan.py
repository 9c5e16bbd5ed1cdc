"""`podserve plan`."""

import argparse
import dataclasses
import json
from pathlib import Path
from typing import Any

from podserve.cli.options import add_settings, read_settings
from podserve.cli.plan_schemes import describe_schemes, scheme_lines
from podserve.cli.progress import console
from podserve.cluster.launcher.files import write_launch_files
from podserve.cluster.planner.compiling import compile_plan
from podserve.cluster.planner.planner import PARALLEL, Plan, Planner
from podserve.common.checkpoint.checkpoint import Checkpoint
from podserve.common.tables import format_table
from podserve.config.chips import read_slice_type
from podserve.config.cuts import WHOLE
from podserve.config.errors import SetupError
from podserve.config.settings import flag
from podserve.config.sizing import GIB, weight_bytes

BOOT_DISK = 100 * GIB
Report = dict[str, Any]


def register(commands: Any) -> None:
    summary = "List the layouts of MODEL that fit a type of TPU slice, best first. It needs only config.json."
    parser = commands.add_parser("plan", help=summary, description=summary)
    parser.add_argument(
        "--compile", action="store_true", help="Compile the best layout's step with the TPU compiler. It needs no TPU."
    )
    parser.add_argument("--write", type=Path, metavar="DIR", help="Write the files that launch the best layout.")
    parser.add_argument("--spot", action="store_true", help="In those files, ask for spot TPU hosts.")
    parser.add_argument("--json", action="store_true", help="Print the report as JSON.")
    parser.set_defaults(run=run)
    add_settings(parser)


def run(arguments: argparse.Namespace) -> int:
    settings = read_settings(arguments)
    if not settings.tpu:
        raise SetupError("Say which type of slice to plan for, as in --tpu v6e-16.")
    if arguments.spot and not arguments.write:
        raise SetupError("--spot changes only the launch files. Give --write DIR too.")
    tpu, checkpoint = read_slice_type(settings.tpu), Checkpoint(settings)
    _ = tpu.topology  # It refuses a size that no slice has.
    plans = Planner(settings, checkpoint.spec).plans(tpu)
    layouts = [_describe(plan, checkpoint) for plan in plans]
    # Before the compile, so that what stops the files does not waste it.
    files = write_launch_files(arguments.write, plans[0].settings, arguments.spot) if arguments.write else []
    if arguments.compile:
        console.print(f"Compiling for {tpu.name}. A large model takes minutes.")
        layouts[0] |= compile_plan(plans[0])
    report: Report = {"model": settings.model_name, "tpu": tpu.name, "layouts": layouts, "files": list(map(str, files))}
    report["quantization"] = describe_schemes(checkpoint.spec, plans[0].layout.split, tpu.generation)
    print(json.dumps(report, indent=2) if arguments.json else "\n".join(_lines(plans[0], report)))
    return 0


def _describe(plan: Plan, checkpoint: Checkpoint) -> Report:
    per_chip, sizes = plan.tpu.generation.devices_per_chip, plan.sizes
    stored = "float32" if "float32" in map(checkpoint.config.get, ("dtype", "torch_dtype")) else "bfloat16"
    on_disk = "://" not in plan.settings.model and plan.settings.load_format != "dummy"
    files = max(weight_bytes(checkpoint.stored_spec, stage, WHOLE, stored) for stage in plan.stages)
    return {
        "tensor_parallel_size": plan.layout.tp_size,
        "data_parallel_size": plan.layout.dp_size,
        "pipeline_parallel_size": plan.layout.pp_size,
        "hosts_per_stage": plan.layout.hosts,
        "enable_expert_parallel": plan.layout.expert_parallel,
        "slices": plan.layout.slices,
        "weight_bytes_per_chip": per_chip * plan.weight_bytes,
        "cache_bytes_per_chip": per_chip * plan.cache_bytes,
        # A host reads only its slices, but downloads whole files.
        "disk_bytes_per_host": on_disk * files,
        "max_sequences": plan.sequences(sizes.max_model_len),
        "typical_sequences": plan.sequences(plan.bound.context),
        "max_model_len": sizes.max_model_len,
        "block_size": sizes.block_size,
        "num_blocks": sizes.blocks,
        "pools": sizes.pools,
        "bound": dataclasses.asdict(plan.bound),
    }


def _cells(layout: Report, experts: bool) -> dict[str, str]:
    bound = layout["bound"]
    return {
        "TP": str(layout["tensor_parallel_size"]),
        "DP": str(layout["data_parallel_size"]),
        "PP": str(layout["pipeline_parallel_size"]),
        **({"EP": "yes" if layout["enable_expert_parallel"] else "no"} if experts else {}),
        "Slices": str(layout["slices"]),
        "Weights": f"{layout['weight_bytes_per_chip'] / GIB:.1f}",
        "Cache": f"{layout['cache_bytes_per_chip'] / GIB:.1f}",
        "Disk": f"{layout['disk_bytes_per_host'] / GIB:.1f}",
        "Sequences": f"{layout['max_sequences']:,} x {layout['max_model_len']:,}",
        "Decoding": f"{bound['sequences']:,}",
        "Tokens/s bound": f"{bound['tokens_per_second']:,}",
        "Limit": bound["limited_by"],
    }


def _lines(best: Plan, report: Report) -> list[str]:
    layouts, tpu = report["layouts"], best.tpu
    cells = [_cells(layout, experts=any(each["enable_expert_parallel"] for each in layouts)) for layout in layouts]
    rows = [list(cells[0]), *(list(row.values()) for row in cells)]
    given = {flag(name): value for name in PARALLEL if (value := getattr(best.settings, name))}
    flags = " ".join(name if value is True else f"{name} {value}" for name, value in given.items())
    lines = [
        f"{report['model']} on {tpu.name}, best first:",
        "",
        format_table(rows[0], rows[1:], justify="right"),
        "",
        "Weights and Cache are GiB on a chip of the fullest stage, and Disk is GiB on a host.",
        "Sequences is how many of the longest context the cache holds.",
        f"The bound is a roofline, not a forecast: the Decoding sequences have {best.bound.context:,} tokens each, "
        "and nothing is prefilled.",
        *scheme_lines(report["quantization"]),
    ]
    if len(pools := layouts[0]["pools"]) > 1:
        listed = ", ".join(f"{blocks:,} {kind}" for kind, blocks in pools.items())
        lines.append(
            f"A rank of the best layout has {listed} blocks, divided for --typical-context {best.bound.context}. "
            f"All ranks hold {layouts[0]['typical_sequences']:,} sequences of that length."
        )
    if layouts[0]["disk_bytes_per_host"] > BOOT_DISK:
        lines.append(
            f"The weights exceed a TPU VM's boot disk of {BOOT_DISK // GIB} GiB. Serve from a bucket (gs://…), which "
            "needs no disk."
        )
    slices = f", on {best.layout.slices} slices" if best.layout.slices > 1 else ""
    lines += ["", f"Best{slices}: --tpu {tpu.name} {flags}", *_compiled_lines(layouts[0])]
    return lines + [f"Wrote {path}" for path in report["files"]]


def _compiled_lines(layout: Report) -> list[str]:
    lines = []
    for stage in layout.get("compiled_stages", ()):
        lines.append(f"Compiled layers {stage['layers'][0]}-{stage['layers'][1] - 1}; {'; '.join(stage['kernels'])}")
        for name, program in stage["programs"].items():
            counts = {"kernel call": program["kernel_calls"], **program["collectives"]}
            found = "".join(f", {count} {kind}{'s' * (count > 1)}" for kind, count in counts.items() if count)
            lines.append(f"  {name}: {program['temp_bytes'] / 2**20:,.0f} MiB of temporaries{found}")
    return lines
