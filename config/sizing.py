"""From the settings, the model and the device to the sizes of everything: batches, buckets and the cache."""

import bisect
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from podserve.config.chips import SMEM_BYTES
from podserve.config.cuts import Split
from podserve.config.errors import SetupError
from podserve.config.mixers import CacheKind
from podserve.config.model import ModelSpec
from podserve.config.parallel import choose_layout
from podserve.config.pools import Division, longest_sequence
from podserve.config.settings import Settings
from podserve.config.stages import Stage, whole_model

GIB = 2**30
CPU_CACHE_BYTES = GIB // 2
DEFAULT_MEMORY_SHARE = 0.9
DRAFT_SHARE = 1 / 16  # of the largest step. So many more tokens cost little while reading the weights sets the pace.
MOST_BLOCKS = 2**30
DTYPE_BYTES = {"bfloat16": 2, "float32": 4}
TPU_ROW_PADDING = 128  # Scalar memory pads a table's rows to a multiple of this.
TPU_BLOCKS = 512, 2048  # The largest that is chosen unasked, and the largest that fits a kernel's vector memory.
TPU_TABLE_ENTRIES = SMEM_BYTES // 2 // 4  # A TPU kernel keeps the block table in scalar memory, and may take half.


class NoRoomError(SetupError):
    """The settings are sound, but the device is too small for them."""


def choose_dtype(settings: Settings, platform: str) -> str:
    if settings.dtype != "auto":
        return settings.dtype
    return "float32" if platform == "cpu" else "bfloat16"  # Most CPUs would convert bfloat16 in every step.


