"""Runs steps. `dispatch` queues the device's work and returns at once; its result is read later."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array

from ..config.sizing import Sizes
from ..protos.worker_pb2 import Logprobs, RankResult, RankStep, Sampling, SlotReset
from .programs import Programs, State
from .sampling import slot_row
from .sharding import sharding


class SlotNeeds(NamedTuple):
    """What the host must know about a slot to choose programs and shape results."""

    truncated: bool = False
    logprobs: int | None = None
    prompt_logprobs: int | None = None


class PendingLogprobs:
    def __init__(self, arrays: tuple[Array, Array, Array], alternatives: list[int | None]) -> None:
        self._arrays, self._alternatives = jax.copy_to_host_async(arrays), alternatives

    def read(self) -> dict[int, Logprobs]:
        """By row, for the rows that want them."""
        chosen, tokens, top = (np.asarray(array).tolist() for array in self._arrays)
        return {
            row: Logprobs(logprob=chosen[row], top_tokens=tokens[row][:count], top_logprobs=top[row][:count])
            for row, count in enumerate(self._alternatives)
            if count is not None
        }


class Runner:
    def __init__(self, programs: Programs, weights: list[Array], sizes: Sizes, mesh: Mesh) -> None:
        self._programs, self._weights, self._sizes = programs, weights, sizes
        self._by_rank = sharding(mesh, ("tokens",))
        self._needs = [SlotNeeds()] * sizes.max_num_seqs
        self.state: State = jax.tree.map(
            lambda type_: jnp.zeros(type_.shape, type_.dtype, device=type_.sharding), programs.state_types()
        )

    def dispatch(self, step: RankStep) -> Callable[[], RankResult]:
        """Returns a function that waits for the result. That function may be called from another thread."""
        for operation in step.operations:
            if (kind := operation.WhichOneof("operation")) != "reset":
                raise ValueError(f"This worker does not run the cache operation {kind!r}.")
            self._reset(operation.reset)
        packed = jax.device_put(self._programs.packer.pack(step), self._by_rank)
        caches, tables, slots = self.state
        backbone = self._programs["backbone", len(step.tokens)]
        hidden, caches, tables = backbone(self._weights, caches, tables, slots.last_token, packed)
        self.state = State(caches, tables, slots)
        rows, scores = len(step.sampled), self._score(step, hidden)
        tokens, logprobs = self._sample(step, hidden, packed) if rows else (None, None)

        def result() -> RankResult:
            if tokens is None:
                hidden.block_until_ready()
            return RankResult(
                tokens=() if tokens is None else np.asarray(tokens)[:rows].tolist(),
                logprobs=logprobs.read() if logprobs else {},
                scores=[score for pending in scores for score in pending.read().values()],
            )

        return result

    def warm_up(self) -> None:
        """Run every program once, the way real steps do, on block 0 before anything is kept there."""
        sizes = self._sizes
        for tokens, rows, top_k in [
            *((tokens, 1, 0) for tokens in sizes.token_buckets),
            *((rows, rows, top_k) for rows in sizes.batch_buckets for top_k in (0, 1)),
        ]:
            rows, step = min(rows, sizes.max_num_seqs), RankStep()
            settings = Sampling(temperature=1, top_k=top_k, top_p=1, repetition_penalty=1, logprobs=0)
            step.operations.add(reset=SlotReset(slot=0, sampling=settings))
            step.tokens.extend([0] * tokens)  # Those beyond the spans are padding.
            step.slots.extend(range(rows))
            step.starts.extend([0] * rows)
            step.counts.extend([1] * rows)
            step.sampled.extend(range(rows))
            self.dispatch(step)()

    def _reset(self, reset: SlotReset) -> None:
        sampling, (caches, tables, slots) = reset.sampling, self.state
        self._needs[reset.slot] = SlotNeeds(
            truncated=sampling.temperature > 0 and (sampling.top_k > 0 or sampling.top_p < 1),
            logprobs=sampling.logprobs if sampling.HasField("logprobs") else None,
            prompt_logprobs=sampling.prompt_logprobs,
        )
        rows = {pool: np.zeros(table.shape[1], np.int32) for pool, table in tables.items()}
        for pool, blocks in reset.blocks.items():
            rows[pool][: len(blocks.ids)] = blocks.ids
        row = rows, slot_row(reset, slots.seen.shape[1])
        self.state = State(caches, *self._programs["reset", 0]((tables, slots), row, np.int32(reset.slot)))

    def _sample(self, step: RankStep, hidden: Array, packed: Array) -> tuple[Array, PendingLogprobs | None]:
        slot_of_span = list(step.slots)
        needs = [self._needs[slot_of_span[span]] for span in step.sampled]
        logits = self._programs["head", len(needs)](self._weights, hidden, packed)
        sampler = "sample_truncated" if any(need.truncated for need in needs) else "sample"
        tokens, slots = self._programs[sampler, len(needs)](logits, self.state.slots, packed)
        self.state = self.state._replace(slots=slots)
        tokens.copy_to_host_async()
        alternatives = [need.logprobs for need in needs]
        if all(count is None for count in alternatives):
            return tokens, None
        return tokens, PendingLogprobs(self._programs["logprobs", len(needs)](logits, tokens), alternatives)

    def _score(self, step: RankStep, hidden: Array) -> list[PendingLogprobs]:
        """The prompt's log-probabilities, a batch of rows at a time so that the logits stay small."""
        if not step.scored:
            return []
        offsets = [0, *itertools.accumulate(step.counts)]
        wanted = [
            (offsets[scored.span] + row, target, self._needs[step.slots[scored.span]].prompt_logprobs)
            for scored in step.scored
            for row, target in enumerate(scored.targets, scored.first)
        ]
        pending = []
        for batch in itertools.batched(wanted, self._sizes.batch_buckets[-1]):
            rows, targets, alternatives = map(list, zip(*batch, strict=True))
            logits = self._programs["head", len(rows)](self._weights, hidden, self._programs.packer.pack_rows(rows))
            padded = np.pad(np.array(targets, np.int32), (0, len(logits) - len(rows)))
            pending.append(PendingLogprobs(self._programs["logprobs", len(rows)](logits, padded), alternatives))
        return pending
