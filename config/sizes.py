"""The sizes that follow from the settings and the platform: batches, buckets and blocks."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from podserve.config.chips import LANES, SMEM_BYTES
from podserve.config.errors import SetupError
from podserve.config.lora import LoraSizes
from podserve.config.pools import CacheKind, PoolRatio, longest_sequence
from podserve.config.settings import Settings

GIB = 2**30
DEFAULT_MEMORY_SHARE = 0.9
DRAFT_SHARE = 1 / 8  # of the largest step. Beyond that, a draft costs about as much as any token.
DRAFT_BACKLOG = 32  # tokens of a sequence that a draft model may lag by, while no drafts are wanted
LOOKUP_TOKENS = 32768  # the latest of a sequence, among which n-grams are looked up
USUAL_STEP_TOKENS = 2048  # on an accelerator
EXPERT_STEP_TOKENS = (8192, 4096)  # A step reads every expert, and a usual one has too few rows for each to repay that.
GPU_SCHEDULER_STEPS = 4
DTYPE_BYTES = {"bfloat16": 2, "float32": 4}
TPU_USUAL_BLOCK_SIZE = 512  # the largest that is chosen unasked
TPU_MAX_BLOCK_SIZE = 2048  # the largest that fits a kernel's vector memory
TPU_TABLE_ENTRIES = SMEM_BYTES // 4 // 2  # A TPU kernel keeps the block table in scalar memory, and may take half.


def choose_dtype(settings: Settings, platform: str) -> str:
    if settings.dtype != "auto":
        return settings.dtype
    return "float32" if platform == "cpu" else "bfloat16"  # Most CPUs would convert bfloat16 in every step.


@dataclass(frozen=True)
class Sizes:
    """Everything that fixes the shape of a compiled program. Each is for one DP rank."""

    max_num_seqs: int
    max_num_batched_tokens: int
    max_model_len: int
    block_size: int
    blocks: int  # of the main pool
    token_buckets: tuple[int, ...]
    batch_buckets: tuple[int, ...]
    pool_ratio: PoolRatio
    max_draft_tokens: int = 0  # in a step
    num_speculative_tokens: int = 0  # for each sequence
    lora: LoraSizes | None = None
    patch_tokens: int = 0  # of each patch of an image
    num_scheduler_steps: int = 1  # the decodes that one program can run in a row

    @property
    def pools(self) -> dict[str, int]:
        return self.pool_ratio.pools(self.blocks)

    @property
    def cache_tokens(self) -> int:
        """The length of the longest sequence that the pools could hold."""
        return longest_sequence(self.pools, self.block_size, self.pool_ratio.window, self.max_model_len)

    @property
    def blocks_per_sequence(self) -> int:
        """The width of a block table."""
        return math.ceil(min(self.max_model_len, self.cache_tokens) / self.block_size)

    def sequences(self, context: int) -> int:
        """How many of this length the pools hold."""
        return min(blocks // self.pool_ratio.needed(kind, context) for kind, blocks in self.pools.items())

    @property
    def draft_rows(self) -> int:
        """Room for each slot's last token and its drafts."""
        return self.max_num_seqs * (1 + self.num_speculative_tokens)

    @property
    def draft_backlog(self) -> int:
        return max(DRAFT_BACKLOG, 2 * (1 + self.num_speculative_tokens))

    @property
    def lookup_tokens(self) -> int:
        return min(self.max_model_len, LOOKUP_TOKENS)


class BatchLimits(NamedTuple):
    sequences: int
    tokens: int
    draft_tokens: int
    token_buckets: tuple[int, ...]
    batch_buckets: tuple[int, ...]


