"""A head and two workers, each in a network namespace of its own, joined by a bridge and to nothing else."""

import contextlib
import os
import shutil
import subprocess

import pytest

from support.clusters import FEWEST_PROGRAMS, Cluster
from support.servers import ProcessServer

pytestmark = pytest.mark.cluster

ADDRESSES = ["10.77.0.1", "10.77.0.2", "10.77.0.3"]


def current_namespace():
    return os.open("/proc/thread-self/ns/net", os.O_RDONLY)


@contextlib.contextmanager
def inside(namespace=None):
    """This thread, and the processes that it starts. Without a namespace, it makes a new one."""
    before = current_namespace()
    try:
        if namespace is None:
            os.unshare(os.CLONE_NEWNET)
        else:
            os.setns(namespace, os.CLONE_NEWNET)
        yield
    finally:
        with contextlib.suppress(PermissionError):  # Then it never left.
            os.setns(before, os.CLONE_NEWNET)
        os.close(before)


def ip(*commands):
    subprocess.run(["ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


@pytest.fixture(scope="module")
def namespaces():
    if not hasattr(os, "unshare") or not shutil.which("ip"):
        pytest.skip("network namespaces need Linux and iproute2")
    made = []
    for _ in ADDRESSES:
        try:
            with inside():
                made.append(current_namespace())
        except PermissionError:
            pytest.skip("making network namespaces needs root")
    with inside(made[0]):
        ip("link add wire type bridge")
        for number, namespace in enumerate(made[1:]):
            peer = f"peer name wire netns /proc/{os.getpid()}/fd/{namespace}"
            ip(f"link add to{number} type veth {peer}", f"link set to{number} master wire up")
    for namespace, address in zip(made, ADDRESSES, strict=True):
        with inside(namespace):
            ip("link set lo up", f"address add {address}/24 dev wire", "link set wire up")
    yield made
    for namespace in made:
        os.close(namespace)


@pytest.fixture(scope="module")
def cluster(namespaces):
    with Cluster(on_loopback=False) as cluster:
        for namespace, address in zip(namespaces, ADDRESSES, strict=True):
            with inside(namespace):
                cluster.add(node_ip_address=address, num_cpus=0 if address == ADDRESSES[0] else 2)
        yield cluster


@pytest.mark.parametrize(
    "layout",
    [
        pytest.param({"pipeline_parallel_size": 2}, marks=pytest.mark.full),
        {"tensor_parallel_size": 2, "hosts_per_stage": 2},
    ],
    ids=["PP 2", "TP 2 on two hosts"],
)
def test_workers_that_share_no_address_match_transformers(layout, cluster, namespaces, checkpoints, small, tmp_path):
    settings = small | FEWEST_PROGRAMS | layout | {"address": cluster.address, "port": 8000}
    with (
        inside(namespaces[0]),
        ProcessServer(checkpoints["llama"], tmp_path / "log", environment=cluster.environment, **settings) as server,
    ):
        server.wait_for("curl")
        server.check("llama")
        workers = server.engine()["workers"]
        assert sorted(worker["address"] for worker in workers) == ADDRESSES[1:]
        for worker in workers:
            with inside(namespaces[ADDRESSES.index(worker["address"])]):
                listing = subprocess.check_output(["ss", "--listening", "--tcp", "--numeric", "--processes"], text=True)
            ports = [line.split()[3] for line in listing.splitlines() if f"pid={worker['pid']}," in line]
            # Ray's own port for the actor is the only one that may be on every address.
            assert len(ports) > 1 and sum(worker["address"] not in port for port in ports) <= 1
