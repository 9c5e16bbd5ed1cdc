"""A whole server on this machine: a private Ray, with the Serve application on it."""

import contextlib
import http.client
import json
import logging
import os
import re
import secrets
import signal
import socket
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import psutil

from ..config.checkpoint import Checkpoint
from ..config.errors import SetupError
from ..config.settings import API_KEY_VARIABLE, Settings
from . import loopback

QUIET_AND_LEAN = {
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # Under `uv run`, Ray would copy the working folder for each worker.
    # Idle workers and bookkeeping that nothing here reads. On two cores they slow the model by a tenth.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_raylet_report_resources_period_milliseconds": "1000",
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.4",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "5000",
    "RAY_memory_monitor_refresh_ms": "0",  # It would kill the worker for the memory that it is meant to hold.
    # All our code is asynchronous, so a second thread and loop in each replica would only cost time.
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    "SERVE_SOCKET_REUSE_PORT_ENABLED": "0",  # Two servers on one port would split its requests in silence.
    "GRPC_VERBOSITY": "ERROR",
}
OBJECT_STORE_BYTES = 256 * 2**20
POLL_SECONDS = 0.25
SILENT_SECONDS = 120

EngineState = dict[str, Any]  # an entry of `engines` in /status


def check_port(host: str, port: int) -> None:
    try:
        family = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0]
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise SetupError(f"Cannot listen on {host}:{port}: {cause}. Choose another --port or --host.") from None


class EmbeddedServer:
    """A context manager. Leaving it, for whatever reason, ends every process that it started."""

    def __init__(self, settings: Settings) -> None:
        check_port(settings.host, settings.port)
        self._settings = settings
        self.api_key = settings.key
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
        self.url = f"http://[{host}]:{settings.port}" if ":" in host else f"http://{host}:{settings.port}"
        self.logs: Path | None = None
        self.chats = self._serve_started = False
        self._others = set(psutil.Process().children(recursive=True))

    def __enter__(self) -> "EmbeddedServer":
        return self

    def download(self) -> None:
        """Fetch the model here, where progress can be shown. The other processes then need no network."""
        checkpoint, settings = Checkpoint(self._settings), self._settings
        if settings.load_format != "dummy":
            checkpoint.weight_files()
        self.chats = bool(settings.chat_template) or checkpoint.has_chat_template()
        self._settings = settings.model_copy(
            update={"model": str(checkpoint.folder), "served_model_name": settings.name}
        )

    def start(self, watch: Callable[[EngineState], None]) -> EngineState:
        """Returns once a request would be served."""
        deployed, heard = self._deploy(), time.monotonic()
        while True:
            if deployed.done() and (error := deployed.exception()):
                raise self._explain(error)
            if engine := self.engine_state():
                if engine["state"] == "ready":
                    return engine
                if engine["state"] == "failed":
                    raise SetupError(engine["error"])
                watch(engine)
            if engine or not deployed.done():
                heard = time.monotonic()
            self.check_heard(heard)
            time.sleep(POLL_SECONDS)

    def check_heard(self, heard: float) -> None:
        if time.monotonic() - heard > SILENT_SECONDS:
            raise SetupError(f"The server has not answered for {SILENT_SECONDS} s. See the logs in {self.logs}.")

    def engine_state(self) -> EngineState | None:
        """None while the Api does not answer."""
        try:
            with contextlib.closing(http.client.HTTPConnection(self.url.removeprefix("http://"), timeout=10)) as api:
                api.request("GET", "/status", headers={"Authorization": f"Bearer {self.api_key}".encode()})
                return json.load(api.getresponse())["engines"][0]
        except (OSError, ValueError, KeyError, http.client.HTTPException):
            return None

    def _explain(self, error: BaseException) -> SetupError:
        from ray import serve

        # Serve keeps a replica's failure as the text of a traceback.
        applications = serve.status().applications.values() if self._serve_started else ()
        reports = "\n".join(deployment.message for app in applications for deployment in app.deployments.values())
        cause = re.search(r"SetupError: (.*)", reports)
        return SetupError(cause[1] if cause else f"Ray Serve did not start. See the logs in {self.logs}. {error}")

    def _deploy(self) -> Future[Any]:
        for name, value in QUIET_AND_LEAN.items():
            os.environ.setdefault(name, value)
        os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(32)  # Ray would otherwise keep one in the home folder.
        if self.api_key:
            os.environ[API_KEY_VARIABLE] = self.api_key
        loopback.confine_ray()
        import ray
        from ray import serve

        from .deployments import application

        warnings.filterwarnings("ignore", module="ray")
        with _signals_kept():
            context: Any = ray.init(
                address="local",
                include_dashboard=False,
                object_store_memory=OBJECT_STORE_BYTES,
                log_to_driver=False,
                logging_level=logging.ERROR,
                runtime_env={"worker_process_setup_hook": loopback.WORKER_HOOK},
            )
        self.logs = Path(context.address_info["session_dir"], "logs")
        _divert_native_errors(self.logs / "podserve.err")
        logging.getLogger("ray.serve").disabled = True
        check_port(self._settings.host, self._settings.port)  # Again: the download may have taken long.
        deployed: Future[Any] = Future()

        def deploy() -> None:
            try:
                serve.start(http_options={"host": self._settings.host, "port": self._settings.port})
                self._serve_started = True
                deployed.set_result(serve.run(application(self._settings), name="podserve"))
            except Exception as error:
                deployed.set_exception(error)

        threading.Thread(target=deploy, daemon=True).start()
        return deployed

    def __exit__(self, *_: object) -> None:
        # Nothing in these processes needs saving, and Ray's orderly shutdown takes many seconds. They are
        # stopped first, so that none starts another, or is orphaned out of sight, while the rest are killed.
        with _signals_kept():
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, signal.SIG_IGN)
            ours: set[psutil.Process] = set()
            while fresh := set(psutil.Process().children(recursive=True)) - self._others - ours:
                ours |= fresh
                _signal_all(fresh, signal.SIGSTOP)
            _signal_all(ours, signal.SIGKILL)
            psutil.wait_procs(list(ours), timeout=5)


def _divert_native_errors(path: Path) -> None:
    """Ray's C++ writes straight to descriptor 2. Send that to a file, and keep the terminal for Python."""
    sys.stderr = os.fdopen(os.dup(2), "w", buffering=1, errors="backslashreplace")
    with path.open("a") as file:
        os.dup2(file.fileno(), 2)


def _signal_all(processes: set[psutil.Process], number: signal.Signals) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


@contextlib.contextmanager
def _signals_kept() -> Iterator[None]:
    """Put back the handlers of SIGINT and SIGTERM, which `ray.init` replaces."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
