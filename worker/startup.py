"""From settings to a stage that is ready: download, join, load, size, compile, warm up.

Workers exchange offers between these, and none goes on until all have made theirs. So no host waits for a slower
one where JAX would give up on it.
"""

import contextlib
import functools
import gc
import os
import socket
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ..config.allocator import trim_host_memory
from ..config.checkpoint import Checkpoint, check_space
from ..config.errors import SetupError
from ..config.layout import choose_layout
from ..config.settings import Settings
from ..config.sizing import choose_dtype, choose_sizes, weight_bytes
from ..config.stages import split_layers
from ..protos.bulk import Inbox
from ..protos.channels import bind, join_address
from ..protos.worker_pb2 import Capacity, Offer, Progress, Ready, WorkerInfo
from . import compiles
from .blocks import Blocks
from .device import Peers, memory_in_use, start_jax, usable_memory
from .lending import Lending
from .loading import Loaded, Loader, files_needed
from .models import build_model
from .programs import Programs
from .pulling import Pulling
from .quantizing import type_of
from .relay import SocketRelay
from .runner import Runner
from .seat import Seat
from .sharding import Grid, piece_bytes


class Started(NamedTuple):
    runner: Runner
    relay: SocketRelay
    lending: Lending | None
    pulling: Pulling | None
    ready: Ready

    def close(self) -> None:
        for part in self.relay, self.lending, self.pulling:
            if part:
                part.close()


