"""The Serve application: an Api deployment, an Engine deployment, and the engine's worker actor."""

import asyncio
import gc
from collections.abc import Mapping
from typing import Any

import ray
from ray import serve
from ray.serve.handle import DeploymentHandle

from ..config.errors import SetupError
from ..config.settings import API_KEY_VARIABLE, Settings, parse_settings
from ..protos.channels import Endpoint
from ..scheduler.engine import Engine
from ..scheduler.pipeline import GrpcPipeline
from ..scheduler.service import EngineService

# A stream holds one of a replica's slots, and Serve's default is 5. The engine's queue is the real bound.
MOST_OPEN_REQUESTS = 100_000
FIND_SECONDS = 10
REPLICA_OPTIONS: dict[str, Any] = {
    "health_check_period_s": 2,
    "health_check_timeout_s": 30,
    "graceful_shutdown_timeout_s": 5,
    "logging_config": {"enable_access_log": False},
    "ray_actor_options": {"num_cpus": 0},
}


class WorkerActor:
    """Ray starts it and ends it. All else reaches it over gRPC, which costs a tenth as much a step."""

    async def listen(self, settings: Settings) -> Endpoint:
        from ..worker.service import WorkerService

        self._service = WorkerService(settings, ray.util.get_node_ip_address())
        await self._service.server.start()
        return self._service.endpoint


class EngineReplica:
    async def __init__(self, settings: Settings) -> None:  # type: ignore[misc]
        """Returns at once, so that the Api can show the engine's progress while it starts."""
        self._engine = Engine(settings)
        self._service = EngineService(self._engine, ray.util.get_node_ip_address())
        await self._service.server.start()
        self._running = asyncio.create_task(self._run(settings))

    async def endpoint(self) -> Endpoint:
        return self._service.endpoint

    async def check_health(self) -> None:
        """Has Serve replace an engine that failed in service. One that could not start would only fail again."""
        status = self._engine.status()
        if status.state == "failed" and status.workers:
            raise RuntimeError(status.error)

    async def _run(self, settings: Settings) -> None:
        resources = ray.cluster_resources()
        options = {"num_gpus": min(resources.get("GPU", 0), 1), "num_cpus": 0}
        worker: Any = ray.remote(WorkerActor).options(**options).remote()
        try:
            await self._engine.run(GrpcPipeline(await worker.listen.remote(settings)))
        except ray.exceptions.RayError as error:
            self._engine.fail(error)
        finally:
            ray.kill(worker)


class ApiReplica:
    async def __init__(self, settings: Settings, engines: DeploymentHandle) -> None:  # type: ignore[misc]
        from ..api.frontend import Frontend
        from ..api.link import EngineLink

        self._engines, link = engines, EngineLink()
        self._frontend, self._key = Frontend(settings, link), settings.key
        self._connection = asyncio.create_task(link.stay_connected(self._find_engine))
        gc.freeze()  # A full collection of what is now loaded would stall every stream.

    def __serve_build_asgi_app__(self) -> Any:
        from ..api.app import make_app

        return make_app(self._frontend, self._key)

    async def _find_engine(self) -> Endpoint | None:
        try:
            async with asyncio.timeout(FIND_SECONDS):
                answers = await self._engines.broadcast("endpoint").results_async(return_exceptions=True)
        except (TimeoutError, ray.serve.exceptions.RayServeException):
            return None
        return next((answer for answer in answers if isinstance(answer, Endpoint)), None)


def application(settings: Settings) -> serve.Application:
    engine = serve.deployment(EngineReplica, name="Engine", **REPLICA_OPTIONS)
    api = serve.deployment(
        serve.ingress()(ApiReplica), name="Api", max_ongoing_requests=MOST_OPEN_REQUESTS, **REPLICA_OPTIONS
    )
    settings = settings.model_copy(update={"api_key": None})
    return api.bind(settings, engine.bind(settings))


def build_app(args: Mapping[str, Any]) -> serve.Application:
    """The Serve application. `args` holds `model` and any other settings of `podserve serve`."""
    settings = parse_settings(args)
    if settings.api_key:
        raise SetupError(f"Serve shows an application's arguments to anyone. Put the key in ${API_KEY_VARIABLE}.")
    return application(settings)
