"""Compiles a stage's largest step for a TPU slice that is not here.

It runs as a process of its own, in the environment that `cluster/planner/compiling.py` gives it. A pickled job comes on
standard input, and a line of JSON goes to standard output.
"""

import dataclasses
import json
import pickle
import re
import sys
from collections import Counter
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.topologies import get_topology_desc

from podserve.config.chips import SliceType
from podserve.config.model import ModelSpec
from podserve.config.parallel import Layout
from podserve.config.sizing import Sizes
from podserve.config.stages import Stage
from podserve.worker.distributed.mesh import StageMesh
from podserve.worker.loader.parameters import list_parameters
from podserve.worker.models import build_model
from podserve.worker.quantization.quantizer import Quantizer
from podserve.worker.runner.programs import Programs
from podserve.worker.sampling.sampler import Truncation

COLLECTIVE = re.compile(r" (all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)(?:-start)?\(")


def stage_devices(tpu: SliceType, layout: Layout) -> list[jax.Device]:
    """A stage on one host sees that host as a whole slice."""
    generation, chips = tpu.generation, tpu.chips if layout.hosts > 1 else tpu.chips // tpu.hosts
    topology = dataclasses.replace(tpu, chips=chips).topology
    options: dict[str, Any] = {"chips_per_host_bounds": (1, 1, 1)} if chips == 1 else {}
    if generation.compiler_name == "v4":  # Its two cores are one device on a real host, but not here by default.
        options["chip_config_name"] = "megacore"
    devices = get_topology_desc(f"{generation.compiler_name}:{topology}", "tpu", **options).devices
    return devices[: layout.tp_size * layout.dp_size]


class LargestStep(Programs):
    """The programs that need the most memory. The others would take minutes more."""

    def largest(self) -> dict[str, int]:
        sampling = ("head", Truncation.TOP_K_TOP_P.program) if self.stage.last else ()
        return {"backbone": self.sizes.token_buckets[-1]} | dict.fromkeys(sampling, self.sizes.batch_buckets[-1])

    def _jobs(self, weights: list[Any]) -> Iterator[Any]:
        return (job for job in super()._jobs(weights) if job[0] in self.largest().items())


def compile_stage(spec: ModelSpec, stage: Stage, sizes: Sizes, mesh: StageMesh, dtype: jnp.dtype) -> dict[str, Any]:
    model, quantizer = build_model(spec, stage), Quantizer(mesh, dtype)
    weights = list(map(quantizer.type, list_parameters(model)))
    programs = LargestStep(model, sizes, mesh, dtype)
    programs.compile(weights, lambda done, total: None)
    return {
        "layers": [stage.layers.start, stage.layers.stop],
        "kernels": [*programs.choices, *quantizer.choices],
        "programs": {name: _inspect(programs[name, size]) for name, size in programs.largest().items()},
    }


def _inspect(program: jax.stages.Compiled) -> dict[str, Any]:
    text = program.as_text() or ""
    memory: Any = program.memory_analysis()
    return {
        "temp_bytes": memory.temp_size_in_bytes,
        "argument_bytes": memory.argument_size_in_bytes,
        "code_bytes": memory.generated_code_size_in_bytes,
        "collectives": Counter(COLLECTIVE.findall(text)),
        "kernel_calls": text.count('custom_call_target="tpu_custom_call"'),
    }


def main() -> None:
    spec, tpu, layout, stages, sizes, dtype, kernel_config = pickle.load(sys.stdin.buffer)
    try:
        mesh = StageMesh(stage_devices(tpu, layout), layout.dp_size, layout.expert_parallel, kernel_config)
        reply: dict[str, Any] = {
            "stages": [compile_stage(spec, stage, sizes, mesh, jnp.dtype(dtype)) for stage in stages]
        }
    except Exception as error:  # The compiler's messages run to pages, and the first line has the cause.
        reply = {"error": (str(error).strip() or repr(error)).splitlines()[0]}
    print(json.dumps(reply))


if __name__ == "__main__":
    main()
