"""Engines that Ray Serve adds, removes and replaces while they answer."""

import sys

import psutil
import pytest

from support import eventually
from support.clusters import Cluster
from support.servers import ProcessServer, Server

pytestmark = pytest.mark.full

IMPATIENT = """
from podserve.cluster import loopback
loopback.confine_ray()
from podserve.cluster.deployments import AUTOSCALING
from podserve.cli.main import main
AUTOSCALING.update(downscale_delay_s=5)
main()
"""


@pytest.fixture
def cluster():
    with Cluster() as cluster:
        cluster.add()
        for node in [cluster.add(num_cpus=1) for _ in range(2)]:
            assert node.stdout.readline()
        yield cluster


def test_load_adds_an_engine_and_its_end_takes_one_away(checkpoints, small, tmp_path):
    command = [sys.executable, "-c", IMPATIENT]
    with ProcessServer(checkpoints["llama"], tmp_path / "log", command, max_engines=2, **small) as server:
        server.wait_for("curl")
        with server.under_load(users=12):
            eventually(lambda: server.states() == ["ready"] * 2, seconds=300)
            eventually(lambda: all(engine["ranks"][0]["requests_served"] for engine in server.engines()))
            workers = [engine["workers"][0]["pid"] for engine in server.engines()]
        with server.under_load(users=1):
            eventually(lambda: server.states() == ["ready"], seconds=120)
        assert not server.resumed()
        eventually(lambda: sum(map(psutil.pid_exists, workers)) == 1)


def test_a_notice_of_preemption_moves_requests_while_the_host_still_runs(cluster, checkpoints, small, tmp_path):
    settings = small | {"engines": 2, "address": cluster.address}
    with ProcessServer(checkpoints["llama"], tmp_path / "log", environment=cluster.environment, **settings) as server:
        server.wait_for("curl")
        with server.expecting_a_whole_answer(choices=100):
            (busy,) = [engine for engine in server.engines() if engine["waiting"]]
            cluster.node_of(busy["workers"][0]["pid"]).terminate()  # Ray then marks the node as draining.
        assert server.resumed() and "A host is about to be preempted." in cluster.logs()
        eventually(lambda: sorted(server.states()) == ["ready", "waiting_for_capacity"])
        cluster.add(num_cpus=1)
        eventually(lambda: server.states() == ["ready"] * 2, seconds=300)


def test_an_upgrade_fails_no_request_and_with_a_spare_host_none_waits(cluster, checkpoints, small):
    server, arguments = Server(), small | {"model": str(checkpoints["llama"]), "served_model_name": "model"}

    def deploy(surge, **changes):
        application = {"args": arguments | changes, "deployments": [{"name": "Engine", "max_surge_percent": surge}]}
        cluster.deploy(application, http_options={"host": "127.0.0.1", "port": server.port})

    def has_come(sequences):
        engines = server.engines() if server.healthy() else []
        return [it["capacity"]["max_num_seqs"] for it in engines] == [sequences]

    deploy(surge=0)
    eventually(lambda: has_come(4), seconds=300)
    with server.under_load(users=2):
        deploy(surge=0, max_num_seqs=1)
        eventually(lambda: has_come(1), seconds=300)
        deploy(surge=100)
        eventually(lambda: not server.healthy() or has_come(4), seconds=300)
        assert has_come(4)
        eventually(lambda: cluster.reserved()["groups"] == ["CREATED"])
        deploy(surge=100, pipeline_parallel_size=3)
        eventually(lambda: "SetupError: --pipeline-parallel-size 3" in cluster.logs(), seconds=120)
        assert has_come(4)
