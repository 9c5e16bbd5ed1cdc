"""Fills a stage's parameters, from the checkpoint or with random numbers. Each is quantized as soon as it is there."""

import dataclasses
import functools
import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from podserve.common.allocator import trim_host_memory
from podserve.common.checkpoint.checkpoint import WEIGHTS, Checkpoint
from podserve.config.errors import SetupError
from podserve.worker.distributed.mesh import StageMesh
from podserve.worker.distributed.shard_specs import Even
from podserve.worker.layers.weights import Role
from podserve.worker.loader.abstract_model import EMBEDDING, HEAD, AbstractModel
from podserve.worker.loader.lora import check_base_copies
from podserve.worker.loader.parameters import Parameter
from podserve.worker.loader.safetensors_files import SafetensorsFiles
from podserve.worker.loader.shard_reader import READER_THREADS, ReadRequest, ShardReader, is_resharded
from podserve.worker.quantization.quantizer import Quantizer, Weight
from podserve.worker.quantization.stored_weights import StoredWeights

# `kernels.matmul.linear` takes these, and on a CPU it widens bfloat16 within the product.
MAY_STAY_BFLOAT16 = (Role.PROJECTION, Role.GATE, Role.ROUTER, Role.TABLE)


class Loaded(NamedTuple):
    weights: list[Weight]  # one for each parameter; tied ones are the same arrays
    bytes_read: int
    kernel_choices: list[str]


def files_needed(checkpoint: Checkpoint, model: AbstractModel, parameters: Sequence[Parameter]) -> list[str]:
    if not checkpoint.index:
        return [WEIGHTS]
    wanted = _tensor_names([parameter.resolved(checkpoint.index) for parameter in parameters])
    return sorted({file for name, file in checkpoint.index.items() if model.format.weight_of(name) in wanted})


def _tensor_names(parameters: Sequence[Parameter | None]) -> set[str]:
    return {name for parameter in parameters if parameter for name in parameter.tensors()}


