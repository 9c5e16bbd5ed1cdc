"""Measures a device's copy bandwidth and sustained matmul rate."""

import multiprocessing
import os
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any

from podserve.config.settings import Settings
from podserve.config.sizes import choose_dtype
from podserve.worker.distributed.device import start_jax

# A GPU lowers its clock within a second or so of full load, and a long prefill runs at that rate.
MATMUL_SECONDS = 3
COPY_SECONDS = 1
BURST = 50  # calls that are queued at once on an accelerator


@dataclass(frozen=True)
class Rates:
    device: str
    dtype: str
    copy_bytes_per_second: float  # bytes read plus bytes written
    matmul_flops_per_second: float

    def times(self, devices: int) -> "Rates":
        """So many devices together, as if the links between them cost nothing."""
        name = f"{devices} x {self.device}" if devices > 1 else self.device
        return Rates(name, self.dtype, self.copy_bytes_per_second * devices, self.matmul_flops_per_second * devices)

    def describe(self) -> str:
        copy, matmul = self.copy_bytes_per_second / 1e9, self.matmul_flops_per_second / 1e12
        return f"Roofline of {self.device}: copy {copy:,.1f} GB/s, matmul {matmul:.4g} TFLOP/s."


def _seconds_per_call(call: Callable[[], Any], seconds: float, burst: int) -> float:
    """The median over the second half of the time, with calls queued in bursts."""
    call().block_until_ready()
    times: list[float] = []
    while sum(times) < seconds:
        began = time.perf_counter()
        for _ in range(burst):
            result = call()
        result.block_until_ready()
        times.append(time.perf_counter() - began)
    return statistics.median(times[len(times) // 2 :]) / burst


def _measure(settings: Settings) -> Rates:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    device = start_jax(settings)[0]
    import jax  # Its environment is now set.

    dtype = choose_dtype(settings, device.platform)
    side, burst = (2048, 1) if device.platform == "cpu" else (8192, BURST)
    # Random numbers, because a chip multiplies zeros faster.
    a, b = jax.random.normal(jax.random.key(0), (2, side, side), dtype)
    multiply = jax.jit(lambda a, b: jax.numpy.matmul(a, b, precision="highest" if dtype == "float32" else None))
    flops = 2 * side**3 / _seconds_per_call(lambda: multiply(a, b), MATMUL_SECONDS, burst)
    return Rates(device.device_kind, dtype, measure_copy_bandwidth(device.platform), flops)


def measure_copy_bandwidth(platform: str) -> float:
    """In this process, where JAX has started. The pass is in place, so that allocation is not timed."""
    import jax

    words, burst = (2**26, 1) if platform == "cpu" else (2**28, BURST)
    data = jax.random.bits(jax.random.key(1), (words,))
    flip = jax.jit(lambda data: ~data, donate_argnums=0)

    def copy() -> Any:
        nonlocal data
        data = flip(data)
        return data

    bytes_moved = 2 * data.nbytes
    return bytes_moved / _seconds_per_call(copy, COPY_SECONDS, burst)


def measure_rates(settings: Settings) -> Rates:
    """Measure in a process of its own, which has let go of the device by the time that this returns."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_measure, settings).result()
