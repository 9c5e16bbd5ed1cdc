"""Puts a conversation's images into its prompt.

`open` reads only their sizes, which is enough for `render`. So a request is counted and checked before `attach` makes
its pixels.
"""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from podserve.api.engine_client.dispatcher import Dispatcher
from podserve.api.errors import RequestError
from podserve.api.generation import Generation
from podserve.api.memory_budget import MemoryAccount
from podserve.api.multimodal.decoding import decoding_bytes, patch_pixels
from podserve.api.multimodal.encoded_image import EncodedImage
from podserve.api.multimodal.image_processor import ImageProcessor, PatchLayout
from podserve.api.multimodal.image_urls import ImageFetcher, is_data_url, read_data_url
from podserve.api.openai.conversation import Conversation, ImageSource
from podserve.api.tokenizer.chat_template import Tokenizer
from podserve.common.checkpoint.checkpoint import Checkpoint
from podserve.config.limits import MAX_IMAGES, MAX_PATCH_BYTES, MAX_REQUEST_PIXELS
from podserve.protos.engine_pb2 import Request
from podserve.protos.worker_pb2 import ImagePatch

OPENING_COPIES = 4  # of a file, from base64 to Pillow
MAX_INFLATION, MAX_INFLATED_BYTES = 2**10, 2**26  # of the compressed text in a PNG's header, by Pillow's own limit
SENDING_COPIES = 2  # of one choice's patches, in gRPC's messages and buffers
DTYPES = {"float32": np.dtype("float32"), "bfloat16": np.dtype(ml_dtypes.bfloat16)}


@dataclass(frozen=True)
class ImageInput:
    encoded: EncodedImage
    layout: PatchLayout


def _make_processor(checkpoint: Checkpoint, tokenizer: Tokenizer) -> ImageProcessor | None:
    vision = checkpoint.vision
    if not vision:
        return None
    # Importing transformers' processors takes time and memory, which a model of text need not spend.
    from podserve.api.multimodal.families import IMAGE_PROCESSORS

    return IMAGE_PROCESSORS[vision.family](vision, checkpoint.processor_config(), tokenizer)


def _read_header(processor: ImageProcessor, source: ImageSource, fetched: bytes | None) -> ImageInput:
    encoded = EncodedImage(read_data_url(source) if fetched is None else fetched, source.field)
    return ImageInput(encoded, processor.layout(encoded.size))


async def _open_image(
    account: MemoryAccount, processor: ImageProcessor, source: ImageSource, fetched: bytes | None
) -> ImageInput:
    length = len(source.url if fetched is None else fetched)
    if fetched is None:  # The account already holds what was fetched.
        await account.reserve(length)
    opening_bytes = OPENING_COPIES * length + min(MAX_INFLATION * length, MAX_INFLATED_BYTES)
    return await account.run(opening_bytes, _read_header, processor, source, fetched)


def _check_patch_bytes(patches: int, choices: int, patch_bytes: int) -> None:
    max_patches = MAX_PATCH_BYTES // patch_bytes
    if patches * choices > max_patches:
        message = f"The images make {patches} patches, and patches times n may be {max_patches} at most."
        raise RequestError(message, "n" if patches <= max_patches else "messages")


def _add_patches(
    processor: ImageProcessor, image: EncodedImage, dtype: np.dtype, starts: Iterator[int], requests: list[Request]
) -> None:
    for pixels in patch_pixels(processor, image, dtype):
        patch = ImagePatch(start=next(starts), pixels=pixels, digest=hashlib.sha256(pixels).digest())
        for request in requests:
            request.patches.append(patch)


class ImageInputs:
    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer, dispatcher: Dispatcher) -> None:
        self._tokenizer = tokenizer
        self._fleet = dispatcher.fleet
        self._allowed_hosts = checkpoint.pinned.allowed_media_domains
        self.processor = _make_processor(checkpoint, tokenizer)

    async def open(self, account: MemoryAccount, conversation: Conversation) -> list[ImageInput]:
        sources = conversation.images()
        if not sources:
            return []
        processor = self._require_processor(sources[0].field)
        if len(sources) > MAX_IMAGES:
            raise RequestError(f"There may be {MAX_IMAGES} images at most.", sources[MAX_IMAGES].field)
        remote = [source for source in sources if not is_data_url(source)]
        fetched = await ImageFetcher(self._allowed_hosts, account).fetch(remote)
        images = [await _open_image(account, processor, source, fetched.get(source)) for source in sources]
        if sum(image.encoded.size.pixels for image in images) > MAX_REQUEST_PIXELS:
            raise RequestError(f"The images together may have {MAX_REQUEST_PIXELS} pixels at most.", "messages")
        return images

    def render(self, conversation: Conversation, images: Sequence[ImageInput]) -> str:
        """Slow for long texts, and safe to call from any thread."""
        if not images:
            return self._tokenizer.render(conversation)
        processor = self._require_processor(images[0].encoded.field)
        rendered = self._tokenizer.render(conversation, processor.placeholder)
        first_text, *texts_after = rendered.split(processor.placeholder)
        if len(texts_after) != len(images):
            raise RequestError(f"The chat template shows {len(texts_after)} of {len(images)} images.", "messages")
        pieces = [first_text]
        for image, text in zip(images, texts_after, strict=True):
            pieces += [processor.prompt_text(image.layout), text]
        return "".join(pieces)

    async def attach(self, account: MemoryAccount, generation: Generation, images: Sequence[ImageInput]) -> None:
        """Give each choice the patches of its prompt."""
        if not images:
            return
        field = images[0].encoded.field
        processor, capacity = self._require_processor(field), self._fleet.capacity
        assert capacity
        if capacity.patch_tokens != processor.patch_tokens:
            raise RequestError("This server's engines take no images.", field)
        requests = [choice.request for choice in generation.choices]
        dtype = DTYPES[capacity.dtype]
        patches = sum(image.layout.patches for image in images)
        patch_bytes = 3 * processor.patch_side**2 * dtype.itemsize
        _check_patch_bytes(patches, len(requests), patch_bytes)
        starts = iter(await account.run(0, self._patch_starts, processor, requests[0], patches))

        # All is reserved at once. Requests that held their patches and then waited to decode would block each other.
        kept_bytes = patches * patch_bytes * len(requests)
        account.held_for_sending = SENDING_COPIES * patches * patch_bytes
        largest_decoding = max(decoding_bytes(image.encoded, image.layout) for image in images)
        scratch_bytes = max(account.held_for_sending, largest_decoding)
        await account.reserve(kept_bytes + scratch_bytes)
        for image in images:  # One at a time, so that requests take turns.
            await account.run(0, _add_patches, processor, image.encoded, dtype, starts, requests)
        account.release(scratch_bytes - account.held_for_sending)

    def _require_processor(self, field: str) -> ImageProcessor:
        if not self.processor:
            raise RequestError("This model takes only text: it has no image encoder, or is served without it.", field)
        if self.processor.token not in self._tokenizer.added_tokens:
            raise RequestError(f"This model takes only text: its tokenizer lacks {self.processor.token}.", field)
        return self.processor

    def _patch_starts(self, processor: ImageProcessor, request: Request, patches: int) -> list[int]:
        image_token = self._tokenizer.added_tokens[processor.token]
        positions = np.flatnonzero(np.array(request.prompt[:]) == image_token)
        if len(positions) != patches * processor.patch_tokens:  # The tokenizer's normalizer made one of other text.
            raise RequestError(f"Beside images, text may not hold {processor.token}, in any spelling.", "messages")
        return positions[:: processor.patch_tokens].tolist()
