"""A JAX trace of this process, as files."""

import functools
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

import jax

from podserve.protos.worker_pb2 import Trace

KINDS = ("xplane.pb", "trace.json.gz")

_one_at_a_time = threading.Lock()  # A trace goes on when whoever asked for it has hung up.


def take_trace(seconds: float, name: str, between_steps: Callable[[Callable[[], None]], None]) -> Trace:
    """`between_steps` runs a function on the thread that dispatches steps."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0  # It would slow the dispatch that the trace is meant to show.

    def run(switch: Callable[[], None]) -> None:
        def when_idle() -> None:
            jax.block_until_ready(jax.live_arrays())
            switch()

        # A CUDA graph that is running when the profiler attaches or leaves takes the GPU's context down.
        if jax.default_backend() == "gpu":
            between_steps(when_idle)
        else:
            switch()

    with _one_at_a_time, tempfile.TemporaryDirectory(prefix="podserve-") as folder:
        run(functools.partial(jax.profiler.start_trace, folder, profiler_options=options))
        time.sleep(seconds)
        run(jax.profiler.stop_trace)
        files = {f"{name}.{kind}": path.read_bytes() for kind in KINDS for path in Path(folder).rglob(f"*.{kind}")}
    return Trace(files=files)
