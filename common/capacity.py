"""What follows from a `Capacity`, for all who read one."""

from podserve.config import pools
from podserve.config.limits import MAX_PATCH_BYTES
from podserve.protos.worker_pb2 import Capacity

# An attempt's first token comes from a prefill. Only its second shows that a request does not crash its workers.
PROOF_TOKENS = 2


def window_blocks(capacity: Capacity) -> int:
    """The most blocks of the window pool that one token reads, its own included."""
    return pools.window_blocks(capacity.window, capacity.block_size)


def longest_sequence(capacity: Capacity) -> int:
    """The most tokens of one sequence that the pools can hold, or `max_model_len` if no pool sets a limit."""
    return pools.longest_sequence(capacity.blocks, capacity.block_size, capacity.window, capacity.max_model_len)


def fits_queue(size: int, sequences: int, requests: int, limit: int) -> bool:
    """Whether a request of `size` sequences may join a queue that has so many sequences, of so many requests.

    A full queue still takes one that fits an equal share of it, so that a few large requests cannot shut out the rest.
    Those shares fall as it grows, which bounds it at about `limit` times the logarithm of `limit`.
    """
    return sequences < limit or size * (requests + 1) <= limit


def max_patches(capacity: Capacity) -> int:
    """The most image patches in a DP rank's batch. One message carries the pixels of all DP ranks."""
    in_batch = pools.most_patches(capacity.max_num_batched_tokens, capacity.patch_tokens)
    in_message = MAX_PATCH_BYTES // max(capacity.dp_size * capacity.patch_bytes, 1)
    return min(in_batch, max(in_message, 1))
