"""Random weights for `--load-format dummy`, on which a step costs what it does on trained ones.

Only a model with experts has a cost that depends on its weights. Trained routers spread tokens evenly. Random ones do
so only if their inputs have little in common, and random layers add the same vector to every token: their biases, the
means of their activation functions, and attention's average over the context. So biases are near zero, and the
embedding outweighs all that the layers add to it. Each router then chooses by the token, and no two alike.
"""

import functools
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
from jaxtyping import Array

from podserve.worker.distributed.mesh import StageMesh
from podserve.worker.loader.abstract_model import EMBEDDING, AbstractModel
from podserve.worker.loader.parameters import Parameter

EMBEDDING_RMS = 64  # where there are experts. A layer adds about 1.
BIAS_LIMIT = 1e-3  # A router's is added to scores that differ by about 0.01.
UNIFORM_RMS = 3**-0.5  # of numbers between -1 and 1


def dummy_weights(model: AbstractModel, parameters: Sequence[Parameter], mesh: StageMesh, seed: int) -> Iterator[Array]:
    """Each is made when it is asked for. Its numbers depend on its name and the seed, and not on the stage."""
    types = [parameter.array_type(mesh) for parameter in parameters]
    embedding = next(parameter.source for parameter in model.parameters if parameter.path == EMBEDDING)

    def center_and_radius(parameter: Parameter, shape: tuple[int, ...]) -> tuple[float, float]:
        if parameter.source == embedding and model.has_experts:  # A tied head has that source too.
            return 0, EMBEDDING_RMS / UNIFORM_RMS / model.network.embedding_scale
        if parameter.is_integer:  # It has an index for each token.
            return shape[0] / 2, shape[0] / 2
        if parameter.path.endswith("bias"):
            return 0, BIAS_LIMIT
        if len(shape) == 1:
            return 1, 0.1
        # Matrices keep the scale of their input, so that activations stay finite at any depth.
        return 0, shape[-1] ** -0.5 / UNIFORM_RMS

    with ThreadPoolExecutor() as threads:  # Compiling takes longer than running.
        programs = {type_: threads.submit(_compile, type_) for type_ in dict.fromkeys(types)}
        for parameter, type_ in zip(parameters, types, strict=True):
            index = zlib.crc32(parameter.source.names[0].encode()) >> 1
            yield programs[type_].result()(seed, index, *map(np.float32, center_and_radius(parameter, type_.shape)))


def compile_dummy_weights(parameters: Sequence[Parameter], mesh: StageMesh) -> list[jax.ShapeDtypeStruct]:
    """The types of `dummy_weights`. Its programs are compiled, and not run."""
    types = [parameter.array_type(mesh) for parameter in parameters]
    with ThreadPoolExecutor() as threads:
        list(threads.map(_compile, dict.fromkeys(types)))
    return types


@functools.cache
def _compile(type_: jax.ShapeDtypeStruct) -> jax.stages.Compiled:
    def uniform(seed: Array, index: Array, center: Array, radius: Array) -> Array:
        noise = jax.random.uniform(jax.random.fold_in(jax.random.key(seed), index), type_.shape, minval=-1)
        return (center + radius * noise).astype(type_.dtype)

    return jax.jit(uniform, out_shardings=type_.sharding).lower(0, 0, np.float32(0), np.float32(0)).compile()
