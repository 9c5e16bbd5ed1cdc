"""A server on a Ray cluster that is already running, and that goes on afterwards."""

import contextlib
import os
import socket
import time
from pathlib import Path

from podserve.cluster.serve.ports import check_port
from podserve.cluster.serve.server import REPLY_SECONDS, Server
from podserve.common.checkpoint.checkpoint import Checkpoint
from podserve.config.errors import SetupError
from podserve.config.settings import Settings, flag
from podserve.config.timeouts import timeout

PROBE_SECONDS = 2
# A fault-tolerant GCS may come back. After 60 s, Ray ends this process without a word.
LOST_SECONDS = timeout("RAY_HEAD", 30)


class AttachedServer(Server):
    embedded = False

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._gcs = ""
        self._unreachable_since: float | None = None
        self._probed_at = 0.0

    def fetch(self) -> Checkpoint:
        """The cluster's processes have another working folder."""
        paths = {name: getattr(self.settings, name) for name in ("download_dir", "compile_cache_dir")}
        for name in ("chat_template", "generation_config"):
            value = getattr(self.settings, name)
            # Path.exists would raise on a template's text, which may be too long for a name.
            if value not in (None, "auto", "vllm") and os.path.exists(value):  # noqa: PTH110
                paths[name] = value
        absolute = {}
        for name, path in paths.items():
            if path and "://" not in path and not path.startswith("~"):
                absolute[name] = str(Path(path).absolute())
        self.settings = self.settings.model_copy(update=absolute)
        return super().fetch()

    def connect(self) -> None:
        address = str(self.settings.address)
        os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")  # Under `uv run`, Ray would upload this folder.
        try:
            if address != "auto":  # Ray itself would try for many minutes.
                _probe(address, REPLY_SECONDS)
            self.init_ray(address=address)
        except (OSError, ValueError, OverflowError, RuntimeError) as error:
            cause = str(error).splitlines()[0].rstrip(".")
            raise SetupError(
                f"Cannot join the Ray cluster at {address}: {cause}. Give its head's HOST:PORT, or auto, and run this "
                "on one of its nodes."
            ) from None
        import ray

        self._gcs = ray.get_runtime_context().gcs_address
        self._check_for_clashes()

    def check_ray(self) -> None:
        if not self._gcs or time.monotonic() < self._probed_at + PROBE_SECONDS:
            return
        self._probed_at = time.monotonic()
        try:
            _probe(self._gcs, PROBE_SECONDS)
            self._unreachable_since = None
        except OSError:
            self._unreachable_since = self._unreachable_since or self._probed_at
            if self._probed_at - self._unreachable_since >= LOST_SECONDS:
                self.deploying = False  # Nothing is left to delete.
                raise SetupError(
                    f"Ray's head at {self._gcs} has been unreachable for {LOST_SECONDS:g} s. Start it again."
                ) from None

    def release(self) -> None:
        """Any drain is over by now."""
        if self.deploying:
            import ray

            from podserve.cluster.ray_compat import delete_at_once

            with contextlib.suppress(ray.exceptions.RayError):  # The cluster itself may be gone.
                delete_at_once(self.settings.name)

    def _check_for_clashes(self) -> None:
        import ray
        from ray import serve

        from podserve.cluster import ray_compat

        settings = self.settings
        head = next(node for node in ray.nodes() if node["Alive"] and ray_compat.HEAD_RESOURCE in node["Resources"])
        self.address = head["NodeManagerAddress"]
        shared = ray_compat.http_options()
        if not shared:
            if self.address == ray.util.get_node_ip_address():
                check_port(settings.host, settings.port)
            return
        for name, value in shared.items():
            if name in settings.model_fields_set and getattr(settings, name) != value:
                raise SetupError(
                    f"This cluster's applications share one HTTP {name}, which is {value}. Leave {flag(name)} out, "
                    "and tell models apart by --route-prefix."
                )
        self.settings = settings.model_copy(update=shared)
        if settings.name in serve.status().applications:
            raise SetupError(f"The cluster already has an application named {settings.name}. Choose another --name.")
        for name, route_prefix in ray_compat.route_prefixes().items():
            if route_prefix == settings.route_prefix:
                raise SetupError(
                    f"The application {name} serves {settings.route_prefix}. Choose another --route-prefix."
                )


def _probe(address: str, seconds: float) -> None:
    host, _, port = address.rpartition(":")
    socket.create_connection((host.strip("[]"), int(port)), seconds).close()