class Startup:
    def __init__(
        self,
        settings: Settings,
        seat: Seat,
        report: Callable[[Progress], None],
        exchange: Callable[[Offer], Sequence[Offer]],
    ) -> None:
        self._settings, self._seat, self._exchange = settings, seat, exchange
        self._report = lambda phase, done, total: report(Progress(phase=phase, done=done, total=total))
        self._layout, self._checkpoint = choose_layout(settings), Checkpoint(settings)
        spec = self._checkpoint.spec
        self._model = build_model(spec, split_layers(spec, self._layout.stages)[seat.stage])

    def run(self, inbox: Inbox | None, dispatcher: Executor) -> Started:
        settings, layout, seat, model = self._settings, self._layout, self._seat, self._model
        misses, neighbours = compiles.cache_misses(), self._download()
        grid = self._join_stage()
        device = next(iter(grid.places))
        dtype = jnp.dtype(choose_dtype(settings, device.platform))
        memory = min(map(usable_memory, grid.places)) // (
            neighbours * len(grid.places) if device.platform == "cpu" else 1
        )
        fit = functools.partial(
            choose_sizes, spec=model.spec, platform=device.platform, memory=memory, layers=model.stage.layers
        )
        # Refuse before a long load, not after.
        fit(settings, weight_bytes=weight_bytes(model.spec, model.stage, grid.split, dtype.name))
        weights, bytes_read, choices = self._load(grid, dtype)
        on_a_device = sum(map(piece_bytes, {id(weight): weight for weight in jax.tree.leaves(weights)}.values()))

        places = [place.rank * grid.shards + place.shard for place in grid.places.values()]
        offer = Offer(platform=device.platform, blocks=fit(settings, weight_bytes=on_a_device).blocks, places=places)
        offer.inbox = inbox.endpoint.address if inbox else ""
        offers = self._exchange(offer)
        if len(platforms := sorted({offer.platform for offer in offers})) > 1:
            raise SetupError(f"The workers have different devices ({', '.join(platforms)}). Install JAX alike on all.")
        agreed = settings.model_copy(update={"num_blocks": min(offer.blocks for offer in offers)})
        sizes = fit(agreed, weight_bytes=on_a_device)

        # Before the cache takes the rest of the memory, of which the GPU's autotuner needs some.
        programs = Programs(model, sizes, grid, dtype)
        programs.compile(jax.tree.map(type_of, weights), functools.partial(self._report, "compiling"))
        gc.collect()
        trim_host_memory()
        self._exchange(Offer())
        runner = Runner(programs, weights, replies=model.stage.last and seat.host == 0)
        runner.warm_up()
        relay = SocketRelay(grid, inbox, offers[(seat.stage + 1) * layout.hosts :][: layout.hosts], seat.token)
        lending, pulling = self._prepare_transfers(programs, runner, dispatcher)

        capacity = Capacity(
            ranks=layout.ranks,
            stages=layout.stages,
            max_num_seqs=sizes.max_num_seqs,
            max_num_batched_tokens=sizes.max_num_batched_tokens,
            token_buckets=sizes.token_buckets,
            max_model_len=sizes.max_model_len,
            block_size=sizes.block_size,
            blocks=sizes.pools,
            window=model.spec.window,
        )
        info = WorkerInfo(
            stage=seat.stage,
            host=seat.host,
            pid=os.getpid(),
            address=seat.address,
            layers=[model.stage.layers.start, model.stage.layers.stop],
            weight_bytes=on_a_device * len(grid.places),
            cache_bytes=sum(map(piece_bytes, jax.tree.leaves(programs.state_types.caches))) * len(grid.places),
            bytes_read=bytes_read,
            device=device.device_kind,
            devices=len(grid.places),
            dtype=dtype.name,
            kernels=programs.choices + choices,
            compiles_before_ready=compiles.cache_misses() - misses,
        )
        info.memory_bytes, info.memory_limit_bytes = memory_in_use(grid.places)
        ready = Ready(capacity=capacity, workers=[info], lenders=[lending.lender] if lending else [])
        return Started(runner, relay, lending, pulling, ready)

    def _prepare_transfers(
        self, programs: Programs, runner: Runner, dispatcher: Executor
    ) -> tuple[Lending | None, Pulling | None]:
        if self._seat.role == "both":
            return None, None
        spec, layers, pulls = self._model.spec, programs.stage.layers, self._seat.role == "decode"
        blocks = Blocks(spec, layers, programs.pools, programs.grid, lambda: runner.state.caches, installs=pulls)
        return (None, Pulling(blocks, dispatcher)) if pulls else (Lending(blocks, dispatcher, self._seat.address), None)

    def _download(self) -> int:
        """Only once every host has shown that it has access and room. Returns the number of workers on this machine."""
        source, machine = self._checkpoint.source, f"{socket.gethostname()} ({self._seat.address})"
        dummy = self._settings.load_format == "dummy"
        downloads = source.to_download([] if dummy else files_needed(self._checkpoint, self._model))
        offers = self._exchange(Offer(machine=machine, downloads=downloads, free_space=source.free_space()))
        for offer in offers:
            together = {name: size for o in offers if o.machine == offer.machine for name, size in o.downloads.items()}
            check_space(together, offer.free_space, offer.machine)
        done = 0
        for name, size in downloads.items():
            self._report("downloading", done, sum(downloads.values()))
            source.download([name])
            done += size
        return sum(offer.machine == machine for offer in offers)

    def _join_stage(self) -> Grid:
        layout, seat = self._layout, self._seat
        # The port is held while the others come, so that nothing else takes it meanwhile.
        with bind(seat.address) if layout.hosts > 1 else contextlib.nullcontext() as port:
            offers = self._exchange(Offer(coordinator=join_address(*port.getsockname()[:2]) if port else ""))
        coordinator, needed = offers[seat.stage * layout.hosts].coordinator, layout.shards * layout.ranks
        peers = Peers(coordinator, layout.hosts, seat.host, seat.address) if coordinator else None
        devices = start_jax(self._settings, layout.devices_per_host, peers)
        if len(devices) != needed if peers else len(devices) < seat.first_device + needed:
            raise SetupError(
                f"This layout needs {seat.first_device + needed} devices here, and JAX finds {len(devices)} "
                f"({devices[0].device_kind}). Change --tensor-parallel-size, --data-parallel-size or --hosts-per-stage."
            )
        grid = Grid(devices[seat.first_device :][:needed], layout.ranks, layout.spread_experts)
        if peers:
            grid.connect()
        return grid

    def _load(self, grid: Grid, dtype: jnp.dtype) -> Loaded:
        loader = Loader(self._model, grid, dtype, functools.partial(self._report, "loading"))
        if self._settings.load_format == "dummy":
            return loader.random(self._settings.seed or 0)
        return loader.read(self._checkpoint)
