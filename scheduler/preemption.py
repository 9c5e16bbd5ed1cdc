"""Which running sequences give up their room.

Those of the worst priority go first. Within a priority, the request that would keep the largest share gives up its
youngest sequence. Every request's oldest sequence comes after all of those, youngest first, and it never gives way
to a waiting sequence of its own priority.
"""

import heapq
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from podserve.scheduler.batch import RankPlan
from podserve.scheduler.dp_rank import Rank
from podserve.scheduler.queues import Roster
from podserve.scheduler.request_queue import Claim
from podserve.scheduler.sequence import Group, Sequence


class Candidate(NamedTuple):
    """The greatest goes first."""

    priority: int
    share: float  # that its request would keep; 0 for a request's oldest sequence
    sequence: Sequence

    def gives_way_to(self, claim: Claim) -> bool:
        """A request keeps at least what the other gets, so it has no right to take the room back."""
        if self.priority != claim.sequence.group.priority:
            return self.priority > claim.sequence.group.priority
        return self.share > 0 and self.share >= claim.share


def _lacking(plan: RankPlan, sequence: Sequence) -> int:
    """The tokens that a rank will still lack for a sequence, once some have left it and those that await it are in.

    Shared blocks can make this too few. The sequence then claims again, when the rank has nothing left to release.
    """
    rank = plan.rank
    room = rank.room(newcomers=0) + sum(leaving.extent for leaving in rank.leaving)
    promised = sum(len(other.tokens) - other.expected_hit for other in plan.awaited_by)
    return len(sequence.tokens) - rank.cached_tokens(sequence) + promised - room


def room_is_coming(plan: RankPlan, sequence: Sequence) -> bool:
    """Whether it need only wait for the steps in flight."""
    rank = plan.rank
    has_slot = rank.free_slots + len(rank.leaving) > len(plan.awaited_by)
    return bool(rank.leaving) and has_slot and _lacking(plan, sequence) <= 0


class Victims:
    def __init__(self, ranks: list[Rank], roster: Roster) -> None:
        self._ranks, self._roster, self._share = ranks, roster, roster.waiting.share

    def may_exist(self, priority: int) -> bool:
        """For a claim of this priority. It is asked in every step, so it looks at no more than one sequence a rank."""
        if self._roster.running_several:
            return True
        return any(rank.running[-1].group.priority > priority for rank in self._ranks if rank.running)

    def first(self, rank: Rank) -> Sequence:
        """When a running sequence finds no block."""
        return next(self._candidates(rank, self._roster.running_several)).sequence

    def for_claim(self, claim: Claim, plans: list[RankPlan]) -> list[Sequence]:
        """Enough for it, on its own rank if they are there. None at all if no rank has enough."""
        sequence = claim.sequence
        bar = sequence.group.priority, claim.share
        larger = [group for group in self._roster.running_several if (group.priority, self._share(group)) > bar]
        for plan in sorted(plans, key=lambda plan: plan.rank.index != sequence.rank):
            victims, lacking = [], None
            for candidate in self._candidates(plan.rank, larger):
                if not candidate.gives_way_to(claim):
                    break
                if lacking is None:
                    lacking = _lacking(plan, sequence)
                victims.append(candidate.sequence)
                lacking -= candidate.sequence.extent
                if lacking <= 0:
                    return victims
        return []

    def _candidates(self, rank: Rank, groups: Iterable[Group]) -> Iterator[Candidate]:
        oldest = (
            Candidate(sequence.group.priority, 0, sequence)
            for sequence in reversed(rank.running)
            if sequence is sequence.group.running[0]
        )
        return heapq.merge(oldest, *(self._all_but_oldest(rank, group) for group in groups), reverse=True)

    def _all_but_oldest(self, rank: Rank, group: Group) -> Iterator[Candidate]:
        sequences = tokens = 0
        for sequence in reversed(group.running[1:]):
            if sequence.rank == rank.index:
                sequences += 1
                tokens += sequence.extent
                yield Candidate(group.priority, self._share(group, -sequences, -tokens), sequence)
