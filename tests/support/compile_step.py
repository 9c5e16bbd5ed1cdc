"""Compiles a quantized model's step for a TPU, and reports its arguments and any wide copy of a quantized matrix.

It is a process of its own, since libtpu reads its variables once. Its argument is the settings, as JSON.
"""

import json
import math
import os
import re
import sys

from podserve.cluster.planner.compiling import NO_TPU

os.environ.update(NO_TPU)

import jax
import jax.numpy as jnp

from podserve.cluster.planner.planner import Planner
from podserve.common.checkpoint.checkpoint import Checkpoint
from podserve.config.chips import read_slice_type
from podserve.config.settings import parse_settings
from podserve.kernels.quantized_matmul.base import QuantizedMatrix
from podserve.worker.compilation.ahead import LargestStep, stage_devices
from podserve.worker.distributed.mesh import StageMesh, shard_shape
from podserve.worker.loader.parameters import list_parameters
from podserve.worker.models import build_model
from podserve.worker.quantization.quantizer import Quantizer


class Backbone(LargestStep):
    def largest(self):
        return {"backbone": self.sizes.token_buckets[-1]}


def stored_results(text):
    """The shapes of the wide arrays that operations write. Inside a fusion, nothing is written."""
    fused = set(re.findall(r" fusion\(.*calls=(%[\w.-]+)", text))
    for computation in text.split("\n\n"):
        if computation.strip().partition(" ")[0] not in fused:
            for result, operation in re.findall(r"^ +(?:ROOT )?%\S+ = (.*?) ([a-z][\w-]*)\(", computation, re.M):
                for shape in re.findall(r"\b(?:bf16|f32)\[([\d,]+)\]", result):
                    yield tuple(map(int, shape.split(","))), operation


settings = parse_settings(json.loads(sys.argv[1]))
spec = Checkpoint(settings).spec
plan = Planner(settings, spec).plans(read_slice_type(settings.tpu))[0]
mesh, dtype = (
    StageMesh(stage_devices(plan.tpu, plan.layout), plan.layout.dp_size, plan.layout.expert_parallel),
    jnp.bfloat16,
)
model, quantizer = build_model(spec, plan.stages[0]), Quantizer(mesh, jnp.dtype(dtype))
weights = list(map(quantizer.type, list_parameters(model)))
programs = Backbone(model, plan.sizes, mesh, jnp.dtype(dtype))
programs.compile(weights, lambda done, total: None)
program = programs["backbone", plan.sizes.token_buckets[-1]]

formats = {weight.format for weight in weights if isinstance(weight, QuantizedMatrix)}
sizes = {it.outputs * it.inputs * experts for it in formats for experts in (1, it.experts or 1)}
sizes |= {
    it.outputs * it.inputs // (2 * parts) for it in formats if it.inputs == 512 for parts in (1, it.groups)
}  # Latents
given = {shard_shape(array) for array in jax.tree.leaves((weights, programs.state_types)) if array.dtype.itemsize > 1}
results = list(stored_results(program.as_text()))
report = {
    "kernels": [*programs.choices, *quantizer.choices],
    "weight_bytes": program.memory_analysis().argument_size_in_bytes - plan.cache_bytes,
    "planned_bytes": plan.weight_bytes - spec.table(mesh.split).bytes(None, 2),  # The head has a program of its own.
    "temp_bytes": program.memory_analysis().temp_size_in_bytes,
    "results": len(results),
    "copies": [(shape, operation) for shape, operation in results if math.prod(shape) in sizes and shape not in given],
}
print(json.dumps(report))
