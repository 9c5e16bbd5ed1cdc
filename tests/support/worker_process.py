"""A worker's process for tests, with one bucket.

With --shuffled, its hardware numbers things as a TPU slice may: its JAX process index is not its host's number, and
each PP stage's mesh holds the hosts' devices in another order.
"""

import json
import runpy
import sys

import jax
import numpy as np
from jax.experimental import mesh_utils

from support.buckets import one_bucket

ORDERS = [[2, 0, 3, 1], [1, 0, 2, 3]]  # In the first, each TP group spans both hosts. In the second, it is on one.


def shuffle():
    stage = json.loads(sys.stdin.buffer.peek())["worker_rank"]["stage"]
    initialize = jax.distributed.initialize

    def initialize_in_reverse(address, hosts, host, **options):
        initialize(address, hosts, hosts - 1 - host, **options)

    jax.distributed.initialize = initialize_in_reverse
    mesh_utils.create_device_mesh = lambda shape, devices, **_: np.array(devices)[ORDERS[stage]].reshape(shape)


if "--shuffled" in sys.argv:
    shuffle()
with one_bucket():
    runpy.run_module("podserve.worker", run_name="__main__")
