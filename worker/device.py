"""Starts JAX on this host's device. Nothing here imports JAX until its environment is set."""

import contextlib
import ctypes
import gc
import importlib.util
import os
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

from ..config.errors import SetupError
from ..config.settings import Settings
from ..config.sizing import DEFAULT_MEMORY_SHARE

if TYPE_CHECKING:
    import jax

MEMORY_SHARE_VARIABLE = "XLA_PYTHON_CLIENT_MEM_FRACTION"


def start_jax(settings: Settings) -> "jax.Device":
    # Where there is no TPU, libtpu would ask a cloud metadata address about one.
    if (
        importlib.util.find_spec("libtpu")
        and not any(Path("/dev").glob("accel*"))
        and not any(Path("/dev/vfio").glob("[0-9]*"))
    ):
        os.environ.setdefault("JAX_PLATFORMS", "cuda,cpu" if Path("/dev/nvidiactl").exists() else "cpu")
    os.environ.setdefault(MEMORY_SHARE_VARIABLE, str(settings.gpu_memory_utilization or DEFAULT_MEMORY_SHARE))
    import jax
    from jax.experimental.compilation_cache import compilation_cache

    folder = Path(settings.compile_cache_dir).expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SetupError(f"Cannot make {folder}: {error.strerror}. Choose another --compile-cache-dir.") from None
    compilation_cache.reset_cache()  # JAX would keep to the folder that it used first.
    compilation_cache.set_cache_dir(str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    return jax.local_devices()[0]


def usable_memory(device: "jax.Device") -> int:
    """The bytes of which `--gpu-memory-utilization` is a share."""
    if device.platform == "cpu":
        return _host_memory()
    statistics = device.memory_stats()
    # On a GPU, the allocator has already taken its share of the card.
    share = float(os.environ[MEMORY_SHARE_VARIABLE]) if device.platform == "gpu" else 1
    return int((statistics["bytes_limit"] - statistics["bytes_in_use"]) / share)


def trim_host_memory() -> None:
    """Give back the hundreds of megabytes that loading and compiling leave with the allocator."""
    gc.collect()
    with contextlib.suppress(AttributeError):  # Only glibc has it.
        ctypes.CDLL(None).malloc_trim(0)


def _host_memory() -> int:
    available = psutil.virtual_memory().available
    try:
        return min(available, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    except (OSError, ValueError):  # Not in a container, or one with no limit.
        return available
