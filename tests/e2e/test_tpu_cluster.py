"""Two models on a running Ray cluster with imitated TPU slices. The tests share the cluster, in order.

One slice has lost a host, and the other arrives late. The first model needs a whole slice, and the second one host.
"""

import os
import signal
import subprocess

import psutil
import pytest

from support import PODSERVE, as_flags, copy_checkpoint, eventually
from support.clusters import FEWEST_PROGRAMS, Cluster, timeouts
from support.servers import KEY, ProcessServer, Server
from support.stores import HUB_TOKEN, Store

pytestmark = pytest.mark.cluster

LIBTPU_ARGS = "--xla_tpu_scoped_vmem_limit_kib=65536"


@pytest.fixture(scope="module")
def cluster():
    with Cluster() as cluster:
        cluster.add()
        survivor, lost = cluster.add_tpu_host("broken", 0), cluster.add_tpu_host("broken", 1)
        assert survivor.stdout.readline() and lost.stdout.readline()
        lost.communicate()
        yield cluster


@pytest.fixture(scope="module")
def settings(small):
    return small | FEWEST_PROGRAMS | {"tpu": "v5p-16"}


@pytest.fixture(scope="module")
def first(cluster, settings, checkpoints, tmp_path_factory):
    """It comes from a gated hub, with a token that only the command has."""
    whole_slice = {"address": cluster.address, "tensor_parallel_size": 4, "data_parallel_size": 2}
    with Store(checkpoints["llama"]) as hub:
        ours = {"HF_ENDPOINT": hub.url, "HF_TOKEN": HUB_TOKEN, "LIBTPU_INIT_ARGS": LIBTPU_ARGS}
        log = tmp_path_factory.mktemp("first") / "log"
        with ProcessServer(
            "owner/gated", log, environment=cluster.environment | ours, **settings | whole_slice
        ) as server:
            yield server


@pytest.fixture(scope="module")
def second(first):
    return Server(first.port, "/second")


def slice_of(pid):
    return psutil.Process(pid).environ().get("TPU_NAME")


def test_without_a_whole_slice_the_engine_says_what_is_missing(first, cluster):
    missing = "It needs 1 v5p-16 slice (whole and free), and the cluster has 0. Slice broken has 1 of 2 hosts."
    first.wait_for(f"The engine is waiting for capacity. {missing}")
    assert (first.engine()["state"], first.engine()["error"]) == ("waiting_for_capacity", missing)
    assert first.http.get("/health").status_code == 503
    assert missing in first.http.post("/v1/completions", json={"prompt": "a"}).json()["error"]["message"]
    assert missing in cluster.logs()
    assert cluster.reserved() == {"groups": ["PENDING"], "free_chips": 4}  # which Ray's autoscaler sees


def test_it_takes_no_odd_hosts_and_starts_once_the_late_slice_is_whole(first, cluster):
    cluster.add_tpu_host("late", 1)
    first.wait_for("Slice late has 1 of 2 hosts.")
    assert cluster.reserved() == {"groups": ["PENDING"], "free_chips": 8}
    cluster.add_tpu_host("late", 0)
    first.wait_for("curl")
    first.check("llama")
    workers = first.engine()["workers"]
    described = [psutil.Process(worker["pid"]).environ() for worker in workers]
    assert [(host["TPU_NAME"], host["TPU_WORKER_ID"]) for host in described] == [("late", "0"), ("late", "1")]
    assert slice_of(first.engine()["pid"]) is None
    assert cluster.reserved() == {"groups": ["CREATED"], "free_chips": 4}
    for text in (first.log.read_text(), cluster.logs()):
        assert "Stage  Host  Address    Devices  Layers  Weights" in text and "0      1     127.0.0.1  4 x cpu" in text


def test_variables_reach_the_workers_and_secrets_stay_out_of_logs(first, cluster):
    for worker in first.engine()["workers"]:
        variables = cluster.variables_set_by(worker["pid"])
        assert (variables["HF_TOKEN"], variables["LIBTPU_INIT_ARGS"]) == (HUB_TOKEN, LIBTPU_ARGS)
        assert "TPU_PROCESS_BOUNDS" not in variables
    assert first.http.get("/status", headers={"Authorization": "Bearer wrong"}).status_code == 401
    assert not any(secret in cluster.logs() + first.log.read_text() for secret in (HUB_TOKEN, KEY))


