"""A worker on hardware that numbers things as a TPU slice may.

Its JAX process index is not its host's number, and each stage's mesh holds the hosts' devices in another order.
"""

import json
import runpy
import sys

import jax
import numpy as np
from jax.experimental import mesh_utils

ORDERS = [[2, 0, 3, 1], [1, 0, 2, 3]]  # In the first, each rank spans both hosts. In the second, it has one.

stage = json.loads(sys.stdin.buffer.peek())["worker_rank"]["stage"]
initialize = jax.distributed.initialize
jax.distributed.initialize = lambda address, hosts, host, **rest: initialize(address, hosts, hosts - 1 - host, **rest)
mesh_utils.create_device_mesh = lambda shape, devices, **_: np.array(devices)[ORDERS[stage]].reshape(shape)
runpy.run_module("podserve.worker", run_name="__main__")
