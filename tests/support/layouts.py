"""Starts an `LLM` in a layout."""

import contextlib
import os
import sys

import jax
import psutil
import pytest

from podserve.cluster import LLM
from podserve.cluster.offline import workers as processes
from support import ROOT
from support.checks import status


def layout(tensor=1, data=1, stages=1, hosts=1):
    sizes = {"tensor_parallel_size": tensor, "data_parallel_size": data, "pipeline_parallel_size": stages}
    return sizes | {"hosts_per_stage": hosts}


# For the features that must work in any.
LAYOUTS = [
    pytest.param(layout(), id="one device", marks=pytest.mark.full),
    pytest.param(layout(tensor=2, stages=2), id="TP 2, PP 2"),
    pytest.param(layout(tensor=2), id="TP 2", marks=pytest.mark.full),
    pytest.param(layout(stages=2), id="PP 2", marks=pytest.mark.full),
    pytest.param(layout(tensor=2, data=2, hosts=2), id="TP 2, DP 2, two hosts", marks=pytest.mark.full),
]


@contextlib.contextmanager
def in_processes(folder, shuffled=False, **settings):
    """As in a program whose JAX has already started with one device, so that no layout fits in it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax, "local_devices", lambda: jax.devices()[:1])
        if shuffled:
            patch.setattr(processes, "COMMAND", [sys.executable, "-P", ROOT / "tests/support/shuffled_worker.py"])
        llm = LLM(folder, **settings)
    with llm:
        pids = {worker.pid for worker in status(llm).workers}
        assert len(pids - {os.getpid()}) == len(status(llm).workers)
        yield llm
    assert not any(map(psutil.pid_exists, pids))
