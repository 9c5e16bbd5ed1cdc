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
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import NamedTuple

import jax.numpy as jnp

from podserve.common.allocator import trim_host_memory
from podserve.common.checkpoint.checkpoint import Checkpoint, check_space
from podserve.common.checkpoint.lora import WEIGHTS as ADAPTER_WEIGHTS
from podserve.config.errors import SetupError
from podserve.config.parallel import choose_layout
from podserve.config.settings import Settings
from podserve.config.sizing import GIB, Sizes, choose_dtype, choose_sizes, weight_bytes
from podserve.config.stages import split_layers
from podserve.protos.channels import bind, join_address
from podserve.protos.mailboxes import Inbox
from podserve.protos.worker_pb2 import Capacity, Offer, Progress, Ready, Step, WorkerInfo
from podserve.worker.compilation import compile_cache, compiles
from podserve.worker.distributed.device import Peers, host_memory, memory_in_use, start_jax, usable_memory
from podserve.worker.distributed.mesh import StageMesh
from podserve.worker.distributed.rank import WorkerRank
from podserve.worker.distributed.relay import Relay, SocketRelay
from podserve.worker.kv_transfer.blocks import Blocks
from podserve.worker.kv_transfer.host_cache import HostCache
from podserve.worker.kv_transfer.receiver import KVReceiver
from podserve.worker.kv_transfer.sender import KVSender
from podserve.worker.loader.reading import READERS
from podserve.worker.runner.model_runner import Finish, ModelRunner
from podserve.worker.runner.stage import Assembly

MOST_HOST_BLOCKS = 2**20  # of a pool and rank, which the scheduler must list


class Started(NamedTuple):
    runner: ModelRunner
    dispatch: Callable[[Step, Relay], Finish]
    relay: SocketRelay
    kv_sender: KVSender | None
    kv_receiver: KVReceiver | None
    host_cache: HostCache | None
    ready: Ready

    def close(self) -> None:
        for part in self.relay, self.kv_sender, self.kv_receiver, self.host_cache:
            if part:
                part.close()


