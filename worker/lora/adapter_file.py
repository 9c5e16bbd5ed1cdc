"""Reads and checks the tensors of an adapter."""

import math
import re
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch

import ml_dtypes
import numpy as np

from podserve.common.checkpoint.lora import WEIGHTS, Adapter
from podserve.common.checkpoint.tensor_names import plain_name
from podserve.config.errors import SetupError
from podserve.worker.loader.abstract_model import HEAD, AbstractModel
from podserve.worker.loader.safetensors_files import FLOAT_TYPES, SafetensorsFiles
from podserve.worker.models.base import IMAGE_TENSORS

LORA_TENSOR = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")
# PEFT also saves the model's own embedding and head if it suspects a change, and some trainers save more.
BASE_TENSOR = re.compile(r"base_model\.model\.(?!.*lora_)(.+?)(?:\.base_layer)?(\.weight|\.bias)")
COMPARED_AT_ONCE = 2**22  # numbers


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

    def rank(self, weight: str, outputs: int, inputs: int) -> int:
        """That of a weight's A and B, after checking all that the file's header says of them."""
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
        return rank

    def read_pair(self, weight: str, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
        """A, and B transposed, so that each has a row for each rank. The adapter's scale is folded into B."""
        names = self.pairs[weight]
        lora_a, lora_b = self._read(names["A"]), self._read(names["B"]).T
        with np.errstate(over="ignore", invalid="ignore"):
            lora_b = lora_b * self._adapter.scale(LORA_TENSOR.sub(r"\1", names["A"]), len(lora_a))
        largest = float(ml_dtypes.finfo(dtype).max)
        # Other requests' rows meet them too, with a factor of 0.
        if not all(np.abs(factor).max() <= largest for factor in (lora_a, lora_b)):
            raise self._adapter.error(f"Its matrices for {weight} are not finite.")
        return lora_a.astype(dtype), lora_b.astype(dtype)

    def _read(self, name: str) -> np.ndarray:
        shape = self._files.tensors[name].shape
        return self._files.read_rows(name, range(shape[0]), math.prod(shape[1:])).astype(np.float32)


def check_base_copies(
    adapter: Adapter, model: AbstractModel, base: SafetensorsFiles, loaded: Collection[str], present: Collection[str]
) -> None:
    """Each stage compares the tensors that it loads with the adapter's copies of them."""
    file, tied_to = AdapterFile(adapter), model.outside_layers[HEAD].tied_to
    originals = {weight: weight for weight in file.base_copies}
    if HEAD in originals and tied_to and HEAD not in present:
        originals[HEAD] = tied_to.names[0]
    unknown = model.unknown_tensors(originals.values()) if originals else []
    for weight, original in originals.items():
        if original in unknown or (original in loaded and not file.is_unchanged(weight, base, original)):
            raise file.unsupported(weight)