def choose_batch(settings: Settings, platform: str, patch_tokens: int, has_experts: bool) -> BatchLimits:
    default_sequences, default_tokens = (16, 256) if platform == "cpu" else (256, USUAL_STEP_TOKENS)
    drafts = settings.speculative_config.num_speculative_tokens if settings.speculative_config else 0
    extra = patch_tokens + drafts
    tokens = settings.max_num_batched_tokens or max(
        default_tokens, (settings.max_num_seqs or default_sequences) + extra
    )
    sequences = settings.max_num_seqs or max(min(default_sequences, tokens - extra), 1)
    if tokens < sequences + extra:
        beside = f" plus {extra} for an image or for drafts" if extra else ""
        raise SetupError(
            f"--max-num-batched-tokens ({tokens}) must be at least --max-num-seqs ({sequences}){beside}, so that every "
            "running sequence gets a token in each step."
        )
    if drafts:
        drafts = min(max(drafts, int(tokens * DRAFT_SHARE)), drafts * sequences, tokens - sequences - patch_tokens)
    token_buckets = _buckets(tokens, platform)
    if has_experts:  # They skip padding, so closer buckets of large steps would not repay their start-up time.
        token_buckets = tuple(
            size for size in token_buckets if size <= USUAL_STEP_TOKENS or size.bit_count() == 1 or size == tokens
        )
    return BatchLimits(sequences, tokens, drafts, token_buckets, _buckets(sequences + drafts, platform))


def choose_scheduler_steps(settings: Settings, platform: str, is_only_stage: bool, pooling: bool) -> int:
    """Only a stage that samples its own next token can go on alone, and only if nothing proposes drafts between."""
    if not is_only_stage or settings.speculative_config or pooling:
        return 1
    return settings.num_scheduler_steps or (GPU_SCHEDULER_STEPS if platform == "gpu" else 1)


def _buckets(largest: int, platform: str) -> tuple[int, ...]:
    """The sizes to which steps are padded. Small steps cost the same whatever their size, so those are far apart."""
    sizes = []
    size = 4 if platform == "tpu" else 1  # One token has faster kernels, except on a TPU.
    while size < largest:
        sizes.append(size)
        if platform != "cpu" and 128 <= size < largest / 1.5:
            sizes.append(size * 3 // 2)
        is_small = size < (64 if platform == "cpu" else 16)
        size *= 4 if is_small else 2
    return (*sizes, largest)


def choose_block_size(
    settings: Settings, platform: str, sequences: int, max_positions: int, kinds: Collection[CacheKind]
) -> tuple[int, int]:
    """With the longest context that it allows. They do not depend on the memory, so all workers choose alike."""
    longest = settings.max_model_len or max_positions
    if longest > max_positions:
        raise SetupError(f"--max-model-len {longest} is more than the model's {max_positions} positions.")
    if platform != "tpu":
        return settings.block_size or (16 if platform == "cpu" else 64), longest

    row = TPU_TABLE_ENTRIES // sequences // LANES * LANES  # Scalar memory pads each row of the table.
    if not row:
        most = TPU_TABLE_ENTRIES // LANES
        raise SetupError(f"On a TPU, --max-num-seqs can be at most {most}. Use more DP ranks for more sequences.")
    if not settings.max_model_len:  # Llama 4's ten million positions would make every block huge.
        longest = min(longest, row * max(TPU_USUAL_BLOCK_SIZE, settings.block_size or 0))
    enough = 128
    while enough * row < longest:
        enough *= 2
    block_size = settings.block_size or enough
    if block_size > TPU_MAX_BLOCK_SIZE:
        raise SetupError(
            f"On a TPU, a block has {TPU_MAX_BLOCK_SIZE} tokens at most, and so {sequences} sequences have "
            f"{row * TPU_MAX_BLOCK_SIZE:,} each. Use a smaller --block-size, --max-model-len or --max-num-seqs."
        )
    if block_size.bit_count() > 1 or block_size < 16:
        raise SetupError(f"On a TPU, --block-size must be a power of two from 16 up, such as {enough}.")
    width = math.ceil(longest / block_size)
    if settings.num_blocks and CacheKind.FULL in kinds:
        width = min(width, settings.num_blocks)
    if width > row:
        raise SetupError(
            f"--block-size {block_size} makes a block table of {sequences} sequences by {width} blocks, and a TPU's "
            f"scalar memory takes {TPU_TABLE_ENTRIES} entries. Use --block-size {enough}, or a smaller "
            "--max-model-len or --max-num-seqs."
        )
    return block_size, longest