def test_a_deploy_file_puts_a_second_model_on_the_broken_slices_last_host(
    first, second, cluster, settings, checkpoints
):
    arguments = settings | {"model": str(checkpoints["qwen3"]), "served-model-name": "model"}
    cluster.deploy({"name": "second", "route_prefix": "/second", "args": arguments})
    eventually(second.healthy, seconds=300)
    second.check("qwen3")
    first.check("llama")
    (worker,) = second.engine()["workers"]
    variables = cluster.variables_set_by(worker["pid"])
    assert slice_of(worker["pid"]) == "broken"
    assert (variables["TPU_PROCESS_BOUNDS"], variables["TPU_CHIPS_PER_PROCESS_BOUNDS"]) == ("1,1,1", "2,2,1")


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ({}, "already has an application named podserve"),
        pytest.param({"name": "third", "route-prefix": "/second"}, "second serves /second", marks=pytest.mark.full),
        pytest.param({"name": "third", "port": 1}, "share one HTTP port", marks=pytest.mark.full),
    ],
)
def test_a_clash_is_refused_and_harms_no_other_model(flags, said, first, second, cluster, checkpoints):
    command = [*PODSERVE, "serve", checkpoints["llama"], *as_flags(flags | {"address": cluster.address})]
    result = subprocess.run(command, env=cluster.environment, capture_output=True, text=True)
    assert result.returncode == 1 and said in result.stderr.splitlines()[-1]
    assert first.healthy() and second.healthy()


@pytest.mark.full
def test_a_killed_engine_gives_its_slice_to_its_successor(first, cluster):
    engine = first.engine()
    os.kill(engine["pid"], signal.SIGKILL)
    eventually(lambda: not any(psutil.pid_exists(worker["pid"]) for worker in engine["workers"]))
    eventually(lambda: first.healthy() and first.engine()["pid"] != engine["pid"], seconds=300)
    first.check("llama")
    assert cluster.reserved() == {"groups": ["CREATED"] * 2, "free_chips": 0}


def test_a_stream_outlives_its_whole_slice_and_goes_on_when_another_comes(first, cluster):
    with first.expecting_a_whole_stream(choices=4):
        cluster.remove([cluster.node_of(worker["pid"]) for worker in first.engine()["workers"]])
        eventually(lambda: first.engine()["state"] == "waiting_for_capacity")
        assert not first.healthy()
        for number in range(2):
            cluster.add_tpu_host("replacement", number)
    assert first.resumed() and first.healthy()
    assert {slice_of(worker["pid"]) for worker in first.engine()["workers"]} == {"replacement"}
    eventually(first.idle)


def test_sigterm_releases_the_slice_and_leaves_the_other_model(first, second, cluster):
    engine = first.engine()
    first.process.terminate()
    assert first.process.wait(120) == 0
    eventually(lambda: cluster.reserved() == {"groups": ["CREATED"], "free_chips": 8})
    eventually(lambda: not any(psutil.pid_exists(process["pid"]) for process in [engine, *engine["workers"]]))
    second.check("qwen3")


def test_a_failed_start_releases_its_hosts(first, cluster, settings, tmp_path):
    (copy_checkpoint("llama", tmp_path) / "model.safetensors").write_bytes(b"cut short")
    flags = settings | {"address": cluster.address, "pipeline_parallel_size": 2, "port": first.port}
    with ProcessServer(tmp_path, tmp_path / "log", environment=cluster.environment, **flags) as server:
        assert server.process.wait(300) == 1
    assert "model.safetensors is truncated" in server.log.read_text().splitlines()[-1]
    eventually(lambda: cluster.reserved() == {"groups": ["CREATED"], "free_chips": 8})
    assert first.http.get("/-/routes").json() == {"/second": "second"}


def test_the_command_ends_when_the_head_is_gone(first, cluster, settings, checkpoints, tmp_path):
    flags = settings | {"address": cluster.address, "tpu": "v6e-4", "port": first.port}
    environment = cluster.environment | timeouts(ray_head=1)
    with ProcessServer(checkpoints["llama"], tmp_path / "log", environment=environment, **flags) as server:
        server.wait_for("waiting for capacity")
        cluster.remove(cluster.nodes[:1])
        assert server.process.wait(120) == 1
    assert f"Ray's head at {cluster.address} has been unreachable" in server.log.read_text().splitlines()[-1]
