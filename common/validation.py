"""Why an engine could never run a request. Once queued, it would block all behind it, or crash the workers.

The Api checks a request against one engine, and during an upgrade another may have other settings.
"""

from podserve.common.capacity import longest_sequence, window_blocks
from podserve.protos.engine_pb2 import Request
from podserve.protos.worker_pb2 import Capacity


def validation_error(request: Request, capacity: Capacity, hand_over: bool = False) -> str | None:
    """With `hand_over`, the engine has to make only one token."""
    longest = min(capacity.max_model_len, longest_sequence(capacity)) + 1
    if not request.prompt or request.max_tokens <= len(request.output):
        return "A request needs a prompt, and at least one token to produce."
    if request.adapter and request.adapter not in capacity.adapters:
        return f"This engine has no adapter {request.adapter}."
    if request.HasField("pool_from") != capacity.embeds:
        return f"This engine makes {'only' if capacity.embeds else 'no'} embeddings."
    tokens = len(request.output) + 1 if hand_over else request.max_tokens
    if len(request.prompt) + tokens > longest:  # The last token is never fed back.
        return f"The prompt and the answer may have {longest} tokens at most."
    return _to_patches(request, capacity) if request.patches else None


def _to_patches(request: Request, capacity: Capacity) -> str | None:
    size = capacity.block_size
    if not capacity.patch_tokens or len(request.patches[0].pixels) != capacity.patch_bytes:
        return "This engine takes no images, or none of that size and type."
    if request.patches[-1].start + capacity.patch_tokens >= len(request.prompt):
        return "A prompt cannot end with an image."
    held = window_blocks(capacity) - (-capacity.patch_tokens // size)
    if capacity.blocks.get("window", held) * size < min(held * size, len(request.prompt) + request.max_tokens - 1):
        return "The cache is too small for an image beside a window. Serve with a larger --num-blocks."
    return None
