"""Where a request should run. It is a pure function of plain figures, so it serves for DP ranks and for engines."""

from collections.abc import Sequence
from typing import NamedTuple

# Each decode reads its whole context, but far faster than a prompt of that length is computed.
CONTEXT_WEIGHT = 0.1


class Load(NamedTuple):
    """One DP rank or engine, as a request finds it. All figures are in tokens."""

    cached: int  # of the request's prompt
    queued: int  # prompt tokens that it must compute first
    context: int  # the length of all its sequences, with a shared prefix counted for each
    free: int  # KV cache that the request could have now


def choose(loads: Sequence[Load], tokens: int) -> int:
    """The index of the best place for a request of `tokens` tokens."""
    hits_with_room = [load.cached for load in loads if load.free >= tokens]
    hit_at_hand = max(hits_with_room) if hits_with_room else min(load.cached for load in loads)

    def cost(load: Load) -> tuple[int, float]:
        # A place with no room is worth waiting for only if it has more of the prompt than any that has room.
        missing = 0 if load.cached > hit_at_hand else max(tokens - load.free, 0)
        return missing, load.queued + CONTEXT_WEIGHT * load.context - load.cached

    return loads.index(min(loads, key=cost))
