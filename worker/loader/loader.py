"""Fills a stage's parameters, from the checkpoint or with random numbers. Each is quantized as soon as it is there."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jaxtyping import Array

from podserve.common.allocator import trim_host_memory
from podserve.common.checkpoint.checkpoint import WEIGHTS, Checkpoint
from podserve.config.errors import SetupError
from podserve.kernels.reordered import ReorderedMatrix
from podserve.worker.distributed.mesh import StageMesh
from podserve.worker.layers.weights import Role
from podserve.worker.loader.abstract_model import EMBEDDING, HEAD, AbstractModel
from podserve.worker.loader.dummy import compile_dummy_weights, dummy_weights
from podserve.worker.loader.parameters import Parameter
from podserve.worker.loader.requests import is_read_as_codes, read_requests
from podserve.worker.loader.safetensors_files import SafetensorsFiles
from podserve.worker.loader.shard_reader import READER_THREADS, ShardReader, is_resharded
from podserve.worker.lora.adapter_file import check_base_copies
from podserve.worker.models.heads.base import DraftHead
from podserve.worker.quantization.quantizer import Encoded, Quantizer, Weight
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
    return sorted({file for name, file in checkpoint.index.items() if model.format.belongs_to(name, wanted)})


def _tensor_names(parameters: Sequence[Parameter | None]) -> set[str]:
    return {name for parameter in parameters if parameter for name in parameter.tensors()}


class Loader:
    def __init__(
        self, parameters: Sequence[Parameter], mesh: StageMesh, dtype: jnp.dtype, report: Callable[[int, int], None]
    ) -> None:
        self._parameters = [parameter.widened(dtype) for parameter in parameters]
        self._mesh, self._report = mesh, report
        self._quantizer = Quantizer(mesh, dtype)

    def random(self, model: AbstractModel, seed: int) -> Loaded:
        def make(parameters: list[Parameter]) -> Iterator[Weight]:
            return map(self._quantize, parameters, dummy_weights(model, parameters, self._mesh, seed))

        weights = self._fill([parameter.resolved(()) for parameter in self._parameters], make)
        return Loaded(weights, 0, list(self._quantizer.choices))

    def compile_random(self) -> Loaded:
        """Compiles what `random` runs. It has types in the place of arrays."""

        def make(parameters: list[Parameter]) -> Iterator[Any]:
            return map(self._quantize, parameters, compile_dummy_weights(parameters, self._mesh))

        weights = self._fill([parameter.resolved(()) for parameter in self._parameters], make)
        return Loaded(weights, 0, list(self._quantizer.choices))

    def read(self, checkpoint: Checkpoint, model: AbstractModel, keep_bfloat16: bool = False) -> Loaded:
        """Every tensor is checked before the first is read. With `keep_bfloat16`, matrices stored so stay so."""
        threads = ThreadPoolExecutor(READER_THREADS, "podserve-read")
        try:
            files = SafetensorsFiles(checkpoint.source, files_needed(checkpoint, model, self._parameters), threads)
            stored = StoredWeights(files, model.format)
            resolved = (parameter.resolved(files.tensors) for parameter in self._parameters)
            parameters = [parameter and _as_stored(parameter, stored, threads, keep_bfloat16) for parameter in resolved]
            present = {*files.tensors, *checkpoint.index}
            if unknown := model.unknown_tensors(present):
                raise SetupError(
                    f"The checkpoint holds the tensor {unknown[0]}, which the model in config.json does not use."
                )
            if not isinstance(model.network, DraftHead):  # Adapters are for its target.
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
        matrices = [parameter.parts() if parameter.is_split else [parameter] for parameter in parameters]
        requests = {matrix: read_requests(matrix, stored, self._mesh.layout) for own in matrices for matrix in own}
        in_order = (request for own in requests.values() for request in own.values())
        arrays = ShardReader(self._mesh, threads, largest).read(in_order)
        for own in matrices:
            weights = [self._quantize(matrix, **{key: next(arrays) for key in requests[matrix]}) for matrix in own]
            yield weights[0] if len(own) == 1 else ReorderedMatrix.fuse(cast(list[ReorderedMatrix], weights))

    def _quantize(self, parameter: Parameter, numbers: Any = None, **encoded: Array) -> Weight:
        if not parameter.scheme:
            return numbers
        trim_host_memory()  # A CPU's allocator would keep the buffers in which the last one was quantized.
        if numbers is not None:
            return self._quantizer.from_weights(parameter, numbers)
        return self._quantizer.from_codes(parameter, Encoded(**encoded))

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


def _as_stored(parameter: Parameter, stored: StoredWeights, threads: Executor, keep_bfloat16: bool) -> Parameter:
    """Checks its tensors, and adds what only they can tell."""
    stored.check(parameter)
    tensors = parameter.tensors()
    if stored.has_inputs_first(tensors):  # Their reader transposes them.
        parameter = dataclasses.replace(parameter, source=parameter.source._replace(transposed=False))
    if parameter.as_stored:
        parameter = dataclasses.replace(parameter, scheme=parameter.servable(stored.scheme(tensors)))
    is_fused = len(parameter.source.names) > 1
    if is_fused and parameter.scheme and parameter.scheme.act_order and is_read_as_codes(parameter, stored):
        # Parts with one input nearly always get one order, and then one product serves them.
        fused = zip(*(part.tensors() for part in parameter.parts()), strict=True)
        parameter = dataclasses.replace(parameter, is_split=not all(threads.map(stored.have_one_order, fused)))
    may_stay = keep_bfloat16 and parameter.spec.role in MAY_STAY_BFLOAT16 and not parameter.scheme
    if may_stay and stored.are_bfloat16(tensors):
        parameter = dataclasses.replace(parameter, dtype=jnp.dtype(jnp.bfloat16))
    return parameter
