"""Joins LoRA adapters to the matrices that they change. Each host reads only those of its own stage."""

import itertools
import math
import re
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array

from podserve.common.checkpoint.lora import WEIGHTS, Adapter
from podserve.config.cuts import Cut
from podserve.config.errors import SetupError
from podserve.config.names import plain_name
from podserve.config.namings import VISION
from podserve.kernels.matmul import LoraMatrix
from podserve.worker.distributed.mesh import Partition, Place, StageMesh
from podserve.worker.layers.basic import Linear
from podserve.worker.loader.parameters import Parameter, check_all_are_used, list_parameters
from podserve.worker.loader.tensors import FLOAT_TYPES, TensorFiles
from podserve.worker.models import Decoder
from podserve.worker.models.siglip import Siglip
from podserve.worker.quantization.quantizer import Weight

TENSOR = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")
# PEFT also saves the model's own embedding and head if it suspects a change, and some trainers save more.
BASE_TENSOR = re.compile(r"base_model\.model\.(?!.*lora_)(.+?)(?:\.base_layer)?(\.weight|\.bias)")
RANK_MULTIPLE = 8  # Matmuls are slower on other sizes.
COMPARED_AT_ONCE = 2**22  # numbers
HEAD = "lm_head.weight"


class Change(NamedTuple):
    """One adapter's, to some of a matrix's outputs."""

    adapter: int
    first: int  # output
    down: np.ndarray
    up: np.ndarray


def _rows(shape: Sequence[int]) -> tuple[range, int]:
    return range(shape[0]), math.prod(shape[1:])


class Tensors:
    """Those of an adapter, by the plain name of the weight that they change."""

    def __init__(self, adapter: Adapter) -> None:
        self._adapter, self.pairs = adapter, dict[str, dict[str, str]]()
        adapter.source.download([WEIGHTS])
        try:
            adapter.source.size(WEIGHTS)
        except FileNotFoundError:
            raise adapter.missing() from None
        with ThreadPoolExecutor(1) as threads:
            self._files = TensorFiles(adapter.source, [WEIGHTS], threads)
        self.copies: dict[str, str] = {}  # of the model's own tensors
        for name in self._files.tensors:
            if found := TENSOR.fullmatch(name):
                self.pairs.setdefault(plain_name(f"{found[1]}.weight"), {})[found[2]] = name
            elif found := BASE_TENSOR.fullmatch(name):
                self.copies[plain_name(found[1] + found[2])] = name
            else:
                raise self.refusal(name)
        if not self.pairs:
            raise adapter.error("It has no tensors.")

    def refusal(self, name: str) -> SetupError:
        only = "Only projections of attention, of MLPs and of shared experts can be adapted, and not kv_b_proj"
        return self._adapter.error(f"It changes {name}. {only}. Merge it into the model.")

    def check_encoder(self, weight: str, is_served: bool) -> None:
        """PEFT's usual targets match an image encoder too, where training on text leaves them at zero."""
        name = self.pairs[weight].get("B")
        if is_served and name and self._files.read_rows(name, *_rows(self._files.tensors[name].shape)).any():
            cure = "Merge it into the model, or use --language-model-only"
            raise self._adapter.error(f"It changes the image encoder ({weight}), which cannot be adapted. {cure}.")

    def is_unchanged(self, weight: str, base: TensorFiles, original: str) -> bool:
        """Whether its copy of a weight equals the original, but for rounding to the copy's type."""
        name = self.copies[weight]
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

    def take(self, weight: str, outputs: int, inputs: int) -> tuple[np.ndarray, np.ndarray]:
        if len(names := self.pairs.pop(weight)) < 2:
            raise self._adapter.error(f"It has only one of the two matrices for {weight}.")
        down, up = (self._files.tensors[names[half]] for half in "AB")
        rank = down.shape[0] if down.shape else 0
        if not rank or (down.shape, up.shape) != ((rank, inputs), (outputs, rank)):
            shapes = f"{down.shape} and {up.shape} do not fit {weight}, which is {(outputs, inputs)}"
            raise self._adapter.error(f"Its matrices of {shapes}. Is it for another model?")
        if not {down.dtype, up.dtype} <= FLOAT_TYPES.keys():
            raise self._adapter.error(f"Its tensors must be {', '.join(FLOAT_TYPES)}.")
        a = self._files.read_rows(names["A"], range(rank), inputs).astype(np.float32)
        b = self._files.read_rows(names["B"], range(outputs), rank).astype(np.float32)
        if not (np.isfinite(a).all() and np.isfinite(b).all()):  # They would reach the other requests too.
            raise self._adapter.error(f"Its matrices for {weight} are not finite.")
        return a, b * self._adapter.scale(TENSOR.sub(r"\1", names["A"]), rank)


