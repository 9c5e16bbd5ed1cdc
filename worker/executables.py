"""Keeps compiled programs in the compile cache, under a key that is known before they are traced.

JAX's own key is a hash of the lowered program, and for a large model, tracing and lowering every bucket takes longer
than all the rest of a start. Ours is a hash of whatever they could depend on. After a miss, JAX's may still hit.
"""

import functools
import hashlib
import importlib.metadata
import logging
import os
import pickle
import zlib
from pathlib import Path

import jax
from etils import epath
from jax.experimental.serialize_executable import deserialize_and_load, serialize
from jax.stages import Compiled
from jaxlib import xla_client

from .sharding import Grid

log = logging.getLogger(__name__)

TRACED_PACKAGES = "config", "kernels", "worker"
LIBRARIES = "jax", "jaxlib", "flax", "qwix", "numpy"
VARIABLES = "XLA_FLAGS", "LIBTPU_INIT_ARGS"


@functools.cache
def _code() -> list[str]:
    root = Path(__file__).parents[1]
    files = sorted(file for package in TRACED_PACKAGES for file in (root / package).rglob("*.py"))
    return [
        *(hashlib.sha256(file.read_bytes()).hexdigest() for file in files),
        *map(importlib.metadata.version, LIBRARIES),
    ]


class Executables:
    def __init__(self, grid: Grid, *given: object) -> None:
        """The `repr` of what is `given` must tell all that the programs depend on, beside code, devices and flags."""
        self._devices = list(grid.mesh.devices.flat)
        client, flags = self._devices[0].client, dict(jax.config.values)
        self._folder = epath.Path(flags.pop("jax_compilation_cache_dir"))
        chips = xla_client.get_topology_for_devices(self._devices).fingerprint(), client.platform_version
        places = [(it.id, it.process_index) for it in self._devices], client.process_index(), grid.ranks, grid.split
        facts = _code(), chips, places, sorted(flags.items()), list(map(os.environ.get, VARIABLES)), given
        self._key = hashlib.sha256(repr(facts).encode()).hexdigest()

    def find(self, name: str, size: int) -> Compiled | None:
        try:
            stored = pickle.loads(zlib.decompress(self._file(name, size).read_bytes()))
            return deserialize_and_load(*stored, self._devices[0].client, self._devices)
        except FileNotFoundError:
            return None
        except Exception as error:  # Such as a file that another worker is writing.
            log.warning("%s is compiled again, since it could not be loaded: %r", self._file(name, size), error)
            return None

    def keep(self, name: str, size: int, program: Compiled) -> None:
        try:
            self._file(name, size).write_bytes(zlib.compress(pickle.dumps(serialize(program)), 1))
        except Exception as error:  # The engine can serve all the same.
            log.warning("%s could not be written: %r", self._file(name, size), error)

    def _file(self, name: str, size: int) -> epath.Path:
        return self._folder / f"podserve-{name}-{size}-{self._key}"
