"""How other servers spread requests over ranks: each is bound as it arrives, and each rank fills its whole budget.

All else is the real scheduler's: the prefix cache, preemption, and the way in which a pipeline is kept full.
"""

from collections.abc import Iterator

from podserve.protos.engine_pb2 import Request
from podserve.scheduler.batch import RankPlan
from podserve.scheduler.scheduler import Scheduler
from podserve.scheduler.sequence import Sequence


class RoundRobin(Scheduler):
    def add(self, request: Request, owner: object = None) -> Sequence:
        sequence = super().add(request, owner)
        sequence.rank = self.bind(sequence)
        return sequence

    def bind(self, sequence: Sequence) -> int:
        return sequence.arrival % len(self.ranks)

    def route(self, sequence: Sequence, plans: list[RankPlan]) -> None:
        pass

    def budgets(self, plans: list[RankPlan]) -> Iterator[int]:
        yield self.shape.budgets(decodes=max(len(plan.tokens) for plan in plans))[-1]


class LeastQueuedPrefill(RoundRobin):
    def bind(self, sequence: Sequence) -> int:
        """The rank with the fewest prompt tokens to compute; among equals, the one with the fewest requests."""
        loads = [
            [sum(max(other.prompt_length - other.planned, 0) for other in rank.running), len(rank.running)]
            for rank in self.ranks
        ]
        for other in self.waiting:
            if other is not sequence:
                loads[other.rank][0] += len(other.tokens)
                loads[other.rank][1] += 1
        return loads.index(min(loads))


SCHEDULERS = {"podserve": Scheduler, "round-robin": RoundRobin, "least queued prefill": LeastQueuedPrefill}
