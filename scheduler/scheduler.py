"""Decides what each step computes. Plain state in, messages out: there is no I/O here.

Decodes come first, then prompts that are under way, and then the queue. `request_queue.py` says who starts next, and
`preemption.py` who gives way. The oldest running sequence of the best priority always advances.
"""

from collections import deque
from collections.abc import Callable, Iterator

from podserve.common.capacity import PROOF_TOKENS
from podserve.common.routing import choose
from podserve.common.validation import validation_error
from podserve.config.options import Speculation
from podserve.protos.engine_pb2 import Output, Request
from podserve.protos.worker_pb2 import Capacity, Pulled, Step, StepResult
from podserve.scheduler.batch import RankPlan
from podserve.scheduler.dp_rank import Rank
from podserve.scheduler.kv_cache.kv_transfer import Lessor, Puller
from podserve.scheduler.output_processor import Reader
from podserve.scheduler.outputs import News
from podserve.scheduler.preemption import Victims, room_is_coming
from podserve.scheduler.queues import Roster
from podserve.scheduler.request_queue import Claim, RequestQueue
from podserve.scheduler.sequence import Sequence, State
from podserve.scheduler.shaping import Shape, most
from podserve.scheduler.spec_decode import Speculator
from podserve.scheduler.steady import Steady

PATIENCE = 8  # the steps for which a request waits for room on one rank, before it looks at the others again
# For a rank's step, if other sequences run there. A worker sets up each slot in a launch of its own, while they wait.
MOST_ADMISSIONS = 16
MOST_CLAIMS = 32  # waiting sequences for which a step preempts others
# A request that gave way does not grow for so many steps. Or else each of a stream of short requests would preempt the
# same sequence, which would be computed again between any two of them.
HOLD_STEPS = 100


def _is_cleared(suspect: Sequence) -> bool:
    made = len(suspect.tokens) - suspect.prompt_length - len(suspect.request.output)
    return made >= PROOF_TOKENS or suspect.state is State.ENDED


def _takes_more(plan: RankPlan, budget: int) -> bool:
    keeps_others_waiting = MOST_ADMISSIONS <= plan.admissions < len(plan.rank.running)
    return len(plan.tokens) < budget and not plan.closed and not keeps_others_waiting


