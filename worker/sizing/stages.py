"""Which layers each pipeline stage gets."""

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass

from flax import nnx

from podserve.config.errors import SetupError
from podserve.worker.loader.abstract_model import HEAD, AbstractModel, LayerCache
from podserve.worker.loader.parameters import Parameter
from podserve.worker.models.base import CausalLM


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

    def trim(self, network: CausalLM) -> CausalLM:
        """A copy with None in place of what other stages have."""
        network = nnx.clone(network)
        stack = network.model
        stack.layers = nnx.List([layer if index in self.layers else None for index, layer in enumerate(stack.layers)])
        if not self.first:
            stack.embed_tokens = None  # type: ignore[assignment]
        if not self.last:
            stack.norm = network.lm_head = None  # type: ignore[assignment]
        return network

    def _has(self, parameter: Parameter) -> bool:
        if parameter.layer is not None:
            return parameter.layer in self.layers
        return self.first if parameter.module == "model.embed_tokens" else self.last


def whole_model(model: AbstractModel) -> Stage:
    return Stage(range(model.num_layers), first=True, last=True)


def split_layers(model: AbstractModel, pp_size: int) -> list[Stage]:
    """Runs of layers, such that the largest share of the weights or of the work that any stage has is least.

    The embedding is weight but no work, since a step reads only a few of its rows. The LM head is both.
    """
    count = model.num_layers
    if pp_size == 1:
        return [whole_model(model)]
    if pp_size > count:
        raise SetupError(f"--pipeline-parallel-size {pp_size} is more than the model's {count} layers.")
    inside_shared = {end for cache in model.caches for end in range(cache.layers[0] + 1, cache.layers[-1] + 1)}
    ends = [end for end in range(1, count + 1) if end not in inside_shared]
    if pp_size > len(ends):
        raise SetupError(f"Layers that share a KV cache stay together, so use at most {len(ends)} pipeline stages.")

    sizes = (sum(math.prod(each.spec.shape) for each in layer.parameters if each.is_matrix) for layer in model.layers)
    before = [0, *itertools.accumulate(sizes)]
    table = math.prod(model.outside_layers[HEAD].spec.shape)

    def load(start: int, end: int) -> float:
        work = before[end] - before[start] + (table if end == count else 0)
        weights = work + (table if start == 0 else 0)
        return max(work / (before[-1] + table), weights / (before[-1] + 2 * table))

    # For each number of layers, the best way to give them to the stages so far: the loads, largest first, and the
    # boundaries. Comparing whole lists evens out the other stages too.
    best: dict[int, tuple[list[float], list[int]]] = {0: ([], [0])}
    for stages_before in range(pp_size):
        extended = {}
        for end in ends[stages_before : len(ends) - (pp_size - 1 - stages_before)]:
            extended[end] = min(
                (sorted([*loads, load(start, end)], reverse=True), [*boundaries, end])
                for start, (loads, boundaries) in best.items()
                if start < end
            )
        best = extended
    _, boundaries = best[count]
    return [Stage(range(start, end), start == 0, end == count) for start, end in itertools.pairwise(boundaries)]
