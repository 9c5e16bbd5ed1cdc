"""The KV receiver: a decode worker fetches its own layers and heads from the KV senders that have them."""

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
from podserve.worker.runner.kv_cache import CanonicalPart

STREAMS = 8
TIMEOUT_SECONDS = timeout("KV_TRANSFER", 10)
ALIGNMENT = 64  # A CPU device uses such a buffer where it lies.


class Holding(NamedTuple):
    """What one or more of this host's devices have of a cache."""

    part: int
    units: range  # such as heads


class Fetch(NamedTuple):
    """Some of a holding, from one device of a KV sender."""

    share: Share
    holding: Holding
    first: int  # the unit of the holding where it begins


class TransferRoute(NamedTuple):
    """How the layers of one PP stage of the prefill engine reach the devices of this host."""

    mover: Mover
    holdings: dict[int, list[Holding]]  # by place
    fetches: dict[Caller, list[Fetch]]


class TransferChunk(NamedTuple):
    """One chunk of blocks in a few layers."""

    route: TransferRoute
    pool: str
    layers: Sequence[int]
    sources: Sequence[int]
    targets: Sequence[int]


@dataclass
class Job:
    pull: Pull
    left: int  # batches
    reply: Callable[[Pulled], None]
    received: int = 0
    error: str = ""
    lock: threading.Lock = field(default_factory=threading.Lock)

    def end_batch(self, received: int, error: str) -> None:
        with self.lock:
            self.left -= 1
            self.received += received
            self.error = self.error or error
            if not self.left:
                self.reply(Pulled(id=self.pull.id, bytes=self.received, error=self.error))


