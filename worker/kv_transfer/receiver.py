"""A decode worker's pulls: it fetches its own layers and heads from the lenders that have them, and installs them."""

import itertools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import numpy as np

from podserve.config.timeouts import timeout
from podserve.protos.bulk import Caller
from podserve.protos.bulk_pb2 import Read, Share
from podserve.protos.channels import Endpoint
from podserve.protos.worker_pb2 import Pull, Pulled, SenderInfo
from podserve.worker.kv_transfer.blocks import Blocks, Mover

STREAMS = 8
PATIENCE_SECONDS = timeout("KV_TRANSFER", 10)
ALIGNMENT = 64  # A CPU device uses such a buffer where it lies.

Holding = tuple[int, range]  # a part of a cache, and the units of it that one or more devices have


class Route(NamedTuple):
    """How the layers that one stage of the lenders has reach the devices of this host."""

    mover: Mover
    holdings: dict[int, list[Holding]]  # by place
    shares: dict[Caller, list[tuple[Share, Holding, int]]]  # each with the unit of its holding where it begins


class Batch(NamedTuple):
    route: Route
    pool: str
    layers: Sequence[int]
    sources: Sequence[int]
    targets: Sequence[int]


@dataclass
class Job:
    pull: Pull
    left: int  # batches
    answer: Callable[[Pulled], None]
    received: int = 0
    error: str = ""
    lock: threading.Lock = field(default_factory=threading.Lock)

    def end_batch(self, received: int, error: str) -> None:
        with self.lock:
            self.left, self.received, self.error = self.left - 1, self.received + received, self.error or error
            if not self.left:
                self.answer(Pulled(id=self.pull.id, bytes=self.received, error=self.error))


