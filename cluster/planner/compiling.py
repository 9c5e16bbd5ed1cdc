"""Puts a plan to the real TPU compiler, which needs no TPU. It runs in a child, so this process loads no JAX."""

import importlib.util
import json
import os
import pickle
import subprocess
import sys
from collections import Counter
from typing import Any

from podserve.cluster.planner.planner import Plan
from podserve.config.errors import SetupError

# libtpu asks a cloud metadata address about whatever these leave unsaid. They need not match the planned slice.
NO_TPU = {
    "JAX_PLATFORMS": "cpu",
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v6e-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",  # A server may hold this machine's own TPU.
    "TPU_LOG_DIR": "disabled",
}


def compiler_environment() -> dict[str, str]:
    """Variables for a process that loads libtpu only to compile. Those of a real TPU host would contradict ours."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("TPU_", "MEGASCALE_"))}
    return kept | NO_TPU


def compile_plan(plan: Plan) -> dict[str, Any]:
    """What the compiler makes of the largest step on the first stage, the last and the fullest."""
    if not importlib.util.find_spec("libtpu"):
        raise SetupError("--compile needs the TPU compiler. Install the tpu extra: pip install '.[tpu]'.")
    stages = [index for index, stage in enumerate(plan.stages) if stage.first or stage.last or stage == plan.fullest]
    job = plan.settings, stages, plan.sizes
    child = subprocess.run(
        [sys.executable, "-P", "-m", "podserve.worker.compilation.ahead"],
        input=pickle.dumps(job),
        env=compiler_environment(),
        capture_output=True,
    )
    if child.returncode:
        last_words = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise SetupError(f"The TPU compiler ended with status {child.returncode}. {last_words}")
    reply = json.loads(child.stdout.splitlines()[-1])
    if error := reply.get("error"):
        full = "out of memory on hbm" in error.lower()
        cure = " Lower --gpu-memory-utilization, --num-blocks or --max-num-batched-tokens." if full else ""
        raise SetupError(f"The step does not compile for {plan.tpu.name}: {error.rstrip('.')}.{cure}")
    programs = [program for stage in reply["stages"] for program in stage["programs"].values()]
    return {
        "temp_bytes": max(program["temp_bytes"] for program in programs),
        "collectives": sum((Counter(program["collectives"]) for program in programs), Counter()),
        "kernels": {
            "chosen": sorted({choice for stage in reply["stages"] for choice in stage["kernels"]}),
            "calls": sum(program["kernel_calls"] for program in programs),
        },
        "compiled_stages": reply["stages"],
    }
