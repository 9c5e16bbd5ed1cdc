"""From settings to a runner that is ready: build, size, compile, load, warm up."""

import dataclasses
import os
import threading
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from ..config.checkpoint import Checkpoint
from ..config.settings import Settings
from ..config.sizing import choose_dtype, choose_sizes
from ..protos.worker_pb2 import Capacity, Progress, Ready, WorkerInfo
from .device import trim_host_memory, usable_memory
from .loading import list_parameters, random_weights, read_weights, stores_own_head
from .models import ARCHITECTURES
from .programs import Programs
from .runner import Runner
from .sharding import make_mesh


class CompileCounter(threading.local):
    """Counts the current thread's compilations, so that engines in one process keep their counts apart."""

    count = 0

    def observe(self, event: str, *_: Any, **__: Any) -> None:
        self.count += event == "/jax/core/compile/backend_compile_duration"


compiles = CompileCounter()
jax.monitoring.register_event_duration_secs_listener(compiles.observe)


def start_runner(settings: Settings, device: jax.Device, report: Callable[[Progress], None]) -> tuple[Runner, Ready]:
    checkpoint, mesh = Checkpoint(settings), make_mesh([device])
    spec, dtype = checkpoint.spec, jnp.dtype(choose_dtype(settings, device.platform))
    architecture = ARCHITECTURES[spec.architecture]
    files = [] if settings.load_format == "dummy" else checkpoint.weight_files()
    if spec.tied_embeddings and stores_own_head(architecture, files):
        spec = dataclasses.replace(spec, tied_embeddings=False)
    model = architecture(spec)
    parameters = list_parameters(model, mesh, dtype)
    weight_bytes = sum(parameter.nbytes for parameter in parameters)
    sizes = choose_sizes(settings, spec, device.platform, usable_memory(device), weight_bytes)

    if settings.load_format == "dummy":
        source = random_weights(parameters, settings.seed or 0)
    else:
        source = read_weights(parameters, files, model.SKIPPED)
    weights, bytes_read, loaded = [], 0, 0
    for weight, read in source:
        weights.append(weight)
        bytes_read, loaded = bytes_read + read, loaded + weight.nbytes
        report(Progress(phase="loading", done=loaded, total=weight_bytes))

    # Before the cache takes the rest of the memory, of which the GPU's autotuner needs some.
    programs = Programs(spec, model, sizes, mesh, dtype)
    programs.compile(
        [parameter.type for parameter in parameters],
        lambda done, total: report(Progress(phase="compiling", done=done, total=total)),
    )
    trim_host_memory()
    runner = Runner(programs, weights, sizes, mesh)
    runner.warm_up()
    compiles.count = 0

    capacity = Capacity(
        ranks=mesh.shape["data"],
        max_num_seqs=sizes.max_num_seqs,
        max_num_batched_tokens=sizes.max_num_batched_tokens,
        max_model_len=sizes.max_model_len,
        block_size=sizes.block_size,
        blocks=dict.fromkeys(programs.pools, sizes.blocks),
    )
    info = WorkerInfo(
        pid=os.getpid(),
        layers=[0, len(spec.layers)],
        weight_bytes=weight_bytes,
        bytes_read=bytes_read,
        device=device.device_kind,
        dtype=dtype.name,
        kernels=[pool.choice for pool in programs.pools.values()],
    )
    return runner, Ready(capacity=capacity, workers=[info])