class KVReceiver:
    def __init__(self, blocks: Blocks, dispatcher: Executor) -> None:
        self._blocks, self._dispatcher = blocks, dispatcher
        self._streams = ThreadPoolExecutor(STREAMS, "podserve-pull")
        self._callers: dict[Endpoint, Caller] = {}
        self._per_thread = threading.local()

    def begin(self, pull: Pull, reply: Callable[[Pulled], None]) -> None:
        """Call it in the dispatcher's thread. `reply` is called once, from any thread."""
        # Pulls that have begun keep a caller that has failed, so they do not each wait for a frozen KV sender.
        self._callers = {port: caller for port, caller in self._callers.items() if caller.is_open()}
        try:
            batches = list(self._batches(pull))
        except Exception as error:
            reply(Pulled(id=pull.id, error=str(error) or repr(error)))
            return
        if not batches:
            reply(Pulled(id=pull.id))
        job = Job(pull, len(batches), reply)
        for batch in batches:
            self._streams.submit(self._run, job, batch)

    def close(self) -> None:
        for caller in self._callers.values():
            caller.close()
        self._streams.shutdown(cancel_futures=True)

    def _batches(self, pull: Pull) -> Iterator[TransferChunk]:
        if not 0 <= pull.dp_rank < self._blocks.mesh.dp_size:
            raise ValueError(f"There is no DP rank {pull.dp_rank}.")
        for mover in self._blocks.movers:
            sources, targets = (list(pools[mover.group.kind].ids) for pools in (pull.sources, pull.targets))
            if len(sources) != len(targets):
                raise ValueError("A pull needs a source for each target.")
            mover.check(targets)
            if not targets:
                continue
            for senders, layers in itertools.groupby(mover.layers, lambda layer: _senders_with(pull, layer)):
                route = self._route(pull, mover, senders)
                if not route.holdings:  # None of this host's devices belongs to that DP rank.
                    continue
                batches_of_layers = itertools.batched(layers, mover.batch)
                for first, batched in itertools.product(range(0, len(targets), mover.chunk), batches_of_layers):
                    chunk = slice(first, first + mover.chunk)
                    yield TransferChunk(route, mover.group.kind, batched, sources[chunk], targets[chunk])

    def _route(self, pull: Pull, mover: Mover, senders: list[SenderInfo]) -> TransferRoute:
        route, tp_size, sender_tp_size = TransferRoute(mover, {}, {}), self._blocks.mesh.tp_size, senders[0].tp_size
        routed: set[Holding] = set()  # What several devices repeat is fetched once.
        for place in self._blocks.places_of(pull.dp_rank):
            tp_rank = place % tp_size
            opposite = tp_rank * sender_tp_size // tp_size
            route.holdings[place] = [
                Holding(index, part.heads.span(tp_rank, tp_size)) for index, part in enumerate(mover.group.parts)
            ]
            for holding in set(route.holdings[place]) - routed:
                for span, source in _sources(mover.group.parts[holding.part], sender_tp_size, opposite).items():
                    units = range(max(span.start, holding.units.start), min(span.stop, holding.units.stop))
                    if not units:
                        continue
                    source_place = pull.source_dp_rank * sender_tp_size + source
                    share = Share(
                        place=source_place, part=holding.part, first=units.start - span.start, count=len(units)
                    )
                    fetch = Fetch(share, holding, units.start - holding.units.start)
                    route.fetches.setdefault(self._caller(senders, source_place), []).append(fetch)
            routed.update(route.holdings[place])
        return route

    def _caller(self, senders: list[SenderInfo], place: int) -> Caller:
        for sender in senders:
            if place in sender.places:
                endpoint = Endpoint(sender.address, sender.token)
                return self._callers.setdefault(endpoint, Caller(endpoint, TIMEOUT_SECONDS))
        dp_rank, tp_rank = divmod(place, senders[0].tp_size)
        raise ValueError(f"No KV sender has TP rank {tp_rank} of DP rank {dp_rank}.")

    def _run(self, job: Job, batch: TransferChunk) -> None:
        received, error = 0, ""
        try:
            if not job.error:
                buffers = self._buffers(batch)
                received = self._fetch(job.pull.lease, batch, buffers)
                self._install(batch, buffers)
        except Exception as failure:
            error = str(failure) or repr(failure)
            vars(self._per_thread).clear()  # A device may still be reading it.
        job.end_batch(received, error)

    def _buffers(self, batch: TransferChunk) -> list[dict[Holding, np.ndarray]]:
        """The buffers of each layer. A thread keeps its memory, since fresh pages cost more than the copy into them."""
        mover, holdings = batch.route.mover, set(itertools.chain(*batch.route.holdings.values()))
        dtypes = [part.dtype for part in mover.group.parts]
        sizes = [math.prod(mover.shape(part)) * dtype.itemsize for part, dtype in enumerate(dtypes)]
        needed = len(batch.layers) * sum(sizes[part] + ALIGNMENT for part, _ in holdings)
        if len(getattr(self._per_thread, "memory", ())) < needed:
            self._per_thread.memory = np.empty(needed, np.uint8)
        free = self._per_thread.memory

        def take(part: int, units: range) -> np.ndarray:
            nonlocal free
            aligned = free[-free.ctypes.data % ALIGNMENT :]
            taken, free = np.split(aligned, [sizes[part]])
            buffer = taken.view(dtypes[part]).reshape(mover.shape(part))
            buffer[:, len(units) :] = 0  # Heads that are padding get read too.
            return buffer

        return [{holding: take(*holding) for holding in holdings} for _ in batch.layers]

    @staticmethod
    def _fetch(lease: int, batch: TransferChunk, buffers: list[dict[Holding, np.ndarray]]) -> int:
        received = 0
        # One KV sender at a time: two receivers that each held a read slot of one and waited for the other would
        # wait for ever.
        for caller, fetches in batch.route.fetches.items():
            read = Read(lease=lease, pool=batch.pool, layers=batch.layers, blocks=batch.sources)
            read.shares.extend(fetch.share for fetch in fetches)
            with caller.connection() as connection:
                connection.send(read)
                for layer, (share, holding, first) in itertools.product(buffers, fetches):
                    into = layer[holding][: len(batch.sources), first : first + share.count]
                    connection.receive_array(into)
                    received += into.nbytes
        return received

    def _install(self, batch: TransferChunk, buffers: list[dict[Holding, np.ndarray]]) -> None:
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
                self._blocks.install(mover, layer, blocks, by_place)
                for layer, by_place in zip(batch.layers, parts, strict=True)
            ]

        jax.block_until_ready(self._dispatcher.submit(install).result())


def _senders_with(pull: Pull, layer: int) -> list[SenderInfo]:
    senders = [sender for sender in pull.senders if sender.tp_size > 0 and layer in range(*sender.layers)]
    if not senders:
        raise ValueError(f"No KV sender has layer {layer}.")
    return senders


def _sources(part: CanonicalPart, tp_size: int, opposite: int) -> dict[range, int]:
    """The sender's TP rank to ask for each run of units.

    Of those that repeat a head, it is the one nearest to `opposite`, which spreads the load.
    """
    sources: dict[range, int] = {}
    for tp_rank in sorted(range(tp_size), key=lambda tp_rank: abs(tp_rank - opposite)):
        sources.setdefault(part.heads.span(tp_rank, tp_size), tp_rank)
    return sources