class Loader:
    def __init__(
        self, parameters: Sequence[Parameter], mesh: StageMesh, dtype: jnp.dtype, report: Callable[[int, int], None]
    ) -> None:
        self._parameters = [parameter.widened(dtype) for parameter in parameters]
        self._mesh, self._report = mesh, report
        self._quantizer = Quantizer(mesh, dtype)

    def random(self, seed: int) -> Loaded:
        def make(parameters: list[Parameter]) -> Iterator[Weight]:
            for parameter in parameters:
                index = zlib.crc32(parameter.source.names[0].encode()) >> 1
                yield self._quantize(parameter, _random(parameter.array_type(self._mesh), seed, index))

        weights = self._fill([parameter.resolved(()) for parameter in self._parameters], make)
        return Loaded(weights, 0, list(self._quantizer.choices))

    def read(self, checkpoint: Checkpoint, model: AbstractModel, keep_bfloat16: bool = False) -> Loaded:
        """Every tensor is checked before the first is read. With `keep_bfloat16`, matrices stored so stay so."""
        threads = ThreadPoolExecutor(READER_THREADS, "podserve-read")
        try:
            files = SafetensorsFiles(checkpoint.source, files_needed(checkpoint, model, self._parameters), threads)
            stored = StoredWeights(files, model.format)
            resolved = (parameter.resolved(files.tensors) for parameter in self._parameters)
            parameters = [_as_stored(parameter, stored, keep_bfloat16) if parameter else None for parameter in resolved]
            present = {*files.tensors, *checkpoint.index}
            if unknown := model.unknown_tensors(present):
                raise SetupError(
                    f"The checkpoint holds the tensor {unknown[0]}, which the model in config.json does not use."
                )
            for adapter in checkpoint.adapters:
                check_base_copies(adapter, model, files, _tensor_names(parameters), present)
            weights = self._fill(parameters, functools.partial(self._read_each, stored, threads))
        finally:
            threads.shutdown(cancel_futures=True)
        return Loaded(self._share_tied_head(weights), files.bytes_read, list(self._quantizer.choices))

    def _fill(
        self, parameters: list[Parameter | None], make: Callable[[list[Parameter]], Iterator[Weight]]
    ) -> list[Weight]:
        sizes = {parameter: math.prod(parameter.spec.shape) for parameter in parameters if parameter}

        def room_needed(parameter: Parameter) -> tuple[bool, bool, int]:
            return bool(parameter.scheme), is_resharded(parameter, self._mesh), sizes[parameter]

        # Those that need most room on their way come first, and find it where the others have yet to go.
        ordered = sorted(sizes, key=room_needed, reverse=True)
        weights, done, total = {}, 0, sum(sizes.values())
        for parameter, weight in zip(ordered, make(ordered), strict=True):
            weights[parameter] = weight
            done += sizes[parameter]
            self._report(done, total)
        return [weights[parameter] if parameter else None for parameter in parameters]

    def _read_each(self, stored: StoredWeights, threads: Executor, parameters: list[Parameter]) -> Iterator[Weight]:
        largest = max(stored.size(name) for name in _tensor_names(parameters))
        requests = [self._requests(parameter, stored) for parameter in parameters]
        arrays = ShardReader(self._mesh, threads, largest).read(request for own in requests for request in own)
        for parameter, own in zip(parameters, requests, strict=True):
            yield self._quantize(parameter, *(next(arrays) for _ in own))

    def _requests(self, parameter: Parameter, stored: StoredWeights) -> list[ReadRequest]:
        """Requests for its numbers; or for its codes and its scales, if the checkpoint has those that it is to have."""
        scheme, found = parameter.scheme, stored.scheme(parameter.tensors())
        if not (scheme and found and (scheme.weights, scheme.group_size) == (found.weights, found.group_size)):
            return [ReadRequest(parameter, stored.numbers)]
        codes = dataclasses.replace(parameter, dtype=self._quantizer.qshape(parameter).code_type)
        # Each device gets the scales of all the groups of its outputs, and picks its own.
        groups = Even(parameter.scale_groups(self._mesh.layout).count)
        scales_spec = dataclasses.replace(parameter.spec, inputs=groups, axes=(*parameter.spec.axes[:-1], None))
        scales = dataclasses.replace(parameter, spec=scales_spec, dtype=jnp.dtype(scheme.scales))
        return [ReadRequest(codes, stored.codes), ReadRequest(scales, stored.scales)]

    def _quantize(self, parameter: Parameter, values: Array, scales: Array | None = None) -> Weight:
        if not parameter.scheme:
            return values
        trim_host_memory()  # A CPU's allocator would keep the buffers in which the last one was quantized.
        if scales is None:
            return self._quantizer.from_weights(parameter, values)
        return self._quantizer.from_codes(parameter, values, scales)

    def _share_tied_head(self, weights: list[Weight]) -> list[Weight]:
        """Some checkpoints store a tied head anyway. If it equals the embedding, one array is enough."""
        paths = [parameter.path for parameter in self._parameters]
        if EMBEDDING not in paths or HEAD not in paths:
            return weights
        embedding, head = paths.index(EMBEDDING), paths.index(HEAD)
        if weights[head] is weights[embedding] or self._parameters[head].resolved(()) != self._parameters[embedding]:
            return weights
        if jax.tree.all(jax.tree.map(jnp.array_equal, weights[head], weights[embedding])):
            weights[head] = weights[embedding]
        return weights


def _as_stored(parameter: Parameter, stored: StoredWeights, keep_bfloat16: bool) -> Parameter:
    """Checks its tensors, and adds what only they can tell."""
    tensors = parameter.tensors()
    may_be_quantized = bool(parameter.spec.inputs) and not parameter.source.transposed
    for name, shape in tensors.items():
        stored.check(name, shape, may_be_quantized, may_be_scalar=parameter.spec.optional)
    if parameter.as_stored:
        parameter = dataclasses.replace(parameter, scheme=stored.scheme(tensors))
    may_stay = keep_bfloat16 and parameter.spec.role in MAY_STAY_BFLOAT16 and not parameter.scheme
    if may_stay and stored.are_bfloat16(tensors):
        parameter = dataclasses.replace(parameter, dtype=jnp.dtype(jnp.bfloat16))
    return parameter


@functools.partial(jax.jit, static_argnums=0)
def _random(type_: jax.ShapeDtypeStruct, seed: int, index: int) -> Array:
    noise = jax.random.uniform(jax.random.fold_in(jax.random.key(seed), index), type_.shape, minval=-1)
    # Matrices keep the scale of their input, so that activations stay finite at any depth.
    values = noise * (3 / type_.shape[-1]) ** 0.5 if noise.ndim > 1 else 1 + noise / 10
    return jax.lax.with_sharding_constraint(values.astype(type_.dtype), type_.sharding)
