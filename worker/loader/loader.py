"""Fills a stage's parameters, from the checkpoint or with random numbers. Each is quantized as soon as it is there."""

import functools
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from podserve.common.allocator import trim_host_memory
from podserve.common.checkpoint.checkpoint import Checkpoint
from podserve.config.cuts import Even
from podserve.config.schemes import Tiling
from podserve.worker.distributed.mesh import StageMesh
from podserve.worker.loader.lora import check_copies
from podserve.worker.loader.parameters import Parameter, check_all_are_used, list_parameters
from podserve.worker.loader.reading import READERS, Order, Reader, is_turned
from podserve.worker.loader.tensors import TensorFiles
from podserve.worker.models import Decoder
from podserve.worker.models.siglip import Siglip
from podserve.worker.quantization.quantizer import Quantizer, Weight
from podserve.worker.quantization.stored import StoredWeights


class Loaded(NamedTuple):
    weights: list[Weight]  # in the order of the model's flattened state; tied ones are the same arrays
    bytes_read: int
    choices: list[str]  # of kernels, with reasons


def files_needed(checkpoint: Checkpoint, model: Decoder | Siglip) -> list[str]:
    parameters = filter(None, list_parameters(model, checkpoint.index))
    return checkpoint.weight_files([name for parameter in parameters for name in parameter.tensors()])


@functools.partial(jax.jit, static_argnums=0)
def _random(type_: jax.ShapeDtypeStruct, seed: int, index: int) -> Array:
    noise = jax.random.uniform(jax.random.fold_in(jax.random.key(seed), index), type_.shape, minval=-1)
    # Matrices keep the scale of their input, so that activations stay finite at any depth.
    values = noise * (3 / type_.shape[-1]) ** 0.5 if noise.ndim > 1 else 1 + noise / 10
    return jax.lax.with_sharding_constraint(values.astype(type_.dtype), type_.sharding)


def _checked(parameter: Parameter, stored: StoredWeights, narrow: bool) -> Parameter:
    """With what only its tensors can tell."""
    for name, shape in (tensors := parameter.tensors()).items():
        stored.check(name, shape, bool(parameter.columns) and not parameter.stored.transposed, parameter.optional)
    if parameter.as_stored:
        parameter = parameter._replace(scheme=stored.scheme(tensors))
    return parameter._replace(narrow=narrow and parameter.is_plain_projection and stored.are_bfloat16(tensors))


class Loader:
    def __init__(
        self, model: Decoder | Siglip, mesh: StageMesh, dtype: jnp.dtype, report: Callable[[int, int], None]
    ) -> None:
        self._model, self._mesh, self._dtype, self._report = model, mesh, dtype, report
        self._quantizer = Quantizer(mesh, dtype)

    def random(self, seed: int) -> Loaded:
        def make(parameters: list[Parameter]) -> Iterator[Weight]:
            for it in parameters:
                yield self._finish(it, _random(self._type(it), seed, zlib.crc32(it.stored.names[0].encode()) >> 1))

        return Loaded(self._fill(list_parameters(self._model), make), 0, list(self._quantizer.choices))

    def read(self, checkpoint: Checkpoint, narrow: bool = False) -> Loaded:
        """Every tensor is checked before the first is read. With `narrow`, projections in bfloat16 stay so."""
        threads = ThreadPoolExecutor(READERS, "podserve-read")
        try:
            files = TensorFiles(checkpoint.source, files_needed(checkpoint, self._model), threads)
            stored = StoredWeights(files, checkpoint.published)
            parameters = [it and _checked(it, stored, narrow) for it in list_parameters(self._model, files.tensors)]
            wanted = {name for parameter in parameters if parameter for name in parameter.tensors()}
            present = {*files.tensors, *checkpoint.index}
            if isinstance(self._model, Decoder):
                check_all_are_used(self._model, wanted, present)
            for adapter in checkpoint.adapters:
                check_copies(adapter, self._model, files, wanted, present)
            weights = self._fill(parameters, functools.partial(self._read_each, stored, threads))
        finally:
            threads.shutdown(cancel_futures=True)
        return Loaded(self._share_tied_head(weights), files.bytes_read, list(self._quantizer.choices))

    def _type(self, parameter: Parameter) -> jax.ShapeDtypeStruct:
        return parameter.type(self._mesh, self._dtype)

    def _fill(
        self, parameters: list[Parameter | None], make: Callable[[list[Parameter]], Iterator[Weight]]
    ) -> list[Weight]:
        # Those that need most room on their way come first, and find it where the others have yet to go.
        distinct = sorted(
            dict.fromkeys(filter(None, parameters)),
            key=lambda it: (not it.scheme, not is_turned(it, self._mesh), -self._type(it).size),
        )
        weights, done, total = {}, 0, sum(self._type(parameter).size for parameter in distinct)
        for parameter, weight in zip(distinct, make(distinct), strict=True):
            weights[parameter] = weight
            self._report(done := done + self._type(parameter).size, total)
        return [weights[parameter] if parameter else None for parameter in parameters]

    def _read_each(self, stored: StoredWeights, threads: Executor, parameters: list[Parameter]) -> Iterator[Weight]:
        largest = max(stored.size(name) for parameter in parameters for name in parameter.tensors())
        orders = [self._orders(parameter, stored) for parameter in parameters]
        arrays = Reader(self._mesh, threads, largest).read(order for each in orders for order in each)
        for parameter, each in zip(parameters, orders, strict=True):
            yield self._finish(parameter, *(next(arrays) for _ in each))

    def _orders(self, parameter: Parameter, stored: StoredWeights) -> list[Order]:
        """Its numbers; or its codes and its scales, if the checkpoint has those that it is to have."""
        scheme, found = parameter.scheme, stored.scheme(parameter.tensors())
        if not (scheme and found and (scheme.weights, scheme.tile) == (found.weights, found.tile)):
            return [Order(parameter, self._type(parameter).dtype, stored.numbers)]
        tiles = Even(Tiling(parameter.columns[0], 1, scheme.tile).tiles)
        return [
            Order(parameter, self._quantizer.type(parameter).format.code_type, stored.codes),
            Order(
                parameter._replace(columns=(tiles,), axes=(*parameter.axes[:-1], None)),
                jnp.dtype(scheme.scales),
                stored.scales,
            ),
        ]

    def _finish(self, parameter: Parameter, *arrays: Array) -> Weight:
        if not parameter.scheme:
            return arrays[0]
        trim_host_memory()  # A CPU's allocator would keep the buffers in which the last one was quantized.
        return (self._quantizer.from_codes if arrays[1:] else self._quantizer.from_weights)(parameter, *arrays)

    def _share_tied_head(self, weights: list[Weight]) -> list[Weight]:
        """Some checkpoints store a tied head anyway. If it equals the embedding, one array is enough."""
        is_tied = isinstance(self._model, Decoder) and self._model.spec.tied_embeddings
        parameters = list_parameters(self._model) if is_tied else []
        if not (tied := [weights[index] for index, it in enumerate(parameters) if it and parameters.count(it) > 1]):
            return weights
        embedding, head = tied
        if head is embedding or not jax.tree.all(jax.tree.map(jnp.array_equal, head, embedding)):
            return weights
        return [embedding if weight is head else weight for weight in weights]
