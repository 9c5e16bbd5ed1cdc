"""How other servers route among DP ranks: a request is bound as it arrives, and each batch fills its whole budget.

All else is the real scheduler's: the prefix cache, preemption, and the way in which a pipeline is kept full.
"""

from collections.abc import Iterator

from podserve.protos.engine_pb2 import Request
from podserve.scheduler.batch import ScheduledBatch
from podserve.scheduler.scheduler import Scheduler
from podserve.scheduler.sequence import Sequence


class RoundRobin(Scheduler):
    def add(self, request: Request, client: object = None) -> Sequence:
        sequence = super().add(request, client)
        sequence.route.dp_rank = self.bind(sequence)
        return sequence

    def bind(self, sequence: Sequence) -> int:
        _, arrival = sequence.order
        return arrival % len(self.dp_ranks)

    def route(self, sequence: Sequence, batches: list[ScheduledBatch]) -> None:
        pass

    def token_budgets(self, batches: list[ScheduledBatch]) -> Iterator[int]:
        yield self.shape.token_budgets(decodes=max(batch.num_tokens for batch in batches))[-1]


class LeastQueuedPrefill(RoundRobin):
    def bind(self, sequence: Sequence) -> int:
        """The DP rank with the fewest prompt tokens to compute; among equals, the one with the fewest requests."""
        queued_tokens = [sum(map(_prompt_tokens_left, dp_rank.running)) for dp_rank in self.dp_ranks]
        requests = [len(dp_rank.running) for dp_rank in self.dp_ranks]
        for other in self.waiting:
            if other is not sequence:
                queued_tokens[other.route.dp_rank] += len(other.tokens)
                requests[other.route.dp_rank] += 1
        loads = list(zip(queued_tokens, requests, strict=True))
        return loads.index(min(loads))


def _prompt_tokens_left(sequence: Sequence) -> int:
    return max(sequence.params.prompt_length - sequence.progress.scheduled, 0)


SCHEDULERS = {"podserve": Scheduler, "round-robin": RoundRobin, "least queued prefill": LeastQueuedPrefill}
