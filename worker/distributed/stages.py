"""Which layers each pipeline stage gets."""

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from flax import nnx

from podserve.config.errors import SetupError
from podserve.worker.loader.abstract_model import HEAD, AbstractModel, LayerCache
from podserve.worker.loader.parameters import Parameter
from podserve.worker.models.base import CausalLM
from podserve.worker.models.heads.base import DraftHead


@dataclass(frozen=True)
class Stage:
    layers: range
    first: bool  # It has the embedding.
    last: bool  # It has the last norm and the LM head, and samples.

    def select(self, parameters: Iterable[Parameter]) -> list[Parameter]:
        return [parameter for parameter in parameters if self._has(parameter)]

    def caches(self, model: AbstractModel) -> dict[int, LayerCache]:
        """Its caches, by their numbers in the whole model."""
        return {number: cache for number, cache in enumerate(model.caches) if cache.layers[0] in self.layers}

    def trim(self, model: AbstractModel) -> CausalLM:
        """A copy of the network, with None in place of what other stages have."""
        network = nnx.clone(model.network)
        stack = network.model
        stack.layers = nnx.List([layer if index in self.layers else None for index, layer in enumerate(stack.layers)])
        modules = {".".join(map(str, keys)): module for keys, module in nnx.iter_modules(network)}
        for parameter in model.outside_layers.values():
            if not self._has(parameter):
                module, _, name = parameter.path.rpartition(".")
                setattr(modules[module], name, None)
        return network

    def _has(self, parameter: Parameter) -> bool:
        if parameter.layer is not None:
            return parameter.layer in self.layers
        return self.first if parameter.is_input else self.last


class Split(NamedTuple):
    """Some layers in stages. The lesser of two is better: comparing all the loads evens out the lighter stages too."""

    loads: list[float]  # largest first
    boundaries: list[int]

    def with_stage(self, end: int, load: float) -> "Split":
        return Split(sorted([*self.loads, load], reverse=True), [*self.boundaries, end])


def whole_model(model: AbstractModel) -> Stage:
    return Stage(range(model.num_layers), first=True, last=True)


def split_layers(model: AbstractModel, pp_size: int) -> list[Stage]:
    """Runs of layers, such that the largest share of the weights or of the work that any stage has is least.

    An embedding is weight but no work, since a step reads only a few of its rows. The LM head is both.
    """
    count = model.num_layers
    if pp_size == 1:
        return [whole_model(model)]
    if pp_size > count:
        raise SetupError(f"--pipeline-parallel-size {pp_size} is more than the model's {count} layers.")
    inside_shared = {end for cache in model.caches for end in range(cache.layers[0] + 1, cache.layers[-1] + 1)}
    if model.draft and isinstance(model.draft.network, DraftHead):  # It is on the last stage, with what it reads.
        for number in model.draft.network.shared_caches:
            inside_shared.update(range(model.caches[number].layers[0] + 1, count))
    ends = [end for end in range(1, count + 1) if end not in inside_shared]
    if pp_size > len(ends):
        raise SetupError(f"Layers that share a KV cache stay together, so use at most {len(ends)} pipeline stages.")

    work = [layer.matrix_elements for layer in model.layers]
    weights = [_count_elements(layer.parameters) for layer in model.layers]
    head = _count_elements([model.outside_layers[HEAD]])
    work[-1] += head
    weights[-1] += head
    weights[0] += _count_elements(parameter for parameter in model.outside_layers.values() if parameter.is_input)
    work_before, weights_before = [0, *itertools.accumulate(work)], [0, *itertools.accumulate(weights)]

    def load(start: int, end: int) -> float:
        return max((before[end] - before[start]) / before[-1] for before in (work_before, weights_before))

    best = {0: Split([], [0])}  # For each number of layers, the best way to give them to the stages so far.
    for stages_before in range(pp_size):
        stages_after = pp_size - 1 - stages_before
        extended = {}
        for end in ends[stages_before : len(ends) - stages_after]:
            candidates = [split.with_stage(end, load(start, end)) for start, split in best.items() if start < end]
            extended[end] = min(candidates)
        best = extended
    boundaries = best[count].boundaries
    return [Stage(range(start, end), start == 0, end == count) for start, end in itertools.pairwise(boundaries)]


def _count_elements(parameters: Iterable[Parameter]) -> int:
    return sum(math.prod(parameter.spec.shape) for parameter in parameters)
