"""A DP rank's numbers for a step in one array of fixed size, so that they reach the device in one copy."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from podserve.config.pools import most_patches
from podserve.config.sizes import Sizes
from podserve.protos.tokens import LAST_SAMPLED
from podserve.protos.worker_pb2 import DPRankStep


class Inputs(NamedTuple):
    """Views into the packed array, on the host or on the device."""

    tokens: Any
    # For each span:
    slots: Any
    starts: Any
    counts: Any
    # For each row of logits: the token that it follows, and the slot and position of the token to sample.
    rows: Any
    row_slots: Any
    row_positions: Any
    grants: Any  # [pools, (slot, index, block), grants]
    # Each of these is empty unless the engine has that feature.
    adapter_slots: Any  # of each span, or -1
    patches: Any  # [(span, start), image patches]
    # With speculative decoding:
    row_spans: Any
    drafts: Any  # how many each span ends in
    is_prompt: Any  # for each span, whether it has tokens that its slot did not sample
    next_tokens: Any  # after each span, or LAST_SAMPLED
    snapshots: Any  # of each span, as in DPRankStep, or 0
    limits: Any  # of each decode, as in DPRankStep, or 0


class Packer:
    def __init__(self, sizes: Sizes, pools: list[str]) -> None:
        self._pools = pools
        self._has_drafts = sizes.max_draft_tokens > 0
        tokens, spans = sizes.token_buckets[-1], sizes.batch_buckets[-1]
        for_drafts = (spans if self._has_drafts else 0,)
        self._shapes = Inputs(
            tokens=(tokens,),
            slots=(spans,),
            starts=(spans,),
            counts=(spans,),
            rows=(spans,),
            row_slots=(spans,),
            row_positions=(spans,),
            grants=(len(pools), 3, spans + sizes.max_draft_tokens + tokens // sizes.block_size),
            adapter_slots=(spans if sizes.lora else 0,),
            patches=(2, most_patches(tokens, sizes.patch_tokens)),
            row_spans=for_drafts,
            drafts=for_drafts,
            is_prompt=for_drafts,
            next_tokens=for_drafts,
            snapshots=for_drafts,
            limits=for_drafts,
        )
        offsets = list(itertools.accumulate(map(math.prod, self._shapes), initial=0))
        self._slices = [slice(start, end) for start, end in itertools.pairwise(offsets)]
        self.length = offsets[-1]
        # `pack` writes here, since to make the views takes longer than to fill them.
        self._scratch = np.zeros(self.length, np.int32)
        self._views = self.unpack(self._scratch)
        self._views.row_slots[:] = self._views.grants[:, 0] = sizes.max_num_seqs  # so that padding writes nowhere
        self._views.patches[0] = -1  # no span
        self._views.next_tokens[:] = LAST_SAMPLED
        self._empty = self._scratch.copy()

    def unpack(self, packed: Any) -> Inputs:
        return Inputs(*(packed[part].reshape(shape) for part, shape in zip(self._slices, self._shapes, strict=True)))

    @staticmethod
    def join(inputs: Inputs) -> Array:
        """On the device, the inverse of `unpack`."""
        return jnp.concatenate([part.ravel() for part in inputs])

    def pack(self, batch: DPRankStep, adapter_slots: Sequence[int], is_prompt: Sequence[bool]) -> np.ndarray:
        self._scratch[:] = self._empty
        inputs = self._views
        _fill(inputs.tokens, batch.tokens)
        _fill(inputs.slots, batch.slots)
        _fill(inputs.starts, batch.starts)
        _fill(inputs.counts, batch.counts)
        _fill(inputs.adapter_slots, adapter_slots)

        spans = np.array(batch.sampled, np.int32)  # of each row
        drafts_after = _later_rows_of_span(spans) if self._has_drafts else 0
        _fill(inputs.rows, inputs.counts.cumsum()[spans] - 1 - drafts_after)
        _fill(inputs.row_slots, inputs.slots[spans])
        _fill(inputs.row_positions, (inputs.starts + inputs.counts)[spans] - drafts_after)
        if self._has_drafts:
            _fill(inputs.row_spans, spans)
            _fill(inputs.drafts, np.maximum(np.bincount(spans) - 1, 0))
            _fill(inputs.is_prompt, is_prompt)
            _fill(inputs.limits, batch.limits)
            for view, by_span in (inputs.next_tokens, batch.next_tokens), (inputs.snapshots, batch.snapshots):
                for span, value in by_span.items():
                    view[span] = value

        for column, span_patch in enumerate(batch.patches):
            inputs.patches[:, column] = span_patch.span, span_patch.patch.start
        for index, pool in enumerate(self._pools):
            if grants := batch.grants.get(pool):
                slots, indices, blocks = inputs.grants[index]
                _fill(slots, grants.slots)
                _fill(indices, grants.indices)
                _fill(blocks, grants.blocks)
        return self._scratch.copy()

    def next_decodes(self, packed: Array) -> Array:
        """On the device: the inputs with which a step of decodes goes on, within the same blocks."""
        inputs = self.unpack(packed)
        following = inputs._replace(
            tokens=jnp.full_like(inputs.tokens, LAST_SAMPLED),
            starts=inputs.starts + inputs.counts,
            row_positions=inputs.row_positions + 1,
        )
        return self.join(following)

    def pack_sums(self, batch: DPRankStep) -> np.ndarray:
        """Inputs for pooling alone. In the place of each token is the sum that it belongs to, or one past all sums."""
        packed = np.full(self.length, self.length, np.int32)
        sum_of_token, ends = self.unpack(packed).tokens, np.cumsum(batch.counts)
        for row, pooling in enumerate(batch.pooled):
            end = ends[pooling.span]
            start = end - batch.counts[pooling.span]
            sum_of_token[start + pooling.first : end] = row
        return packed

    def pack_rows(self, rows: list[int]) -> np.ndarray:
        """Inputs for the LM head alone."""
        packed = np.zeros(self.length, np.int32)
        _fill(self.unpack(packed).rows, rows)
        return packed


def _later_rows_of_span(spans: np.ndarray) -> np.ndarray:
    """How many rows of its span follow each row, given the span of each in rising order."""
    return np.searchsorted(spans, spans, "right") - 1 - np.arange(len(spans))


def _fill(view: np.ndarray, values: Any) -> None:
    view[: len(values)] = values
