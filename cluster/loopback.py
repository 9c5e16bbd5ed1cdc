"""Keeps an embedded Ray on loopback, and lean. Every replacement of Ray's private parts is in this file.

Left alone, Ray probes a public address and binds the outward one, its dashboard process queries cloud
metadata even with the dashboard off, and every Serve replica listens on all interfaces.
"""

import importlib
import os
import sys
from typing import Any

ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name, this selects loopback on Linux too.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    "RAY_SERVE_ENABLE_HA_PROXY": "0",
}
WORKER_HOOK = f"{__name__}.prepare_process"
# The dashboard, the autoscaler, and the process that would copy logs to our terminal.
NOT_STARTED = "start_api_server", "start_monitor", "start_log_monitor"


def confine_ray() -> None:
    """Call before Ray is imported, which is when it reads these variables."""
    if "ray" in sys.modules and os.environ.get("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER") != "0":
        raise RuntimeError("Ray was imported too early to be kept on loopback.")
    os.environ.update(ENVIRONMENT)
    from ray._private import ray_constants
    from ray._private.node import Node

    # Given in a runtime_env, the hook would keep Ray from using the processes that it starts ahead.
    os.environ[ray_constants.WORKER_PROCESS_SETUP_HOOK_ENV_VAR] = WORKER_HOOK
    for name in NOT_STARTED:
        _replace(Node, name, lambda *_, **__: None)


def prepare_process() -> None:
    """Runs first in each of Ray's worker processes."""
    import ray

    confine_replicas()
    # One that was started ahead has no job yet, and so has time for the imports that most roles need.
    if ray.get_runtime_context().get_job_id() == ray.JobID.nil().hex():
        importlib.import_module(".deployments", __package__)


def confine_replicas() -> None:
    """Call before Serve takes its own reference to the function."""
    from ray._common import tls_utils

    add_port = tls_utils.add_port_to_grpc_server

    def add_loopback_port(server: Any, address: str) -> int:
        return add_port(server, address.replace("[::]", "127.0.0.1"))

    for module in filter(None, (tls_utils, sys.modules.get("ray.serve._private.replica"))):
        _replace(module, "add_port_to_grpc_server", add_loopback_port)


def _replace(owner: object, name: str, function: object) -> None:
    getattr(owner, name)  # If Ray has moved it, fail here and not by reaching outward.
    setattr(owner, name, function)
