"""Runs a stage's steps. `dispatch` queues the devices' work and returns at once; its result is read later.

Every host of a stage must run the same programs in the same order. So each chooses them from the steps of all
ranks, though it prepares inputs only for its own.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from podserve.protos.worker_pb2 import RankResult, RankStep, SlotReset, Step
from podserve.worker.distributed.mesh import Place, shard_shape
from podserve.worker.distributed.relay import Relay
from podserve.worker.quantization.quantizer import Weight
from podserve.worker.runner.image_encoder import Encoder
from podserve.worker.runner.programs import Programs, State, Type
from podserve.worker.sampling.logprobs import PendingLogprobs, ScoredRow, scored_rows
from podserve.worker.sampling.sampler import Truncation, mask_rows, slot_row

Finish = Callable[[], list[RankResult]]


class SlotNeeds(NamedTuple):
    """What the host must know about a slot to choose programs and shape results."""

    truncation: Truncation = Truncation.NONE
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    adapter: int = 0


class ModelRunner:
    def __init__(
        self, programs: Programs, weights: list[Weight], replies: bool, encoder: Encoder | None = None
    ) -> None:
        self._programs, self._weights, self._replies = programs, jax.tree.leaves(weights), replies
        self._encoder = encoder
        self.drawn: Array | None = None  # by the last step, on all ranks
        self._mesh, self.sizes, self._stage = programs.mesh, programs.sizes, programs.stage
        self._own_ranks = {place.dp_rank for place in self._mesh.places.values()}
        self._needs = [[SlotNeeds()] * self.sizes.max_num_seqs for _ in range(self._mesh.dp_size)]
        self.state: State = jax.tree.map(
            lambda type_: jnp.zeros(type_.shape, type_.dtype, device=type_.sharding), programs.state_types
        )

    def dispatch(self, step: Step, relay: Relay) -> Finish:
        """Returns a function that finishes the step, from any thread. It has results only on the host that replies."""
        ranks = list(step.dp_ranks)
        tokens, sequences = sum(len(rank.tokens) for rank in ranks), sum(len(rank.slots) for rank in ranks)
        with jax.profiler.StepTraceAnnotation("step", step_num=step.id, tokens=tokens, sequences=sequences):
            take = functools.partial(relay.receive, step.id)
            hidden, packed = self._forward(ranks, self._last_tokens if self._stage.first else take)
            return self._conclude(ranks, hidden, packed) if self._stage.last else self._pass_on(step.id, hidden, relay)

    def follow(self, ranks: list[RankStep], last_tokens: Array) -> None:
        """Only fill the cache, for a step that another model samples."""
        self._forward(ranks, lambda type_: last_tokens)

    def _last_tokens(self, _: object) -> Array | None:
        return self.state.slots and self.state.slots.last_token

    def _forward(self, ranks: list[RankStep], take: Callable[[Type], Array | None]) -> tuple[Array, Array]:
        programs = self._programs
        for resets in itertools.zip_longest(*(rank.resets for rank in ranks)):
            self._reset(resets)
        packed = self._put_inputs(lambda rank: programs.packer.pack(ranks[rank], self._adapters(rank, ranks[rank])))
        # Only the buckets that could hold a whole tile have the code for one.
        size = max(max(len(rank.tokens), self.sizes.tile_tokens * bool(rank.patches)) for rank in ranks)
        size = programs.bucket("backbone", size)
        if self._encoder:
            self.state = self.state._replace(images=self._encoder.encode(ranks, self.state.images))
        slots, source = self.state.slots, take(programs.activations_type(size))
        hidden, state = programs["backbone", size](self._weights, self.state._replace(slots=None), source, packed)
        self.state = state._replace(slots=slots)
        return hidden, packed

    def _adapters(self, index: int, rank: RankStep) -> list[int]:
        return [self._needs[index][slot].adapter for slot in rank.slots] if self.sizes.adapters else []

    @staticmethod
    def _pass_on(step: int, hidden: Array, relay: Relay) -> Finish:
        for piece in hidden.addressable_shards:
            piece.data.copy_to_host_async()

        def finish() -> list[RankResult]:
            relay.send(step, hidden)
            return []

        return finish

    def _conclude(self, ranks: list[RankStep], hidden: Array, packed: Array) -> Finish:
        scores, sums = self._score(ranks, hidden), self._pool(ranks, hidden)
        tokens, logprobs = self._sample(ranks, hidden, packed) if any(rank.sampled for rank in ranks) else (None, None)
        self.drawn = tokens
        last = hidden if tokens is None else tokens  # Not both, so that the next step may reuse the memory.

        def finish() -> list[RankResult]:
            drawn = last.block_until_ready() if tokens is None else np.asarray(last)
            return [
                RankResult(
                    tokens=drawn[index, : len(rank.sampled)].tolist() if rank.sampled else (),
                    logprobs=logprobs.read(index) if logprobs else {},
                    scores=[score for pending in scores for score in pending.read(index).values()],
                    sums=[np.asarray(sums)[index, row].tobytes() for row in range(len(rank.pooled))],
                )
                for index, rank in enumerate(ranks if self._replies else ())
            ]

        return finish

    def _put_inputs(self, pack: Callable[[int], np.ndarray]) -> Array:
        packed = {rank: pack(rank) for rank in self._own_ranks}
        return self._mesh.put(self._programs.packed_type, lambda place: packed[place.dp_rank])

    def _reset(self, resets: Sequence[SlotReset | None]) -> None:
        """At most one slot of each rank."""
        programs, width = self._programs, self._programs.vocab_width
        for needs, reset in zip(self._needs, resets, strict=True):
            if reset is not None:
                sampling = reset.sampling
                needs[reset.slot] = SlotNeeds(
                    truncation=Truncation.of(sampling),
                    logprobs=sampling.logprobs if sampling.HasField("logprobs") else None,
                    prompt_logprobs=sampling.prompt_logprobs,
                    adapter=("", *self.sizes.adapters).index(reset.adapter),
                )
        sampler_rows = {
            rank: slot_row(reset, width * self._mesh.tp_size)
            for rank in self._own_ranks
            if self._stage.last and (reset := resets[rank]) is not None
        }

        def words(place: Place) -> np.ndarray:
            if (reset := resets[place.dp_rank]) is None:  # A slot past the end, so that nothing is written.
                return np.full(shard_shape(programs.reset_type), self.sizes.max_num_seqs, np.int32)
            tables = {pool: np.zeros(self.sizes.blocks_per_sequence, np.int32) for pool in programs.pools}
            for pool in tables.keys() & reset.blocks.keys():
                tables[pool][: len(reset.blocks[pool].ids)] = reset.blocks[pool].ids
            row = sampler_rows.get(place.dp_rank)
            fields = np.int32(reset.slot), tables, row and row._replace(seen=row.seen[place.tp_rank * width :][:width])
            return np.concatenate([field.ravel().view(np.int32) for field in jax.tree.leaves(fields)])[None]

        tables, slots = programs["reset", 0](self.state[1:3], self._mesh.put(programs.reset_type, words))
        self.state = self.state._replace(tables=tables, slots=slots)

    def _sample(self, ranks: list[RankStep], hidden: Array, packed: Array) -> tuple[Array, PendingLogprobs | None]:
        needs = [
            [by_slot[slots[span]] for span in rank.sampled]
            for by_slot, rank, slots in zip(self._needs, ranks, (list(rank.slots) for rank in ranks), strict=True)
        ]
        rows, kinds = max(map(len, needs)), set(itertools.chain(*needs))
        logits = self._programs["head", rows](self._weights, hidden, packed)
        sampler = max(need.truncation for need in kinds).program
        tokens, slots = self._programs[sampler, rows](self._masked(ranks, rows, logits), self.state.slots, packed)
        self.state = self.state._replace(slots=slots)
        tokens.copy_to_host_async()
        if all(need.logprobs is None for need in kinds):
            return tokens, None
        alternatives = [[need.logprobs for need in rank] for rank in needs]
        return tokens, PendingLogprobs(self._programs["logprobs", rows](logits, tokens), alternatives)

    def _masked(self, ranks: list[RankStep], rows: int, logits: Array) -> Array:
        if not any(rank.masks for rank in ranks):
            return logits
        type_, shards = self._programs.masks_type(self._programs.bucket("mask", rows)), self._mesh.tp_size
        size, width = shard_shape(type_)
        bits = {rank: np.hsplit(mask_rows(ranks[rank].masks, size, width * shards), shards) for rank in self._own_ranks}
        return self._programs["mask", rows](
            logits, self._mesh.put(type_, lambda place: bits[place.dp_rank][place.tp_rank])
        )

    def _pool(self, ranks: list[RankStep], hidden: Array) -> Array | None:
        if not any(rank.pooled for rank in ranks):
            return None
        packed = self._put_inputs(lambda rank: self._programs.packer.pack_sums(ranks[rank]))
        return jax.copy_to_host_async(
            self._programs["pool", self.sizes.batch_buckets[-1]](self._weights, hidden, packed)
        )

    def _score(self, ranks: list[RankStep], hidden: Array) -> list[PendingLogprobs]:
        """The prompts' log-probabilities, a batch of rows at a time so that the logits stay small."""
        wanted, most = list(map(scored_rows, ranks)), self.sizes.batch_buckets[-1]
        return [
            self._score_batch([rows[first : first + most] for rows in wanted], hidden)
            for first in range(0, max(map(len, wanted)), most)
        ]

    def _score_batch(self, wanted: list[list[ScoredRow]], hidden: Array) -> PendingLogprobs:
        programs = self._programs
        size = programs.bucket("head", max(map(len, wanted)))
        packed = self._put_inputs(lambda rank: programs.packer.pack_rows([row.token for row in wanted[rank]]))
        logits = programs["head", size](self._weights, hidden, packed)
        targets = np.array([[row.target for row in rows] + [0] * (size - len(rows)) for rows in wanted], np.int32)
        arrays = programs["logprobs", size](logits, self._mesh.put(programs.tokens_type(size), lambda place: targets))
        alternatives = [
            [needs[row.slot].prompt_logprobs for row in rows] for needs, rows in zip(self._needs, wanted, strict=True)
        ]
        return PendingLogprobs(arrays, alternatives)