class Scheduler:
    """`route` and `budgets` are the policy among ranks, which a subclass may replace."""

    def __init__(self, capacity: Capacity, prefix_caching: bool = True, speculation: Speculation | None = None) -> None:
        self.capacity, self.shape = capacity, Shape(capacity)
        self.ranks = [Rank(index, capacity, prefix_caching) for index in range(capacity.dp_size)]
        self.in_flight: deque[tuple[int, list[RankPlan]]] = deque()
        self.depth = self.shape.depth(prompts=False)  # how many steps should now be in flight
        self.preemptions = 0
        self.waiting = RequestQueue(capacity)
        self.lessor, self.puller = Lessor(self.waiting), Puller()
        self.speculator = Speculator(speculation, capacity) if speculation else None
        self._steady = Steady(capacity)
        self._roster = Roster(self.ranks, self._steady, self.waiting)
        self._victims = Victims(self.ranks, self._roster)
        self._reader = Reader(self._roster, self._steady, self.speculator)
        self._suspects: deque[Sequence] = deque()  # Each is to make its next tokens alone.
        self._steps = 0

    @property
    def prompt_tokens_computed(self) -> int:
        return sum(rank.prompt_tokens_computed for rank in self.ranks)

    @property
    def running_alone(self) -> Sequence | None:
        """The suspect whose step is in flight."""
        suspect = self._suspects[0] if self._suspects else None
        return suspect if suspect and self._roster.is_in_flight(suspect) and suspect.state is State.RUNNING else None

    def validation_error(self, request: Request) -> str | None:
        return validation_error(request, self.capacity, request.hand_over)

    def add(self, request: Request, owner: object = None) -> Sequence:
        sequence = self._roster.add(request, owner)
        if request.alone:
            self._suspects.append(sequence)
        return sequence

    def cancel(self, sequence: Sequence) -> None:
        self._roster.end(sequence)

    def end_pull(self, pulled: Pulled) -> None:
        if (sequence := self.puller.end(pulled)).state is State.PULLING:
            self._roster.queue(sequence)

    def steps(self) -> Iterator[Step]:
        """As many as should be sent now."""
        while len(self.in_flight) < self.depth and (step := self.plan()):
            yield step

    def plan(self) -> Step | None:
        """The next step, or None if there is nothing to do until a result or a request comes."""
        while self._suspects and _is_cleared(self._suspects[0]):
            self._suspects.popleft()
        if self.in_flight and (self._suspects or self._awaits_drafts()):
            return None
        step, largest = Step(id=self._steps), self.capacity.max_num_batched_tokens
        plans = [RankPlan(rank, step, largest) for rank in self.ranks]
        self._make_way(plans)
        if not (self._suspects and self._plan_alone(self._suspects[0], plans)):
            self._plan_together(plans)
        if not any(plan.sequences for plan in plans):
            return None
        self._seal(step)
        for plan in plans:
            plan.seal()
        self._steps += 1
        self.in_flight.append((step.id, plans))
        return step

    def chores(self) -> Step | None:
        """What the workers must do that no step has carried. Send it after the steps, which may read its blocks."""
        if not (self.puller.unsent or any(rank.moves for rank in self.ranks)):
            return None
        self._seal(step := Step(pulls=self.puller.unsent))
        self.puller.unsent.clear()
        return step

    def complete(self, result: StepResult) -> News:
        """Take the result of the oldest step in flight."""
        step_id, plans = self.in_flight.popleft()
        if result.id != step_id:
            raise RuntimeError(f"Step {step_id} was due, but the result of step {result.id} came.")
        news = self._reader.read(plans, result)
        for sequence, output in news.ended:  # Only a sequence that has been released has left its state behind.
            rank = self.ranks[sequence.rank]
            if output.finish == Output.HANDED_OVER and (lease := self.lessor.grant(rank, sequence)):
                output.lease.CopyFrom(lease)
        return news

    def budgets(self, plans: list[RankPlan]) -> Iterator[int]:
        """Rising token budgets for a step. Every rank is filled to one before the next is asked for."""
        for budget in self.shape.budgets(decodes=max(len(plan.tokens) for plan in plans)):
            yield budget
            if not most(len(plan.tokens) >= budget for plan in plans if plan.rank.running):
                return

    def route(self, sequence: Sequence, plans: list[RankPlan]) -> None:
        """Set the rank that a sequence in the queue is to start on. Only the first choice looks at the caches."""
        first, tokens = sequence.rank < 0, len(sequence.tokens)
        if first or (self._steps >= sequence.routed_at + PATIENCE and self.ranks[sequence.rank].room(1) < tokens):
            loads = [plan.load(plan.rank.cached_tokens(sequence) if first else 0) for plan in plans]
            sequence.rank, sequence.routed_at = choose(loads, tokens), self._steps
            sequence.expected_hit = loads[sequence.rank].cached

    def _seal(self, step: Step) -> None:
        self.lessor.seal(step)
        for rank in self.ranks:
            step.moves.extend(rank.moves)
            rank.moves.clear()

    def _awaits_drafts(self) -> bool:
        """With one stage, a step without the sequences that wait for their drafts' fate would only delay them."""
        return bool(self.speculator) and self.shape.stages == 1 and any(it.speculates for it in self.in_flight[-1][1])

    def _plan_together(self, plans: list[RankPlan]) -> None:
        self._steady.remove_due()
        for plan in plans:
            self._add_decodes(plan)
        if self.shape.stages == 1 and not self.speculator:  # Or else a sequence is not in every step with one token.
            self._steady.decode(plans)
        for budget in self.budgets(plans):
            for plan in plans:
                plan.fill(budget)
            if not self._suspects:  # The one that is next must have the room that comes free.
                self._admit_waiting(plans, budget)
        self.depth = self.shape.depth(prompts=most(bool(plan.prefilling) for plan in plans if plan.rank.running))

    def _plan_alone(self, sequence: Sequence, plans: list[RankPlan]) -> bool:
        """The others pause, unless it must wait for their room."""
        plan = plans[sequence.rank]
        if sequence.state is State.RUNNING and self._can_go_on(plan, sequence):
            plan.prefilling.append(sequence)
        else:
            self.route(sequence, plans)
            if not (plan := plans[sequence.rank]).admit(sequence):
                return False
            self._roster.start(sequence)
        plan.fill(self.capacity.max_num_batched_tokens)
        return True

    def _add_decodes(self, plan: RankPlan) -> None:
        rank, pipelined = plan.rank, self.shape.stages > 1
        turns = self.shape.decodes(len(rank.running))
        for sequence in self._steady.others(plan):
            if plan.closed and sequence.state is not State.RUNNING:
                continue  # It has just been preempted.
            if pipelined and sequence.tokens_in_flight:
                continue  # The first stage cannot see what the last one samples.
            unplanned = sequence.unplanned
            if unplanned > 1:
                if self._can_go_on(plan, sequence):
                    plan.prefilling.append(sequence)
            elif unplanned and turns and (sequence.planned % rank.block_size or self._can_go_on(plan, sequence)):
                plan.take(sequence, 1, sample=True)
                turns -= 1
                if self.speculator:
                    self.speculator.extend(plan, sequence)

    def _can_go_on(self, plan: RankPlan, sequence: Sequence) -> bool:
        """Get a sequence past a block boundary, and through a patch."""
        rank = plan.rank
        if not (sequence.planned % rank.block_size or self._make_room(plan, sequence, rank.advance)):
            return False
        return not sequence.patches or self._make_room(plan, sequence, rank.fits_patch)

    def _make_room(self, plan: RankPlan, sequence: Sequence, attempt: Callable[[Sequence], bool]) -> bool:
        """At the cost of other sequences, if need be."""
        rank = plan.rank
        while not attempt(sequence):
            plan.closed = True
            if rank.leaving:  # Their blocks come free once the steps in flight are back.
                return False
            victim = self._victims.first(rank)
            self._preempt(victim)
            if victim in plan.prefilling:
                plan.prefilling.remove(victim)
            if victim is sequence:
                return False
        return True

    def _preempt(self, sequence: Sequence) -> None:
        self.preemptions += 1
        self._roster.preempt(sequence)

    def _make_way(self, plans: list[RankPlan]) -> None:
        """Free room for the next sequences in the queue, for as long as they lack it and have a right to it."""
        claims = self._claims()
        if not claims:
            return
        for claim in claims:
            sequence = claim.sequence
            if any(rank.index != sequence.rank and rank.room(1) >= len(sequence.tokens) for rank in self.ranks):
                break
            self.route(sequence, plans)
            if self._waits_for_more_than_room(sequence):
                continue
            self._revoke_leases(sequence)
            if self._fits(sequence):
                break
            if not (room_is_coming(plans[sequence.rank], sequence) or self._preempt_for(claim, plans)):
                break
            plans[sequence.rank].awaited_by.append(sequence)
        for plan in plans:
            plan.awaited_by.clear()

    def _claims(self) -> list[Claim]:
        if self._suspects:  # No other sequence starts before it has.
            suspect = self._suspects[0]
            return [Claim(suspect, share=0)] if suspect.state is State.WAITING else []
        if self.waiting and (self.lessor.leases or self._victims.may_exist(self.waiting.groups[0].priority)):
            return self.waiting.claims(self._steps, MOST_CLAIMS)
        return []

    def _waits_for_more_than_room(self, sequence: Sequence) -> bool:
        """For its mask, or for another's pull. Room that was freed for it would only go back to its victim."""
        if sequence.mask == b"":
            return True
        return self._lacks_lent(sequence) and self.puller.is_busy_with(self.ranks[sequence.rank], sequence)

    def _fits(self, sequence: Sequence) -> bool:
        rank = self.ranks[sequence.rank]
        if self._lacks_lent(sequence) and not self._suspects:
            return self.puller.can_begin(rank, sequence)
        return rank.can_admit(sequence, rank.find(sequence))

    def _revoke_leases(self, sequence: Sequence) -> None:
        while self.ranks[sequence.rank].free_slots:
            lease = self.lessor.revocable(sequence)
            if lease is None or self._fits(sequence):
                return
            self.lessor.end(lease)

    def _preempt_for(self, claim: Claim, plans: list[RankPlan]) -> bool:
        victims = self._victims.for_claim(claim, plans)
        if not victims:
            return False
        claim.sequence.rank, claim.sequence.routed_at = victims[0].rank, self._steps
        for victim in victims:
            if not victim.is_ending:
                self._preempt(victim)
                victim.group.hold_back(until=self._steps + HOLD_STEPS)
        return True

    def _admit_waiting(self, plans: list[RankPlan], budget: int) -> None:
        """A sequence that must wait for its rank is passed only by those that choose another."""
        for plan in plans:
            plan.awaited_by.clear()
        open_plans = {plan for plan in plans if _takes_more(plan, budget)}
        for sequence in self.waiting.in_order(self._steps):
            if not open_plans:
                break
            self.route(sequence, plans)
            plan = plans[sequence.rank]
            if plan in open_plans and self._start(plan, sequence):
                plan.fill(budget)
            else:
                plan.awaited_by.append(sequence)
            if not _takes_more(plan, budget):
                open_plans.discard(plan)

    def _start(self, plan: RankPlan, sequence: Sequence) -> bool:
        if self._lacks_lent(sequence):
            return self._pull(plan, sequence)
        if not plan.admit(sequence):
            return False
        self._roster.start(sequence)
        return True

    def _lacks_lent(self, sequence: Sequence) -> bool:
        return bool(sequence.lent) and self.ranks[sequence.rank].find(sequence).boundary < sequence.lent

    def _pull(self, plan: RankPlan, sequence: Sequence) -> bool:
        if self.puller.is_busy_with(plan.rank, sequence):
            return False
        plan.closed = not self.puller.can_begin(plan.rank, sequence)
        if not plan.closed:
            self.puller.begin(plan.rank, sequence)
            self.waiting.remove(sequence)
            sequence.state, sequence.lent = State.PULLING, 0
        return not plan.closed
