"""Keeps an embedded Ray on loopback, private and lean, by replacing private parts of Ray. Serve's are in ray_compat.py.

Left alone, Ray probes a public address and binds the outward one, its dashboard process queries cloud
metadata even with the dashboard off, and every Serve replica listens on all interfaces. Its
session folder, with the logs, the sockets and any spilled replies, is open to every user of the machine.
"""

import importlib
import os
import re
import signal
import sys
import tempfile
from pathlib import Path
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
    from ray._private import ray_constants, worker
    from ray._private.node import Node

    # Given in a runtime_env, the hook would keep Ray from using the processes that it starts ahead.
    os.environ[ray_constants.WORKER_PROCESS_SETUP_HOOK_ENV_VAR] = WORKER_HOOK
    for name in NOT_STARTED:
        replace(Node, name, lambda *_, **__: None)
    replace(worker, "listen_error_messages", lambda *_: None)  # It prints guesses at what `Session.failure` tells.


class Session:
    """The folder and the processes of the Ray that this process starts next, even if that start fails."""

    def __init__(self) -> None:
        from ray._common.utils import get_default_system_temp_dir
        from ray._private import ray_constants
        from ray._private.node import Node

        # Each of Ray's processes opens Ray's folders to everyone again, so the private one lies above them.
        parent = Path(get_default_system_temp_dir()).absolute()
        parent.mkdir(parents=True, exist_ok=True)
        private = tempfile.mkdtemp(prefix="podserve-", dir=parent)
        self.folder = Path(private, "ray")
        self._node: Any = None
        self._spills = f"{ray_constants.DEFAULT_OBJECT_PREFIX}*"
        self._vital = {ray_constants.PROCESS_TYPE_GCS_SERVER: "GCS", ray_constants.PROCESS_TYPE_RAYLET: "raylet"}
        make_folders = Node._init_temp

        def note_node(node: Any, *arguments: Any) -> None:
            make_folders(node, *arguments)
            replace(node, "_sockets_dir", private)  # A socket's path may have only 107 bytes.
            self._node = node

        replace(Node, "_init_temp", note_node)

    def spill_folders(self) -> list[Path]:
        return list(Path(self._node.get_session_dir_path()).glob(self._spills)) if self._node else []

    def failure(self) -> str | None:
        """Which of the processes that Ray cannot do without has ended, and how."""
        ended = dict(self._node.dead_processes()) if self._node else {}
        for kind, name in self._vital.items():
            if kind in ended:
                logs, code = Path(self._node.get_logs_dir_path()), ended[kind].returncode
                how = f"got signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with status {code}"
                if name == "raylet" and (agent := _failed_agent(logs / "raylet.out")):
                    name, how = agent, "died, and the raylet with it"
                return f"Ray's {name} {how}. See the logs in {logs}."
        return None


def _failed_agent(log: Path) -> str | None:
    text = log.read_text(errors="replace") if log.exists() else ""
    named = re.search(r"Ray agent failed, agent_name = (\w+)", text)
    return named[1].replace("_", " ") if named else None


def prepare_process() -> None:
    """Runs first in each of Ray's worker processes."""
    import ray

    confine_replicas()
    # One that was started ahead has no job yet, and so has time for the imports that most roles need.
    if ray.get_runtime_context().get_job_id() == ray.JobID.nil().hex():
        importlib.import_module("podserve.cluster.serve.deployments")


def confine_replicas() -> None:
    """Call before Serve takes its own reference to the function."""
    from ray._common import tls_utils

    add_port = tls_utils.add_port_to_grpc_server

    def add_loopback_port(server: Any, address: str) -> int:
        return add_port(server, address.replace("[::]", "127.0.0.1"))

    for module in filter(None, (tls_utils, sys.modules.get("ray.serve._private.replica"))):
        replace(module, "add_port_to_grpc_server", add_loopback_port)


def replace(owner: object, name: str, value: object) -> None:
    getattr(owner, name)  # If Ray has moved it, fail here and not in silence.
    setattr(owner, name, value)
