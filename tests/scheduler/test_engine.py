import asyncio
import signal
import subprocess
import sys

import pytest

from podserve.config.settings import Settings
from podserve.protos import channels
from podserve.protos.channels import Endpoint
from podserve.protos.worker_pb2 import Step
from podserve.scheduler.engine.core import Engine
from podserve.scheduler.engine.executor import HostLostError
from podserve.scheduler.engine.remote_worker import RemoteWorker
from support.api.scripted import ScriptedExecutor

WORKER = """
import asyncio
from podserve.protos.channels import listen
from podserve.protos.worker_pb2 import Ready, StartEvent, StepResult
from podserve.protos.worker_pb2_grpc import WorkerServicer, add_WorkerServicer_to_server

class Worker(WorkerServicer):
    async def Start(self, offers, context):
        yield StartEvent(ready=Ready())

    async def Run(self, steps, context):
        async for step in steps:
            yield StepResult(id=1 // step.id)

async def serve():
    server, endpoint = listen("127.0.0.1", "")
    add_WorkerServicer_to_server(Worker(), server)
    await server.start()
    print(endpoint.address, flush=True)
    await asyncio.sleep(60)

asyncio.run(serve())
"""


def test_an_engine_says_what_it_waits_for_and_that_it_failed_before_it_closes_the_executor():
    engine, seen_before_closing = Engine(Settings(model="any")), []
    connection = engine.connect()

    class Broken(ScriptedExecutor):
        async def close(self):
            while not connection.outbox.empty():
                status = connection.outbox.get_nowait().status
                seen_before_closing.append((status.state, status.error))

    executor = Broken()
    executor.broken = True
    engine.wait_for_capacity("2 hosts")
    asyncio.run(engine.run(executor))
    assert seen_before_closing == [
        ("starting", ""),
        ("waiting_for_capacity", "2 hosts"),
        ("starting", ""),
        ("ready", ""),
        ("failed", "The worker failed."),
    ]


@pytest.mark.parametrize(
    ("fault", "error"), [("raises", ConnectionError), ("dies", ConnectionError), ("freezes", HostLostError)]
)
def test_only_a_worker_that_is_silent_counts_as_a_lost_host(fault, error, monkeypatch):
    quick_pings = {"grpc.keepalive_timeout_ms": 1000, "grpc.http2.ping_timeout_ms": 1000} if fault == "freezes" else {}
    monkeypatch.setattr(channels, "_OPTIONS", list((dict(channels._OPTIONS) | quick_pings).items()))

    async def run(process):
        worker = RemoteWorker(Endpoint(process.stdout.readline().strip(), "token"))
        await worker.start(report=print, exchange=None)
        worker.send(Step(id=1).SerializeToString())
        await worker.receive()
        if fault == "raises":
            worker.send(Step(id=0).SerializeToString())
        else:
            process.send_signal(signal.SIGKILL if fault == "dies" else signal.SIGSTOP)
        with pytest.raises(ConnectionError) as raised:
            await worker.receive()
        await worker.close()
        return raised.type

    with subprocess.Popen([sys.executable, "-c", WORKER], stdout=subprocess.PIPE, text=True) as process:
        try:
            assert asyncio.run(run(process)) is error
        finally:
            process.kill()