def read_changes(model: Decoder, adapters: Sequence[Adapter]) -> dict[int, list[Change]]:
    """By the index of a parameter. The adapters are numbered from 1."""
    files, found = list(map(Tensors, adapters)), {}
    projections = {(*path, "weight") for path, module in nnx.iter_modules(model) if isinstance(module, Linear)}
    paths = (path for path, _ in nnx.to_flat_state(nnx.state(model)))
    for index, (path, parameter) in enumerate(zip(paths, list_parameters(model), strict=True)):
        if parameter and path in projections and (changes := list(_changes(parameter, files))):
            found[index] = changes
    others = set(range(len(model.spec.layers))) - set(model.stage.layers)
    for tensors in files:
        for name in tensors.pairs:
            layer = re.match(r"model\.layers\.(\d+)\.", name)
            if any(fnmatch(name, pattern) for pattern in VISION):
                tensors.check_encoder(name, is_served=bool(model.spec.vision))
            elif not (layer and int(layer[1]) in others):
                raise tensors.refusal(name)
    return found


def check_copies(
    adapter: Adapter, model: Decoder | Siglip, base: TensorFiles, wanted: Collection[str], present: Collection[str]
) -> None:
    """Each stage compares the tensors that it loads, which are `wanted`, with the adapter's copies of them."""
    tensors = Tensors(adapter)
    for weight in tensors.copies:
        original = weight
        if isinstance(model, Decoder) and model.spec.tied_embeddings and weight == HEAD and HEAD not in present:
            original = model.spec.naming.find("embedding.weight").names[0]
        if original in wanted:
            if not tensors.is_unchanged(weight, base, original):
                raise tensors.refusal(weight)
        elif isinstance(model, Decoder):
            try:
                check_all_are_used(model, wanted, [original])
            except SetupError:
                raise tensors.refusal(weight) from None


def adapt(
    model: Decoder, weights: list[Weight], changes: dict[int, list[Change]], mesh: StageMesh, dtype: jnp.dtype
) -> list[Weight]:
    return [
        _join(parameter, weight, changes[index], mesh, dtype) if parameter and index in changes else weight
        for index, (parameter, weight) in enumerate(zip(list_parameters(model), weights, strict=True))
    ]


def _changes(parameter: Parameter, files: Sequence[Tensors]) -> Iterator[Change]:
    first = 0
    for name, (outputs, inputs) in parameter.tensors().items():
        for number, tensors in enumerate(files, 1):
            if name in tensors.pairs:
                yield Change(number, first, *tensors.take(name, outputs, inputs))
        first += outputs


def _join(parameter: Parameter, base: Weight, changes: list[Change], mesh: StageMesh, dtype: jnp.dtype) -> LoraMatrix:
    owners = [change.adapter for change in changes for _ in change.down]
    owners += [-1] * (-len(owners) % RANK_MULTIPLE)
    down = np.zeros((parameter.columns[0].size, len(owners)), dtype)
    up = np.zeros((sum(part.size for part in parameter.parts), len(owners)), dtype)
    for change, start in zip(changes, itertools.accumulate((len(it.down) for it in changes), initial=0), strict=False):
        own = slice(start, start + len(change.down))
        down[:, own], up[change.first : change.first + len(change.up), own] = change.down.T, change.up

    def put(matrix: np.ndarray, cuts: Sequence[Cut], axis: str | None, turned: bool) -> Array:
        def piece(place: Place) -> np.ndarray:
            rows = _share(matrix, cuts, *mesh.partitions((axis,), place))
            return rows.T if turned else rows

        return mesh.put(mesh.type(piece(Place(0, 0)).shape, dtype, (None, axis) if turned else (axis,)), piece)

    outputs, inputs = parameter.axes
    halves = put(down, parameter.columns, inputs, True), put(up, parameter.parts, outputs, False)
    return LoraMatrix(base, *halves, tuple(owners))


def _share(rows: np.ndarray, cuts: Sequence[Cut], share: Partition) -> np.ndarray:
    """As the matrix itself is cut, so that an adapter needs no collective of its own."""
    parts = np.split(rows, list(itertools.accumulate(cut.size for cut in cuts[:-1])))
    taken = [(part[list(cut.span(*share))], cut.width(share.parts)) for part, cut in zip(parts, cuts, strict=True)]
    return np.concatenate([np.pad(own, ((0, width - len(own)), (0, 0))) for own, width in taken])
