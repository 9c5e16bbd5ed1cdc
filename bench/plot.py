"""Plot throughput against latency from a report of `podserve bench --json`, a point a workload. It needs matplotlib.

python -m podserve.bench.plot REPORT.json PICTURE.png
"""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure


def main() -> None:
    report = json.loads(Path(sys.argv[1]).read_text())
    workloads = report["workloads"]
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    rates = [it["output_tokens_per_second"] for it in workloads]
    panels = figure.subplots(1, 2, sharey=True)
    for axes, key, name in zip(
        panels, ("per_token_ms", "first_token_ms"), ("per token", "to first token"), strict=True
    ):
        times = [it[key]["median"] for it in workloads]
        axes.loglog(times, rates, marker="o")
        for workload, *point in zip(workloads, times, rates, strict=True):
            axes.annotate(workload["users"], point, xytext=(6, -10), textcoords="offset points")
        axes.set_xlabel(f"Median time {name}, ms")
        axes.margins(0.1)
        axes.grid(alpha=0.3)
        for axis in axes.xaxis, axes.yaxis:
            low, high = axis.get_view_interval()
            ticks = [digit * 10**power for power in range(6) for digit in (1, 2, 5) if low <= digit * 10**power <= high]
            axis.set_ticks(ticks, [f"{tick:,}" for tick in ticks])
        axes.minorticks_off()
    panels[0].set_ylabel("Output tokens/s")
    lengths = "{input_len:,} tokens in and {output_len:,} out".format(**workloads[0])
    figure.suptitle(f"{report['rates']['device']}, {lengths}, by number of users")
    figure.savefig(sys.argv[2], dpi=100, metadata={"Software": None})


if __name__ == "__main__":
    main()
