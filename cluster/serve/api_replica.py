"""The Api as a replica of Ray Serve. Its imports of `api/` are late, since other processes import this file too."""

import asyncio
import gc
import os
from typing import Any

from ray.serve.handle import DeploymentHandle

from podserve.cluster import ray_compat
from podserve.cluster.serve.replicas import (
    ANSWER_SECONDS,
    RENEW_SECONDS,
    Build,
    Replica,
    ask_all,
    failure_logged,
    stay_alive,
)
from podserve.common.allocator import trim_host_memory
from podserve.config.settings import Settings

LULL_SECONDS, BURST = 3, 256  # An Api tidies its memory in a lull that follows so many requests.
FROZEN_SECONDS = 120  # A stopping replica that is silent for so long is killed. A burst can hold up a healthy one.
PROXY_SECONDS = 2  # between looks for a new proxy


class ApiReplica(Replica):
    async def __init__(  # type: ignore[misc]
        self, build: Build, settings: Settings, environment: dict[str, str], *engines: DeploymentHandle
    ) -> None:
        super().__init__(build)
        os.environ.update(environment)
        ray_compat.read_bodies_on_demand()
        with failure_logged("make Ray's folder of spilled replies private"):
            ray_compat.keep_spills_private()
        self._guarded: set[Any] = set()
        await self._guard_new_proxies()
        from podserve.api.frontend import Frontend

        self._frontend, self._settings = Frontend(settings), settings
        fleet = self._frontend.dispatcher.fleet
        self._connections = asyncio.create_task(fleet.stay_connected(lambda: ask_all(engines, "endpoint")))
        self._tidying = asyncio.create_task(self._tidy_in_lulls())
        self._guarding = asyncio.create_task(self._keep_proxies_guarded())
        self._outliving = asyncio.create_task(self._outlive_streams())
        gc.freeze()  # A full collection of what is now loaded would stall every stream.
        if await self.replaces_another():
            while not fleet.ready():
                await asyncio.sleep(0.5)

    def __serve_build_asgi_app__(self) -> Any:
        from podserve.api.app import make_app

        return make_app(self._frontend, self._settings)

    async def engine_statuses(self) -> list[bytes]:
        return [status.SerializeToString() for status in await self._frontend.dispatcher.fleet.statuses()]

    async def drain(self) -> None:
        await self._frontend.dispatcher.drain()

    async def _outlive_streams(self) -> None:
        """A replica is not told that Serve is stopping it until its last request has ended, so it always asks."""
        dispatcher = self._frontend.dispatcher
        while not dispatcher.request_states or await stay_alive(FROZEN_SECONDS):
            await asyncio.sleep(RENEW_SECONDS)
        await dispatcher.drain()  # The application is being deleted.

    async def _keep_proxies_guarded(self) -> None:
        while True:
            await asyncio.sleep(PROXY_SECONDS)
            await self._guard_new_proxies()

    async def _guard_new_proxies(self) -> None:
        async def guard(proxy: Any) -> None:
            with failure_logged("limit the requests that Serve's proxy takes"):
                await asyncio.wait_for(ray_compat.guard_proxy(proxy), ANSWER_SECONDS)
                self._guarded.add(proxy)

        with failure_logged("find Serve's proxies"):
            proxies = set(await asyncio.wait_for(ray_compat.find_proxies(), ANSWER_SECONDS))
            self._guarded &= proxies
            await asyncio.gather(*map(guard, proxies - self._guarded))

    async def _tidy_in_lulls(self) -> None:
        """Ended requests leave cycles, which Python would collect only after thousands more."""
        dispatcher, tidied = self._frontend.dispatcher, 0
        while True:
            before, was_busy = dispatcher.submitted, bool(dispatcher.request_states)
            await asyncio.sleep(LULL_SECONDS)
            if not was_busy and dispatcher.submitted == before >= tidied + BURST:
                tidied = before
                gc.collect()
                trim_host_memory()
