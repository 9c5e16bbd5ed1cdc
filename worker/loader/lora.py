"""Joins LoRA adapters to the matrices that they change. Each host reads only those of its own stage."""

import itertools
import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from podserve.common.checkpoint.lora import WEIGHTS, Adapter
from podserve.common.checkpoint.tensor_names import plain_name
from podserve.config.errors import SetupError
from podserve.kernels.matmul import LoraMatrix
from podserve.worker.distributed.mesh import FIRST_PLACE, Place, StageMesh
from podserve.worker.distributed.shard_specs import ShardSpec
from podserve.worker.layers.weights import Role
from podserve.worker.loader.abstract_model import AbstractModel
from podserve.worker.loader.parameters import Parameter
from podserve.worker.loader.safetensors_files import FLOAT_TYPES, SafetensorsFiles
from podserve.worker.models.base import IMAGE_TENSORS
from podserve.worker.quantization.quantizer import Weight

LORA_TENSOR = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")
# PEFT also saves the model's own embedding and head if it suspects a change, and some trainers save more.
BASE_TENSOR = re.compile(r"base_model\.model\.(?!.*lora_)(.+?)(?:\.base_layer)?(\.weight|\.bias)")
ADAPTABLE = (Role.PROJECTION, Role.GATE)
RANK_MULTIPLE = 8  # Matmuls are slower on other sizes.
COMPARED_AT_ONCE = 2**22  # numbers


class LoraDelta(NamedTuple):
    """One adapter's change to one of the parts of a fused matrix."""

    adapter: int  # from 1, since 0 is the base model
    first_output: int
    lora_a: np.ndarray
    lora_b: np.ndarray


class AdapterFile:
    """An adapter's tensors, by the plain name of the weight that they belong to."""

    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter
        adapter.source.download([WEIGHTS])
        try:
            adapter.source.size(WEIGHTS)
        except FileNotFoundError:
            raise adapter.missing() from None
        with ThreadPoolExecutor(1) as threads:
            self._files = SafetensorsFiles(adapter.source, [WEIGHTS], threads)
        self.pairs: dict[str, dict[str, str]] = {}  # the names of A and B
        self.base_copies: dict[str, str] = {}
        for name in self._files.tensors:
            if found := LORA_TENSOR.fullmatch(name):
                self.pairs.setdefault(plain_name(f"{found[1]}.weight"), {})[found[2]] = name
            elif found := BASE_TENSOR.fullmatch(name):
                self.base_copies[plain_name(found[1] + found[2])] = name
            else:
                raise self.unsupported(name)
        if not self.pairs:
            raise adapter.error("It has no tensors.")

    def unsupported(self, name: str) -> SetupError:
        only = "Only projections of attention, of MLPs and of shared experts can be adapted, and not kv_b_proj"
        return self._adapter.error(f"It changes {name}. {only}. Merge it into the model.")

    def check_targets(self, adaptable: Collection[str], model: AbstractModel) -> None:
        """PEFT's usual targets also match modules that the text model never runs, such as those for audio."""
        for weight, names in sorted(self.pairs.items()):
            if weight in adaptable:
                continue
            if not any(fnmatch(weight, pattern) for pattern in model.network.unused_tensors):
                raise self.unsupported(weight)
            # Training on text leaves an image encoder's factors at zero.
            is_loaded = model.image_encoder and any(fnmatch(weight, pattern) for pattern in IMAGE_TENSORS)
            if is_loaded and "B" in names and self._read(names["B"]).any():
                cure = "Merge it into the model, or use --language-model-only"
                raise self._adapter.error(f"It changes the image encoder ({weight}), which cannot be adapted. {cure}.")

    def is_unchanged(self, weight: str, base: SafetensorsFiles, original: str) -> bool:
        """Whether its copy of a weight equals the original, but for rounding to the copy's type."""
        name = self.base_copies[weight]
        own, theirs = self._files.tensors[name], base.tensors[original]
        if own.shape != theirs.shape or not {own.dtype, theirs.dtype} <= FLOAT_TYPES.keys():
            return False
        size = math.prod(own.shape)
        for start in range(0, size, COMPARED_AT_ONCE):
            part = range(start, min(start + COMPARED_AT_ONCE, size))
            copy = self._files.read_rows(name, part, 1)
            if not np.array_equal(copy, base.read_rows(original, part, 1).astype(copy.dtype)):
                return False
        return True

    def read_pair(self, weight: str, outputs: int, inputs: int) -> tuple[np.ndarray, np.ndarray]:
        """A and B, with the adapter's scale folded into B."""
        names = self.pairs[weight]
        if len(names) < 2:
            raise self._adapter.error(f"It has only one of the two matrices for {weight}.")
        a, b = self._files.tensors[names["A"]], self._files.tensors[names["B"]]
        rank = a.shape[0] if a.shape else 0
        if not rank or (a.shape, b.shape) != ((rank, inputs), (outputs, rank)):
            shapes = f"{a.shape} and {b.shape} do not fit {weight}, which is {(outputs, inputs)}"
            raise self._adapter.error(f"Its matrices of {shapes}. Is it for another model?")
        if not {a.dtype, b.dtype} <= FLOAT_TYPES.keys():
            raise self._adapter.error(f"Its tensors must be {', '.join(FLOAT_TYPES)}.")
        lora_a, lora_b = self._read(names["A"]), self._read(names["B"])
        if not (np.isfinite(lora_a).all() and np.isfinite(lora_b).all()):  # They would reach the other requests too.
            raise self._adapter.error(f"Its matrices for {weight} are not finite.")
        return lora_a, lora_b * self._adapter.scale(LORA_TENSOR.sub(r"\1", names["A"]), rank)

    def _read(self, name: str) -> np.ndarray:
        shape = self._files.tensors[name].shape
        return self._files.read_rows(name, range(shape[0]), math.prod(shape[1:])).astype(np.float32)


