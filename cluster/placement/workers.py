"""An engine's workers, as Ray actors in a placement group. Both end with the engine's process at the latest."""

import asyncio
import contextlib
import dataclasses
import os
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from typing import Any

import ray
from ray._private.state import state  # Its public counterpart needs the dashboard.
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from podserve.cluster.placement.reservation import Reservation
from podserve.config.parallel import Layout, choose_layout
from podserve.config.settings import Settings
from podserve.protos.channels import Endpoint, new_token
from podserve.protos.worker_pb2 import StepResult
from podserve.scheduler.engine.pipeline import HostLostError, WorkerGroup
from podserve.scheduler.engine.remote_worker import RemoteWorker
from podserve.worker.distributed.rank import WorkerRank

LISTEN_SECONDS = 120
NOTICE_SECONDS = 0.5
KNOCK_SECONDS = 1  # for a node's port to answer
SETTLE_SECONDS = 0.1  # for the rest of a host's processes to follow its worker


class WorkerActor:
    """Ray starts it and ends it. All else reaches it over gRPC, which costs a tenth as much a step."""

    async def listen(self, settings: Settings, worker_rank: WorkerRank, environment: Mapping[str, str]) -> Endpoint:
        os.environ.update(environment)
        from podserve.worker.server import WorkerService

        self._service = WorkerService(
            settings, dataclasses.replace(worker_rank, address=ray.util.get_node_ip_address())
        )
        await self._service.server.start()
        return self._service.endpoint


class PlacedWorkers(WorkerGroup):
    """They fail as soon as a host gets notice of its end, and know a lost host from a crash."""

    def __init__(self, endpoints: Sequence[Endpoint], layout: Layout, nodes: set[str], lost: dict[str, float]) -> None:
        super().__init__(list(map(RemoteWorker, endpoints)), layout.hosts)
        self._lost, self._watching = lost, asyncio.create_task(self._watch(nodes))
        self._ports = {
            node["NodeID"]: (node["NodeManagerAddress"], node["NodeManagerPort"])
            for node in ray.nodes()
            if node["NodeID"] in nodes
        }

    async def receive(self) -> StepResult:
        try:
            return await super().receive()
        except ConnectionError as error:
            # Ray takes a quarter of a minute to miss a node. Its port tells at once.
            await asyncio.sleep(SETTLE_SECONDS)
            answers = await asyncio.gather(*(_answers(*port) for port in self._ports.values()))
            if lost := [node for node, answer in zip(self._ports, answers, strict=True) if not answer]:
                self._lost.update(dict.fromkeys(lost, time.monotonic()))
                raise HostLostError(f"A host was lost. {error}") from None
            raise

    async def close(self) -> None:
        self._watching.cancel()
        await super().close()

    async def _watch(self, nodes: set[str]) -> None:
        while nodes.isdisjoint(await asyncio.to_thread(state.get_draining_nodes)):
            await asyncio.sleep(NOTICE_SECONDS)
        self.fail(HostLostError("A host is about to be preempted."))


async def _answers(address: str, port: int) -> bool:
    try:
        _, writer = await asyncio.wait_for(asyncio.open_connection(address, port), KNOCK_SECONDS)
    except (OSError, TimeoutError):
        return False
    writer.close()
    return True


class Placement:
    def __init__(self, role: str, environment: Mapping[str, str], embedded: bool) -> None:
        self._role, self._environment, self._embedded = role, environment, embedded
        self._lost: dict[str, float] = {}  # when each node was found silent

    @contextlib.asynccontextmanager
    async def workers(self, settings: Settings, tell_missing: Callable[[str], None]) -> AsyncIterator[WorkerGroup]:
        """Waits for as long as the cluster lacks the hosts."""
        layout, token = choose_layout(settings), new_token()
        async with contextlib.AsyncExitStack() as release:
            reservation = release.enter_context(contextlib.closing(Reservation(layout, self._embedded, self._lost)))
            claim, group = await reservation.secure(tell_missing)
            listening = []
            for index, berth in enumerate(claim.berths):
                others = dict(berth.resources)
                actor: Any = (
                    ray.remote(WorkerActor)
                    .options(
                        num_cpus=others.pop("CPU", 0),
                        num_gpus=others.pop("GPU", 0),
                        resources=others,
                        scheduling_strategy=PlacementGroupSchedulingStrategy(group, index),
                    )
                    .remote()
                )
                release.callback(ray.kill, actor)
                worker_rank = WorkerRank(*divmod(index, layout.hosts), address="", token=token, role=self._role)
                listening.append(actor.listen.remote(settings, worker_rank, {**self._environment, **berth.environment}))
            try:  # An actor would wait for ever for a node that has just died.
                endpoints = await asyncio.wait_for(asyncio.gather(*listening), LISTEN_SECONDS)
            except (TimeoutError, ray.exceptions.RayActorError):
                raise HostLostError("A worker's process did not start.") from None
            workers = PlacedWorkers(endpoints, layout, set(reservation.nodes), self._lost)
            release.push_async_callback(workers.close)  # in case no engine comes to run them
            yield workers
