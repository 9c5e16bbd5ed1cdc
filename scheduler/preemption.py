"""Which running sequences are preempted, for a running sequence that needs a block or a waiting one that needs room.

Those of the worst priority go first. Within a priority, the request that would keep the largest share gives up its
youngest sequence. Every request's oldest sequence comes after all of those, youngest first, and it never gives way
to a waiting sequence of its own priority.
"""

import heapq
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from podserve.scheduler.batch import ScheduledBatch
from podserve.scheduler.dp_rank import DPRank
from podserve.scheduler.lifecycle import Lifecycle
from podserve.scheduler.request_queue import Claim
from podserve.scheduler.sequence import Sequence, SequenceGroup

# A request that gave way does not grow for so many steps. Or else each of a stream of short requests would preempt the
# same sequence, which would be computed again between any two of them.
HOLD_STEPS = 100


class Candidate(NamedTuple):
    """The greatest is preempted first."""

    priority: int
    share: float  # that its request would keep; 0 for a request's oldest sequence
    sequence: Sequence

    def gives_way_to(self, claim: Claim) -> bool:
        """A request keeps at least what the other gets, so it has no right to take the room back."""
        if self.priority != claim.sequence.group.priority:
            return self.priority > claim.sequence.group.priority
        return self.share > 0 and self.share >= claim.share


def _missing_tokens(batch: ScheduledBatch, sequence: Sequence) -> int:
    """The room that a DP rank will lack for a sequence, once some have left it and those that await it are in.

    Shared blocks can make this too little. The sequence then claims again, when nothing is left to release.
    """
    dp_rank = batch.dp_rank
    free = dp_rank.free_tokens(newcomers=0) + sum(leaving.allocation.extent for leaving in dp_rank.leaving)
    promised = sum(len(other.tokens) - other.route.expected_hit for other in batch.awaited_by)
    return len(sequence.tokens) - dp_rank.cached_tokens(sequence) + promised - free


def room_is_coming(batch: ScheduledBatch, sequence: Sequence) -> bool:
    """Whether it need only wait for the steps in flight."""
    dp_rank = batch.dp_rank
    if not dp_rank.leaving:
        return False
    has_slot = dp_rank.free_slots + len(dp_rank.leaving) > len(batch.awaited_by)
    return has_slot and _missing_tokens(batch, sequence) <= 0


class Preemptor:
    def __init__(self, dp_ranks: list[DPRank], lifecycle: Lifecycle) -> None:
        self.count = 0
        self._dp_ranks = dp_ranks
        self._lifecycle = lifecycle

    def may_have_victims(self, priority: int) -> bool:
        """Whether a claim of this priority might preempt. Every step asks, so it looks at one sequence a DP rank."""
        if self._lifecycle.groups_running_several:
            return True
        return any(dp_rank.running[-1].group.priority > priority for dp_rank in self._dp_ranks if dp_rank.running)

    def preempt_for_running(self, batch: ScheduledBatch, sequence: Sequence) -> bool:
        """Preempt one sequence, since this one finds no block. Returns whether it should try again in this step."""
        batch.is_closed = True
        if batch.dp_rank.leaving:  # Their blocks come free once the steps in flight are back.
            return False
        victim = next(self._candidates(batch.dp_rank, self._lifecycle.groups_running_several)).sequence
        self._preempt(victim)
        if victim in batch.prefilling:
            batch.prefilling.remove(victim)
        return victim is not sequence

    def preempt_for_waiting(self, claim: Claim, batches: list[ScheduledBatch]) -> bool:
        """Preempt enough for a claim, and route its sequence to that room. Nothing at all if no DP rank has enough."""
        victims = self._victims(claim, batches)
        if not victims:
            return False
        route, step_id = claim.sequence.route, batches[0].step_id
        route.dp_rank, route.chosen_at = victims[0].route.dp_rank, step_id
        for victim in victims:
            if not victim.is_finishing:
                self._preempt(victim)
                victim.group.hold_back(until=step_id + HOLD_STEPS)
        return True

    def preempt_for_adapter(self, sequence: Sequence, num_slots: int) -> None:
        """Empty one adapter slot, if all that run on it have a worse priority, and none is coming free anyway."""
        holders: dict[str, list[Sequence]] = defaultdict(list)
        for running in itertools.chain.from_iterable(dp_rank.running for dp_rank in self._dp_ranks):
            if running.request.adapter:
                holders[running.request.adapter].append(running)
        if len(holders) < num_slots:
            return
        victims = max(holders.values(), key=min)
        if min(victims).group.priority > sequence.group.priority:
            for victim in victims:
                self._preempt(victim)

    def _preempt(self, sequence: Sequence) -> None:
        self.count += 1
        self._lifecycle.preempt(sequence)

    def _victims(self, claim: Claim, batches: list[ScheduledBatch]) -> list[Sequence]:
        sequence, waiting = claim.sequence, self._lifecycle.waiting
        larger_groups = [
            group
            for group in self._lifecycle.groups_running_several
            if (group.priority, waiting.share(group)) > (sequence.group.priority, claim.share)
        ]
        own_first = sorted(batches, key=lambda batch: batch.dp_rank.index != sequence.route.dp_rank)
        for batch in own_first:
            victims: list[Sequence] = []
            missing = 0
            for candidate in self._candidates(batch.dp_rank, larger_groups):
                if not candidate.gives_way_to(claim):
                    break
                if not victims:  # Only now, since it searches the prefix cache.
                    missing = _missing_tokens(batch, sequence)
                victims.append(candidate.sequence)
                missing -= candidate.sequence.allocation.extent
                if missing <= 0:
                    return victims
        return []

    def _candidates(self, dp_rank: DPRank, groups: Iterable[SequenceGroup]) -> Iterator[Candidate]:
        """Victims, in order: each request's oldest sequence, and all the others of `groups`."""
        oldest = (
            Candidate(sequence.group.priority, 0, sequence)
            for sequence in reversed(dp_rank.running)
            if sequence is sequence.group.running[0]
        )
        others = [self._all_but_oldest(dp_rank, group) for group in groups]
        return heapq.merge(oldest, *others, reverse=True)

    def _all_but_oldest(self, dp_rank: DPRank, group: SequenceGroup) -> Iterator[Candidate]:
        sequences = tokens = 0
        for sequence in reversed(group.running[1:]):
            if sequence.route.dp_rank == dp_rank.index:
                sequences += 1
                tokens += sequence.allocation.extent
                yield Candidate(group.priority, self._lifecycle.waiting.share(group, -sequences, -tokens), sequence)
