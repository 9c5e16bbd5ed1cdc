"""How large a step is, and how many are in flight."""

from collections.abc import Iterable

from podserve.protos.worker_pb2 import Capacity

# Up to about this share of the largest step, reading the weights takes longer than computing, so tokens are free.
FREE_SHARE = 1 / 8
# PP stages wait for each other unless steps take equally long, so a pipeline divides its largest step by up to this.
MAX_MICROBATCHES = 4


def most_agree(votes: Iterable[bool]) -> bool:
    """All DP ranks pay for a larger step or a deeper pipeline, so three in four must want it."""
    counted = list(votes)
    return any(counted) and 4 * sum(counted) >= 3 * len(counted)


class StepShape:
    def __init__(self, capacity: Capacity) -> None:
        self.pp_size = capacity.pp_size or 1
        self._max_tokens = capacity.max_num_batched_tokens
        self._buckets = list(capacity.token_buckets) or [-(-self._max_tokens // parts) for parts in (8, 4, 2, 1)]

    def max_in_flight(self, prefilling: bool) -> int:
        """One step in each PP stage, one with the engine, and some between the stages.

        More would split the decodes further, and each part reads all the weights. The chunks of a long prompt are
        steps of their own anyway, and their activations are longer on the wire.
        """
        if prefilling:
            return 2 * self.pp_size
        return self.pp_size + 1 + self.pp_size // 4

    def max_decodes(self, running: int) -> int:
        """How many of a DP rank's sequences may decode in one step of a pipeline, in which they take turns."""
        return -(-running // self.max_in_flight(prefilling=False))

    def token_budgets(self, decodes: int) -> list[int]:
        """The sizes that a step may have, in rising order. Even the first leaves room for prompts if any can."""
        smallest = min(max(self._max_tokens * FREE_SHARE, 2 * decodes), self._max_tokens)
        largest = self._max_tokens // min(self.pp_size, MAX_MICROBATCHES)
        first, *others = [bucket for bucket in self._buckets if bucket >= smallest]
        return [first] + [bucket for bucket in others if bucket <= largest]
