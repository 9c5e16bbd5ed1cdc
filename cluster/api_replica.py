"""The Api as a replica of Ray Serve. Its imports of `api/` are late, since other processes import this file too."""

import asyncio
import gc
import os
from typing import Any

from ray.serve.handle import DeploymentHandle

from ..config.allocator import trim_host_memory
from ..config.settings import Settings
from .replicas import Replica, ask_all

LULL_SECONDS, BURST = 3, 256  # An Api tidies its memory in a lull that follows so many requests.


class ApiReplica(Replica):
    async def __init__(  # type: ignore[misc]
        self, build: str, settings: Settings, environment: dict[str, str], *engines: DeploymentHandle
    ) -> None:
        super().__init__(build)
        os.environ.update(environment)
        from ..api.frontend import Frontend

        self._frontend, self._settings = Frontend(settings), settings
        fleet = self._frontend.dispatcher.fleet
        self._connections = asyncio.create_task(fleet.stay_connected(lambda: ask_all(engines, "endpoint")))
        self._tidying = asyncio.create_task(self._tidy_in_lulls())
        gc.freeze()  # A full collection of what is now loaded would stall every stream.
        if await self.replaces_another():
            while not fleet.ready():
                await asyncio.sleep(0.5)

    def __serve_build_asgi_app__(self) -> Any:
        from ..api.app import make_app

        return make_app(self._frontend, self._settings)

    async def engine_statuses(self) -> list[bytes]:
        return [status.SerializeToString() for status in await self._frontend.dispatcher.fleet.statuses()]

    async def drain(self) -> None:
        await self._frontend.dispatcher.drain()

    async def _tidy_in_lulls(self) -> None:
        """Ended requests leave cycles, which Python would collect only after thousands more."""
        dispatcher, tidied = self._frontend.dispatcher, 0
        while True:
            before, was_busy = dispatcher.submitted, bool(dispatcher.tickets)
            await asyncio.sleep(LULL_SECONDS)
            if not was_busy and dispatcher.submitted == before >= tidied + BURST:
                tidied = before
                gc.collect()
                trim_host_memory()
