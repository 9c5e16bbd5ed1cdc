"""How large a step is, and how many are in flight."""

from collections.abc import Iterable

from podserve.protos.worker_pb2 import Capacity

# Up to about this share of the largest step, reading the weights takes longer than computing, so tokens are free.
FREE_SHARE = 1 / 8
# Stages wait for each other unless steps take equally long, so a pipeline cuts its largest step into this many.
MOST_CUTS = 4


def most(votes: Iterable[bool]) -> bool:
    """All ranks pay for a larger step or a deeper pipeline, so three in four must want it."""
    counted = list(votes)
    return any(counted) and 4 * sum(counted) >= 3 * len(counted)


class Shape:
    def __init__(self, capacity: Capacity) -> None:
        self.stages = capacity.pp_size or 1
        self._largest = capacity.max_num_batched_tokens
        self._buckets = list(capacity.token_buckets) or [-(-self._largest // parts) for parts in (8, 4, 2, 1)]

    def depth(self, prompts: bool) -> int:
        """How many steps should be in flight: one in each stage, one with the head, and some between the stages.

        More would split the decodes further, and each part reads all the weights. The chunks of a long prompt are
        steps of their own anyway, and their activations are longer on the wire.
        """
        return 2 * self.stages if prompts else self.stages + 1 + self.stages // 4

    def decodes(self, running: int) -> int:
        """How many of a rank's sequences may decode in one step. In a pipeline they take turns."""
        return running if self.stages == 1 else -(-running // self.depth(prompts=False))

    def budgets(self, decodes: int) -> list[int]:
        """The sizes that a step may have, in rising order. Even the first leaves room for prompts if any can."""
        least = min(max(self._largest * FREE_SHARE, 2 * decodes), self._largest)
        first, *others = (bucket for bucket in self._buckets if bucket >= least)
        return [first, *(bucket for bucket in others if bucket * min(self.stages, MOST_CUTS) <= self._largest)]
