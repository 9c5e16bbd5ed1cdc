"""How each family cuts a picture into the encoder's square tiles, and what it writes in the prompt for them.

Every resize rounds, so the steps are those of transformers' processors even where one would do.
"""

import abc
import itertools
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

import numpy as np
from PIL import Image
from pydantic import BeforeValidator, PositiveFloat, PositiveInt, ValidationError

from podserve.api.errors import from_validation
from podserve.api.http.schemas import LenientModel
from podserve.api.tokenizer.chat_template import Tokenizer
from podserve.config.errors import SetupError
from podserve.config.vision import VisionSpec

Size = tuple[int, int]  # width and height
type ByChannel[T] = Annotated[tuple[T, T, T], BeforeValidator(lambda it: it if isinstance(it, list) else [it] * 3)]

LONGEST_EDGE = 4096  # Idefics3's bound, whatever the checkpoint says


class Edges(LenientModel):
    longest_edge: PositiveInt | None = None
    width: PositiveInt | None = None
    height: PositiveInt | None = None


class Processing(LenientModel):
    do_resize: bool = True
    size: Annotated[Edges, BeforeValidator(lambda it: {"width": it, "height": it} if type(it) is int else it)] = Edges()
    resample: Image.Resampling
    do_rescale: bool = True
    rescale_factor: float = 1 / 255
    do_normalize: bool = True
    image_mean: ByChannel[float] = (0.5, 0.5, 0.5)
    image_std: ByChannel[PositiveFloat] = (0.5, 0.5, 0.5)
    do_image_splitting: bool = True
    max_image_size: Edges = Edges()


def _refusal(problem: object) -> SetupError:
    return SetupError(f"preprocessor_config.json, {problem} Mend it, or use --language-model-only.")


class Tiling(abc.ABC):
    RESAMPLE: Image.Resampling
    placeholder: str  # what the chat template writes for an image
    token: str  # what a tile's positions hold

    def __init__(self, vision: VisionSpec, config: Mapping[str, Any], tokenizer: Tokenizer) -> None:
        self.side, self.tokens = vision.size, vision.tokens
        try:
            self._config = Processing.model_validate({**config, "resample": config.get("resample", self.RESAMPLE)})
        except ValidationError as error:
            raise _refusal(from_validation(error)) from None

    @abc.abstractmethod
    def count(self, size: Size) -> int:
        """The tiles of a picture."""

    @abc.abstractmethod
    def text(self, size: Size) -> str:
        """What takes the placeholder's place."""

    @abc.abstractmethod
    def cut(self, image: Image.Image) -> Iterator[Image.Image]: ...

    def pixels(self, tile: Image.Image, dtype: np.dtype) -> bytes:
        config = self._config
        levels = np.tile(np.arange(256) * (config.rescale_factor if config.do_rescale else 1), (3, 1)).astype("f4")
        if config.do_normalize:
            levels = (levels - np.array(config.image_mean, "f4")[:, None]) / np.array(config.image_std, "f4")[:, None]
        channels = zip(levels.astype(dtype), tile.split(), strict=True)
        return b"".join(table[np.asarray(channel)].tobytes() for table, channel in channels)

    def _resize(self, image: Image.Image, size: Size) -> Image.Image:
        return image.resize(size, self._config.resample)

    def _check_side(self, key: str, *sides: int | None) -> None:
        if set(sides) - {None, self.side}:
            raise _refusal(f"{key}: The image encoder takes {self.side} pixels a side.")


class Gemma3(Tiling):
    """The whole picture, squeezed into one tile."""

    RESAMPLE = Image.Resampling.BILINEAR

    def __init__(self, vision: VisionSpec, config: Mapping[str, Any], tokenizer: Tokenizer) -> None:
        super().__init__(vision, config, tokenizer)
        self._check_side("size", self._config.size.width, self._config.size.height)
        self.placeholder = tokenizer.named("boi_token", "<start_of_image>")
        self.token = tokenizer.named("image_token", "<image_soft_token>")
        self._end = tokenizer.named("eoi_token", "<end_of_image>")

    def count(self, size: Size) -> int:
        return 1

    def text(self, size: Size) -> str:
        return f"\n\n{self.placeholder}{self.token * self.tokens}{self._end}\n\n"

    def cut(self, image: Image.Image) -> Iterator[Image.Image]:
        yield self._resize(image, (self.side, self.side))


class Idefics3(Tiling):
    """A grid of tiles, row by row, and then the whole picture in one more."""

    RESAMPLE = Image.Resampling.LANCZOS

    def __init__(self, vision: VisionSpec, config: Mapping[str, Any], tokenizer: Tokenizer) -> None:
        super().__init__(vision, config, tokenizer)
        self._check_side("max_image_size", self._config.max_image_size.longest_edge)
        self.placeholder = self.token = tokenizer.named("image_token", "<image>")
        self._border = tokenizer.named("fake_image_token", "<fake_token_around_image>")
        self._whole = tokenizer.named("global_image_token", "<global-img>")

    def count(self, size: Size) -> int:
        columns, rows = self._grid(size)
        return columns * rows + 1

    def text(self, size: Size) -> str:
        (columns, rows), tile, text = self._grid(size), self.token * self.tokens, ""
        for row in range(1, rows + 1):
            text += "".join(f"{self._border}<row_{row}_col_{column + 1}>{tile}" for column in range(columns)) + "\n"
        return text + "\n" * bool(rows) + self._border + self._whole + tile + self._border

    def cut(self, image: Image.Image) -> Iterator[Image.Image]:
        (columns, rows), side = self._grid(image.size), self.side
        image = self._resize(image, self._scaled(image.size))
        if rows:
            image = self._resize(image, (columns * side, rows * side))
        for top, left in itertools.product(range(0, rows * side, side), range(0, columns * side, side)):
            yield image.crop((left, top, left + side, top + side))
        yield self._resize(image, (side, side))

    def _scaled(self, size: Size) -> Size:
        wanted = self._config.size
        if not self._config.do_resize:
            return size
        if wanted.width and wanted.height and not wanted.longest_edge:
            return wanted.width, wanted.height
        size = _with_longest(size, wanted.longest_edge or 4 * self.side, even=True)
        return _with_longest(size, LONGEST_EDGE) if max(size) > LONGEST_EDGE else size

    def _grid(self, size: Size) -> Size:
        """Columns and rows; none if one tile holds it all."""
        size, side = self._scaled(size), self.side
        if not self._config.do_image_splitting or max(size) <= side:
            return 0, 0
        width, height = _with_longest(size, -(-max(size) // side) * side)
        return -(-width // side), -(-height // side)


def _with_longest(size: Size, longest: int, even: bool = False) -> Size:
    """The same shape. The other side is rounded down, and then perhaps up to an even number."""
    ratio, wide = size[0] / size[1], size[0] >= size[1]
    other = int(longest / ratio if wide else longest * ratio)
    other = max(other + other % 2 * even, 1)
    return (longest, other) if wide else (other, longest)


TILINGS: dict[str, type[Tiling]] = {"gemma3": Gemma3, "idefics3": Idefics3}
