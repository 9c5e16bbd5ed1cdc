"""A worker's process for tests, with one bucket.

With --shuffled, its hardware numbers things as a TPU slice may: its JAX process index is not its host's number, and
each PP stage's mesh holds the hosts' devices in another order.
"""

import contextlib
import json
import runpy
import socket
import sys

import jax
import numpy as np
from jax.experimental import mesh_utils

from podserve.protos.channels import split_address
from support import eventually
from support.buckets import one_bucket

ORDERS = [[2, 0, 3, 1], [1, 0, 2, 3]]  # In the first, each TP group spans both hosts. In the second, it is on one.


def is_free(address):
    with contextlib.suppress(OSError), socket.create_server(split_address(address)):
        return True


def shuffle():
    stage = json.loads(sys.stdin.buffer.peek())["worker_rank"]["stage"]
    initialize = jax.distributed.initialize

    def initialize_in_reverse(address, hosts, host, **options):
        if host == hosts - 1:  # It is to serve on the port that the first host may still be holding.
            eventually(lambda: is_free(address))
        initialize(address, hosts, hosts - 1 - host, **options)

    jax.distributed.initialize = initialize_in_reverse
    mesh_utils.create_device_mesh = lambda shape, devices, **_: np.array(devices)[ORDERS[stage]].reshape(shape)


if "--shuffled" in sys.argv:
    shuffle()
with one_bucket():
    runpy.run_module("podserve.worker", run_name="__main__")
