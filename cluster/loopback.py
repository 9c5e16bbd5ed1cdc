"""Keeps an embedded Ray on loopback. Everything that depends on Ray's private parts is in this file.

Left alone, Ray probes a public address and binds the outward one, its dashboard process queries cloud
metadata even with the dashboard off, and every Serve replica listens on all interfaces.
"""

import os
import sys
from typing import Any

ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name, this selects loopback on Linux too.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    "RAY_SERVE_ENABLE_HA_PROXY": "0",
}
WORKER_HOOK = f"{__name__}.confine_replicas"


def confine_ray() -> None:
    """Call before Ray is imported, which is when it reads these variables."""
    if "ray" in sys.modules and os.environ.get("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER") != "0":
        raise RuntimeError("Ray was imported too early to be kept on loopback.")
    os.environ.update(ENVIRONMENT)
    from ray._private.node import Node

    _replace(Node, "start_api_server", lambda *_, **__: None)


def confine_replicas() -> None:
    """Runs at the start of each Ray worker process, before Serve takes its own reference to the function."""
    from ray._common import tls_utils

    add_port = tls_utils.add_port_to_grpc_server

    def add_loopback_port(server: Any, address: str) -> int:
        return add_port(server, address.replace("[::]", "127.0.0.1"))

    for module in filter(None, (tls_utils, sys.modules.get("ray.serve._private.replica"))):
        _replace(module, "add_port_to_grpc_server", add_loopback_port)


def _replace(owner: object, name: str, function: object) -> None:
    getattr(owner, name)  # If Ray has moved it, fail here and not by reaching outward.
    setattr(owner, name, function)
