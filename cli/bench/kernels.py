"""`podserve bench kernels`."""

import argparse
import json
from typing import Any

from podserve.cli.progress import console
from podserve.config.settings import Settings
from podserve.worker.distributed.device import start_jax


def register(kinds: Any) -> None:
    summary = "Check each kernel against its XLA reference on this machine's accelerator, and time it."
    parser = kinds.add_parser("kernels", help=summary, description=summary)
    parser.add_argument("--json", action="store_true", help="Print the report as JSON.")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    device = start_jax(Settings(model="none"))[0]
    from podserve.bench.kernels import check_kernels  # It imports JAX, whose environment is now set.

    console.print(f"Attention kernels on {device.device_kind}")
    results = []
    for result in check_kernels(device):
        results.append(result)
        if arguments.json:  # Standard output is for the report alone.
            console.print(_describe(result))
        else:
            print(_describe(result))
    if arguments.json:
        print(json.dumps({"device": device.device_kind, "results": results}, indent=2))
    verdicts = [result["verdict"] for result in results]
    bad = verdicts.count("wrong") + verdicts.count("failed")
    if bad:
        console.print(f"{bad} of these runs went wrong. Do not serve on this device.", style="bold red")
    elif "right" in verdicts:
        console.print(f"All {verdicts.count('right')} runs match the reference.", style="bold green")
    else:
        console.print("This device runs only the reference, so nothing was compared.", style="yellow")
    return 1 if bad else 0


def _describe(result: dict[str, Any]) -> str:
    line = f"{result['case']:<34}{result['kernel']:<30}{result['verdict']:<10}"
    if "seconds" in result:
        line += f"{result['seconds'] * 1e3:9.3f} ms {result['bytes_per_second'] / 1e9:7.1f} GB/s"
        line += f" {result['flops_per_second'] / 1e12:7.2f} TFLOP/s  "
    if "error" in result:
        line += f"error {result['error']:.4f}"
    return (line + result.get("reason", "")).rstrip()
