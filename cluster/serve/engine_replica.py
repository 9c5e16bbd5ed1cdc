"""An engine as a replica of Ray Serve. It owns its workers, and forms them anew after any fault."""

import asyncio
import logging
import math
import os
from typing import Any

import ray
from ray.serve.config import AutoscalingContext

from podserve.cluster.placement.workers import Placement
from podserve.cluster.serve.replicas import RENEW_SECONDS, Build, Replica, stay_alive
from podserve.cluster.serve.report import describe_engine, describe_state
from podserve.common.checkpoint.checkpoint import Checkpoint
from podserve.common.checkpoint.fingerprint import fingerprint
from podserve.config.errors import SetupError
from podserve.config.settings import Settings
from podserve.config.stages import split_layers
from podserve.protos.channels import Endpoint
from podserve.protos.engine_pb2 import FromEngine
from podserve.scheduler.engine.core import Engine
from podserve.scheduler.engine.server import EngineService

log = logging.getLogger("ray.serve")  # the one that reaches a replica's log

RETRY_SECONDS = 5, 120  # after a failed start: at first, and at most
SUCCESSOR_SECONDS = 3  # In a redeploy, the Api has found the new engine by then.
FROZEN_SECONDS = 30  # A draining replica that is silent for so long is killed.
TARGET_LOAD = 0.8


class EngineReplica(Replica):
    async def __init__(  # type: ignore[misc]
        self, build: Build, settings: Settings, role: str, environment: dict[str, str], embedded: bool
    ) -> None:
        super().__init__(build)
        os.environ.update(environment)
        self._engine, self._logged = Engine(settings, role, self._will_retry), ""
        self._engine.connect(self._log)
        self._service = EngineService(self._engine, ray.util.get_node_ip_address())
        await self._service.server.start()
        self._running = asyncio.create_task(self._run(Placement(role, environment, embedded)))
        if await self.replaces_another():
            while not self._engine.starts:
                if self._running.done():  # Serve then keeps the engines that work.
                    raise SetupError(self._engine.status().error)
                await asyncio.sleep(0.5)

    async def endpoint(self) -> Endpoint:
        return self._service.endpoint

    async def record_autoscaling_stats(self) -> dict[str, float]:
        """A load of 1 fills its slots or its cache, whichever is first. Those that wait count as those that run."""
        status = self._engine.status()
        running = sum(rank.running for rank in status.ranks)
        shares = [running / (len(status.ranks) * status.capacity.max_num_seqs or 1)]
        shares += [rank.blocks_in_use / rank.blocks_total for rank in status.ranks]
        return {"load": max(shares) * (1 + status.waiting / (running or 1))}

    async def __del__(self) -> None:
        """Serve awaits this before it ends a replica."""
        if hasattr(self, "_running"):
            draining = asyncio.create_task(self._drain())
            while not draining.done() and await stay_alive(FROZEN_SECONDS):
                await asyncio.wait([draining], timeout=RENEW_SECONDS)
            await draining

    async def _drain(self) -> None:
        await asyncio.sleep(SUCCESSOR_SECONDS)
        await self._engine.drain(self._engine.settings.drain_seconds)
        self._running.cancel()
        await asyncio.wait([self._running])

    def _will_retry(self, error: Exception) -> bool:
        """What only the user can put right is final at the first start. Later it may pass, as an outage of the hub."""
        return self._engine.starts > 0 or not isinstance(error, SetupError)

    async def _run(self, placement: Placement) -> None:
        engine, pause = self._engine, 0
        while not engine.failure or engine.status().will_retry:
            await asyncio.sleep(pause)
            starts = engine.starts
            try:
                checkpoint = await asyncio.to_thread(Checkpoint, engine.settings)
                engine.settings = checkpoint.pinned  # so that it comes back with the same weights
                engine.files = await asyncio.to_thread(fingerprint, checkpoint)
                # Refuse before waiting for hosts.
                split_layers(checkpoint.spec, engine.settings.pipeline_parallel_size)
                async with placement.workers(engine.settings, engine.wait_for_capacity) as workers:
                    # Hosts may take hours to come, and the files may be replaced meanwhile.
                    checkpoint = await asyncio.to_thread(Checkpoint, engine.settings)
                    engine.files = await asyncio.to_thread(fingerprint, checkpoint)
                    await engine.run(workers)
            except Exception as error:
                engine.fail(error)
            pause = 0 if engine.starts > starts else min(max(2 * pause, RETRY_SECONDS[0]), RETRY_SECONDS[1])

    def _log(self, message: FromEngine) -> None:
        if (state := describe_state(message.status)) != self._logged:
            self._logged = state
            log.info("%s", f"{state}\n{describe_engine(message.status)}" if message.status.state == "ready" else state)


def engines_for_load(context: AutoscalingContext) -> tuple[int, dict[str, Any]]:
    """The autoscaling policy. Serve applies the bounds and the delays."""
    return math.ceil(sum((context.aggregated_metrics or {}).get("load", {}).values()) / TARGET_LOAD), {}
