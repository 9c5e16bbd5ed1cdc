"""What we need of Ray Serve that has no public call. tests/cluster/test_ray_compat.py fails if Ray moves any of it."""

import asyncio
import contextlib
import ctypes
import platform
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import ray
from ray import serve
from ray._private import ray_constants, worker
from ray.serve._private import proxy, replica
from ray.serve._private.common import ReplicaState
from ray.serve._private.constants import SERVE_CONTROLLER_NAME, SERVE_NAMESPACE
from ray.serve._private.http_util import ASGIReceiveProxy, MessageQueue
from ray.serve.context import _get_global_client
from ray.serve.handle import DeploymentHandle
from starlette.types import Message, Scope

from podserve.cluster.loopback import replace
from podserve.cluster.serve.http_limits import LimitedHttpProtocol

M_MMAP_THRESHOLD, MMAP_BYTES = -3, 2**17  # glibc's name for the setting, and its initial value


def serve_client() -> Any:
    """None while Serve is not running. No public call gives the HTTP options in force, or the replicas."""
    return _get_global_client(raise_if_no_controller_running=False)


async def call_each(deployment: DeploymentHandle, method: str) -> list[Awaitable[Any]]:
    """Each replica's answer. The public call gives all of them or none, so one frozen replica would hide the others."""
    results = await deployment.broadcast(method)._fetch_replica_results_async()
    return [result.get_async() for result in results]


def running_deployments() -> list[tuple[str, str]]:
    """Each as its name and its application's. `serve.status` leaves out those of an application that is being built."""
    client = serve_client()
    running = ray.get(client._controller._all_running_replicas.remote()) if client else {}
    return [(deployment.name, deployment.app_name) for deployment, replicas in running.items() if replicas]


def delete_at_once(application: str) -> None:
    """Without the drain that Serve would begin. It lists no replicas of an application that is being deleted."""
    details = serve_client().get_serve_details()["applications"].get(application, {})
    members = [member for deployment in details.get("deployments", {}).values() for member in deployment["replicas"]]
    serve.delete(application, _blocking=False)
    for member in members:
        with contextlib.suppress(ValueError):  # It has just ended, or has not begun.
            ray.kill(ray.get_actor(member.get("actor_name") or "", SERVE_NAMESPACE))
    serve.delete(application)


async def postpone_kill(seconds: float) -> bool:
    """If Serve is stopping this replica, keep it from killing it for so long. False if the application is deleted.

    Serve's own limit is fixed, and is also what ends a frozen replica. So that stays short, and a replica that is at
    work asks again and again.
    """
    replica_id = serve.get_replica_context().replica_id

    def postpone(controller: Any) -> bool:
        deployment = controller.deployment_state_manager._deployment_states[replica_id.deployment_id]
        application = controller.application_state_manager._application_states[replica_id.deployment_id.app_name]
        if application._target_state.deleting:
            return False
        for member in deployment._replicas.get([ReplicaState.STOPPING]):
            if member.replica_id == replica_id:
                member._shutdown_deadline = max(member._shutdown_deadline, time.time() + seconds)
        return True

    return await (await _controller()).__ray_call__.remote(postpone)


async def find_proxies() -> list[Any]:
    return list((await (await _controller()).get_proxies.remote()).values())


async def guard_proxy(actor: Any) -> None:
    """From within, since we may not be the ones who start it: neither a Serve file nor `serve.start` takes a hook."""
    await actor.ready.remote()
    await actor.__ray_call__.remote(_guard_this_proxy)


def _guard_this_proxy(actor: Any) -> None:
    _, server = actor._start_http_server_task.result()
    if server.config.http is LimitedHttpProtocol:
        return
    replace(server.config, "http", LimitedHttpProtocol)
    server.config.http_protocol_class = LimitedHttpProtocol
    for connection in list(server.server_state.connections):  # These have no limits.
        if hasattr(connection, "cycle"):  # not a WebSocket
            connection.shutdown()  # It lets a response end first.
    replace(proxy, "MessageQueue", PacedQueue)
    return_stacks_to_the_system()


def return_stacks_to_the_system() -> None:
    """Ray allocates a 256 KiB stack for each open request, and touches little of it.

    Once one is freed, glibc takes the next ones from its heap. They then lie elsewhere in each burst, until the whole
    heap is resident. With a fixed threshold, each is mapped and unmapped on its own.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, MMAP_BYTES)


def read_bodies_on_demand() -> None:
    """Call in an ingress replica. Serve would fetch every body at once, whatever memory the API server has for it."""
    replace(replica, "ASGIReceiveProxy", PacedReceive)


class PacedQueue(MessageQueue):
    """In the proxy: the rest of a body stays with the client until the replica has taken the last part."""

    def __init__(self) -> None:
        super().__init__()
        self._taken = asyncio.Event()

    async def __call__(self, message: Message) -> None:
        await super().__call__(message)
        if message.get("more_body"):
            self._taken.clear()
            await self._taken.wait()

    def get_messages_nowait(self) -> list[Message]:
        self._taken.set()
        return super().get_messages_nowait()


class PacedReceive(ASGIReceiveProxy):
    """In the replica: it asks the proxy for more only while the application waits for more."""

    def __init__(self, scope: Scope, metadata: Any, fetch: Callable[[Any], Awaitable[bytes]]) -> None:
        wanted = self._wanted = asyncio.Event()

        async def fetch_when_wanted(metadata: Any) -> bytes:
            await wanted.wait()
            return await fetch(metadata)

        super().__init__(scope, metadata, fetch_when_wanted)

    async def __call__(self) -> Message:
        if self.queue.empty():
            self._wanted.set()
        try:
            return await super().__call__()
        finally:
            self._wanted.clear()


def keep_spills_private() -> None:
    """Ray writes the replies that clients are slow to read to this node's disk, in a folder that anyone may read."""
    name = f"{ray_constants.DEFAULT_OBJECT_PREFIX}_{ray.get_runtime_context().get_node_id()}"
    node: Any = worker._global_node
    folder = Path(node.get_session_dir_path(), name)
    folder.mkdir(mode=0o700, exist_ok=True)
    folder.chmod(0o700)


async def _controller() -> Any:
    return await asyncio.to_thread(ray.get_actor, SERVE_CONTROLLER_NAME, SERVE_NAMESPACE)
