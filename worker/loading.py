"""Fills a model's parameters, from safetensors files or with random numbers."""

import fnmatch
import functools
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array
from safetensors import SafetensorError, safe_open

from ..config.errors import SetupError
from .models import Decoder
from .sharding import sharding

FLOAT_TYPES = ("BF16", "F16", "F32")


class Parameter(NamedTuple):
    type: jax.ShapeDtypeStruct
    sources: dict[str, tuple[int, ...]]  # the checkpoint tensors that it stacks, with their shapes

    @property
    def nbytes(self) -> int:
        return math.prod(self.type.shape) * self.type.dtype.itemsize


def list_parameters(model: Decoder, mesh: Mesh, dtype: jnp.dtype) -> list[Parameter]:
    """In the order of the model's flattened state."""
    parameters = []
    for (*path, leaf), variable in nnx.to_flat_state(nnx.state(model)):
        layer = next((str(part) for part in path if isinstance(part, int)), "")
        pattern = ".".join("*" if isinstance(part, int) else str(part) for part in path)
        names = [f"{name.replace('*', layer)}.{leaf}" for name in model.CHECKPOINT_NAMES[pattern]]
        sources = {name: (rows, *variable.shape[1:]) for name, rows in zip(names, variable.parts, strict=True)}
        parameters.append(
            Parameter(jax.ShapeDtypeStruct(variable.shape, dtype, sharding=sharding(mesh, variable.axes)), sources)
        )
    return parameters


@functools.partial(jax.jit, static_argnums=0)
def _random(type_: jax.ShapeDtypeStruct, seed: int, index: int) -> Array:
    noise = jax.random.uniform(jax.random.fold_in(jax.random.key(seed), index), type_.shape, minval=-1)
    # Matrices keep the scale of their input, so that activations stay finite at any depth.
    values = noise * (3 / type_.shape[1]) ** 0.5 if noise.ndim == 2 else 1 + noise / 10
    return jax.lax.with_sharding_constraint(values.astype(type_.dtype), type_.sharding)


def random_weights(parameters: list[Parameter], seed: int) -> Iterator[tuple[Array, int]]:
    """Each parameter, and the bytes read for it."""
    for index, parameter in enumerate(parameters):
        yield _random(parameter.type, seed, index), 0


@contextmanager
def _open(paths: list[Path]) -> Iterator[dict[str, Any]]:
    """The file of each tensor."""
    with ExitStack() as stack:
        files: dict[str, Any] = {}
        for path in paths:
            try:
                file = stack.enter_context(safe_open(path, framework="numpy"))
            except (SafetensorError, OSError) as error:
                raise SetupError(f"{path} is truncated or damaged ({error}). Download it again.") from None
            files |= dict.fromkeys(file.keys(), file)
        yield files


def stores_own_head(architecture: type[Decoder], paths: list[Path]) -> bool:
    """A fine-tune may train the head and still say that it is tied. transformers then uses the stored one."""
    names = [f"{architecture.CHECKPOINT_NAMES[module][0]}.weight" for module in ("head", "embedding")]
    with _open(paths) as files:
        return set(names) <= files.keys() and not np.array_equal(*(files[name].get_tensor(name) for name in names))


def read_weights(parameters: list[Parameter], paths: list[Path], skipped: list[str]) -> Iterator[tuple[Array, int]]:
    """Each parameter, and the bytes read for it. Every tensor is checked before the first is read."""
    with _open(paths) as files:
        _check(parameters, files, skipped)
        for parameter in parameters:
            parts = [files[name].get_tensor(name) for name in parameter.sources]
            stacked = np.concatenate([part.astype(parameter.type.dtype, copy=False) for part in parts])
            # Waiting for each copy keeps one tensor in host memory, not all.
            yield (jax.device_put(stacked, parameter.type.sharding).block_until_ready(), sum(p.nbytes for p in parts))


def _check(parameters: list[Parameter], files: dict[str, Any], skipped: list[str]) -> None:
    wanted = {name: shape for parameter in parameters for name, shape in parameter.sources.items()}
    for name, shape in wanted.items():
        if name not in files:
            raise SetupError(f"The checkpoint lacks the tensor {name}, which its config.json calls for.")
        stored = files[name].get_slice(name)
        if tuple(stored.get_shape()) != shape:
            raise SetupError(f"{name} has shape {tuple(stored.get_shape())}, but config.json calls for {shape}.")
        if stored.get_dtype() not in FLOAT_TYPES:
            raise SetupError(f"{name} is stored as {stored.get_dtype()}. Supported: {', '.join(FLOAT_TYPES)}.")
    for name in sorted(files.keys() - wanted.keys()):
        if not any(fnmatch.fnmatch(name, pattern) for pattern in skipped):
            raise SetupError(f"The checkpoint holds the tensor {name}, which the model in config.json does not use.")
