"""Decides what each step computes. Plain state in, messages out: there is no I/O here.

`schedule` makes a step: decodes first, then prompts that are under way, and then the queue. `process` takes its result.
`request_queue.py` says who starts next, and `preemption.py` who gives way. The oldest running sequence of the best
priority always advances.

A *suspect* is a request that may have crashed its workers. It makes its next tokens in steps of its own, so that
another crash is known to be its fault.
"""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from podserve.common.capacity import PROOF_TOKENS
from podserve.common.routing import choose
from podserve.common.validation import validation_error
from podserve.config.options import Speculation
from podserve.config.pools import CacheKind
from podserve.protos.engine_pb2 import FinishReason, Request
from podserve.protos.worker_pb2 import Capacity, Pulled, Step, StepResult
from podserve.scheduler.adapters import AdapterSlots
from podserve.scheduler.batch import Decodes, ScheduledBatch, add_decodes
from podserve.scheduler.dp_rank import DPRank
from podserve.scheduler.guidance import Guidance
from podserve.scheduler.kv_cache.kv_transfer import KVReceiverManager, KVSenderManager, needs_remote_kv
from podserve.scheduler.lifecycle import Lifecycle
from podserve.scheduler.multi_step import can_repeat
from podserve.scheduler.output_processor import OutputProcessor
from podserve.scheduler.outputs import StepOutputs
from podserve.scheduler.preemption import Preemptor, room_is_coming
from podserve.scheduler.request_queue import Claim, RequestQueue
from podserve.scheduler.sequence import NO_DP_RANK, Sequence, Status
from podserve.scheduler.shaping import StepShape, most_agree
from podserve.scheduler.slot_table import SlotTable
from podserve.scheduler.spec_decode.speculator import Speculator

REROUTE_STEPS = 8  # for which a sequence waits for room on one DP rank, before it looks at the others again
# In a batch, if other sequences run there. They wait while a worker sets up the slots.
MAX_ADMISSIONS = 16
MAX_CLAIMS = 32  # waiting sequences for which a step preempts others


class StepInFlight(NamedTuple):
    id: int
    batches: list[ScheduledBatch]  # one for each DP rank

    @property
    def num_steps(self) -> int:
        return self.batches[0].num_steps


