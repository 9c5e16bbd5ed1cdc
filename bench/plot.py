"""Plot throughput against latency from `podserve bench --json`, one point a workload. It needs matplotlib."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

TICKS = [digit * 10**power for power in range(6) for digit in (1, 2, 5)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path, metavar="REPORT.json")
    parser.add_argument("picture", metavar="PICTURE.png")
    arguments = parser.parse_args()
    report = json.loads(arguments.report.read_text())
    workloads = report["workloads"]
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    rates = [workload["output_tokens_per_second"] for workload in workloads]
    panels = figure.subplots(1, 2, sharey=True)
    for axes, key, name in zip(panels, ("per_token_ms", "first_token_ms"), ("TPOT", "TTFT"), strict=True):
        times = [workload[key]["median"] for workload in workloads]
        axes.loglog(times, rates, marker="o")
        for workload, *point in zip(workloads, times, rates, strict=True):
            axes.annotate(workload["users"], point, xytext=(6, -10), textcoords="offset points")
        axes.set_xlabel(f"Median {name}, ms")
        axes.margins(0.1)
        axes.grid(alpha=0.3)
        for axis in axes.xaxis, axes.yaxis:
            low, high = axis.get_view_interval()
            ticks = [tick for tick in TICKS if low <= tick <= high]
            axis.set_ticks(ticks, [f"{tick:,}" for tick in ticks])
        axes.minorticks_off()
    panels[0].set_ylabel("Output tokens/s")
    lengths = "{input_len:,} tokens in and {output_len:,} out".format(**workloads[0])
    figure.suptitle(f"{report['rates']['device']}, {lengths}, by number of users")
    figure.savefig(arguments.picture, dpi=100, metadata={"Software": None})


if __name__ == "__main__":
    main()
