"""How much room the devices keep for LoRA adapters."""

from collections.abc import Sequence
from dataclasses import dataclass

from podserve.config.settings import Settings

DEFAULT_MOST_SLOTS = 16
RANK_MULTIPLE = 16  # the depth of a product on Hopper, and the rows of a TPU's tile in bfloat16


@dataclass(frozen=True)
class LoraSizes:
    """Compiled programs depend on these, and not on which adapters there are."""

    slots: int  # Each holds one adapter, so a step can mix this many.
    rank: int  # An adapter of a lower rank is padded with zeros.


def choose_lora_sizes(settings: Settings, ranks: Sequence[int]) -> LoraSizes | None:
    """`ranks` has each adapter's largest."""
    if not ranks:
        return None
    rank = max(settings.max_lora_rank or 1, *ranks)
    slots = settings.max_loras or min(len(ranks), DEFAULT_MOST_SLOTS)
    return LoraSizes(slots, rank + -rank % RANK_MULTIPLE)
