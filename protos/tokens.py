"""What the scheduler and the workers must read alike in the token ids of a step and of its result."""

from collections.abc import Sequence

LAST_SAMPLED = -1  # In a step: the token that the slot sampled last, which only the workers have yet.
FAILED = -1  # In a result: the row's logits were not finite.


def accepted_drafts(drafts: Sequence[int], sampled: Sequence[int]) -> int:
    """How many drafts the model confirmed, given what it sampled in the place of each."""
    for index, draft in enumerate(drafts):
        if draft != sampled[index]:
            return index
    return len(drafts)