class Startup:
    def __init__(
        self,
        settings: Settings,
        worker_rank: WorkerRank,
        report: Callable[[Progress], None],
        exchange: Callable[[Offer], Sequence[Offer]],
    ) -> None:
        self._settings, self._worker_rank, self._exchange = settings, worker_rank, exchange
        self._report = lambda phase, done, total: report(Progress(phase=phase, done=done, total=total))
        self._layout, self._checkpoint = choose_layout(settings), Checkpoint(settings)
        spec = self._checkpoint.spec
        self._assembly = Assembly(self._checkpoint, split_layers(spec, self._layout.pp_size)[worker_rank.stage])

    def run(self, inbox: Inbox | None, dispatcher: Executor) -> Started:
        settings, layout, worker_rank, assembly = self._settings, self._layout, self._worker_rank, self._assembly
        misses, neighbours = compiles.cache_misses(), self._download()
        versions = self._file_versions()
        mesh, model = self._join_stage(), assembly.model
        device = next(iter(mesh.places))
        dtype = jnp.dtype(choose_dtype(settings, device.platform))
        memory = min(map(usable_memory, mesh.places)) // (
            neighbours * len(mesh.places) if device.platform == "cpu" else 1
        )
        fit = functools.partial(
            choose_sizes, spec=model.spec, platform=device.platform, memory=memory, layers=model.stage.layers
        )
        # Refuse before a long load, not after.
        fit(settings, weight_bytes=weight_bytes(model.spec, model.stage, mesh.split, dtype.name))
        self._check_host_cache(neighbours)
        seed = (settings.seed or 0) if settings.load_format == "dummy" else None
        assembly.load(mesh, dtype, seed, functools.partial(self._report, "loading"))
        for file, version in self._file_versions().items():
            if version != versions[file]:  # The stage may hold some old tensors and some new.
                raise SetupError(f"{file} was written while the model loaded. Start again once the files are whole.")
        fit = functools.partial(fit, weight_bytes=assembly.weight_bytes)

        places = [place.dp_rank * mesh.tp_size + place.tp_rank for place in mesh.places.values()]
        offer = Offer(platform=device.platform, blocks=fit(settings).blocks, places=places)
        offer.inbox = inbox.endpoint.address if inbox else ""
        offers = self._exchange(offer)
        if len(platforms := sorted({offer.platform for offer in offers})) > 1:
            raise SetupError(f"The workers have different devices ({', '.join(platforms)}). Install JAX alike on all.")
        sizes = fit(settings.model_copy(update={"num_blocks": min(offer.blocks for offer in offers)}))

        # Before the cache takes the rest of the memory, of which the GPU's autotuner needs some.
        assembly.compile(sizes, mesh, dtype, functools.partial(self._report, "compiling"))
        gc.collect()
        trim_host_memory()
        caches = self._exchange(Offer(cache_bytes=assembly.cache_bytes * len(mesh.places)))
        capacity = self._capacity(sizes, dtype, max(offer.cache_bytes for offer in caches))
        runner, drafting, held = assembly.start(replies=model.stage.last and worker_rank.host == 0)
        relay = SocketRelay(
            mesh, inbox, offers[(worker_rank.stage + 1) * layout.hosts :][: layout.hosts], worker_rank.token
        )

        lends, pulls, spills = worker_rank.role == "prefill", worker_rank.role == "decode", bool(capacity.host_blocks)
        blocks = Blocks(held, mesh, reads=lends or spills, installs=pulls or spills)
        kv_sender = KVSender(blocks, dispatcher, worker_rank.address) if lends else None
        kv_receiver = KVReceiver(blocks, dispatcher) if pulls else None
        host_cache = HostCache(blocks, capacity.host_blocks) if spills else None
        compile_cache.installed().trim()  # Others may have filled it meanwhile, or the limit may be new.
        info = self._describe(mesh, dtype, compiles.cache_misses() - misses)
        ready = Ready(capacity=capacity, workers=[info], senders=[kv_sender.info] if kv_sender else [])
        return Started(runner, (drafting or runner).dispatch, relay, kv_sender, kv_receiver, host_cache, ready)

    def _file_versions(self) -> dict[str, object]:
        own = [] if self._settings.load_format == "dummy" else self._assembly.files_needed()
        files = [(self._checkpoint.source, name) for name in own]
        files += [(adapter.source, ADAPTER_WEIGHTS) for adapter in self._checkpoint.adapters]
        with ThreadPoolExecutor(READERS) as threads:
            versions = {source.locate(name): threads.submit(source.version, name) for source, name in files}
        return {file: version.result() for file, version in versions.items()}

    def _check_host_cache(self, neighbours: int) -> None:
        if self._settings.host_cache_gb and not self._settings.enable_prefix_caching:
            raise SetupError("--host-cache-gb keeps prefixes, so it cannot go with --no-enable-prefix-caching.")
        if (wanted := self._settings.host_cache_gb * neighbours) > (free := host_memory() / GIB):
            raise SetupError(f"--host-cache-gb would take {wanted:g} GiB of a machine that has {free:.0f} to spare.")

    def _capacity(self, sizes: Sizes, dtype: jnp.dtype, cache_bytes: int) -> Capacity:
        """`cache_bytes` is the most that any host's devices have. Its memory is divided as theirs is."""
        share = self._settings.host_cache_gb * GIB / max(cache_bytes, 1)
        on_hosts = {kind: min(max(int(share * it), 1), MOST_HOST_BLOCKS) for kind, it in sizes.pools.items() if share}
        spec = self._checkpoint.spec
        return Capacity(
            dp_size=self._layout.dp_size,
            pp_size=self._layout.pp_size,
            max_num_seqs=sizes.max_num_seqs,
            max_num_batched_tokens=sizes.max_num_batched_tokens,
            token_buckets=sizes.token_buckets,
            max_model_len=sizes.max_model_len,
            block_size=sizes.block_size,
            blocks=sizes.pools,
            window=spec.window,
            host_blocks=on_hosts,
            adapters=sizes.adapters,
            patch_tokens=sizes.tile_tokens,
            max_draft_tokens=sizes.most_drafts,
            dtype=dtype.name,
            patch_bytes=3 * spec.vision.size**2 * dtype.itemsize if spec.vision else 0,
            embeds=spec.pools,
        )

    def _describe(self, mesh: StageMesh, dtype: jnp.dtype, compiled: int) -> WorkerInfo:
        worker_rank, assembly, layers = self._worker_rank, self._assembly, self._assembly.model.stage.layers
        info = WorkerInfo(
            stage=worker_rank.stage,
            host=worker_rank.host,
            pid=os.getpid(),
            address=worker_rank.address,
            layers=[layers.start, layers.stop],
            weight_bytes=assembly.weight_bytes * len(mesh.places),
            cache_bytes=assembly.cache_bytes * len(mesh.places),
            bytes_read=assembly.bytes_read,
            device=next(iter(mesh.places)).device_kind,
            devices=len(mesh.places),
            dtype=dtype.name,
            kernels=assembly.choices,
            compiles_before_ready=compiled,
        )
        info.memory_bytes, info.memory_limit_bytes = memory_in_use(mesh.places)
        return info

    def _download(self) -> int:
        """Only once every host has shown that it has access and room. Returns the number of workers on this machine."""
        source, machine = self._checkpoint.source, f"{socket.gethostname()} ({self._worker_rank.address})"
        dummy = self._settings.load_format == "dummy"
        downloads = source.to_download([] if dummy else self._assembly.files_needed())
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

    def _join_stage(self) -> StageMesh:
        layout, worker_rank = self._layout, self._worker_rank
        # The port is held while the others come, so that nothing else takes it meanwhile.
        with bind(worker_rank.address) if layout.hosts > 1 else contextlib.nullcontext() as port:
            offers = self._exchange(Offer(coordinator=join_address(*port.getsockname()[:2]) if port else ""))
        coordinator, needed = offers[worker_rank.stage * layout.hosts].coordinator, layout.tp_size * layout.dp_size
        peers = Peers(coordinator, layout.hosts, worker_rank.host, worker_rank.address) if coordinator else None
        devices = start_jax(self._settings, layout.devices_per_host, peers)
        if len(devices) != needed if peers else len(devices) < worker_rank.first_device + needed:
            raise SetupError(
                f"This layout needs {worker_rank.first_device + needed} devices here, and JAX finds {len(devices)} "
                f"({devices[0].device_kind}). Change --tensor-parallel-size, --data-parallel-size or --hosts-per-stage."
            )
        mesh = StageMesh(
            devices[worker_rank.first_device :][:needed],
            layout.dp_size,
            layout.expert_parallel,
            self._settings.kernel_config,
        )
        if peers:
            mesh.connect()
        return mesh
