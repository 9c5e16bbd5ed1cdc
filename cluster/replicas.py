"""What the replicas of a Serve application ask each other."""

import asyncio
import contextlib
from collections.abc import Iterable
from typing import Any

from ray import serve
from ray.serve.handle import DeploymentHandle

ANSWER_SECONDS = 5


async def ask_all(deployments: Iterable[DeploymentHandle], method: str) -> list[Any]:
    """The answers of those replicas that give one in time."""
    found = []

    async def note(answer: Any) -> None:
        found.append(await answer.get_async())

    async def ask(handle: DeploymentHandle) -> None:
        # The public call gives all the answers or none, so one frozen replica would hide the others.
        answers = await handle.broadcast(method)._fetch_replica_results_async()
        await asyncio.gather(*map(note, answers), return_exceptions=True)

    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(ANSWER_SECONDS):
            await asyncio.gather(*map(ask, deployments), return_exceptions=True)
    return found


class Replica:
    """A constructor usually returns at once, so that `/status` shows the progress of a start."""

    def __init__(self, build: str) -> None:
        self._build = build  # differs from one deploy of the application to the next

    async def build(self) -> str:
        return self._build

    async def replaces_another(self) -> bool:
        """Then Serve stops an older replica as soon as the constructor returns, so that should wait until ready."""
        context = serve.get_replica_context()
        status = (await asyncio.to_thread(serve.status)).applications[context.app_name].deployments[context.deployment]
        if status.status != "UPDATING" or not status.replica_states.get("RUNNING"):  # type: ignore[call-overload]
            return False
        peers = await asyncio.to_thread(serve.get_deployment_handle, context.deployment, context.app_name)
        return any(build != self._build for build in await ask_all([peers], "build"))
