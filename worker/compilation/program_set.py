"""Programs that are compiled ahead of time, for fixed shapes.

A compiled program cannot recompile: given another shape it fails, instead of stalling every stream.
"""

import functools
import gc
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from podserve.config.sizes import Sizes
from podserve.worker.compilation.executables import Executables
from podserve.worker.compilation.options import compiler_options
from podserve.worker.distributed.mesh import StageMesh

Type = jax.ShapeDtypeStruct
Key = tuple[str, int]  # a program's name, and its bucket
MOST_COMPILER_THREADS = 16


class Program(NamedTuple):
    jitted: Any
    arguments: tuple[Any, ...]  # their types


def precision_for(dtype: jnp.dtype) -> Any:
    """A GPU or a TPU multiplies float32 at lower precision unless told not to."""
    return jax.default_matmul_precision("highest" if dtype == jnp.float32 else "default")


class ProgramSet:
    state_types: Any  # of what its programs keep on the devices

    def __init__(self, weights: Any, sizes: Sizes, mesh: StageMesh, dtype: jnp.dtype, identity: object) -> None:
        """With the other arguments, the `repr` of `identity` must settle what the programs compute."""
        self.sizes, self.mesh, self.dtype = sizes, mesh, dtype
        self._weights, self._identity = weights, identity
        self._compiled: dict[Key, Any] = {}

    def __getitem__(self, key: Key) -> Any:
        """The named program for the smallest bucket that holds so many tokens or rows."""
        name, size = key
        return self._compiled[name, self.bucket(name, size)]

    def bucket(self, name: str, size: int) -> int:
        return next(bucket for bucket in self.buckets(name) if bucket >= size) if size else 0

    def buckets(self, name: str) -> Sequence[int]:
        raise NotImplementedError

    def uncompiled(self) -> dict[Key, Program]:
        raise NotImplementedError

    def pool_types(self, name: str) -> list[Type]:
        """The large arrays of which the named program may touch only its batch's part."""
        raise NotImplementedError

    def compile(self, report: Callable[[int, int], None], use_cache: bool = False) -> None:
        """With `use_cache`, the programs come from the compile cache, or go there."""
        given = self._identity, self.sizes, self.dtype, self._weights
        cache = Executables(self.mesh, *given) if use_cache else None
        programs = self.uncompiled()

        def find(key: Key) -> jax.stages.Compiled | None:
            return cache.find(_name(*key)) if cache else None

        def build(key: Key, lowered: jax.stages.Lowered) -> None:
            options = compiler_options(key[0], self.mesh, self._weights)
            self._compiled[key] = cache.compile(_name(*key), lowered, options) if cache else lowered.compile(options)

        # Tracing holds the GIL and compiling does not, so one program compiles while the next is traced.
        with ThreadPoolExecutor(min(os.cpu_count() or 1, MOST_COMPILER_THREADS)) as threads, precision_for(self.dtype):
            building = []
            for (key, program), found in zip(programs.items(), threads.map(find, programs), strict=True):
                report(len(self._compiled), len(programs))
                if found:
                    self._compiled[key] = found
                else:
                    building.append(threads.submit(build, key, _lower(program)))
            for future in building:
                future.result()
                report(len(self._compiled), len(programs))
        for type_ in jax.tree.leaves(self.zeroed_types()):
            _zeros_program(type_)

    def zeroed_types(self) -> Any:
        """All that `zeros` will be asked for."""
        return self.state_types

    def zeros(self, types: Any) -> Any:
        return jax.tree.map(lambda type_: _zeros_program(type_)(), types)

    def _program(
        self, name: str, size: int, function: Callable[..., Any], arguments: tuple, results: Any, donate: tuple = ()
    ) -> tuple[Key, Program]:
        """`function` takes the bucket's size, and then the arguments."""
        sized = functools.partial(function, size)
        sized.__name__ = _name(name, size)  # type: ignore[attr-defined]
        return (name, size), Program(self.mesh.program(sized, arguments, results, donate), arguments)

    def _fused(self, size: int, function: Callable[..., Any]) -> Callable[..., Any]:
        """The function of a program that runs layers, with the kernels that a GPU has for a single token."""
        if size > 1 or self.mesh.platform != "gpu":
            return function
        from podserve.worker.compilation import fusion  # Only a GPU needs Mosaic GPU.

        def fused(size: int, *arguments: Any) -> Any:
            return fusion.fuse_matvecs(functools.partial(function, size))(*arguments)

        return fused if fusion.supports(self.mesh.kernels.device) else function


def _lower(program: Program) -> jax.stages.Lowered:
    """Tracing makes many objects that live on, and the garbage collector would spend a quarter of the time on them."""
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        return program.jitted.lower(*program.arguments)
    finally:
        if was_collecting:
            gc.enable()


@functools.cache
def _zeros_program(type_: Type) -> jax.stages.Compiled:
    def zeros() -> Array:
        return jnp.zeros(type_.shape, type_.dtype)

    return jax.jit(zeros, out_shardings=type_.sharding).lower().compile()


def _name(name: str, size: int) -> str:
    return f"{name}_{size}"
