"""Drafts from a second network, which has its own KV cache under the model's block numbers.

It *follows* prompts as the model computes them. Sampled tokens wait for it in a backlog, in `History`. A proposal's
first round takes the backlog, and each later one the draft before it. While no drafts are wanted, the backlog is taken
only when it is full, so that the network's weights are read once in many steps.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from podserve.kernels.ragged import Spans, Tokens, drop_empty_spans, locate_tokens
from podserve.protos.worker_pb2 import DPRankStep, SlotReset
from podserve.worker.compilation.program_set import Key, Program, Type
from podserve.worker.distributed import collectives
from podserve.worker.distributed.collectives import DP_AXIS
from podserve.worker.distributed.stages import whole_model
from podserve.worker.loader.abstract_model import AbstractModel
from podserve.worker.models.base import Hidden
from podserve.worker.runner.forward import ForwardPass, cache_values
from podserve.worker.runner.inputs import Inputs
from podserve.worker.runner.programs import Programs
from podserve.worker.sampling import sampler
from podserve.worker.spec_decode.history import History
from podserve.worker.spec_decode.proposer import Proposer, TargetStep, decodes_of


class DraftModelProposer(Proposer):
    lag = 0  # The network's entry at position p is made from the token at p + lag.

    def __init__(self, target: Programs, draft: AbstractModel, weights: list[Any]) -> None:
        sizes = target.sizes
        super().__init__(target, weights, sizes.draft_backlog + sizes.num_speculative_tokens, draft.identity)
        self.forward = ForwardPass(draft, whole_model(draft), weights, sizes, self.mesh, self.dtype)
        self.choices = [f"draft {choice}" for choice in self.forward.choices]
        self.groups = [self.forward.groups[spec] for spec in self.forward.cache_specs]
        hidden = self._per_slot(draft.network.hidden_size, dtype=self.dtype)
        self.history_types = self.history_types._replace(consumed=self._per_slot(), hidden=hidden)
        # By DP rank and slot, if all drafts were accepted. It sizes the passes, which find the true ones in `History`.
        self._backlogs = np.zeros((self.mesh.dp_size, sizes.max_num_seqs), np.int64)

    def start(self, weights: list[Any]) -> None:
        super().start(weights)
        self._all_weights, self._head_weights = jax.tree.leaves(weights), self.forward.head_weights(weights)

    def reset(self, resets: list[list[SlotReset]]) -> None:
        for backlogs, own in zip(self._backlogs, resets, strict=True):
            backlogs[[reset.slot for reset in own]] = 0

    def propose(self, step: TargetStep) -> Array | None:
        if step.has_prompts:
            self._follow_prompts(step)
        is_full = False
        for backlogs, batch in zip(self._backlogs, step.batches, strict=True):
            slots = np.array(batch.slots, np.int64)[batch.sampled[:]]
            np.add.at(backlogs, slots, 1)
            is_full |= (backlogs[slots] + 1 + self.sizes.num_speculative_tokens > self.sizes.draft_backlog).any()
        if not (step.num_drafts or is_full):
            return None

        passes = self._take_backlogs(step)
        if not step.num_drafts:
            return None
        rows = max(len(batch.limits) for batch in step.batches)
        decodes = passes[0] if len(passes) == 1 else self._put_decodes([decodes_of(batch) for batch in step.batches])
        drafts = self._pick_drafts(step, rows, decodes)
        for _ in range(step.num_drafts - 1):
            self._run(step, rows, decodes)
            drafts = self._pick_drafts(step, rows, decodes)
        return drafts

    def warm_up(self, step: TargetStep) -> None:
        decodes = self._put_decodes([([], [])] * self.mesh.dp_size)
        for size in self.buckets("draft"):
            self._run(step, size, decodes)
        for size in self._decode_buckets():
            self._pick_drafts(step, size, decodes)
            self._pick_drafts(step._replace(sample=None), size, decodes)

    def buckets(self, name: str) -> Sequence[int]:
        sizes = self.sizes
        if name == "draft" and sizes.draft_backlog > sizes.batch_buckets[-1]:  # A pass takes a slot's whole backlog.
            return *sizes.batch_buckets, sizes.draft_backlog
        return sizes.token_buckets if name == "follow" else sizes.batch_buckets

    def pool_types(self, name: str) -> list[Type]:
        return jax.tree.leaves(self.cache_types) if name in ("follow", "draft") else []

    def _follow_prompts(self, step: TargetStep) -> None:
        follow = self["follow", max(len(batch.tokens) for batch in step.batches)]
        self.caches = follow(self._all_weights, self.caches, step.tables, self.history, step.hidden, step.packed)

    def _take_backlogs(self, step: TargetStep) -> list[Array]:
        """Those of the step's decodes, in as many passes as they fill. Returns the decodes of each."""
        by_dp_rank = [self._divide(*pair) for pair in zip(self._backlogs, step.batches, strict=True)]
        passes = []
        for number in range(max(map(len, by_dp_rank))):
            parts = [own[number] if number < len(own) else (0, [], []) for own in by_dp_rank]
            passes.append(self._put_decodes([(slots, limits) for _, slots, limits in parts]))
            self._run(step, max(tokens for tokens, _, _ in parts), passes[-1])
        for backlogs, batch in zip(self._backlogs, step.batches, strict=True):
            slots, limits = decodes_of(batch)
            ends = np.add(batch.starts, batch.counts)[: len(slots)]
            backlogs[slots] = ends >= np.add(limits, self.lag)  # Its last token may have no block yet.
        return passes

    def _divide(self, backlogs: np.ndarray, batch: DPRankStep) -> list[tuple[int, list[int], list[int]]]:
        """A DP rank's part of each pass: how many tokens it may have, and its slots and their limits."""
        slots, limits = decodes_of(batch)
        parts = []
        while slots:
            totals = backlogs[slots].cumsum()
            count = int(totals.searchsorted(self.buckets("draft")[-1], "right"))
            parts.append((int(totals[count - 1]), slots[:count], limits[:count]))
            slots, limits = slots[count:], limits[count:]
        return parts

    def _run(self, step: TargetStep, tokens: int, decodes: Array) -> None:
        draft = self["draft", tokens]
        self.caches, self.history = draft(self._all_weights, self.caches, step.tables, self.history, decodes)

    def _pick_drafts(self, step: TargetStep, rows: int, decodes: Array) -> Array:
        """Under the model's own settings and seed, it draws what the model will draw wherever the two agree."""
        weights = self._head_weights
        if not step.sample:
            drafts, self.history = self["draft_greedy", rows](weights, self.history, decodes)
            return drafts
        tokens = step.sample(*self["draft_head", rows](weights, self.history, decodes))
        drafts, self.history = self["append", rows](weights, self.history, decodes, tokens)
        return drafts

    def _own_programs(self) -> Iterator[tuple[Key, Program]]:
        target, history, decodes = self.target, self.history_types, self._decodes_type
        yield from self._network_programs()
        for size in self._decode_buckets():
            arguments, results = (
                (self.forward.head_weights(self._weights), history, decodes),
                (self._drafts_type(size), history),
            )
            yield self._program("draft_greedy", size, self._greedy, arguments, results, donate=(1,))
            yield self._program(
                "draft_head", size, self._head, arguments, (target.logits_type(size), target.packed_type)
            )
            yield self._program("append", size, self._append, (*arguments, target.tokens_type(size)), results, (1,))

    def _network_programs(self) -> Iterator[tuple[Key, Program]]:
        state, history, caches = self.target.state_types, self.history_types, self.cache_types
        common = jax.tree.leaves(self._weights), caches, state.tables, history
        for size in self.sizes.token_buckets:
            arguments = *common, state.hidden, self.target.packed_type
            yield self._program("follow", size, self._follow, arguments, caches, donate=(1,))
        for size in self.buckets("draft"):
            yield self._program(
                "draft",
                size,
                self._fused(size, self._draft),
                (*common, self._decodes_type),
                (caches, history),
                donate=(1, 3),
            )

    # The rest runs on the device.

    def _prompt_inputs(self, network: Any, inputs: Inputs, tokens: Tokens, history: History, hidden: Array) -> Hidden:
        """The first layer's input for the tokens of the model's own step."""
        return self._inputs(network, inputs.tokens[: len(tokens.span)], None)

    def _inputs(self, network: Any, input_ids: Array, features: Array | None) -> Hidden:
        return network.to_hidden(network.embed(input_ids, self.dtype), input_ids)

    def _next_features(self, network: Any, hidden: Array) -> Array | None:
        return None

    def _follow(
        self, size: int, weights: list[Array], caches: Any, tables: Any, history: History, hidden: Array, packed: Array
    ) -> Any:
        """Only fills the KV cache. What it writes for a decode is written again from the backlog."""
        network, inputs = self.forward.whole_network(weights, caches), self.target.packer.unpack(packed)
        spans = self.forward.spans(inputs, size)
        tokens = locate_tokens(spans, size)
        network(
            self._prompt_inputs(network, inputs, tokens, history, hidden), self.forward.batch(spans, tokens, tables)
        )
        return cache_values(network)

    def _draft(
        self, size: int, weights: list[Array], caches: Any, tables: Any, history: History, decodes: Array
    ) -> tuple[Any, History]:
        """Runs the network on what it has not seen of these slots, up to their limits."""
        (slots, limits), no_slot = decodes[:, :size], self.sizes.max_num_seqs
        first, end = history.consumed[slots], jnp.minimum(history.filled[slots], limits + self.lag)
        counts = jnp.where(slots < no_slot, jnp.maximum(end - first, 0), 0)
        spans = drop_empty_spans(Spans(slots, first - self.lag, counts))
        tokens = locate_tokens(spans, size)
        network = self.forward.whole_network(weights, caches)
        hidden = self._run_layers(network, spans, tokens, tables, history, tokens.position + self.lag)
        slots = jnp.where(spans.length > 0, spans.slot, no_slot)
        return cache_values(network), history._replace(
            consumed=history.consumed.at[slots].add(spans.length, mode="drop"),
            hidden=history.hidden.at[slots].set(hidden[spans.offset + spans.length - 1], mode="drop"),
        )

    def _run_layers(
        self, network: Any, spans: Spans, tokens: Tokens, tables: Any, history: History, positions: Array
    ) -> Float[Array, "tokens embed"]:
        """On the tokens that `History` has at these positions."""
        input_ids, features = history.read(spans.slot[tokens.span], positions)
        hidden = self._inputs(network, jnp.maximum(input_ids, 0), features)
        return network.from_hidden(network(hidden, self.forward.batch(spans, tokens, tables)))

    def _logits(self, size: int, weights: list[Array], history: History, decodes: Array) -> Float[Array, "rows vocab"]:
        """Sharded as the model's are, though one that has the same tokenizer may pad its vocabulary differently."""
        network = self.forward.head_network(weights)
        logits = network.compute_logits(history.hidden[self._slots_of(decodes, size)])
        width, vocab_size = self.target.vocab_width, self.target.model.network.vocab_size
        if logits.shape[1] == width and network.vocab_size <= vocab_size:
            return logits
        whole = collectives.all_gather(logits, axis=1)[:, :vocab_size]
        padding = width * collectives.tp_size() - whole.shape[1]
        whole = jnp.pad(whole, ((0, 0), (0, padding)), constant_values=sampler.BARRED)
        return lax.dynamic_slice_in_dim(whole, collectives.tp_rank() * width, width, axis=1)

    def _head(self, size: int, weights: list[Array], history: History, decodes: Array) -> tuple[Array, Array]:
        """The logits, and the inputs with which the model's sampler draws from them."""
        packer, slots = self.target.packer, self._slots_of(decodes, size)
        inputs = packer.unpack(jnp.zeros(packer.length, jnp.int32))
        padding = 0, len(inputs.rows) - size
        inputs = inputs._replace(
            row_slots=jnp.pad(slots, padding),
            row_positions=jnp.pad(history.filled[slots], padding),
            rows_are_drafts=jnp.ones(1, jnp.int32),
        )
        return self._logits(size, weights, history, decodes), packer.join(inputs)

    def _greedy(self, size: int, weights: list[Array], history: History, decodes: Array) -> tuple[Array, History]:
        tokens = jax.vmap(sampler.greedy)(self._logits(size, weights, history, decodes))
        return self._append_own(weights, history, self._slots_of(decodes, size), tokens)

    def _append(self, size: int, weights: list[Array], history: History, decodes: Array, tokens: Array) -> Any:
        return self._append_own(weights, history, self._slots_of(decodes, size), tokens[lax.axis_index(DP_AXIS)])

    def _append_own(self, weights: list[Array], history: History, slots: Array, tokens: Array) -> tuple[Array, History]:
        """Returns the drafts so far. Logits that were not finite only make a poor one."""
        features = self._next_features(self.forward.head_network(weights), history.hidden[slots])
        history = history.write(slots, history.filled[slots], jnp.maximum(tokens, 0), features)
        history = history._replace(filled=history.filled.at[slots].add(1, mode="drop"))
        return lax.all_gather(history.drafts(slots, self.sizes.num_speculative_tokens), DP_AXIS), history
