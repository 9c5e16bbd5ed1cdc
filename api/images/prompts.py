"""Puts a conversation's images into its prompt.

`open` reads only their sizes, which is enough for `render`. So a request is counted and checked before `attach` makes
its pixels.
"""

import asyncio
import functools
import hashlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np

from ...config.checkpoint import Checkpoint
from ...config.limits import MAX_IMAGES, MAX_REQUEST_PIXELS, MAX_TILE_BYTES
from ...protos.engine_pb2 import Request
from ...protos.worker_pb2 import Tile
from ..conversation import Conversation, ImageSource
from ..dispatcher import Dispatcher
from ..errors import RequestError
from ..generation import Generation
from ..tokenizer import Tokenizer
from .budget import Budget
from .pictures import Picture
from .sources import Fetcher, is_inline, read_inline
from .tilings import TILINGS, Tiling

THREADS = 4
DTYPES = {"float32": np.dtype("float32"), "bfloat16": np.dtype(ml_dtypes.bfloat16)}


def _picture(source: ImageSource, fetched: bytes | None) -> Picture:
    return Picture(read_inline(source) if fetched is None else fetched, source.field)


class Images:
    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer, dispatcher: Dispatcher) -> None:
        self._tokenizer, self._fleet, self._hosts = tokenizer, dispatcher.fleet, checkpoint.pinned.allowed_media_domains
        self._budget = Budget(dispatcher, checkpoint.pinned.max_queued_requests)
        vision = checkpoint.spec.vision
        self._tiling = TILINGS[vision.family](vision, checkpoint.processor_config(), tokenizer) if vision else None
        # In the default executor, a few large images would hold up every request's tokenizing.
        self._pool = ThreadPoolExecutor(THREADS, "images")

    async def open(self, conversation: Conversation) -> list[Picture]:
        if not (sources := conversation.images()):
            return []
        self._usable(sources[0].field)
        if len(sources) > MAX_IMAGES:
            raise RequestError(f"There may be {MAX_IMAGES} images at most.", sources[MAX_IMAGES].field)
        fetched = await Fetcher(self._hosts).fetch([source for source in sources if not is_inline(source)])
        pictures = [await self._aside(functools.partial(_picture, it, fetched.get(it))) for it in sources]
        if sum(width * height for width, height in (it.size for it in pictures)) > MAX_REQUEST_PIXELS:
            raise RequestError(f"The images together may have {MAX_REQUEST_PIXELS} pixels at most.", "messages")
        return pictures

    def render(self, conversation: Conversation, pictures: Sequence[Picture]) -> str:
        """Slow for long texts, and safe to call from any thread."""
        if not pictures:
            return self._tokenizer.render(conversation)
        tiling = self._usable(pictures[0].field)
        first, *others = self._tokenizer.render(conversation, tiling.placeholder).split(tiling.placeholder)
        if len(others) != len(pictures):
            raise RequestError(f"The chat template shows {len(others)} of {len(pictures)} images.", "messages")
        return first + "".join(tiling.text(it.size) + text for it, text in zip(pictures, others, strict=True))

    async def attach(self, generation: Generation, pictures: Sequence[Picture]) -> None:
        """Give each choice the tiles of its prompt."""
        if not pictures:
            return
        tiling, capacity = self._usable(pictures[0].field), self._fleet.capacity
        assert capacity
        if capacity.tile_tokens != tiling.tokens:
            raise RequestError("This server's engines take no images.", pictures[0].field)
        requests, dtype = [choice.request for choice in generation.choices], DTYPES[capacity.dtype]
        count = sum(tiling.count(picture.size) for picture in pictures)
        each, most = 3 * tiling.side**2 * dtype.itemsize, MAX_TILE_BYTES
        if count * len(requests) * each > most:
            said = f"The images make {count} tiles, and tiles times n may be {most // each} at most."
            raise RequestError(said, "n" if count * each <= most else "messages")
        starts = iter(await self._aside(functools.partial(self._starts, tiling, requests[0], count)))
        async with self._budget.room(count * len(requests), each):
            for picture in pictures:  # One at a time, so that requests take turns.
                await self._aside(functools.partial(_add_tiles, tiling, picture, dtype, starts, requests))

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

    async def _aside[T](self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._pool, work)


def _add_tiles(
    tiling: Tiling, picture: Picture, dtype: np.dtype, starts: Iterator[int], requests: list[Request]
) -> None:
    for square in tiling.cut(picture.decode()):
        pixels = tiling.pixels(square, dtype)
        tile = Tile(start=next(starts), pixels=pixels, digest=hashlib.sha256(pixels).digest())
        for request in requests:
            request.tiles.append(tile)
