"""The Serve application, deployed and watched from the command that asked for it."""

import abc
import asyncio
import contextlib
import logging
import os
import re
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any, Self

from podserve.common.checkpoint.checkpoint import Checkpoint
from podserve.config.errors import SetupError
from podserve.config.parallel import engine_roles
from podserve.config.settings import Settings
from podserve.config.stages import split_layers
from podserve.protos.channels import join_address
from podserve.protos.engine_pb2 import EngineStatus

POLL_SECONDS = 0.25
ANSWER_SECONDS = 10
SILENT_SECONDS = 120
FLUSH_SECONDS = 1  # for the last chunks to pass Serve's proxy
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Server(abc.ABC):
    """A context manager. Leaving it, for whatever reason, releases all that it took."""

    embedded: bool

    def __init__(self, settings: Settings) -> None:
        self.roles = engine_roles(settings)
        self.settings, self.api_key = settings, settings.key
        self.address = "127.0.0.1"  # of the machine with the HTTP port
        self.logs: Path | None = None
        self.chats = self.embeds = self.deploying = False
        self._deployed: Future[Any] = Future()  # a handle on the Api
        self._loop = asyncio.new_event_loop()  # for that handle

    @abc.abstractmethod
    def connect(self) -> None:
        """Call `init_ray`, and check that Serve can take the application."""

    @abc.abstractmethod
    def check_ray(self) -> None:
        """Raise a SetupError if Ray itself is gone."""

    @abc.abstractmethod
    def release(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with _signals_kept():
            for number in STOP_SIGNALS:
                signal.signal(number, signal.SIG_IGN)
            self.release()

    @property
    def url(self) -> str:
        host = self.address if self.settings.host in ("0.0.0.0", "::") else self.settings.host
        return f"http://{join_address(host, self.settings.port)}{self.settings.route_prefix.rstrip('/')}"

    def fetch(self) -> Checkpoint:
        """Open the checkpoint here, so that a mistake shows before anything is started."""
        checkpoint = Checkpoint(self.settings)
        for settings in self.roles.values():
            split_layers(checkpoint.spec, settings.pipeline_parallel_size)
        self.chats = bool(self.settings.chat_template) or checkpoint.has_chat_template()
        self.settings, self.embeds = checkpoint.pinned, bool(checkpoint.pooling)
        return checkpoint

    def init_ray(self, **options: Any) -> None:
        import ray

        warnings.filterwarnings("ignore", module="ray")
        try:
            with _signals_kept():
                context: Any = ray.init(log_to_driver=False, logging_level=logging.ERROR, **options)
        except Exception as error:
            self.check_ray()
            if "timed out during startup" not in str(error):  # Ray has no class for it.
                raise
            raise SetupError("Ray did not start in time. Try again when the machine is less busy.") from None
        self.logs = Path(context.address_info["session_dir"], "logs")
        _divert_native_errors(self.logs / "podserve.err")
        from ray import serve  # noqa: F401 (It sets its logger up.)

        logging.getLogger("ray.serve").disabled = True

    def start(self, watch: Callable[[EngineStatus], None]) -> list[EngineStatus]:
        """Returns once a request would be served, and every engine that has found its hosts is ready."""
        self.connect()
        for work in (self._deploy, self._loop.run_forever):
            threading.Thread(target=work, daemon=True).start()
        heard = time.monotonic()
        while True:
            self.check_ray()
            if self._deployed.done() and (error := self._deployed.exception()):
                raise error
            if engines := self.engine_statuses():
                if failed := next((it for it in engines if it.state in ("failed", "incompatible")), None):
                    raise SetupError(failed.error)
                starting = [engine for engine in engines if engine.state not in ("ready", "waiting_for_capacity")]
                serves = any(engine.state == "ready" and engine.role != "prefill" for engine in engines)
                if serves and not starting and len(engines) >= self.settings.engines + self.settings.prefill_engines:
                    return engines
                watch((starting or engines)[0])
            if engines or not self._deployed.done():
                heard = time.monotonic()
            self.check_heard(heard)
            time.sleep(POLL_SECONDS)

    def check_heard(self, heard: float) -> None:
        if time.monotonic() - heard > SILENT_SECONDS:
            raise SetupError(f"The server has not answered for {SILENT_SECONDS} s. See the logs in {self.logs}.")

    def engine_statuses(self) -> list[EngineStatus]:
        """It is empty while the Api does not answer."""
        return list(map(EngineStatus.FromString, self._ask("engine_statuses", ANSWER_SECONDS) or ()))

    def drain(self) -> None:
        """Refuse new requests, and wait for the open ones."""
        self._ask("drain", self.settings.drain_seconds + ANSWER_SECONDS)
        time.sleep(FLUSH_SECONDS)

    def _ask(self, method: str, seconds: float) -> Any:
        """Through Ray, since the Api's port may be on another's loopback."""
        import ray
        from ray.serve.exceptions import RayServeException

        async def ask(api: Any) -> Any:
            return await asyncio.wait_for(getattr(api, method).remote(), seconds)

        self.check_ray()
        deadline = time.monotonic() + seconds + ANSWER_SECONDS
        with contextlib.suppress(TimeoutError, RayServeException, ray.exceptions.RayError):
            answer = asyncio.run_coroutine_threadsafe(ask(self._deployed.result(0)), self._loop)
            return self._await(answer, deadline)
        return None

    def _await[T](self, future: Future[T], deadline: float) -> T:
        """Ray's calls do not fail when Ray dies. They wait, until it ends this process without a word."""
        while not wait([future], POLL_SECONDS).done and time.monotonic() < deadline:
            self.check_ray()
        return future.result(0)

    def _deploy(self) -> None:
        from ray import serve

        from podserve.cluster.serve.deployments import application

        settings = self.settings
        try:
            serve.start(http_options={"host": settings.host, "port": settings.port})
            app, self.deploying = application(settings, self.embedded), True
            self._deployed.set_result(serve.run(app, name=settings.name, route_prefix=settings.route_prefix))
        except Exception as error:
            self._deployed.set_exception(self._explain(error))

    def _explain(self, error: BaseException) -> SetupError:
        from ray import serve

        # Serve keeps a replica's failure as the text of a traceback.
        app = None
        with contextlib.suppress(Exception):  # Serve itself may be what failed.
            app = serve.status().applications.get(self.settings.name) if self.deploying else None
        reports = "\n".join(deployment.message for deployment in app.deployments.values()) if app else ""
        cause = re.search(r"SetupError: (.*)", reports)
        return SetupError(cause[1] if cause else f"Ray Serve did not start. See the logs in {self.logs}. {error}")


def _divert_native_errors(path: Path) -> None:
    """Ray's C++ writes straight to descriptor 2. Send that to a file, and keep the terminal for Python."""
    sys.stderr = os.fdopen(os.dup(2), "w", buffering=1, errors="backslashreplace")
    with path.open("a") as file:
        os.dup2(file.fileno(), 2)


@contextlib.contextmanager
def _signals_kept() -> Iterator[None]:
    """Put back our handlers, which `ray.init` replaces."""
    handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