class Pulling:
    def __init__(self, blocks: Blocks, dispatcher: Executor) -> None:
        self._blocks, self._dispatcher = blocks, dispatcher
        self._streams = ThreadPoolExecutor(STREAMS, "podserve-pull")
        self._callers: dict[Endpoint, Caller] = {}
        self._own = threading.local()

    def begin(self, pull: Pull, answer: Callable[[Pulled], None]) -> None:
        """In the dispatcher's thread. `answer` is called once, from any thread."""
        # Pulls that have begun keep a caller that has failed, so they do not each wait for a frozen lender.
        self._callers = {port: caller for port, caller in self._callers.items() if caller.is_open()}
        try:
            batches = list(self._batches(pull))
        except Exception as error:
            answer(Pulled(id=pull.id, error=str(error) or repr(error)))
            return
        if not batches:
            answer(Pulled(id=pull.id))
        job = Job(pull, len(batches), answer)
        for batch in batches:
            self._streams.submit(self._run, job, batch)

    def close(self) -> None:
        for caller in self._callers.values():
            caller.close()
        self._streams.shutdown(cancel_futures=True)

    def _batches(self, pull: Pull) -> Iterator[Batch]:
        if not 0 <= pull.dp_rank < self._blocks.mesh.dp_size:
            raise ValueError(f"There is no rank {pull.dp_rank}.")
        for name, mover in self._blocks.movers.items():
            sources, targets = (list(pools[mover.pool.kind].ids) for pools in (pull.sources, pull.targets))
            if len(sources) != len(targets):
                raise ValueError("A pull needs a source for each target.")
            mover.check(targets)
            for lenders, run in itertools.groupby(mover.layers if targets else (), lambda it: _having(pull, it)):
                route, layers = self._route(pull, mover, lenders), list(run)
                for first in range(0, len(targets) if route.holdings else 0, mover.chunk):
                    chunk = slice(first, first + mover.chunk)
                    for some in itertools.batched(layers, mover.batch):
                        yield Batch(route, name, some, sources[chunk], targets[chunk])

    def _route(self, pull: Pull, mover: Mover, lenders: list[SenderInfo]) -> Route:
        route, shards, theirs = Route(mover, {}, {}), self._blocks.mesh.tp_size, lenders[0].tp_size
        ports = {place: Endpoint(lender.address, lender.token) for lender in lenders for place in lender.places}
        routed: set[Holding] = set()
        for place in (place for place in self._blocks.devices if place // shards == pull.dp_rank):
            shard, cuts = place % shards, [part.cut for part in mover.pool.parts]
            route.holdings[place] = [(part, cut.span(shard, shards)) for part, cut in enumerate(cuts)]
            for part, wanted in set(route.holdings[place]) - routed:
                # Of the shards that repeat a head, the one opposite is asked, which spreads the load.
                nearest = sorted(range(theirs), key=lambda source: abs(source - shard * theirs // shards))
                for span, source in {cuts[part].span(it, theirs): it for it in reversed(nearest)}.items():
                    if units := range(max(span.start, wanted.start), min(span.stop, wanted.stop)):
                        there = pull.source_dp_rank * theirs + source
                        if there not in ports:
                            raise ValueError(f"No lender has shard {source} of rank {pull.source_dp_rank}.")
                        caller = self._callers.setdefault(ports[there], Caller(ports[there], PATIENCE_SECONDS))
                        share = Share(place=there, part=part, first=units.start - span.start, count=len(units))
                        route.shares.setdefault(caller, []).append((share, (part, wanted), units.start - wanted.start))
            routed.update(route.holdings[place])
        return route

    def _run(self, job: Job, batch: Batch) -> None:
        received, error = 0, ""
        try:
            if not job.error:
                buffers = self._buffers(batch)
                received = self._fetch(job.pull.lease, batch, buffers)
                self._install(batch, buffers)
        except Exception as failure:
            error = str(failure) or repr(failure)
            vars(self._own).clear()  # A device may still be reading it.
        job.end_batch(received, error)

    def _buffers(self, batch: Batch) -> list[dict[Holding, np.ndarray]]:
        """By layer. A thread keeps its memory, since fresh pages cost more than the copy into them."""
        mover, holdings = batch.route.mover, set(itertools.chain(*batch.route.holdings.values()))
        dtypes = [part.dtype for part in mover.pool.parts]
        sizes = [math.prod(mover.shape(part)) * dtype.itemsize for part, dtype in enumerate(dtypes)]
        needed = len(batch.layers) * sum(sizes[part] + ALIGNMENT for part, _ in holdings)
        if len(getattr(self._own, "memory", ())) < needed:
            self._own.memory = np.empty(needed, np.uint8)
        free = self._own.memory

        def take(part: int, units: range) -> np.ndarray:
            nonlocal free
            taken, free = np.split(free[-free.ctypes.data % ALIGNMENT :], [sizes[part]])
            buffer = taken.view(dtypes[part]).reshape(mover.shape(part))
            buffer[:, len(units) :] = 0  # Heads that are padding get read too.
            return buffer

        return [{holding: take(*holding) for holding in holdings} for _ in batch.layers]

    @staticmethod
    def _fetch(lease: int, batch: Batch, buffers: list[dict[Holding, np.ndarray]]) -> int:
        received = 0
        # One lender at a time: two pullers that each had the room of one and waited for the other would wait for ever.
        for caller, shares in batch.route.shares.items():
            read = Read(lease=lease, pool=batch.pool, layers=batch.layers, blocks=batch.sources)
            read.shares.extend(share for share, _, _ in shares)
            with caller.connection() as connection:
                connection.send(read)
                for layer, (share, holding, first) in itertools.product(buffers, shares):
                    connection.receive_array(into := layer[holding][: len(batch.sources), first : first + share.count])
                    received += into.nbytes
        return received

    def _install(self, batch: Batch, buffers: list[dict[Holding, np.ndarray]]) -> None:
        mover, devices = batch.route.mover, self._blocks.devices
        blocks = mover.padded(batch.targets)
        # Here, so that the dispatcher does not spend the steps' time on it.
        parts = [
            {
                place: jax.device_put([layer[holding] for holding in holdings], devices[place])
                for place, holdings in batch.route.holdings.items()
            }
            for layer in buffers
        ]

        def install() -> list[list[jax.Array]]:
            return [
                self._blocks.install(mover, layer, blocks, it) for layer, it in zip(batch.layers, parts, strict=True)
            ]

        jax.block_until_ready(self._dispatcher.submit(install).result())


def _having(pull: Pull, layer: int) -> list[SenderInfo]:
    if lenders := [it for it in pull.senders if it.tp_size > 0 and layer in range(*it.layers)]:
        return lenders
    raise ValueError(f"No lender has layer {layer}.")
