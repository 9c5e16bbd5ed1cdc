"""These fail when a Ray upgrade moves the private parts that `cluster/loopback.py` replaces. None starts Ray."""

import subprocess
import sys

CHECK = """
import inspect
import os
from podserve.cluster import loopback

loopback.confine_ray()
loopback.confine_replicas()
import ray
from ray._private.node import Node
from ray._private.workers import default_worker
from ray.serve._private import replica

class Server:
    def add_insecure_port(self, address):
        return address

assert not ray._private.ray_constants.ENABLE_RAY_CLUSTER
assert "self.start_api_server(" in inspect.getsource(Node.start_head_processes)
assert Node.start_api_server.__module__ == loopback.__name__
assert "self.start_monitor(" in inspect.getsource(Node.start_head_processes)
assert "self.start_log_monitor(" in inspect.getsource(Node.start_ray_processes)
assert "ray_constants.WORKER_PROCESS_SETUP_HOOK_ENV_VAR" in inspect.getsource(default_worker)
assert os.environ[ray._private.ray_constants.WORKER_PROCESS_SETUP_HOOK_ENV_VAR] == loopback.WORKER_HOOK
assert 'add_port_to_grpc_server(self._server, "[::]:0")' in inspect.getsource(replica)
assert replica.add_port_to_grpc_server(Server(), "[::]:0") == "127.0.0.1:0"

from podserve.cluster import build_app
assert isinstance(build_app({"model": "/models/llama", "max-model-len": 100}), ray.serve.Application)
try:
    build_app({"model": "owner/model", "api_key": "secret"})
except ValueError as error:
    print(error)
"""


def test_the_hooks_are_where_ray_calls_them_and_no_key_enters_an_application():
    assert "PODSERVE_API_KEY" in subprocess.check_output([sys.executable, "-c", CHECK], text=True)
