"""A step's result, from the devices of the last stage to its message."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Array

from podserve.protos.worker_pb2 import DPRankResult, DPRankStep
from podserve.worker.sampling.logprobs import PendingLogprobs


class PendingResult(NamedTuple):
    """What the devices of the last stage are computing for one step."""

    last_array: Array  # the sampled tokens, or else the hidden states
    has_tokens: bool
    logprobs: PendingLogprobs | None
    prompt_logprobs: list[PendingLogprobs]
    hidden_sums: Array | None
    num_steps: int = 1
    drafts: Array | None = None
    num_drafts: int = 0

    def read(self, batches: list[DPRankStep]) -> list[DPRankResult]:
        """Wait for the devices. `batches` is empty on a host that does not reply."""
        tokens = np.asarray(self.last_array) if self.has_tokens else self.last_array.block_until_ready()
        results = []
        for dp_rank, batch in enumerate(batches):
            result = DPRankResult(logprobs=self.logprobs.read(dp_rank) if self.logprobs else {})
            if batch.sampled:
                result.tokens.extend(tokens[dp_rank, : len(batch.sampled) * self.num_steps].tolist())
            if self.drafts is not None:
                drafts = np.asarray(self.drafts)[dp_rank, : len(batch.limits), : self.num_drafts]
                result.drafts.extend(drafts.ravel().tolist())
            for pending in self.prompt_logprobs:
                result.scores.extend(pending.read(dp_rank).values())
            for row in range(len(batch.pooled)):
                result.sums.append(np.asarray(self.hidden_sums)[dp_rank, row].tobytes())
            results.append(result)
        return results
