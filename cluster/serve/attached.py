"""A server on a Ray cluster that is already running, and that goes on afterwards."""

import contextlib
import os
import socket
import time
from pathlib import Path

from podserve.cluster.serve.ports import check_port
from podserve.cluster.serve.server import ANSWER_SECONDS, Server
from podserve.common.checkpoint.checkpoint import Checkpoint
from podserve.config.errors import SetupError
from podserve.config.settings import Settings, flag

KNOCK_SECONDS = 2
LOST_SECONDS = 30  # A fault-tolerant GCS may come back. After 60 s, Ray ends this process without a word.


class AttachedServer(Server):
    embedded = False

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._gcs = ""
        self._silent_since: float | None = None
        self._knocked = 0.0

    def fetch(self) -> Checkpoint:
        """The cluster's processes have another working folder."""
        paths = {name: getattr(self.settings, name) for name in ("download_dir", "compile_cache_dir")}
        for name in ("chat_template", "generation_config"):
            if (value := getattr(self.settings, name)) not in (None, "auto", "vllm") and os.path.exists(value):  # noqa: PTH110
                paths[name] = value
        relative = {name: path for name, path in paths.items() if path and "://" not in path and path[0] != "~"}
        self.settings = self.settings.model_copy(update={n: str(Path(p).absolute()) for n, p in relative.items()})
        return super().fetch()

    def connect(self) -> None:
        address = str(self.settings.address)
        os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")  # Under `uv run`, Ray would upload this folder.
        try:
            if address != "auto":  # Ray itself would try for many minutes.
                _knock(address, ANSWER_SECONDS)
            self.init_ray(address=address)
        except (OSError, ValueError, OverflowError, RuntimeError) as error:
            raise SetupError(
                f"Cannot join the Ray cluster at {address}: {str(error).splitlines()[0].rstrip('.')}. Give its head's "
                "HOST:PORT, or auto, and run this on one of its nodes."
            ) from None
        import ray

        self._gcs = ray.get_runtime_context().gcs_address
        self._check_room_in_serve()

    def check_ray(self) -> None:
        if not self._gcs or time.monotonic() < self._knocked + KNOCK_SECONDS:
            return
        self._knocked = time.monotonic()
        try:
            _knock(self._gcs, KNOCK_SECONDS)
            self._silent_since = None
        except OSError:
            self._silent_since = self._silent_since or self._knocked
            if self._knocked - self._silent_since >= LOST_SECONDS:
                self.deploying = False  # Nothing is left to delete.
                raise SetupError(
                    f"The Ray cluster's head at {self._gcs} has not answered for {LOST_SECONDS} s. Start it again."
                ) from None

    def release(self) -> None:
        """Any drain is over by now."""
        if self.deploying:
            import ray

            from podserve.cluster.ray_compat import delete_at_once

            with contextlib.suppress(ray.exceptions.RayError):  # The cluster itself may be gone.
                delete_at_once(self.settings.name)

    def _check_room_in_serve(self) -> None:
        import ray
        from ray import serve

        from podserve.cluster.ray_compat import serve_client
        from podserve.cluster.serve.deployments import RAY_HEAD

        settings = self.settings
        self.address = next(n["NodeManagerAddress"] for n in ray.nodes() if n["Alive"] and RAY_HEAD in n["Resources"])
        if not (client := serve_client()):
            if self.address == ray.util.get_node_ip_address():
                check_port(settings.host, settings.port)
            return
        shared = {"host": client.http_config.host, "port": client.http_config.port}
        for name, value in shared.items():
            if name in settings.model_fields_set and getattr(settings, name) != value:
                raise SetupError(
                    f"This cluster's applications share one HTTP {name}, which is {value}. Leave {flag(name)} out, "
                    "and tell models apart by --route-prefix."
                )
        self.settings = settings.model_copy(update=shared)
        if settings.name in serve.status().applications:
            raise SetupError(f"The cluster already has an application named {settings.name}. Choose another --name.")
        for name, details in client.get_serve_details()["applications"].items():
            if details["route_prefix"] == settings.route_prefix:
                raise SetupError(
                    f"The application {name} serves {settings.route_prefix}. Choose another --route-prefix."
                )


def _knock(address: str, seconds: float) -> None:
    host, _, port = address.rpartition(":")
    socket.create_connection((host.strip("[]"), int(port)), seconds).close()
