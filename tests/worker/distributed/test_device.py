"""A CPU that is made into more devices than it has cores for."""

import subprocess
import sys

import pytest

from podserve.cluster.offline.workers import _fits_this_process
from podserve.config.parallel import choose_layout
from podserve.config.settings import Settings
from podserve.worker.distributed.device import THREADS_VARIABLE

QUEUE = """
import sys, numpy as np
from podserve.config.settings import Settings
from podserve.worker.distributed import collectives, device, mesh
stage = mesh.StageMesh(device.start_jax(Settings(model="any", compile_cache_dir=sys.argv[1]), 2))
type_ = stage.type((128, 128), np.float32)
step = stage.program(lambda x: collectives.all_reduce(x @ x) / 2, (type_,), type_)
x = stage.put(type_, lambda place: np.eye(128, dtype=np.float32))
for _ in range(1000):
    x = step(x)
print(np.trace(x))
"""


def test_a_long_queue_of_collectives_ends_on_two_cores(monkeypatch, tmp_path):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    monkeypatch.setenv(THREADS_VARIABLE, "2")
    command = [sys.executable, "-P", "-c", QUEUE, str(tmp_path)]
    assert float(subprocess.run(command, check=True, stdout=subprocess.PIPE, timeout=120).stdout) == 128


@pytest.mark.parametrize(("threads", "fits"), [(8, True), (7, False)])
def test_workers_get_processes_if_jax_has_started_with_too_few_threads(threads, fits, monkeypatch, small):
    monkeypatch.setenv(THREADS_VARIABLE, str(threads))
    settings = Settings(model="any", tensor_parallel_size=4, **small)
    assert _fits_this_process(settings, choose_layout(settings)) == fits
