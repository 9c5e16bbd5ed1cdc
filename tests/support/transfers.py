"""The two sides of a transfer, with caches and no model."""

import queue
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import jax
import jax.numpy as jnp

from podserve.config.model import LayerSpec
from podserve.protos.worker_pb2 import Blocks as Ids
from podserve.protos.worker_pb2 import Pull
from podserve.worker.distributed.mesh import StageMesh
from podserve.worker.kv_transfer.blocks import Blocks, Caches
from podserve.worker.kv_transfer.receiver import Pulling
from podserve.worker.kv_transfer.sender import Lending
from podserve.worker.runner.kv_cache import make_pools

POOLS = "full", "window", "state"


def pools_of(mixers, mesh, dtype, blocks, block_size):
    sizes = SimpleNamespace(block_size=block_size, pools=dict.fromkeys(POOLS, blocks))
    return make_pools(list(filter(None, mixers)), sizes, mesh, jnp.dtype(dtype))


class Stage:
    """`fill` makes a device's piece of a layer's cache, from the layer, the place and the types of the piece."""

    def __init__(self, mixers, layers, pulls, fill, shards=1, ranks=1, dtype="float32", blocks=12, block_size=4):
        self.mesh, self.layers = StageMesh(jax.devices()[: shards * ranks], ranks), layers
        self.pools = pools_of([mixers[layer] for layer in layers], self.mesh, dtype, blocks, block_size)
        self.caches = [mixers[layer] and self._cache(layer, mixers[layer], fill) for layer in layers]
        spec = SimpleNamespace(layers=[LayerSpec(mixer, None) for mixer in mixers])
        self.blocks = Blocks([Caches(spec, layers, self.pools, lambda: self.caches)], self.mesh, not pulls, pulls)
        self.dispatcher = ThreadPoolExecutor(1)
        self.side = (
            Pulling(self.blocks, self.dispatcher) if pulls else Lending(self.blocks, self.dispatcher, "127.0.0.1")
        )
        self.answers = queue.Queue()

    def _cache(self, layer, mixer, fill):
        types, tree = jax.tree.flatten(self.pools[mixer.cache].cache_type)
        pieces = {place: fill(layer, place, types) for place in self.mesh.places.values()}
        return tree.unflatten(self.mesh.put(it, lambda place, n=n: pieces[place][n]) for n, it in enumerate(types))

    def begin(self, pull):
        self.dispatcher.submit(self.side.begin, pull, self.answers.put).result()

    def pull(self, pull):
        self.begin(pull)
        return self.answers.get(timeout=60)

    def close(self):
        self.dispatcher.shutdown()
        self.side.close()


def make_pull(lenders, sources, targets, **fields):
    by_pool = [dict.fromkeys(POOLS, Ids(ids=ids)) for ids in (sources, targets)]
    return Pull(sources=by_pool[0], targets=by_pool[1], senders=lenders, **fields)
