"""Every method of an engine's port and of a worker's, and the ports for arrays, refuse a missing or wrong token."""

import asyncio
import contextlib

import grpc
import pytest

from podserve.config.settings import parse_settings
from podserve.protos import engine_pb2, worker_pb2
from podserve.protos.bulk import Connection
from podserve.protos.channels import TOKEN_HEADER, Endpoint
from podserve.protos.mailboxes import Inbox
from podserve.scheduler.engine.core import Engine
from podserve.scheduler.engine.server import EngineService
from podserve.worker.distributed.rank import WorkerRank
from podserve.worker.server import WorkerService

SERVICES = {
    engine_pb2: lambda settings: EngineService(Engine(settings, "both", lambda error: False), "127.0.0.1"),
    worker_pb2: lambda settings: WorkerService(settings, WorkerRank(0, 0, "127.0.0.1", "right")),
}


@pytest.mark.parametrize("protocol", SERVICES, ids=["engine", "worker"])
@pytest.mark.parametrize("token", [None, "", "wrong"])
def test_every_method_demands_the_token(checkpoints, protocol, token):
    async def codes():
        service = SERVICES[protocol](parse_settings({"model": str(checkpoints["llama"])}))
        (described,), found = protocol.DESCRIPTOR.services_by_name.values(), set()
        await service.server.start()
        async with service.endpoint.channel() as channel:
            for method in described.methods:
                call = channel.unary_stream(f"/{described.full_name}/{method.name}")
                found.add(await call(b"", metadata=[] if token is None else [(TOKEN_HEADER, token)]).code())
        await service.server.stop(None)
        return found

    assert asyncio.run(codes()) == {grpc.StatusCode.UNAUTHENTICATED}


@pytest.mark.parametrize("token", ["", "righ", "right!"])
def test_a_port_for_arrays_demands_the_token(token):
    with contextlib.closing(Inbox("127.0.0.1", "right")) as inbox, pytest.raises(ConnectionError, match="refused"):
        Connection.to(Endpoint(inbox.endpoint.address, token), 60)
