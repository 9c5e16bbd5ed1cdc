"""Starts JAX on this host's devices. Nothing here imports JAX until its environment is set."""

import contextlib
import importlib.util
import os
import sys
import threading
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import psutil

from podserve.config.errors import SetupError
from podserve.config.settings import Settings
from podserve.config.sizes import DEFAULT_MEMORY_SHARE
from podserve.worker.compilation import compile_cache

if TYPE_CHECKING:
    import jax

MEMORY_SHARE_VARIABLE = "XLA_PYTHON_CLIENT_MEM_FRACTION"
THREADS_VARIABLE = "PJRT_NPROC"
# On CPU, one pool of XLA's threads both launches a mesh's programs and runs them, and a launch waits there while 32
# programs are queued. With fewer threads, waiting launches take those that a collective needs, and neither ever ends.
THREADS_PER_CPU_DEVICE = 2

_starting = threading.Lock()


class Peers(NamedTuple):
    """The hosts of a stage, as jax.distributed needs them."""

    coordinator: str
    hosts: int
    host: int
    address: str  # this host's


def _has_gpu() -> bool:
    return Path("/dev/nvidiactl").exists()


def _has_tpu() -> bool:
    return any(Path("/dev").glob("accel*")) or any(Path("/dev/vfio").glob("[0-9]*"))


def keep_libtpu_idle() -> None:
    """Call before JAX is imported. Where there is no TPU, libtpu would ask a cloud metadata address about one."""
    if importlib.util.find_spec("libtpu") and not _has_tpu():
        os.environ.setdefault("JAX_PLATFORMS", "cuda,cpu" if _has_gpu() else "cpu")


def prepare_environment(settings: Settings) -> None:
    """Call before JAX starts."""
    keep_libtpu_idle()
    if settings.tpu and _has_tpu():  # Or JAX would fall back to the CPU, and hold the slice for nothing.
        if not importlib.util.find_spec("libtpu"):
            raise SetupError("This TPU host lacks libtpu. Install the tpu extra on it: pip install '.[tpu]'.")
        os.environ.setdefault("JAX_PLATFORMS", "tpu,cpu")
    os.environ.setdefault(MEMORY_SHARE_VARIABLE, str(settings.gpu_memory_utilization or DEFAULT_MEMORY_SHARE))


def _cpu_threads() -> int:
    """The size of XLA's pool, or less."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    return int(os.environ.get(THREADS_VARIABLE) or os.environ.get("NPROC") or cores or 1)


def divide_cpu(devices: int) -> None:
    """Make the CPU into this many devices, unless JAX has already started."""
    import jax

    with contextlib.suppress(RuntimeError):
        jax.config.update("jax_num_cpu_devices", devices)
        if not has_threads_for(devices):
            os.environ[THREADS_VARIABLE] = str(THREADS_PER_CPU_DEVICE * devices)


def has_threads_for(cpu_devices: int) -> bool:
    return cpu_devices == 1 or _cpu_threads() >= THREADS_PER_CPU_DEVICE * cpu_devices


def start_jax(settings: Settings, devices: int = 1, peers: Peers | None = None) -> list["jax.Device"]:
    """The devices of this host and its peers. A CPU is made into `devices` of them, unless JAX has already started."""
    prepare_environment(settings)
    import jax

    with _starting:
        compile_cache.install(compile_cache.open_compile_cache(settings))
        if peers or devices > max(jax.config.values["jax_num_cpu_devices"], 1):
            divide_cpu(devices)
        if peers:
            _join(peers)
        try:
            return jax.devices() if peers else jax.local_devices()
        except (RuntimeError, AssertionError) as error:
            if settings.tpu:  # It may still be busy with a worker that was killed, so another try may succeed.
                raise
            cause = " ".join(str(error).split()) or "it has none of those in JAX_PLATFORMS."
            raise SetupError(f"JAX finds no device: {cause}") from None


def _join(peers: Peers) -> None:
    """Left alone, JAX asks cloud metadata about the cluster, and listens on every address or on its host name's."""
    import jax

    from podserve.kernels import jax_compat

    jax.config.update("jax_enable_preemption_service", False)  # It would swallow SIGTERM.
    # The coordinator is within the cluster, so no proxy may come between.
    direct = os.environ.get("no_grpc_proxy") or os.environ.get("no_proxy", "")  # noqa: SIM112
    os.environ["no_grpc_proxy"] = f"{direct},{peers.coordinator.rpartition(':')[0].strip('[]')}"  # noqa: SIM112
    if _has_gpu():  # A host would wait for its peers' tuning, which their caches may spare them.
        os.environ["XLA_FLAGS"] = f"--xla_gpu_shard_autotuning=false {os.environ.get('XLA_FLAGS', '')}"
    jax.config.update("jax_check_proxy_envs", False)
    jax.distributed.initialize(
        peers.coordinator,
        peers.hosts,
        peers.host,
        cluster_detection_method="deactivate",
        coordinator_bind_address=peers.coordinator,
    )
    jax_compat.bind_cpu_collectives(peers.address)
    if jax.default_backend() == "cpu":
        jax_compat.let_this_process_write_the_cache()  # On CPUs, each host's programs have keys of their own.


def usable_memory(device: "jax.Device") -> int:
    """The bytes of which `--gpu-memory-utilization` is a share."""
    if device.platform == "cpu":
        return host_memory()
    statistics = device.memory_stats()
    # On a GPU, the allocator has already taken its share of the card.
    share = float(os.environ[MEMORY_SHARE_VARIABLE]) if device.platform == "gpu" else 1
    return int((statistics["bytes_limit"] - statistics["bytes_in_use"]) / share)


def memory_in_use(devices: Collection["jax.Device"]) -> tuple[int, int]:
    """The bytes in use on these devices, and their limit."""
    if any(device.platform == "cpu" for device in devices):
        return psutil.Process().memory_info().rss, psutil.virtual_memory().total
    statistics = [device.memory_stats() for device in devices]
    return sum(entry["bytes_in_use"] for entry in statistics), sum(entry["bytes_limit"] for entry in statistics)


def host_memory() -> int:
    """The bytes that are free, or the container's limit if that is less."""
    available = psutil.virtual_memory().available
    try:
        return min(available, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    except (OSError, ValueError):  # Not in a container, or one with no limit.
        return available
