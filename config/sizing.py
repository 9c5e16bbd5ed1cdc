"""From the settings, the model and the device to the sizes of everything: batches, buckets and the cache."""

from dataclasses import dataclass

from .errors import SetupError
from .model import ModelSpec
from .settings import Settings

GIB = 2**30
CPU_CACHE_BYTES = GIB // 2
DEFAULT_MEMORY_SHARE = 0.9
DTYPE_BYTES = {"bfloat16": 2, "float32": 4}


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

    @property
    def blocks_per_sequence(self) -> int:
        return min(self.blocks, -(-self.max_model_len // self.block_size))


def _buckets(largest: int, platform: str) -> tuple[int, ...]:
    """Small steps cost the same whatever their size, so only large ones need close buckets."""
    sizes, size = [], 1 if platform == "cpu" else 4
    while size < largest:
        sizes.append(size)
        if platform != "cpu" and 128 <= size < largest / 1.5:
            sizes.append(size * 3 // 2)
        size *= 4 if size < (64 if platform == "cpu" else 16) else 2
    return (*sizes, largest)


def _temporary_bytes(spec: ModelSpec, sequences: int, tokens: int) -> int:
    """An upper estimate of what steps need beside weights and cache: activations, logits and slot state."""
    widest = max(2 * layer.mlp.width + 4 * layer.attention.heads * layer.attention.head_dim for layer in spec.layers)
    return 4 * (2 * tokens * (widest + spec.embed) + 10 * sequences * spec.vocab_size)


def _fit_blocks(settings: Settings, platform: str, memory: int, taken: int, block_bytes: int) -> int:
    share = settings.gpu_memory_utilization
    free = int(memory * (share or DEFAULT_MEMORY_SHARE)) - taken
    if platform == "cpu" and share is None:
        free = min(free, CPU_CACHE_BYTES)
    needed = (settings.num_blocks or 1) * block_bytes
    if needed > (memory - taken if settings.num_blocks else free):
        raise SetupError(
            f"{settings.name} needs {taken / GIB:.1f} GiB for weights and temporaries and {needed / GIB:.1f} GiB "
            f"for a cache of {settings.num_blocks or 1} blocks, and the {platform} has {memory / GIB:.1f} GiB. Use "
            "--dtype bfloat16, a smaller --max-num-seqs or --num-blocks, or a larger --gpu-memory-utilization."
        )
    # The count is part of every compiled program. Rounded, it stays the same when free memory varies a
    # little, and the compile cache still hits.
    blocks = free // block_bytes
    spare_bits = max(blocks.bit_length() - 6, 0)
    return settings.num_blocks or blocks >> spare_bits << spare_bits


def choose_sizes(settings: Settings, spec: ModelSpec, platform: str, memory: int, weight_bytes: int) -> Sizes:
    """`memory` is what the device can give this process, before the weights are loaded."""
    sequences, tokens, block_size = (16, 256, 16) if platform == "cpu" else (256, 2048, 64)
    tokens = settings.max_num_batched_tokens or max(tokens, settings.max_num_seqs or 0)
    sequences = settings.max_num_seqs or min(sequences, tokens)
    block_size = settings.block_size or block_size
    if tokens < sequences:
        raise SetupError(
            f"--max-num-batched-tokens ({tokens}) must be at least --max-num-seqs ({sequences}), so that every "
            "running sequence gets a token in each step."
        )
    longest = settings.max_model_len or spec.max_positions
    if longest > spec.max_positions:
        raise SetupError(f"--max-model-len {longest} is more than the model's {spec.max_positions} positions.")

    block_bytes = block_size * spec.cached_per_token * DTYPE_BYTES[choose_dtype(settings, platform)]
    taken = weight_bytes + _temporary_bytes(spec, sequences, tokens)
    blocks = _fit_blocks(settings, platform, memory, taken, block_bytes)
    if platform == "cpu" and not settings.num_blocks:
        blocks = min(blocks, sequences * -(-longest // block_size))  # A CPU's memory is not ours alone.
    return Sizes(
        max_num_seqs=sequences,
        max_num_batched_tokens=tokens,
        max_model_len=settings.max_model_len or min(longest, blocks * block_size),
        block_size=block_size,
        blocks=blocks,
        token_buckets=_buckets(tokens, platform),
        batch_buckets=_buckets(sequences, platform),
    )
