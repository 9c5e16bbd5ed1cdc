"""Why an engine could never run a request. Once queued, it would block all behind it, or crash the workers.

The API server checks a request against one engine, and during an upgrade another may have other settings.
"""

from podserve.common.capacity import longest_sequence, window_blocks
from podserve.config.pools import CacheKind
from podserve.protos.engine_pb2 import Request
from podserve.protos.worker_pb2 import Capacity


def validation_error(request: Request, capacity: Capacity, prefill_only: bool = False) -> str | None:
    """With `prefill_only`, the engine has to make only one token."""
    if not request.prompt or request.max_tokens <= len(request.output):
        return "A request needs a prompt, and at least one token to produce."
    if request.adapter and request.adapter not in capacity.adapters:
        return f"This engine has no adapter {request.adapter}."
    if request.HasField("pool_from") != capacity.embeds:
        return f"This engine makes {'only' if capacity.embeds else 'no'} embeddings."
    longest = min(capacity.max_model_len, longest_sequence(capacity)) + 1  # The last token is never fed back.
    output_tokens = len(request.output) + 1 if prefill_only else request.max_tokens
    if len(request.prompt) + output_tokens > longest:
        return f"The prompt and the completion may have {longest} tokens at most."
    return _image_error(request, capacity) if request.patches else None


def _image_error(request: Request, capacity: Capacity) -> str | None:
    if not capacity.patch_tokens or len(request.patches[0].pixels) != capacity.patch_bytes:
        return "This engine takes no images, or none of that size and type."
    if request.patches[-1].start + capacity.patch_tokens >= len(request.prompt):
        return "A prompt cannot end with an image."
    if CacheKind.WINDOW in capacity.blocks:
        block_size = capacity.block_size
        patch_blocks = -(-capacity.patch_tokens // block_size)
        longest = len(request.prompt) + request.max_tokens - 1
        needed_tokens = min((window_blocks(capacity) + patch_blocks) * block_size, longest)
        if capacity.blocks[CacheKind.WINDOW] * block_size < needed_tokens:
            return "The KV cache is too small for an image beside a window. Serve with a larger --num-blocks."
    return None
