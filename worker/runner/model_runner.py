"""Runs a PP stage's steps. `dispatch` queues the devices' work and returns at once; its result is read later.

Every host of a stage must run the same programs in the same order. So each chooses them from the steps of all
DP ranks, though it prepares inputs only for its own.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array

from podserve.protos.worker_pb2 import DPRankResult, DPRankStep, SlotReset, Step
from podserve.worker.distributed.mesh import shard_shape
from podserve.worker.distributed.relay import Relay
from podserve.worker.quantization.quantizer import Weight
from podserve.worker.runner.forward import State
from podserve.worker.runner.image_encoder import EncoderRunner
from podserve.worker.runner.programs import RESETS_AT_ONCE, Programs, multi_step_program
from podserve.worker.sampling.logprobs import PendingLogprobs, ScoredRow, scored_rows
from podserve.worker.sampling.sampler import Truncation, has_penalties, is_plain_greedy, mask_rows, seen_row, slot_row

Finish = Callable[[], list[DPRankResult]]
GAPS = 12  # more than the inputs and the sampled tokens of all steps in flight


class SlotNeeds(NamedTuple):
    """What the host must know about a slot to choose programs and shape results."""

    truncation: Truncation = Truncation.NONE
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    adapter: int = 0


class PendingResult(NamedTuple):
    """What the devices of the last stage are computing for one step."""

    last_array: Array  # the sampled tokens, or else the hidden states
    has_tokens: bool
    logprobs: PendingLogprobs | None
    prompt_logprobs: list[PendingLogprobs]
    hidden_sums: Array | None
    num_steps: int = 1

    def read(self, batches: list[DPRankStep]) -> list[DPRankResult]:
        """Wait for the devices. `batches` is empty on a host that does not reply."""
        tokens = np.asarray(self.last_array) if self.has_tokens else self.last_array.block_until_ready()
        results = []
        for dp_rank, batch in enumerate(batches):
            result = DPRankResult(logprobs=self.logprobs.read(dp_rank) if self.logprobs else {})
            if batch.sampled:
                result.tokens.extend(tokens[dp_rank, : len(batch.sampled) * self.num_steps].tolist())
            for pending in self.prompt_logprobs:
                result.scores.extend(pending.read(dp_rank).values())
            for row in range(len(batch.pooled)):
                result.sums.append(np.asarray(self.hidden_sums)[dp_rank, row].tobytes())
            results.append(result)
        return results


class ModelRunner:
    def __init__(
        self, programs: Programs, weights: list[Weight], replies: bool, encoder: EncoderRunner | None = None
    ) -> None:
        self._programs = programs
        self._weights = jax.tree.leaves(weights)
        self._head_weights = programs.forward.head_weights(weights)
        self._replies = replies
        self._encoder = encoder
        self._mesh = programs.mesh
        self._stage = programs.stage
        self.sizes = programs.sizes
        self.drawn: Array | None = None  # the tokens that the last step sampled, on all DP ranks
        self._own_dp_ranks = {place.dp_rank for place in self._mesh.places.values()}
        # By DP rank and slot.
        self._needs = [[SlotNeeds()] * self.sizes.max_num_seqs for _ in range(self._mesh.dp_size)]
        self._needs_logits = [set[int]() for _ in range(self._mesh.dp_size)]  # the slots that `greedy` cannot serve
        self.state: State = programs.zeros(programs.state_types)
        self._spacers = self._leave_gaps()
        self._experts_read = dict.fromkeys(self._mesh.places, 0)  # each device's count when it was last read

    def dispatch(self, step: Step, relay: Relay) -> Finish:
        """Returns a function that finishes the step, from any thread. It has results only on the host that replies."""
        batches = list(step.dp_ranks)
        tokens = sum(len(batch.tokens) for batch in batches)
        sequences = sum(len(batch.slots) for batch in batches)
        with jax.profiler.StepTraceAnnotation("step", step_num=step.id, tokens=tokens, sequences=sequences):
            bucket, packed = self._prepare(batches)
            if step.num_steps:
                pending = self._run_multi_step(batches, packed)
            else:
                hidden = self._forward(bucket, self._source(step.id, bucket, relay), packed)
                if not self._stage.last:
                    return _send_to_next_stage(step.id, hidden, relay)
                pending = self._compute_results(batches, hidden, packed)
            return functools.partial(pending.read, batches if self._replies else [])

    def follow(self, batches: list[DPRankStep], last_tokens: Array) -> None:
        """Only fill the KV cache, for a step that another model samples."""
        bucket, packed = self._prepare(batches)
        self._forward(bucket, last_tokens, packed)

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
        arrays = [self._put_inputs(lambda dp_rank: zeros) for _ in range(2 * GAPS + 1)]
        return jax.block_until_ready(arrays)[::2]

    def _prepare(self, batches: list[DPRankStep]) -> tuple[int, Array]:
        """Set up new slots and encode images. Returns the step's token bucket, and its inputs on the devices."""
        if any(batch.resets for batch in batches):
            self._reset_slots([batch.resets[:] for batch in batches])
        packer = self._programs.packer
        packed = self._put_inputs(lambda dp_rank: packer.pack(batches[dp_rank], self._adapters(dp_rank, batches)))
        if self._encoder:
            self.state = self.state._replace(images=self._encoder.encode(batches, self.state.images))
        tokens = max(len(batch.tokens) for batch in batches)
        if any(batch.patches for batch in batches):  # Only a bucket that could hold a whole patch has the code for one.
            tokens = max(tokens, self.sizes.patch_tokens)
        return self._programs.bucket("backbone", tokens), packed

    def _source(self, step_id: int, bucket: int, relay: Relay) -> Any:
        """The last sampled token of each slot, or after the first stage the activations."""
        if self._stage.first:
            return self.state.slots.last_token if self.state.slots else None
        return relay.receive(step_id, self._programs.activations_type(bucket))

    def _forward(self, bucket: int, source: Any, packed: Array) -> Any:
        backbone, slots = self._programs["backbone", bucket], self.state.slots
        hidden, state = backbone(self._weights, self.state._replace(slots=None), source, packed)
        self.state = state._replace(slots=slots, hidden=hidden if self._stage.last else None)
        return hidden

    def _run_multi_step(self, batches: list[DPRankStep], packed: Array) -> PendingResult:
        truncation = None
        if not self._are_plain_greedy(batches):
            pairs = zip(self._needs, batches, strict=True)
            truncation = max(needs[slot].truncation for needs, batch in pairs for slot in batch.slots)
        program = self._programs[multi_step_program(truncation), 1]
        tokens, state = program(self._weights, self.state._replace(hidden=None), packed)
        self.state = state._replace(hidden=self.state.hidden)
        tokens.copy_to_host_async()
        return PendingResult(tokens, True, None, [], None, self.sizes.num_scheduler_steps)

    def _compute_results(self, batches: list[DPRankStep], hidden: Array, packed: Array) -> PendingResult:
        prompt_logprobs = self._score_prompts(batches, hidden)
        hidden_sums = self._pool(batches, hidden)
        if not any(batch.sampled for batch in batches):
            self.drawn = None
            # The result waits for this array, so the next step must not take it over.
            self.state = self.state._replace(hidden=self._programs.zeros(self._programs.state_types.hidden))
            return PendingResult(hidden, False, None, prompt_logprobs, hidden_sums)
        self.drawn, logprobs = self._sample(batches, hidden, packed)
        return PendingResult(self.drawn, True, logprobs, prompt_logprobs, hidden_sums)

    def _adapters(self, dp_rank: int, batches: list[DPRankStep]) -> list[int]:
        """The adapter of each span."""
        if not self.sizes.adapters:
            return []
        return [self._needs[dp_rank][slot].adapter for slot in batches[dp_rank].slots]

    def _put_inputs(self, pack: Callable[[int], np.ndarray]) -> Array:
        """`pack` makes them for a DP rank."""
        packed = {dp_rank: pack(dp_rank) for dp_rank in self._own_dp_ranks}
        return self._mesh.put(self._programs.packed_type, lambda place: packed[place.dp_rank])

    def _reset_slots(self, resets: list[list[SlotReset]]) -> None:
        """`resets` is by DP rank."""
        for dp_rank, own in enumerate(resets):
            for reset in own:
                self._note_needs(dp_rank, reset)
        for first in range(0, max(map(len, resets)), RESETS_AT_ONCE):
            self._write_rows([own[first : first + RESETS_AT_ONCE] for own in resets])
        if self._stage.last:
            penalized = [[reset for reset in own if has_penalties(reset.sampling)] for own in resets]
            for one_of_each in itertools.zip_longest(*penalized):
                self._write_seen(one_of_each)

    def _note_needs(self, dp_rank: int, reset: SlotReset) -> None:
        sampling = reset.sampling
        self._needs[dp_rank][reset.slot] = SlotNeeds(
            truncation=Truncation.of(sampling),
            logprobs=sampling.logprobs if sampling.HasField("logprobs") else None,
            prompt_logprobs=sampling.prompt_logprobs,
            adapter=("", *self.sizes.adapters).index(reset.adapter),
        )
        if is_plain_greedy(sampling) and not sampling.HasField("logprobs"):
            self._needs_logits[dp_rank].discard(reset.slot)
        else:
            self._needs_logits[dp_rank].add(reset.slot)

    def _write_rows(self, resets: list[list[SlotReset]]) -> None:
        """The block tables and sampling settings of a few slots of each DP rank."""
        programs, words = self._programs, {}
        for dp_rank in self._own_dp_ranks:
            # A slot past the end is written nowhere.
            words[dp_rank] = np.full(shard_shape(programs.reset_type), self.sizes.max_num_seqs, np.int32)
            for row, reset in zip(words[dp_rank], resets[dp_rank], strict=False):
                row[:] = self._pack_reset(reset)
        packed = self._mesh.put(programs.reset_type, lambda place: words[place.dp_rank])
        tables, slots = programs["reset", 0](self.state.reset_fields(), packed)
        if slots:
            slots = slots._replace(seen=self.state.slots.seen)
        self.state = self.state._replace(tables=tables, slots=slots)

    def _pack_reset(self, reset: SlotReset) -> np.ndarray:
        programs = self._programs
        tables = {pool: np.zeros(self.sizes.blocks_per_sequence, np.int32) for pool in programs.pools}
        for pool in tables.keys() & reset.blocks.keys():
            blocks = reset.blocks[pool].ids
            tables[pool][: len(blocks)] = blocks
        sampler_row = slot_row(reset, programs.vocab_width * self._mesh.tp_size) if self._stage.last else None
        fields = jax.tree.leaves((np.int32(reset.slot), tables, sampler_row))
        return np.concatenate([field.ravel().view(np.int32) for field in fields])

    def _write_seen(self, resets: Sequence[SlotReset | None]) -> None:
        """At most one slot of each DP rank, since a row is as long as the vocabulary."""
        programs, tp_size, words = self._programs, self._mesh.tp_size, {}
        for dp_rank in self._own_dp_ranks:
            reset = resets[dp_rank] or SlotReset(slot=self.sizes.max_num_seqs)
            seen = seen_row(reset, programs.vocab_width * tp_size).reshape(tp_size, 1, -1)
            words[dp_rank] = np.insert(seen, 0, reset.slot, axis=2)
        packed = self._mesh.put(programs.seen_type, lambda place: words[place.dp_rank][place.tp_rank])
        slots = self.state.slots
        self.state = self.state._replace(slots=slots._replace(seen=programs["seen", 0](slots.seen, packed)))

    def _are_plain_greedy(self, batches: list[DPRankStep]) -> bool:
        for slots, batch in zip(self._needs_logits, batches, strict=True):
            if batch.masks or (slots and not slots.isdisjoint(batch.slots)):
                return False
        return True

    def _sample_greedily(self, batches: list[DPRankStep], hidden: Array, packed: Array) -> Array:
        greedy, slots = self._programs["greedy", max(len(batch.sampled) for batch in batches)], self.state.slots
        tokens, last_token = greedy(self._head_weights, hidden, packed, slots.last_token)
        self.state = self.state._replace(slots=slots._replace(last_token=last_token))
        tokens.copy_to_host_async()
        return tokens

    def _sample(self, batches: list[DPRankStep], hidden: Array, packed: Array) -> tuple[Array, PendingLogprobs | None]:
        if self._programs.has_greedy and self._are_plain_greedy(batches):
            return self._sample_greedily(batches, hidden, packed), None
        row_needs = []  # by DP rank and row
        for slot_needs, batch in zip(self._needs, batches, strict=True):
            slots = list(batch.slots)
            row_needs.append([slot_needs[slots[span]] for span in batch.sampled])
        rows = max(map(len, row_needs))
        distinct_needs = set(itertools.chain.from_iterable(row_needs))

        logits = self._programs["head", rows](self._head_weights, hidden, packed)
        sampler = self._programs[max(needs.truncation for needs in distinct_needs).program, rows]
        tokens, slots = sampler(self._apply_masks(batches, rows, logits), self.state.slots, packed)
        self.state = self.state._replace(slots=slots)
        tokens.copy_to_host_async()
        if all(needs.logprobs is None for needs in distinct_needs):
            return tokens, None
        alternatives = [[needs.logprobs for needs in own] for own in row_needs]
        return tokens, PendingLogprobs(self._programs["logprobs", rows](logits, tokens), alternatives)

    def _apply_masks(self, batches: list[DPRankStep], rows: int, logits: Array) -> Array:
        if not any(batch.masks for batch in batches):
            return logits
        masks_type, tp_size = self._programs.masks_type(self._programs.bucket("mask", rows)), self._mesh.tp_size
        bucket, width = shard_shape(masks_type)
        bits = {}  # by DP rank and TP rank
        for dp_rank in self._own_dp_ranks:
            bits[dp_rank] = np.hsplit(mask_rows(batches[dp_rank].masks, bucket, width * tp_size), tp_size)
        masks = self._mesh.put(masks_type, lambda place: bits[place.dp_rank][place.tp_rank])
        return self._programs["mask", rows](logits, masks)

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
            alternatives.append([self._needs[dp_rank][row.slot].prompt_logprobs for row in rows])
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
