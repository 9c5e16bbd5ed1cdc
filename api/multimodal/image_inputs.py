"""Puts a conversation's images into its prompt.

`open` reads only their sizes, which is enough for `render`. So a request is counted and checked before `attach` makes
its pixels.
"""

import hashlib
from collections.abc import Iterator, Sequence

import ml_dtypes
import numpy as np

from podserve.api.engine_client.dispatcher import Dispatcher
from podserve.api.errors import RequestError
from podserve.api.generation import Generation
from podserve.api.memory_budget import MemoryAccount
from podserve.api.multimodal.decoding import decoding_bytes, tile_pixels
from podserve.api.multimodal.encoded_image import EncodedImage
from podserve.api.multimodal.image_processors import TILINGS, Tiling
from podserve.api.multimodal.image_urls import Fetcher, is_inline, read_inline
from podserve.api.openai.conversation import Conversation, ImageSource
from podserve.api.tokenizer.chat_template import Tokenizer
from podserve.common.checkpoint.checkpoint import Checkpoint
from podserve.config.limits import MAX_IMAGES, MAX_REQUEST_PIXELS, MAX_TILE_BYTES
from podserve.protos.engine_pb2 import Request
from podserve.protos.worker_pb2 import ImagePatch

OPENING_COPIES = 4  # of a file, from base64 to Pillow
MOST_INFLATION, MOST_INFLATED_BYTES = 2**10, 2**26  # of the compressed text in a PNG's header, by Pillow's own limit
SENDING_COPIES = 2  # of one choice's tiles, in gRPC's messages and buffers
DTYPES = {"float32": np.dtype("float32"), "bfloat16": np.dtype(ml_dtypes.bfloat16)}


def _picture(source: ImageSource, fetched: bytes | None) -> EncodedImage:
    return EncodedImage(read_inline(source) if fetched is None else fetched, source.field)


async def _open(account: MemoryAccount, source: ImageSource, fetched: bytes | None) -> EncodedImage:
    length = len(source.url if fetched is None else fetched)
    if fetched is None:
        await account.reserve(length)
    opening = OPENING_COPIES * length + min(MOST_INFLATION * length, MOST_INFLATED_BYTES)
    return await account.run(opening, _picture, source, fetched)


class ImageInputs:
    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer, dispatcher: Dispatcher) -> None:
        self._tokenizer, self._fleet, self._hosts = tokenizer, dispatcher.fleet, checkpoint.pinned.allowed_media_domains
        vision = checkpoint.spec.vision
        self._tiling = TILINGS[vision.family](vision, checkpoint.processor_config(), tokenizer) if vision else None

    async def open(self, account: MemoryAccount, conversation: Conversation) -> list[EncodedImage]:
        if not (sources := conversation.images()):
            return []
        self._usable(sources[0].field)
        if len(sources) > MAX_IMAGES:
            raise RequestError(f"There may be {MAX_IMAGES} images at most.", sources[MAX_IMAGES].field)
        fetched = await Fetcher(self._hosts, account).fetch([source for source in sources if not is_inline(source)])
        pictures = [await _open(account, source, fetched.get(source)) for source in sources]
        if sum(width * height for width, height in (it.size for it in pictures)) > MAX_REQUEST_PIXELS:
            raise RequestError(f"The images together may have {MAX_REQUEST_PIXELS} pixels at most.", "messages")
        return pictures

    def render(self, conversation: Conversation, pictures: Sequence[EncodedImage]) -> str:
        """Slow for long texts, and safe to call from any thread."""
        if not pictures:
            return self._tokenizer.render(conversation)
        tiling = self._usable(pictures[0].field)
        first, *others = self._tokenizer.render(conversation, tiling.placeholder).split(tiling.placeholder)
        if len(others) != len(pictures):
            raise RequestError(f"The chat template shows {len(others)} of {len(pictures)} images.", "messages")
        return first + "".join(tiling.text(it.size) + text for it, text in zip(pictures, others, strict=True))

    async def attach(self, account: MemoryAccount, generation: Generation, pictures: Sequence[EncodedImage]) -> None:
        """Give each choice the tiles of its prompt."""
        if not pictures:
            return
        tiling, capacity = self._usable(pictures[0].field), self._fleet.capacity
        assert capacity
        if capacity.patch_tokens != tiling.tokens:
            raise RequestError("This server's engines take no images.", pictures[0].field)
        requests, dtype = [choice.request for choice in generation.choices], DTYPES[capacity.dtype]
        count = sum(tiling.count(picture.size) for picture in pictures)
        each, most = 3 * tiling.side**2 * dtype.itemsize, MAX_TILE_BYTES
        if count * len(requests) * each > most:
            said = f"The images make {count} tiles, and tiles times n may be {most // each} at most."
            raise RequestError(said, "n" if count * each <= most else "messages")
        starts = iter(await account.run(0, self._starts, tiling, requests[0], count))
        # All is taken at once. Requests that held their tiles and then waited to decode would block each other.
        kept = count * len(requests) * each
        account.held_for_sending = SENDING_COPIES * count * each
        scratch = max(account.held_for_sending, *(decoding_bytes(tiling, picture) for picture in pictures))
        await account.reserve(kept + scratch)
        for picture in pictures:  # One at a time, so that requests take turns.
            await account.run(0, _add_tiles, tiling, picture, dtype, starts, requests)
        account.release(scratch - account.held_for_sending)

    def _usable(self, field: str) -> Tiling:
        if not self._tiling:
            raise RequestError("This model takes only text: it has no image encoder, or is served without it.", field)
        if self._tiling.token not in self._tokenizer.added_tokens:
            raise RequestError(f"This model takes only text: its tokenizer lacks {self._tiling.token}.", field)
        return self._tiling

    def _starts(self, tiling: Tiling, request: Request, count: int) -> list[int]:
        places = np.flatnonzero(np.array(request.prompt[:]) == self._tokenizer.added_tokens[tiling.token])
        if len(places) != count * tiling.tokens:  # The tokenizer's normalising made one of some other text.
            raise RequestError(f"Beside images, text may not hold {tiling.token}, in any spelling.", "messages")
        return places[:: tiling.tokens].tolist()


def _add_tiles(
    tiling: Tiling, picture: EncodedImage, dtype: np.dtype, starts: Iterator[int], requests: list[Request]
) -> None:
    for pixels in tile_pixels(tiling, picture, dtype):
        tile = ImagePatch(start=next(starts), pixels=pixels, digest=hashlib.sha256(pixels).digest())
        for request in requests:
            request.patches.append(tile)
