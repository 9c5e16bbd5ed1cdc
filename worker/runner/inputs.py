"""A rank's numbers for a step in one array of fixed size, so that they reach the device in one copy."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from podserve.config.pools import most_tiles
from podserve.config.sizing import Sizes
from podserve.protos.worker_pb2 import RankStep


class Inputs(NamedTuple):
    """Views into the packed array, on the host or on the device."""

    tokens: Any
    # For each span:
    slots: Any
    starts: Any
    counts: Any
    # For each row of logits: the token that it follows, and the slot and position of the token to draw.
    rows: Any
    row_slots: Any
    row_positions: Any
    grants: Any  # [pools, (slot, index, block), grants]
    # These are empty unless the engine has adapters, and takes images.
    adapters: Any  # of each span
    patches: Any  # [(span, start), tiles]


class Packer:
    def __init__(self, sizes: Sizes, pools: list[str]) -> None:
        self._pools, self._no_slot = pools, sizes.max_num_seqs
        spans = sizes.batch_buckets[-1]
        self._grants = len(pools), 3, spans + sizes.token_buckets[-1] // sizes.block_size
        self._tiles, self._verifies = (2, most_tiles(sizes.token_buckets[-1], sizes.tile_tokens)), sizes.most_drafts > 0
        optional = spans * bool(sizes.adapters), math.prod(self._tiles)
        lengths = sizes.token_buckets[-1], *[spans] * 6, math.prod(self._grants), *optional
        self._ends = list(itertools.accumulate(lengths))
        self.length = self._ends[-1]

    def unpack(self, packed: Any) -> Inputs:
        inputs = Inputs(*(packed[start:end] for start, end in itertools.pairwise([0, *self._ends])))
        return inputs._replace(grants=inputs.grants.reshape(self._grants), patches=inputs.patches.reshape(self._tiles))

    def pack(self, step: RankStep, adapters: Sequence[int]) -> np.ndarray:
        packed = np.zeros(self.length, np.int32)
        inputs = self.unpack(packed)
        inputs.row_slots[:] = inputs.grants[:, 0] = self._no_slot  # so that padding writes nowhere
        _fill(inputs.tokens, step.tokens)
        _fill(inputs.slots, step.slots)
        _fill(inputs.starts, step.starts)
        _fill(inputs.counts, step.counts)
        sampled = np.array(step.sampled, np.int32)
        later = np.searchsorted(sampled, sampled, "right") - 1 - np.arange(len(sampled)) if self._verifies else 0
        _fill(inputs.rows, np.cumsum(inputs.counts)[sampled] - 1 - later)
        _fill(inputs.row_slots, inputs.slots[sampled])
        _fill(inputs.row_positions, (inputs.starts + inputs.counts)[sampled] - later)
        _fill(inputs.adapters, adapters)
        inputs.patches[0] = -1
        for column, it in enumerate(step.patches):
            inputs.patches[:, column] = it.span, it.patch.start
        for pool, views in zip(self._pools, inputs.grants, strict=True):
            if grants := step.grants.get(pool):
                for view, values in zip(views, (grants.slots, grants.indices, grants.blocks), strict=True):
                    _fill(view, values)
        return packed

    def pack_sums(self, step: RankStep) -> np.ndarray:
        """Inputs for pooling alone. In the place of each token is the sum that it belongs to."""
        packed, ends = np.full(self.length, self.length, np.int32), np.cumsum(step.counts)
        for row, it in enumerate(step.pooled):
            self.unpack(packed).tokens[ends[it.span] - step.counts[it.span] + it.first : ends[it.span]] = row
        return packed

    def pack_rows(self, rows: list[int]) -> np.ndarray:
        """Inputs for the head alone."""
        packed = np.zeros(self.length, np.int32)
        _fill(self.unpack(packed).rows, rows)
        return packed


def _fill(view: np.ndarray, values: Any) -> None:
    view[: len(values)] = values
