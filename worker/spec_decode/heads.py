"""Drafts from a head, such as MTP or EAGLE-3: a small network that also reads the model's hidden states.

Its entry at position p is made from the model's state at p and the token at p + 1. So after a prefix hit, the hit's
last entry is that for another sequence's next token, which can only make a draft a little worse.
"""

from collections.abc import Iterator, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
from jaxtyping import Array

from podserve.kernels.ragged import Spans, Tokens, locate_tokens
from podserve.worker.compilation.program_set import Key, Program
from podserve.worker.loader.abstract_model import AbstractModel
from podserve.worker.models.base import Hidden
from podserve.worker.models.heads.base import DraftHead
from podserve.worker.runner.forward import cache_values
from podserve.worker.runner.inputs import Inputs
from podserve.worker.runner.programs import Programs
from podserve.worker.spec_decode.draft_model import DraftModelProposer
from podserve.worker.spec_decode.history import History
from podserve.worker.spec_decode.proposer import TargetStep


class HeadProposer(DraftModelProposer):
    lag = 1

    def __init__(self, target: Programs, draft: AbstractModel, weights: list[Any]) -> None:
        super().__init__(target, draft, weights)
        self.head = cast(DraftHead, draft.network)
        ring_size = self.history_types.tokens.shape[1]
        features = self._per_slot(ring_size, self.head.feature_size, dtype=self.dtype)
        self.history_types = self.history_types._replace(features=features)
        self._feature_weights_types = self.forward.head_weights(weights)

    def start(self, weights: list[Any]) -> None:
        super().start(weights)
        self._feature_weights = self._head_weights

    def _features(self, weights: list[Array], hidden: Array) -> Array:
        return self._project(self.forward.head_network(weights), hidden)

    def _project(self, network: Any, hidden: Array) -> Array:
        taps = hidden[:, self.target.model.network.hidden_size :] if network.target_layers else hidden
        return network.project(taps).astype(self.dtype)

    def _prompt_inputs(self, network: Any, inputs: Inputs, tokens: Tokens, history: History, hidden: Array) -> Hidden:
        size, ends = len(tokens.span), inputs.starts + inputs.counts
        sampled = history.tokens_at(inputs.slots, ends)
        after_span = jnp.maximum(jnp.where(inputs.next_tokens < 0, sampled, inputs.next_tokens), 0)
        is_last = tokens.position + 1 == ends[tokens.span]
        input_ids = jnp.where(is_last, after_span[tokens.span], jnp.roll(inputs.tokens[:size], -1))
        return self._inputs(network, input_ids, self._project(network, hidden[:size]))

    def _inputs(self, network: Any, input_ids: Array, features: Array | None) -> Hidden:
        return network.combine(input_ids, features, self.dtype)

    def _next_features(self, network: Any, hidden: Array) -> Array:
        return network.next_features(hidden).astype(self.dtype)


class SharedCacheProposer(HeadProposer):
    """For a head that attends to the model's own KV cache. It has nothing to follow, and needs only the last token."""

    def __init__(self, target: Programs, draft: AbstractModel, weights: list[Any]) -> None:
        super().__init__(target, draft, weights)
        on_stage = list(target.stage.caches(target.model))
        self._shared = [on_stage.index(number) for number in self.head.shared_caches]
        self.groups = []

    def propose(self, step: TargetStep) -> Array | None:
        if not step.num_drafts:
            return None
        for _ in range(step.num_drafts):
            self._run_round(step, step.rows)
            drafts = self._pick_drafts(step, step.rows)
        return drafts

    def buckets(self, name: str) -> Sequence[int]:
        return self._decode_buckets() if name == "draft" else self.sizes.batch_buckets

    def _run_round(self, step: TargetStep, tokens: int) -> None:
        caches = [step.caches[index] for index in self._shared]
        draft = self["draft", tokens]
        caches, self.history = draft(self._all_weights, caches, step.tables, self.history, step.decodes)
        for index, cache in zip(self._shared, caches, strict=True):
            step.caches[index] = cache

    def _network_programs(self) -> Iterator[tuple[Key, Program]]:
        state, history = self.target.state_types, self.history_types
        caches = [state.caches[index] for index in self._shared]
        arguments = jax.tree.leaves(self._weights), caches, state.tables, history, self._decodes_type
        for size in self.buckets("draft"):
            yield self._program(
                "draft", size, self._fused(size, self._draft), arguments, (caches, history), donate=(1, 3)
            )

    def _draft(
        self, size: int, weights: list[Array], caches: Any, tables: Any, history: History, decodes: Array
    ) -> tuple[Any, History]:
        """The caches are donated, and returned as they were: a kernel that could write would get a copy otherwise."""
        slots = decodes[0, :size]
        is_real = slots < self.sizes.max_num_seqs
        spans = Spans(
            jnp.where(is_real, slots, 0), jnp.where(is_real, history.length[slots] - 2, 0), is_real.astype(jnp.int32)
        )
        tokens, network = locate_tokens(spans, size), self.forward.whole_network(weights, caches)
        hidden = self._run_layers(network, spans, tokens, tables, history, history.filled[spans.slot[tokens.span]] - 1)
        return cache_values(network), history._replace(
            hidden=history.hidden.at[slots].set(hidden[: len(slots)], mode="drop")
        )
