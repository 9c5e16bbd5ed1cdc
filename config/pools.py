"""How a DP rank's KV cache is divided among its block pools. It is the same division on every stage."""

import enum
import math
from collections.abc import Mapping
from dataclasses import dataclass

FEWEST_SEQUENCES = 4  # Even a cache too small for so many typical sequences can run so many short ones.
STATES_PER_SEQUENCE = 3  # its own, and the snapshots of its prompt and of its output
IDLE_PER_RUNNING = 3  # Beyond so many conversations between turns, memory is better spent on a longer context.
SHORT_WINDOW = 1 / 8  # of the typical context. Such a window costs little to keep for the prompt too.
MOST_TOKENS_MOVED = 1024  # between a device and its host at a time. Fewer take as long.


class CacheKind(enum.StrEnum):
    """Each kind of cache has its own pool of blocks, and its own block table on the workers."""

    FULL = "full"
    WINDOW = "window"  # Its blocks are freed as the window slides.
    STATE = "state"  # A block is one recurrent state.


def most_moved(kind: str, block_size: int) -> int:
    """The most blocks in one copy between a device and its host. A sequence has one state."""
    return 1 if kind == CacheKind.STATE else max(MOST_TOKENS_MOVED // block_size, 1)


def most_patches(tokens: int, patch_tokens: int) -> int:
    """The most image patches in a DP rank's step."""
    return tokens // patch_tokens if patch_tokens else 0


def window_blocks(window: int, block_size: int) -> int:
    """The most blocks that one token's window can touch."""
    return math.ceil((window - 1) / block_size) + 1


def longest_sequence(pools: Mapping[str, int], block_size: int, window: int, context: int) -> int:
    """A pool that holds a whole window sets no limit, and nor does one of states. With no limit, it is `context`."""
    slides = pools.get(CacheKind.WINDOW, 0) >= window_blocks(window, block_size)
    limiting = (CacheKind.FULL,) if slides else (CacheKind.FULL, CacheKind.WINDOW)
    return min((pools[kind] * block_size for kind in limiting if kind in pools), default=context)


@dataclass(frozen=True)
class PoolRatio:
    """Gives each pool what the same number of typical sequences need."""

    kinds: tuple[CacheKind, ...]
    window: int
    block_size: int
    typical_context: int
    max_num_seqs: int
    max_num_batched_tokens: int

    def needed(self, kind: str, context: int) -> int:
        """The blocks of a sequence that decodes."""
        blocks = math.ceil(context / self.block_size)
        if kind == CacheKind.WINDOW:
            return min(blocks, window_blocks(self.window, self.block_size))
        return 1 if kind == CacheKind.STATE else blocks

    def pools(self, blocks: int) -> dict[str, int]:
        """`blocks` is the size of the main pool: the full one, or, for a model that has none, the window pool."""
        typical = self.needed(CacheKind.FULL, self.typical_context)
        sequences = max(blocks / typical, min(self.max_num_seqs, FEWEST_SEQUENCES))

        chunk = math.ceil(self.max_num_batched_tokens / self.block_size)  # A prompt holds this much beside its window.
        copies = 2 if self.window <= SHORT_WINDOW * self.typical_context else 1
        windows = math.ceil(sequences * copies * self.needed(CacheKind.WINDOW, self.typical_context))
        windows = max(windows, window_blocks(self.window, self.block_size)) + chunk
        conversations = min(sequences, (1 + IDLE_PER_RUNNING) * self.max_num_seqs)
        sizes = {
            CacheKind.FULL: blocks,
            CacheKind.WINDOW: min(blocks, windows) if CacheKind.FULL in self.kinds else blocks,
            CacheKind.STATE: math.ceil(conversations * STATES_PER_SEQUENCE),
        }
        return {kind.value: sizes[kind] for kind in self.kinds}
