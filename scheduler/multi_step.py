"""Multi-step decoding: one message, and one program on the devices, make the next few tokens of each sequence.

A host takes about as long to dispatch a step as the devices take for a fast model's lone decode. Only such steps are
repeated, since a new request must wait for all that are in flight.
"""

from podserve.config.pools import CacheKind
from podserve.protos.worker_pb2 import Capacity
from podserve.scheduler.batch import ScheduledBatch
from podserve.scheduler.sequence import Sequence


def can_repeat(batches: list[ScheduledBatch], capacity: Capacity) -> bool:
    """Whether the step's successors, up to `num_scheduler_steps` in all, would differ from it only in position."""
    if capacity.num_scheduler_steps < 2:
        return False
    for batch in batches:
        running = batch.dp_rank.running
        has_only_decodes = batch.num_tokens == len(batch.sampled_slots) == len(running)
        if not has_only_decodes or batch.num_tokens > capacity.token_buckets[0]:
            return False
        if not all(_can_go_on(sequence, capacity) for sequence in running):
            return False
    return True


def _can_go_on(sequence: Sequence, capacity: Capacity) -> bool:
    progress, params = sequence.progress, sequence.params
    if sequence.guide or sequence.request.adapter or sequence.request.sampling.HasField("logprobs"):
        return False
    if len(sequence.tokens) == params.submitted_length:  # Its prompt's results come with its first token.
        return False
    left_in_block = -progress.scheduled % capacity.block_size
    if CacheKind.STATE in capacity.blocks:  # A snapshot's key needs all of the tokens before its boundary.
        left_in_block -= 1
    left_in_output = params.max_length - len(sequence.tokens) - progress.in_flight
    return min(left_in_block, left_in_output) >= capacity.num_scheduler_steps - 1
