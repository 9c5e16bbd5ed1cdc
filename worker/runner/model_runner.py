"""Runs a PP stage's steps. `dispatch` queues the devices' work and returns at once; its result is read later.

Every host of a stage must run the same programs in the same order. So each chooses them from the steps of all
DP ranks, though it prepares inputs only for its own.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array

from podserve.config.limits import CACHED_MASKS
from podserve.protos.worker_pb2 import DPRankResult, DPRankStep, Step, StepMasks
from podserve.worker.distributed.relay import Relay
from podserve.worker.lora.slots import AdapterSlots
from podserve.worker.quantization.quantizer import Weight
from podserve.worker.runner.forward import State
from podserve.worker.runner.image_encoder import EncoderRunner
from podserve.worker.runner.programs import Programs, multi_step_program
from podserve.worker.runner.results import PendingResult
from podserve.worker.runner.slots import NO_ADAPTER, Slots
from podserve.worker.sampling.logprobs import PendingLogprobs, ScoredRow, scored_rows
from podserve.worker.sampling.masks import STORED_AT_ONCE, MaskCache, mask_numbers, unpack_mask
from podserve.worker.spec_decode.commit import Committer
from podserve.worker.spec_decode.proposer import Proposer, TargetStep

Finish = Callable[[], list[DPRankResult]]
WaitForMasks = Callable[[], StepMasks]
GAPS = 12  # more than the inputs, masks' numbers and sampled tokens of all steps in flight
GAPS_FOR_DRAFTS = 24  # Each step then has several times as many small arrays.


class StepInputs(NamedTuple):
    packed: Array
    is_adapted: bool  # Some span has a LoRA adapter.
    has_prompts: bool  # that a draft model must follow


class ModelRunner:
    def __init__(
        self,
        programs: Programs,
        weights: list[Weight],
        replies: bool,
        encoder: EncoderRunner | None = None,
        adapters: AdapterSlots | None = None,
        proposer: Proposer | None = None,
        committer: Committer | None = None,
    ) -> None:
        self._programs = programs
        self._weights = jax.tree.leaves(weights)
        self._head_weights = programs.forward.head_weights(weights)
        self._replies = replies
        self._encoder, self._adapters, self.proposer, self.committer = encoder, adapters, proposer, committer
        self._mesh = programs.mesh
        self._stage = programs.stage
        self.sizes = programs.sizes
        self._own_dp_ranks = {place.dp_rank for place in self._mesh.places.values()}
        self._slots = Slots(programs)
        self.state: State = programs.zeros(programs.state_types)
        self._put_ahead: dict[int, StepInputs] = {}  # by step
        self._mask_cache = MaskCache()
        self._masks = programs.zeros(programs.masks_type(CACHED_MASKS)) if self._stage.last else None
        self._spacers = self._leave_gaps()
        self._experts_read = dict.fromkeys(self._mesh.places, 0)  # each device's count when it was last read

    def dispatch(self, step: Step, relay: Relay, wait_for_masks: WaitForMasks) -> Finish:
        """Returns a function that finishes the step, from any thread. It has results only on the host that replies."""
        batches = list(step.dp_ranks)
        tokens = sum(len(batch.tokens) for batch in batches)
        sequences = sum(len(batch.slots) for batch in batches)
        with jax.profiler.StepTraceAnnotation("step", step_num=step.id, tokens=tokens, sequences=sequences):
            self._set_up_slots(step, batches)
            inputs = self._put_ahead.pop(step.id) if step.id in self._put_ahead else self._put_step(batches)
            packed, is_adapted, has_prompts = inputs
            if step.num_steps:
                return functools.partial(self._run_multi_step(batches, packed).read, batches if self._replies else [])

            if self.proposer and self._stage.first:
                packed = self.proposer.resolve(packed)
            hidden = self._forward(step.id, batches, packed, relay, is_adapted)
            if not self._stage.last:
                return _send_to_next_stage(step.id, hidden, relay)
            pending = self._compute_results(batches, hidden, packed, wait_for_masks if step.guided else None)
            if self.proposer:
                target = self.target_step(batches, step.num_drafts, has_prompts, packed, hidden)
                pending = self._speculate(self.proposer, target, pending)
            if pending.has_tokens:
                pending.last_array.copy_to_host_async()
            return functools.partial(pending.read, batches if self._replies else [])

    def put_ahead(self, step: Step) -> None:
        """Copy the next step's inputs to the devices, while this one waits for its masks. It runs no program."""
        batches = list(step.dp_ranks)
        if batches and not any(batch.resets for batch in batches):
            self._put_ahead[step.id] = self._put_step(batches)

    def settle(self, step: Step) -> None:
        """Do what earlier steps' drafts have left undone, before anything else reads or reuses their blocks."""
        if self.committer and step.commits:
            self.state = self.committer.commit_listed(self.state, step.commits)
        if self.proposer and step.catch_ups:
            self.proposer.catch_up(step.catch_ups, self.state.tables)

    def target_step(
        self, batches: list[DPRankStep], num_drafts: int, has_prompts: bool, packed: Any, hidden: Any
    ) -> TargetStep:
        truncation = None
        if num_drafts and not self._slots.are_plain_greedy(batches):
            truncation = self._slots.truncation(batches)
        tables, caches, slots = self.state.tables, self.state.caches, self.state.slots
        return TargetStep(batches, num_drafts, has_prompts, packed, hidden, tables, caches, slots, truncation)

    def count_experts_read(self) -> int:
        """By this host's devices, since the last call. It waits for the steps that have been dispatched."""
        total = 0
        for shard in self.state.experts_read.addressable_shards:
            # Under TP, all the devices of a DP rank read their slices of the same experts.
            if self._mesh.layout.expert_parallel or self._mesh.places[shard.device].tp_rank == 0:
                count = shard.data.item()
                total += (count - self._experts_read[shard.device]) % 2**32
                self._experts_read[shard.device] = count
        return total

    def _leave_gaps(self) -> list[Array]:
        """Makes room for small arrays, between those that it returns.

        A GPU's allocator takes the smallest gap that fits. Without these, a step's inputs and tokens could shift its
        temporaries, and XLA would then update every kernel of the step's CUDA graph.
        """
        zeros = np.zeros(self._programs.packer.length, np.int32)
        gaps = GAPS_FOR_DRAFTS if self.proposer else GAPS
        arrays = [self._put_inputs(lambda dp_rank: zeros) for _ in range(2 * gaps + 1)]
        return jax.block_until_ready(arrays)[::2]

    def _set_up_slots(self, step: Step, batches: list[DPRankStep]) -> None:
        for load in step.adapter_loads:
            assert self._adapters
            self._adapters.load(load.adapter_slot, load.adapter)
        if any(batch.resets for batch in batches):
            resets = [batch.resets[:] for batch in batches]
            self.state = self._slots.reset(self.state, resets)
            if self.proposer:
                self.proposer.reset(resets)

    def _put_step(self, batches: list[DPRankStep]) -> StepInputs:
        adapter_slots, is_prompt = self._slots.adapter_slots(batches), self._slots.take_prompt_spans(batches)
        pack = self._programs.packer.pack
        packed = self._put_inputs(lambda dp_rank: pack(batches[dp_rank], adapter_slots[dp_rank], is_prompt[dp_rank]))
        is_adapted = any(slot != NO_ADAPTER for own in adapter_slots for slot in own)
        return StepInputs(packed, is_adapted, has_prompts=any(map(any, is_prompt)))

    def _forward(self, step_id: int, batches: list[DPRankStep], packed: Array, relay: Relay, is_adapted: bool) -> Any:
        programs, slots = self._programs, self.state.slots
        if self._encoder:
            self.state = self.state._replace(images=self._encoder.encode(batches, self.state.images))
        tokens = max(len(batch.tokens) for batch in batches)
        if any(batch.patches for batch in batches):  # Only a bucket that could hold a whole patch has the code for one.
            tokens = max(tokens, self.sizes.patch_tokens)
        bucket = programs.bucket("backbone", tokens)

        if self._stage.first:
            source = slots.last_token if slots else None
        else:
            source = relay.receive(step_id, programs.activations_type(bucket, self._stage.layers.start))
        arguments = self._weights, self.state._replace(slots=None), source, packed
        if is_adapted and self._adapters:
            hidden, state = programs["adapted_backbone", bucket](*arguments, self._adapters.factors)
        else:
            hidden, state = programs["backbone", bucket](*arguments)
        self.state = state._replace(slots=slots, hidden=hidden if self._stage.last else None)
        return hidden

    def _run_multi_step(self, batches: list[DPRankStep], packed: Array) -> PendingResult:
        truncation = None if self._slots.are_plain_greedy(batches) else self._slots.truncation(batches)
        program = self._programs[multi_step_program(truncation), 1]
        tokens, state = program(self._weights, self.state._replace(hidden=None), packed)
        self.state = state._replace(hidden=self.state.hidden)
        tokens.copy_to_host_async()
        return PendingResult(tokens, True, None, [], None, self.sizes.num_scheduler_steps)

    def _compute_results(
        self, batches: list[DPRankStep], hidden: Array, packed: Array, wait_for_masks: WaitForMasks | None
    ) -> PendingResult:
        prompt_logprobs = self._score_prompts(batches, hidden)
        hidden_sums = self._pool(batches, hidden)
        if not any(batch.sampled for batch in batches):
            # The result waits for this array, so the next step must not take it over.
            self.state = self.state._replace(hidden=self._programs.zeros(self._programs.state_types.hidden))
            return PendingResult(hidden, False, None, prompt_logprobs, hidden_sums)
        tokens, logprobs = self._sample(batches, hidden, packed, wait_for_masks)
        return PendingResult(tokens, True, logprobs, prompt_logprobs, hidden_sums)

    def _speculate(self, proposer: Proposer, step: TargetStep, pending: PendingResult) -> PendingResult:
        """Verify the step's drafts, and propose the next."""
        commits, rows = None, max(len(batch.sampled) for batch in step.batches)
        if rows:
            tokens, commits, decodes = proposer.verify(rows, pending.last_array, step.hidden, step.packed)
            pending, step = pending._replace(last_array=tokens), step._replace(decodes=decodes)
        if (drafts := proposer.propose(step)) is not None:
            pending = pending._replace(drafts=jax.copy_to_host_async(drafts), num_drafts=step.num_drafts)
        has_drafts = any(len(batch.sampled) > len(set(batch.sampled)) for batch in step.batches)
        if self.committer and self._stage.first and commits is not None and has_drafts:
            has_snapshots = any(batch.snapshots for batch in step.batches)
            self.state = self.committer.commit(self.state, commits, rows, has_snapshots)
        return pending

    def _put_inputs(self, pack: Callable[[int], np.ndarray]) -> Array:
        """`pack` makes them for a DP rank."""
        return self._put_by_dp_rank(
            self._programs.packed_type, {dp_rank: pack(dp_rank) for dp_rank in self._own_dp_ranks}
        )

    def _put_by_dp_rank(self, type_: jax.ShapeDtypeStruct, arrays: dict[int, np.ndarray]) -> Array:
        return self._mesh.put(type_, lambda place: arrays[place.dp_rank])

    def _sample(
        self, batches: list[DPRankStep], hidden: Array, packed: Array, wait_for_masks: WaitForMasks | None
    ) -> tuple[Array, PendingLogprobs | None]:
        programs, rows = self._programs, max(len(batch.sampled) for batch in batches)
        is_greedy = self._slots.are_plain_greedy(batches)
        if is_greedy and not wait_for_masks:
            tokens, last_token = programs["greedy", rows](
                self._head_weights, hidden, packed, self.state.slots.last_token
            )
            self.state = self.state._replace(slots=self.state.slots._replace(last_token=last_token))
            return tokens, None

        allowed = logits = programs["head", rows](self._head_weights, hidden, packed)
        if wait_for_masks:  # The devices have the forward pass and the LM head to run meanwhile.
            allowed, tokens = self._apply_masks(wait_for_masks(), rows, logits, packed)
            if is_greedy:
                return tokens, None
        sample = programs[self._slots.truncation(batches).program, rows]
        tokens, slots = sample(allowed, self.state.slots, packed)
        self.state = self.state._replace(slots=slots)

        alternatives = []  # by DP rank and row
        for needs, batch in zip(self._slots.needs, batches, strict=True):
            slots = batch.slots[:]
            alternatives.append([needs[slots[span]].logprobs for span in batch.sampled])
        if all(count is None for own in alternatives for count in own):
            return tokens, None
        return tokens, PendingLogprobs(programs["logprobs", rows](logits, tokens), alternatives)

    def _apply_masks(self, masks: StepMasks, rows: int, logits: Array, packed: Array) -> tuple[Array, Array]:
        """Returns the logits, and the greedy tokens."""
        bucket, slots = self._programs.bucket("mask", rows), self.state.slots
        for new, rows_in_table in self._mask_cache.place(masks.masks[:]):
            for part in itertools.batched(new.items(), STORED_AT_ONCE):
                self._store_masks(dict(part))
            own = {
                dp_rank: mask_numbers(masks.dp_ranks[dp_rank], rows_in_table, bucket) for dp_rank in self._own_dp_ranks
            }
            numbers = self._put_by_dp_rank(self._programs.numbers_type(bucket), own)
            logits, tokens, last_token = self._programs["mask", rows](
                logits, self._masks, numbers, packed, slots.last_token
            )
            slots = slots._replace(last_token=last_token)
        self.state = self.state._replace(slots=slots)
        return logits, tokens

    def _store_masks(self, by_row: dict[int, bytes]) -> None:
        programs, masks_type = self._programs, self._programs.masks_type(STORED_AT_ONCE)
        rows, bits = np.full(STORED_AT_ONCE, CACHED_MASKS, np.int32), np.zeros(masks_type.shape, np.uint8)
        for index, (row, mask) in enumerate(by_row.items()):
            rows[index], bits[index] = row, unpack_mask(mask, bits.shape[1])
        by_tp_rank = np.hsplit(bits, self._mesh.tp_size)
        rows_on_devices = self._mesh.put(programs.numbers_type(STORED_AT_ONCE), lambda place: rows)
        bits_on_devices = self._mesh.put(masks_type, lambda place: by_tp_rank[place.tp_rank])
        self._masks = programs["store_masks", 0](self._masks, rows_on_devices, bits_on_devices)

    def _pool(self, batches: list[DPRankStep], hidden: Array) -> Array | None:
        """The sums of hidden states that embeddings need."""
        if not any(batch.pooled for batch in batches):
            return None
        packed = self._put_inputs(lambda dp_rank: self._programs.packer.pack_sums(batches[dp_rank]))
        sums = self._programs["pool", self.sizes.batch_buckets[-1]](self._head_weights, hidden, packed)
        return jax.copy_to_host_async(sums)

    def _score_prompts(self, batches: list[DPRankStep], hidden: Array) -> list[PendingLogprobs]:
        """The prompts' log-probabilities, some rows at a time so that the logits stay small."""
        wanted = [scored_rows(batch) for batch in batches]
        at_a_time = self.sizes.batch_buckets[-1]
        pending = []
        for first in range(0, max(map(len, wanted)), at_a_time):
            pending.append(self._score_rows([rows[first : first + at_a_time] for rows in wanted], hidden))
        return pending

    def _score_rows(self, wanted: list[list[ScoredRow]], hidden: Array) -> PendingLogprobs:
        """`wanted` is by DP rank."""
        programs = self._programs
        bucket = programs.bucket("head", max(map(len, wanted)))
        packed = self._put_inputs(lambda dp_rank: programs.packer.pack_rows([row.token for row in wanted[dp_rank]]))
        logits = programs["head", bucket](self._head_weights, hidden, packed)
        targets, alternatives = np.zeros((len(wanted), bucket), np.int32), []
        for dp_rank, rows in enumerate(wanted):
            targets[dp_rank, : len(rows)] = [row.target for row in rows]
            alternatives.append([self._slots.needs[dp_rank][row.slot].prompt_logprobs for row in rows])
        targets_on_devices = self._mesh.put(programs.tokens_type(bucket), lambda place: targets)
        return PendingLogprobs(programs["logprobs", bucket](logits, targets_on_devices), alternatives)


def _send_to_next_stage(step_id: int, activations: Any, relay: Relay) -> Finish:
    for array in jax.tree.leaves(activations):
        for shard in array.addressable_shards:
            shard.data.copy_to_host_async()

    def finish() -> list[DPRankResult]:
        relay.send(step_id, activations)
        return []

    return finish