@dataclass(frozen=True)
class Sizes:
    """Everything that fixes the shape of a compiled program. Each is per rank."""

    max_num_seqs: int
    max_num_batched_tokens: int
    max_model_len: int
    block_size: int
    blocks: int
    token_buckets: tuple[int, ...]
    batch_buckets: tuple[int, ...]
    division: Division
    most_drafts: int = 0  # in a step
    drafts_each: int = 0
    adapters: tuple[str, ...] = ()
    tile_tokens: int = 0

    @property
    def pools(self) -> dict[str, int]:
        return self.division.pools(self.blocks)

    @property
    def cache_tokens(self) -> int:
        """Of the longest sequence that the pools could hold."""
        return longest_sequence(self.pools, self.block_size, self.division.window, self.max_model_len)

    @property
    def blocks_per_sequence(self) -> int:
        """The width of a block table."""
        return -(-min(self.max_model_len, self.cache_tokens) // self.block_size)

    def sequences(self, context: int) -> int:
        """How many of this length the pools hold."""
        return min(blocks // self.division.needed(kind, context) for kind, blocks in self.pools.items())


def _buckets(largest: int, platform: str) -> tuple[int, ...]:
    """Small steps cost the same whatever their size, so only large ones need close buckets. One token has faster
    kernels, except on a TPU."""
    sizes, size = [], 4 if platform == "tpu" else 1
    while size < largest:
        sizes.append(size)
        if platform != "cpu" and 128 <= size < largest / 1.5:
            sizes.append(size * 3 // 2)
        size *= 4 if size < (64 if platform == "cpu" else 16) else 2
    return (*sizes, largest)


def weight_bytes(spec: ModelSpec, stage: Stage, split: Split, dtype_name: str) -> int:
    """On one device, with its padding. A tied head shares the embedding's array if the stage has both."""
    size, layers = DTYPE_BYTES[dtype_name], [spec.layers[index] for index in stage.layers]
    schemes = [spec.embedding_scheme] * stage.first + [spec.head_scheme] * stage.last
    tables = sum(spec.table(split).bytes(it, size) for it in (set(schemes) if spec.tied_embeddings else schemes))
    norms = (stage.last + sum(layer.norms for layer in layers)) * spec.embed * size
    vision = spec.vision.numbers(split.shards) * size if spec.vision and stage.first else 0
    draft = weight_bytes(spec.draft, whole_model(spec.draft), split, dtype_name) if spec.draft and stage.last else 0
    return vision + draft + tables + norms + sum(layer.weight_bytes(spec.embed, split, size) for layer in layers)


def cache_bytes(
    spec: ModelSpec, layers: range | None, shards: int, dtype_name: str, platform: str, division: Division
) -> Callable[[int], int]:
    """From a number of blocks to what all the pools take on one device, with padded and repeated heads."""
    a_block = Counter[str]()
    drafts = spec.draft.mixers() if spec.draft and (not layers or layers.stop == len(spec.layers)) else []
    for mixer in spec.mixers(layers) + drafts:
        entries = 1 if mixer.cache == CacheKind.STATE else division.block_size
        a_block[mixer.cache] += entries * mixer.entry_bytes(shards, DTYPE_BYTES[dtype_name], platform)
    return lambda blocks: sum(count * a_block[kind] for kind, count in division.pools(blocks).items())


def temporary_bytes(spec: ModelSpec, sequences: int, tokens: int, split: Split, platform: str) -> int:
    """An upper estimate of what steps need beside weights and cache: activations, logits and slot state."""
    widest = max(layer.activations(spec.embed, split) for layer in spec.layers)
    batch = 4 * (2 * tokens * widest + 10 * sequences * spec.vocabulary.width(split.shards))
    batch = max(batch, 4 * spec.vision.activations(split.shards)) if spec.vision else batch
    if spec.draft:
        batch += temporary_bytes(spec.draft, sequences, tokens, split, "")
    # The TPU's compiler takes up to a megabyte a layer, however small the batch.
    return max(batch, GIB // 4) if platform == "tpu" else batch


def _most_blocks(room: int, cost: Callable[[int], int]) -> int:
    return bisect.bisect_right(range(1, MOST_BLOCKS), room, key=cost)


def _fit_blocks(settings: Settings, platform: str, memory: int, taken: int, cost: Callable[[int], int]) -> int:
    free = int(memory * (settings.gpu_memory_utilization or DEFAULT_MEMORY_SHARE)) - taken
    needed = cost(settings.num_blocks or 1)
    if needed > (memory - taken if settings.num_blocks else free):
        raise NoRoomError(
            f"{settings.model_name} needs {taken / GIB:.1f} GiB for weights and temporaries and {needed / GIB:.1f} GiB "
            f"for a cache of {settings.num_blocks or 1} blocks on a {platform} device that has "
            f"{memory / GIB:.1f} GiB. Use more devices, --quantization, --dtype bfloat16, a smaller --max-num-seqs or "
            "--num-blocks, or a larger --gpu-memory-utilization."
        )
    # The count is part of every compiled program. Rounded, it stays the same when free memory varies a
    # little, and the compile cache still hits.
    blocks = _most_blocks(free, cost)
    spare_bits = max(blocks.bit_length() - 6, 0)
    return settings.num_blocks or blocks >> spare_bits << spare_bits


def _tpu_row(sequences: int) -> int:
    """The most blocks that a sequence's row of the table may have."""
    if not (row := TPU_TABLE_ENTRIES // sequences // TPU_ROW_PADDING * TPU_ROW_PADDING):
        most = TPU_TABLE_ENTRIES // TPU_ROW_PADDING
        raise SetupError(f"On a TPU, --max-num-seqs can be at most {most}. Use more ranks for more sequences.")
    return row


def _tpu_block_size(settings: Settings, spec: ModelSpec, sequences: int, longest: int) -> int:
    """It depends on neither the memory nor the number of blocks, so all workers choose alike, and choose so again."""
    row, enough = _tpu_row(sequences), 128
    while enough * row < longest:
        enough *= 2
    if (size := settings.block_size or enough) > TPU_BLOCKS[1]:
        raise SetupError(
            f"On a TPU, a block has {TPU_BLOCKS[1]} tokens at most, and so {sequences} sequences have "
            f"{row * TPU_BLOCKS[1]:,} each. Use a smaller --block-size, --max-model-len or --max-num-seqs."
        )
    if size.bit_count() > 1 or size < 16:
        raise SetupError(f"On a TPU, --block-size must be a power of two from 16 up, such as {enough}.")
    limit = CacheKind.FULL in spec.caches and settings.num_blocks
    if (blocks := min(-(-longest // size), limit or longest)) > row:
        raise SetupError(
            f"--block-size {size} makes a block table of {sequences} sequences by {blocks} blocks, and a TPU's scalar "
            f"memory takes {TPU_TABLE_ENTRIES} entries. Use --block-size {enough}, or a smaller --max-model-len or "
            "--max-num-seqs."
        )
    return size


def _choose_batch(settings: Settings, platform: str, tile_tokens: int) -> tuple[int, int, int]:
    """The most sequences, tokens and drafts in a step."""
    sequences, tokens = (16, 256) if platform == "cpu" else (256, 2048)
    drafts = settings.speculative_config.num_speculative_tokens if settings.speculative_config else 0
    extra = tile_tokens + drafts
    tokens = settings.max_num_batched_tokens or max(tokens, (settings.max_num_seqs or sequences) + extra)
    sequences = settings.max_num_seqs or max(min(sequences, tokens - extra), 1)
    if tokens < sequences + extra:
        beside = f" plus {extra} for an image or for drafts" * bool(extra)
        raise SetupError(
            f"--max-num-batched-tokens ({tokens}) must be at least --max-num-seqs ({sequences}){beside}, so that every "
            "running sequence gets a token in each step."
        )
    return sequences, tokens, drafts and min(max(drafts, int(tokens * DRAFT_SHARE)), tokens - sequences - tile_tokens)


def choose_sizes(
    settings: Settings, spec: ModelSpec, platform: str, memory: int, weight_bytes: int, layers: range | None = None
) -> Sizes:
    """For one device of the stage with these layers, or all. `memory` is what it has before the weights are loaded."""
    tile_tokens = spec.vision.tokens if spec.vision else 0
    sequences, tokens, drafts = _choose_batch(settings, platform, tile_tokens)
    longest = settings.max_model_len or spec.max_positions
    if longest > spec.max_positions:
        raise SetupError(f"--max-model-len {longest} is more than the model's {spec.max_positions} positions.")
    block_size = settings.block_size or (16 if platform == "cpu" else 64)
    if platform == "tpu":
        if not settings.max_model_len:  # Llama 4's ten million positions would make every block huge.
            longest = min(longest, _tpu_row(sequences) * max(TPU_BLOCKS[0], settings.block_size or 0))
        block_size = _tpu_block_size(settings, spec, sequences, longest)

    split, dtype = choose_layout(settings).split, choose_dtype(settings, platform)
    division = Division(spec.caches, spec.window, block_size, min(settings.typical_context, longest), sequences, tokens)
    taken = weight_bytes + temporary_bytes(spec, sequences + drafts, tokens, split, platform)
    cost = cache_bytes(spec, layers, split.shards, dtype, platform, division)
    blocks = _fit_blocks(settings, platform, memory, taken, cost)
    if platform == "cpu" and not settings.num_blocks:  # A CPU's memory is not ours alone.
        blocks = min(blocks, sequences * -(-longest // block_size))
        if not settings.gpu_memory_utilization:
            whole = cache_bytes(spec, None, 1, dtype, platform, division)
            blocks = min(blocks, _most_blocks(CPU_CACHE_BYTES + whole(0), whole) or 1)
    fitting = longest_sequence(division.pools(blocks), block_size, spec.window, longest)
    return Sizes(
        max_num_seqs=sequences,
        max_num_batched_tokens=tokens,
        max_model_len=settings.max_model_len or min(longest, fitting),
        block_size=block_size,
        blocks=blocks,
        token_buckets=_buckets(tokens, platform),
        batch_buckets=_buckets(sequences + drafts, platform),
        division=division,
        most_drafts=drafts,
        drafts_each=settings.speculative_config.num_speculative_tokens if settings.speculative_config else 0,
        adapters=tuple(settings.adapters),
        tile_tokens=tile_tokens,
    )
