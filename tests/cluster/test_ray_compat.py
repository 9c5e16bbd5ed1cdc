"""These fail when a Ray upgrade moves the private parts that `cluster/ray_compat.py` relies on. None starts Ray."""

import asyncio
import inspect
import logging
import pickle
import types
import warnings

import pytest

with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # Serve's own use of pydantic
    from ray._private import external_storage, node
    from ray.serve._private import application_state, controller, deployment_state, proxy, replica

    from podserve.cluster import ray_compat
    from podserve.cluster.serve import replicas


@pytest.mark.parametrize(
    ("module", "line"),
    [
        (proxy, "receive_queue = MessageQueue()"),
        (proxy, "await queue(msg)"),
        (proxy, "return queue.get_messages_nowait()"),
        (proxy, "self._running_http_server_task, _ = await self._start_http_server_task"),
        (replica, "receive = ASGIReceiveProxy("),
        (controller, "def get_proxies(self)"),
        (controller, "def _all_running_replicas(self)"),
        (controller, "self.deployment_state_manager = "),
        (controller, "self.application_state_manager = "),
        (deployment_state, "timeout_passed = time.time() >= self._shutdown_deadline"),
        (deployment_state, "self._replicas.add(ReplicaState.STOPPING, replica)"),
        (deployment_state, "self._deployment_states[deployment_id]"),
        (application_state, "self._application_states[name]"),
        (application_state, "self._target_state.deleting"),
        (application_state, "build=checkpoint_data.build"),  # So a restarted controller keeps the commits.
        (external_storage, 'os.path.join(path, f"{DEFAULT_OBJECT_PREFIX}_{node_id}")'),
        (node, '{"directory_path": self._session_dir}'),
        (node, "directory_name=self._sockets_dir"),
    ],
    ids=lambda value: getattr(value, "__name__", "").rpartition(".")[2],
)
def test_ray_still_has(module, line):
    assert line in inspect.getsource(module)


async def settle():
    for _ in range(50):
        await asyncio.sleep(0)


def test_a_body_leaves_the_client_only_as_fast_as_the_application_reads_it():
    parts = [{"type": "http.request", "body": bytes([number]), "more_body": number < 19} for number in range(20)]
    messages = [*parts, {"type": "http.disconnect"}]

    async def run():
        unsent, queue = list(messages), ray_compat.PacedQueue()
        metadata = types.SimpleNamespace(internal_request_id="id")
        web = types.SimpleNamespace(asgi_receive_queues={"id": queue})

        async def from_client():
            return unsent.pop(0)

        async def from_proxy(metadata):
            await asyncio.sleep(0)
            return pickle.dumps(await proxy.HTTPProxy.receive_asgi_messages(web, metadata))

        receive = ray_compat.PacedReceive({"type": "http"}, metadata, from_proxy)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(proxy.HTTPProxy.proxy_asgi_receive(web, from_client, queue))
            tasks.create_task(receive.fetch_until_disconnect())
            for read, message in enumerate(messages):
                await settle()
                assert len(messages) - len(unsent) <= read + 3
                assert await receive() == message

    asyncio.run(run())


def test_each_failure_to_find_an_engine_is_logged_once_and_hides_no_other_engine(monkeypatch, caplog):
    async def answer():
        return "here"

    async def fail():
        raise ConnectionError("Its node is gone.")

    async def call_each(handle, method):
        if handle.deployment_name == "Prefill":
            raise LookupError("There is no such deployment.")
        return [fail(), asyncio.Event().wait(), answer()]

    monkeypatch.setattr(ray_compat, "call_each", call_each)
    monkeypatch.setattr(replicas, "log", logging.getLogger(__name__))
    handles = [types.SimpleNamespace(deployment_name=name) for name in ("Engine", "Prefill")]
    for _ in range(3):
        assert asyncio.run(replicas.ask_all(handles, "endpoint", 0.01)) == ["here"]
    assert sorted(caplog.messages) == [
        "Could not ask a replica of Engine for its endpoint. ConnectionError: Its node is gone.",
        "Could not ask a replica of Engine for its endpoint. TimeoutError: No answer came in time.",
        "Could not ask a replica of Prefill for its endpoint. LookupError: There is no such deployment.",
    ]