class Scheduler:
    """`route` and `token_budgets` are the policy among DP ranks, which a subclass may replace."""

    def __init__(self, capacity: Capacity, prefix_caching: bool = True, speculation: Speculation | None = None) -> None:
        self.capacity = capacity
        self.shape = StepShape(capacity)
        self._table = SlotTable(capacity)
        self._adapters = AdapterSlots(capacity)
        self.dp_ranks = [
            DPRank(index, capacity, self._table, self._adapters, prefix_caching) for index in range(capacity.dp_size)
        ]
        self.waiting = RequestQueue(capacity)
        self.in_flight: deque[StepInFlight] = deque()
        self.max_in_flight = self.shape.max_in_flight(prefilling=False)
        self.steps_are_short = False  # The engine says so, since there is no clock here.
        self.kv_sender = KVSenderManager(self.waiting)
        self.kv_receiver = KVReceiverManager()
        self.guidance = Guidance(self._table)
        self.speculator = Speculator(speculation, capacity, self._table, self.dp_ranks) if speculation else None
        self._sends_history = speculation is not None and speculation.method == "ngram"
        self._lifecycle = Lifecycle(self.dp_ranks, self.waiting)
        self._preemptor = Preemptor(self.dp_ranks, self._lifecycle)
        self._output_processor = OutputProcessor(
            self._table, self.dp_ranks, self._lifecycle, self.guidance, self.speculator
        )
        self._suspects: deque[Sequence] = deque()
        self._step_id = 0  # of the next step

    @property
    def preemptions(self) -> int:
        return self._preemptor.count

    @property
    def prompt_tokens_computed(self) -> int:
        return sum(dp_rank.prompt_tokens_computed for dp_rank in self.dp_ranks)

    @property
    def suspect_in_flight(self) -> Sequence | None:
        if not self._suspects:
            return None
        suspect = self._suspects[0]
        return suspect if suspect.status is Status.RUNNING and self._lifecycle.is_in_flight(suspect) else None

    def validation_error(self, request: Request) -> str | None:
        return validation_error(request, self.capacity, request.prefill_only)

    def add(self, request: Request, client: object = None) -> Sequence:
        sequence = self._lifecycle.add(request, client)
        if request.alone:
            self._suspects.append(sequence)
        if request.guided:
            self.guidance.ask(sequence, drafts=[])
        return sequence

    def cancel(self, sequence: Sequence) -> None:
        self._lifecycle.finish(sequence)

    def skip_late_masks(self) -> None:
        """Let the oldest step go on without the masks that it lacks. Their sequences compute that token again."""
        for sequence in self.guidance.give_up_waiting():
            self._lifecycle.start_over(sequence)

    def schedule_all(self) -> Iterator[Step]:
        """As many steps as should be sent now."""
        while len(self.in_flight) < self.max_in_flight and (step := self.schedule()):
            yield step

    def schedule(self) -> Step | None:
        """The next step, or None if there is nothing to do until a result or a request comes."""
        while self._suspects and _is_cleared(self._suspects[0]):
            self._suspects.popleft()
        if self.in_flight and self._suspects:
            return None

        step = Step(id=self._step_id)
        batches = [ScheduledBatch(dp_rank, step, self._sends_history) for dp_rank in self.dp_ranks]
        self._make_room_for_waiting(batches)
        if not (self._suspects and self._schedule_alone(self._suspects[0], batches)):
            self._schedule_together(batches)
        if not any(batch.slots for batch in batches):
            return None

        self._add_cache_operations(step)
        step.adapter_loads.extend(self._adapters.take_loads())
        self.guidance.add_step(step, batches)
        if self.speculator:
            self.speculator.seal(step, batches)
        for batch in batches:
            batch.seal()
        self._repeat_if_short(step, batches)
        self.in_flight.append(StepInFlight(step.id, batches))
        self._step_id += 1
        return step

    def cache_operations(self) -> Step | None:
        """The pulls and moves that no step has carried. Send them after the steps, which may read their blocks."""
        if not self.kv_receiver.unsent and not any(dp_rank.unsent_moves for dp_rank in self.dp_ranks):
            return None
        step = Step(pulls=self.kv_receiver.unsent)
        self.kv_receiver.unsent.clear()
        self._add_cache_operations(step)
        return step

    def process(self, result: StepResult, now: float | None = None) -> StepOutputs:
        """Take the result of the oldest step in flight. The time at which it came tells what drafts cost."""
        step = self.in_flight.popleft()
        if result.id != step.id:
            raise RuntimeError(f"Step {step.id} was due, but the result of step {result.id} came.")
        outputs = self._output_processor.process(step.batches, result)
        if self.speculator:
            self.speculator.end_step(now)
        # Only now, since a sequence leaves its recurrent state in the prefix cache as it is released.
        for sequence, details in outputs.finished:
            if details.finish == FinishReason.PREFILLED:
                lease = self.kv_sender.grant_lease(self._dp_rank_of(sequence), sequence)
                if lease:
                    details.lease.CopyFrom(lease)
        return outputs

    def end_pull(self, pulled: Pulled) -> None:
        sequence = self.kv_receiver.end_pull(pulled)
        if sequence.status is Status.WAITING_FOR_REMOTE_KV:  # Or else it has been cancelled.
            self._lifecycle.requeue(sequence)

    def token_budgets(self, batches: list[ScheduledBatch]) -> Iterator[int]:
        """Rising budgets for a step. Every batch is filled to one before the next is asked for."""
        for budget in self.shape.token_budgets(decodes=max(batch.num_tokens for batch in batches)):
            yield budget
            if not most_agree(batch.num_tokens >= budget for batch in batches if batch.dp_rank.running):
                return

    def route(self, sequence: Sequence, batches: list[ScheduledBatch]) -> None:
        """Choose the DP rank that a waiting sequence is to start on. Only the first choice searches the caches."""
        route = sequence.route
        if route.dp_rank == NO_DP_RANK:
            loads = [batch.load(batch.dp_rank.cached_tokens(sequence)) for batch in batches]
        elif self._step_id >= route.chosen_at + REROUTE_STEPS and not _has_room(self._dp_rank_of(sequence), sequence):
            loads = [batch.load(cached=0) for batch in batches]
        else:
            return
        route.dp_rank = choose(loads, len(sequence.tokens))
        route.chosen_at = self._step_id
        route.expected_hit = loads[route.dp_rank].cached

    def _schedule_together(self, batches: list[ScheduledBatch]) -> None:
        self._schedule_running(batches)
        for budget in self.token_budgets(batches):
            for batch in batches:
                batch.add_prefills(budget)
            if not self._suspects:  # The one that is next must have the room that comes free.
                self._schedule_waiting(batches, budget)
        prefilling = most_agree(bool(batch.prefilling) for batch in batches if batch.dp_rank.running)
        self.max_in_flight = self.shape.max_in_flight(prefilling) + self._wants_spare_step()

    def _wants_spare_step(self) -> bool:
        """The devices would end a short step before the last result has come here and another step has gone back.

        Not with drafts, which would reserve more blocks in vain, nor with a slow grammar, which would sit out more.
        """
        if not self.steps_are_short or self.shape.pp_size > 1 or (self.speculator and self.speculator.num_drafts):
            return False
        table = self._table
        if CacheKind.STATE in self.capacity.blocks:  # A snapshot's key needs all of the tokens before its boundary.
            positions = table.scheduled[self._running_indices()]
            if not (positions % self.capacity.block_size).all():
                return False
        return not any(sequence.guide.is_slow for sequence in table.sequences[table.is_guided].tolist())

    def _repeat_if_short(self, step: Step, batches: list[ScheduledBatch]) -> None:
        if self.steps_are_short and not self.waiting and not self._suspects and can_repeat(batches, self.capacity):
            step.num_steps = self.capacity.num_scheduler_steps
            for batch in batches:
                batch.repeat(step.num_steps)
            self.max_in_flight = self.shape.max_in_flight(prefilling=False)  # It is long enough to need no spare.

    def _schedule_running(self, batches: list[ScheduledBatch]) -> None:
        """Add the decodes with their drafts, and list the prompts that are under way."""
        table = self._table
        running = self._running_indices()
        counts = table.schedulable_tokens(running)
        is_prefill, is_decode = counts > 1, counts == 1
        if self.shape.pp_size > 1:
            is_decode &= table.in_flight[running] == 0  # The first PP stage cannot see what the last one samples.
            self._take_turns(is_decode)

        if self.speculator:
            is_decode[is_decode] = self.speculator.reserve(running[is_decode])

        # A decode inside a block asks nothing of any cache.
        positions = table.scheduled[running]
        at_boundary = (positions % self.capacity.block_size == 0) & (positions >= table.reserved[running])
        for position, sequence in table.sequences_where(running, is_prefill | (is_decode & at_boundary)):
            batch = batches[sequence.route.dp_rank]
            if sequence.status is not Status.RUNNING or not self._allocate(batch, sequence):
                is_decode[position] = False
            elif is_prefill[position]:
                batch.prefilling.append(sequence)
        if any(batch.is_closed for batch in batches):  # Then some may have been preempted.
            is_decode &= np.isin(running, self._running_indices())

        indices = running[is_decode]
        decodes = self.speculator.add_drafts(indices) if self.speculator else Decodes.without_drafts(indices)
        add_decodes(batches, table, decodes)

    def _running_indices(self) -> np.ndarray:
        return self._table.indices([dp_rank.running_slots for dp_rank in self.dp_ranks])

    def _take_turns(self, is_decode: np.ndarray) -> None:
        """Of the running sequences that could decode, keep only each DP rank's share for one step."""
        first = 0
        for dp_rank in self.dp_ranks:
            own = is_decode[first : first + len(dp_rank.running)]
            own &= own.cumsum() <= self.shape.max_decodes(len(own))
            first += len(own)

    def _allocate(self, batch: ScheduledBatch, sequence: Sequence) -> bool:
        """Get a running sequence past a block boundary and through an image patch, preempting others if need be."""
        dp_rank = batch.dp_rank
        if sequence.progress.scheduled % dp_rank.block_size == 0:
            while not dp_rank.allocate_next_block(sequence):
                if not self._preemptor.preempt_for_running(batch, sequence):
                    return False
        while sequence.params.patches and not dp_rank.fits_patch(sequence):
            if not self._preemptor.preempt_for_running(batch, sequence):
                return False
        return True

    def _schedule_waiting(self, batches: list[ScheduledBatch], budget: int) -> None:
        """A sequence that must wait for its DP rank is passed only by those that choose another."""
        if not self.waiting:
            return
        for batch in batches:
            batch.awaited_by.clear()
        self._adapters.is_awaited = False
        open_batches = {batch for batch in batches if _admits_more(batch, budget)}
        for sequence in self.waiting.in_order(self._step_id):
            if not open_batches:
                break
            if not self._adapters.admits(sequence.request.adapter):
                continue
            self.route(sequence, batches)
            batch = batches[sequence.route.dp_rank]
            if batch in open_batches and self._start(batch, sequence):
                batch.add_prefills(budget)
            else:
                batch.awaited_by.append(sequence)
            if not _admits_more(batch, budget):
                open_batches.discard(batch)

    def _start(self, batch: ScheduledBatch, sequence: Sequence) -> bool:
        """Returns whether the sequence has left the queue."""
        if needs_remote_kv(batch.dp_rank, sequence):
            return self._start_pull(batch, sequence)
        return self._admit(batch, sequence)

    def _admit(self, batch: ScheduledBatch, sequence: Sequence) -> bool:
        if not batch.admit(sequence):
            return False
        self._lifecycle.start(sequence)
        return True

    def _start_pull(self, batch: ScheduledBatch, sequence: Sequence) -> bool:
        if self.kv_receiver.is_pulling_part_of(batch.dp_rank, sequence):
            return False
        if not self.kv_receiver.can_pull(batch.dp_rank, sequence):
            batch.is_closed = True
            return False
        self.kv_receiver.start_pull(batch.dp_rank, sequence)
        self._lifecycle.wait_for_remote_kv(sequence)
        return True

    def _schedule_alone(self, suspect: Sequence, batches: list[ScheduledBatch]) -> bool:
        """The others pause, unless it must wait for their room."""
        if suspect.status is Status.RUNNING and self._allocate(batches[suspect.route.dp_rank], suspect):
            if not suspect.lacks_mask:
                batches[suspect.route.dp_rank].prefilling.append(suspect)
        else:
            self.route(suspect, batches)
            self._adapters.is_awaited = False
            if not self._admit(batches[suspect.route.dp_rank], suspect):
                return False
        batches[suspect.route.dp_rank].add_prefills(self.capacity.max_num_batched_tokens)
        return True

    def _make_room_for_waiting(self, batches: list[ScheduledBatch]) -> None:
        """Preempt for the next sequences in the queue, for as long as they lack room and have a right to it."""
        self._adapters.is_awaited = False
        for claim in self._claims():
            sequence, is_first_to_wait = claim.sequence, not self._adapters.is_awaited
            if not self._adapters.admits(sequence.request.adapter):
                if is_first_to_wait and not sequence.lacks_mask:
                    self._preemptor.preempt_for_adapter(sequence, self._adapters.num_slots)
                continue
            others = (dp_rank for dp_rank in self.dp_ranks if dp_rank.index != sequence.route.dp_rank)
            if any(_has_room(dp_rank, sequence) for dp_rank in others):
                break
            self.route(sequence, batches)
            if self._waits_for_more_than_room(sequence):
                continue
            self._revoke_leases_for(sequence)
            if self._fits(sequence):
                break
            will_have_room = room_is_coming(batches[sequence.route.dp_rank], sequence)
            if not will_have_room and not self._preemptor.preempt_for_waiting(claim, batches):
                break
            batches[sequence.route.dp_rank].awaited_by.append(sequence)
        for batch in batches:
            batch.awaited_by.clear()

    def _claims(self) -> list[Claim]:
        if self._suspects:  # No other sequence starts before it has.
            suspect = self._suspects[0]
            return [Claim(suspect, share=0)] if suspect.status is Status.WAITING else []
        if not self.waiting:
            return []
        if self.kv_sender.leases or self._preemptor.may_have_victims(self.waiting.groups[0].priority):
            return self.waiting.claims(self._step_id, MAX_CLAIMS)
        return []

    def _waits_for_more_than_room(self, sequence: Sequence) -> bool:
        """Whether it awaits its mask or another's pull. Room freed for it would only go back to its victim."""
        if sequence.lacks_mask:
            return True
        dp_rank = self._dp_rank_of(sequence)
        return needs_remote_kv(dp_rank, sequence) and self.kv_receiver.is_pulling_part_of(dp_rank, sequence)

    def _revoke_leases_for(self, sequence: Sequence) -> None:
        while self._dp_rank_of(sequence).free_slots:
            lease_id = self.kv_sender.revocable_lease(sequence)
            if lease_id is None or self._fits(sequence):
                return
            self.kv_sender.end_lease(lease_id)

    def _fits(self, sequence: Sequence) -> bool:
        dp_rank = self._dp_rank_of(sequence)
        if needs_remote_kv(dp_rank, sequence) and not self._suspects:
            return self.kv_receiver.can_pull(dp_rank, sequence)
        return dp_rank.can_admit(sequence, dp_rank.find_hit(sequence))

    def _add_cache_operations(self, step: Step) -> None:
        self.kv_sender.announce_leases(step)
        if self.speculator:
            step.commits.extend(self.speculator.take_commits())
        for dp_rank in self.dp_ranks:
            if dp_rank.unsent_catch_ups:
                step.catch_ups.extend(dp_rank.unsent_catch_ups)
                dp_rank.unsent_catch_ups.clear()
            if dp_rank.unsent_moves:
                step.moves.extend(dp_rank.unsent_moves)
                dp_rank.unsent_moves.clear()

    def _dp_rank_of(self, sequence: Sequence) -> DPRank:
        return self.dp_ranks[sequence.route.dp_rank]


def _is_cleared(suspect: Sequence) -> bool:
    new_tokens = len(suspect.tokens) - suspect.params.submitted_length
    return new_tokens >= PROOF_TOKENS or suspect.status is Status.FINISHED


def _has_room(dp_rank: DPRank, sequence: Sequence) -> bool:
    return dp_rank.free_tokens(newcomers=1) >= len(sequence.tokens)


def _admits_more(batch: ScheduledBatch, budget: int) -> bool:
    keeps_others_waiting = MAX_ADMISSIONS <= batch.admissions < len(batch.dp_rank.running)
    return batch.num_tokens < budget and not batch.is_closed and not keeps_others_waiting
