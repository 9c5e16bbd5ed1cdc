"""Keeps an embedded Ray on loopback.

Left alone, Ray probes a public address and binds the outward one, its dashboard process queries cloud metadata even
with the dashboard off, and every Serve replica listens on all interfaces. Ray reads the variables below when it is
imported, so this module imports neither Ray nor `ray_compat` at its top.
"""

import importlib
import os
import sys

ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name, this selects loopback on Linux too.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    "RAY_SERVE_ENABLE_HA_PROXY": "0",
}
WORKER_HOOK = f"{__name__}.prepare_process"


def confine_ray() -> None:
    """Call before Ray is imported."""
    if "ray" in sys.modules and os.environ.get("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER") != "0":
        raise RuntimeError("Ray was imported too early to be kept on loopback.")
    os.environ.update(ENVIRONMENT)
    from podserve.cluster import ray_compat

    ray_compat.set_worker_hook(WORKER_HOOK)
    ray_compat.disable_helper_processes()


def prepare_process() -> None:
    """Runs first in each of Ray's worker processes."""
    import ray

    from podserve.cluster import ray_compat

    ray_compat.bind_replicas_to_loopback()
    # A prestarted process has no job yet, and so has time for the imports that most roles need.
    if ray.get_runtime_context().get_job_id() == ray.JobID.nil().hex():
        importlib.import_module("podserve.cluster.serve.deployments")
