"""Compiles reads and installs for a TPU. It is a process of its own, since libtpu reads its variables once."""

import os
import sys

os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1", ALLOW_MULTIPLE_LIBTPU_LOAD="1")
os.environ.update(TPU_ACCELERATOR_TYPE="v6e-4", TPU_WORKER_HOSTNAMES="localhost", TPU_WORKER_ID="0")
sys.path.append(os.path.dirname(os.path.dirname(__file__)))  # noqa: PTH120

from dataclasses import replace

import jax
from jax.experimental.topologies import get_topology_desc

from podserve.config.mixers import AttentionSpec, DeltaSpec, LatentSpec, MambaSpec
from podserve.worker.distributed.mesh import StageMesh, shard_bytes
from podserve.worker.kv_transfer.blocks import Mover
from support.transfers import pools_of

PAGED = [
    AttentionSpec(32, 8, 128, None),
    AttentionSpec(8, 2, 128, None),
    AttentionSpec(7, 1, 128, None),
    AttentionSpec(9, 3, 64, None, sinks=True),
    AttentionSpec(16, 8, 256, None),
    LatentSpec(16, None, 512, 128, 64, 128, None, 1.0),
]
STATES = [MambaSpec(16, 2, 128, 64, 4), DeltaSpec(8, 4, 128, 128, 4)]

device = get_topology_desc(sys.argv[1], "tpu").devices[0]
mesh = StageMesh([device])
for mixer in [*PAGED, *(replace(it, fp8_cache=True) for it in PAGED), *STATES]:
    (pool,) = pools_of([mixer], mesh, "bfloat16", 8192, 128).values()
    smallest = min(map(shard_bytes, jax.tree.leaves(pool.cache_type)))
    for installs in (False, True):
        memory = Mover(pool, [0], mesh).compile(device, installs).memory_analysis()
        print(mixer, pool.choice, installs, memory.temp_size_in_bytes / smallest, flush=True)
        assert memory.temp_size_in_bytes < smallest / 20
        assert memory.output_size_in_bytes - memory.alias_size_in_bytes < smallest / 20
