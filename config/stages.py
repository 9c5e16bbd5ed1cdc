"""Which layers each pipeline stage gets."""

import itertools
from dataclasses import dataclass

from podserve.config.cuts import WHOLE
from podserve.config.errors import SetupError
from podserve.config.model import ModelSpec


@dataclass(frozen=True)
class Stage:
    layers: range
    first: bool  # It has the embedding.
    last: bool  # It has the head, and samples.


def whole_model(spec: ModelSpec) -> Stage:
    return Stage(range(len(spec.layers)), first=True, last=True)


def split_layers(spec: ModelSpec, stages: int) -> list[Stage]:
    """Runs of layers, such that the largest share of the weights or of the work that any stage has is least.

    The embedding is weight but no work, since a step reads only a few of its rows. The head is both.
    """
    count = len(spec.layers)
    if stages > count:
        raise SetupError(f"--pipeline-parallel-size {stages} is more than the model's {count} layers.")
    matrices = (layer.matrices(spec.embed, WHOLE) for layer in spec.layers)
    before = [0, *itertools.accumulate(sum(it.numbers for it in each.values()) for each in matrices)]
    head = spec.head_parameters

    def load(start: int, end: int) -> float:
        work = before[end] - before[start] + head * (end == count)
        return max(work / (before[-1] + head), (work + head * (start == 0)) / (before[-1] + 2 * head))

    # For each number of layers, the best way to give them to the stages so far: the loads, largest first, and
    # the cuts. Comparing whole lists evens out the other stages too.
    best: dict[int, tuple[list[float], list[int]]] = {0: ([], [0])}
    for _ in range(stages):
        best = {
            end: min(
                (sorted([*loads, load(start, end)], reverse=True), [*cuts, end])
                for start, (loads, cuts) in best.items()
                if start < end
            )
            for end in range(min(best) + 1, count + 1)
        }
    return [Stage(range(start, end), start == 0, end == count) for start, end in itertools.pairwise(best[count][1])]