def read_deltas(
    model: AbstractModel, parameters: Sequence[Parameter], adapters: Sequence[Adapter]
) -> dict[str, list[LoraDelta]]:
    """The deltas of a stage's parameters, by their paths."""
    files = [AdapterFile(adapter) for adapter in adapters]
    adaptable = {name for parameter in _adaptable(model.parameters) for name in parameter.source.names}
    for file in files:
        file.check_targets(adaptable, model)
    deltas = {parameter.path: list(_deltas(parameter, files)) for parameter in _adaptable(parameters)}
    return {path: found for path, found in deltas.items() if found}


def _adaptable(parameters: Sequence[Parameter]) -> list[Parameter]:
    return [parameter for parameter in parameters if parameter.spec.role in ADAPTABLE]


def _deltas(parameter: Parameter, files: Sequence[AdapterFile]) -> Iterator[LoraDelta]:
    first_output = 0
    for name, (outputs, inputs) in parameter.tensors().items():
        for number, file in enumerate(files, 1):
            if name in file.pairs:
                yield LoraDelta(number, first_output, *file.read_pair(name, outputs, inputs))
        first_output += outputs


def apply_adapters(
    parameters: Sequence[Parameter],
    weights: Sequence[Weight],
    deltas: Mapping[str, list[LoraDelta]],
    mesh: StageMesh,
    dtype: jnp.dtype,
) -> list[Weight]:
    return [
        _with_lora(parameter, weight, deltas[parameter.path], mesh, dtype) if parameter.path in deltas else weight
        for parameter, weight in zip(parameters, weights, strict=True)
    ]


def _with_lora(
    parameter: Parameter, base: Weight, deltas: list[LoraDelta], mesh: StageMesh, dtype: jnp.dtype
) -> LoraMatrix:
    """The ranks of all adapters lie side by side. They are sharded as the matrix is, so they add no collective."""
    spec = parameter.spec
    assert spec.inputs
    adapter_of_rank = [delta.adapter for delta in deltas for _ in delta.lora_a]
    adapter_of_rank += [-1] * (-len(adapter_of_rank) % RANK_MULTIPLE)
    num_outputs, num_inputs = spec.shape
    lora_a = np.zeros((len(adapter_of_rank), num_inputs), dtype)
    lora_b = np.zeros((num_outputs, len(adapter_of_rank)), dtype)
    first_rank = 0
    for delta in deltas:
        ranks = slice(first_rank, first_rank + len(delta.lora_a))
        lora_a[ranks] = delta.lora_a
        lora_b[delta.first_output : delta.first_output + len(delta.lora_b), ranks] = delta.lora_b
        first_rank = ranks.stop

    output_axis, input_axis = spec.axes
    inputs = [spec.inputs]

    def a_at(place: Place) -> np.ndarray:
        return _shard_of_rows(lora_a.T, inputs, *mesh.partitions((input_axis,), place)[0]).T

    def b_at(place: Place) -> np.ndarray:
        return _shard_of_rows(lora_b, spec.outputs, *mesh.partitions((output_axis,), place)[0])

    sharded_a = mesh.put(mesh.type(a_at(FIRST_PLACE).shape, dtype, (None, input_axis)), a_at)
    sharded_b = mesh.put(mesh.type(b_at(FIRST_PLACE).shape, dtype, (output_axis,)), b_at)
    return LoraMatrix(base, sharded_a, sharded_b, tuple(adapter_of_rank))


def _shard_of_rows(rows: np.ndarray, parts: Sequence[ShardSpec], tp_rank: int, tp_size: int) -> np.ndarray:
    shards = []
    ends = list(itertools.accumulate(part.size for part in parts))
    for part, part_rows in zip(parts, np.split(rows, ends[:-1]), strict=True):
        own = part_rows[list(part.span(tp_rank, tp_size))]
        shards.append(np.pad(own, ((0, part.width(tp_size) - len(own)), (0, 0))))
    return np.concatenate(shards)
