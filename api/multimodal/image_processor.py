"""The interface by which a family turns an image into its encoder's square patches. `families.py` implements it."""

import abc
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from PIL import Image
from pydantic import BeforeValidator, PositiveFloat, PositiveInt, ValidationError

from podserve.api.errors import from_validation
from podserve.api.http.schemas import Json, LenientModel
from podserve.api.multimodal.encoded_image import Size
from podserve.api.tokenizer.vocabulary import Vocabulary
from podserve.common.checkpoint.vision import VisionSpec
from podserve.config.errors import SetupError

# Peak bytes a pixel. A resize holds its input and its output as arrays and as Pillow's images, and copies on the way.
RESIZE_PIXEL_BYTES = 11
PILLOW_PIXEL_BYTES = 4
PATCH_PIXEL_BYTES = 28  # in 8 bits, and twice in float32
RESCALE_PIXEL_BYTES = 24  # in float64, for one patch at a time
# `EncodedImage` has done this or makes it needless, and each would cost another copy.
FIXED_OPTIONS = {"do_convert_rgb": False, "do_pad": False}


def _for_each_channel(given: Any) -> Any:
    return given if isinstance(given, list) else [given, given, given]


def _square_if_number(size: Any) -> Any:
    return {"width": size, "height": size} if type(size) is int else size


type ByChannel[T] = Annotated[tuple[T, T, T], BeforeValidator(_for_each_channel)]


class Edges(LenientModel):
    longest_edge: PositiveInt | None = None
    width: PositiveInt | None = None
    height: PositiveInt | None = None


class PreprocessorConfig(LenientModel):
    """transformers would find a bad value only at the first image. Where one is absent, its default holds."""

    do_resize: bool = True
    size: Annotated[Edges, BeforeValidator(_square_if_number)] = Edges()
    resample: Image.Resampling | None = None
    do_rescale: bool | None = None
    rescale_factor: float | None = None
    do_normalize: bool | None = None
    image_mean: ByChannel[float] | None = None
    image_std: ByChannel[PositiveFloat] | None = None
    do_image_splitting: bool = True
    max_image_size: Edges = Edges()

    def pixel_options(self) -> Json:
        """Those that do not bear on sizes."""
        sizing = {"do_resize", "size", "do_image_splitting", "max_image_size"}
        return self.model_dump(exclude=sizing, exclude_none=True) | FIXED_OPTIONS


def _config_error(problem: object) -> SetupError:
    return SetupError(f"preprocessor_config.json, {problem} Mend it, or use --language-model-only.")


@dataclass(frozen=True)
class Resize:
    source: Size
    target: Size

    @property
    def peak_bytes(self) -> int:
        first_pass = self.target.width * self.source.height  # Pillow resizes one direction at a time.
        return RESIZE_PIXEL_BYTES * (self.source.pixels + self.target.pixels) + PILLOW_PIXEL_BYTES * first_pass


@dataclass(frozen=True)
class PatchLayout:
    """What an image of some size becomes."""

    patches: int
    peak_bytes: int  # while it is processed, beside its own pixels
    rows: int = 0  # of the grid into which it is split, if it is
    columns: int = 0


class ImageProcessor(abc.ABC):
    placeholder: str  # what the chat template writes for an image
    token: str  # what a patch's positions hold

    def __init__(self, vision: VisionSpec, config: Mapping[str, Any], vocabulary: Vocabulary) -> None:
        self.patch_side, self.patch_tokens = vision.image_size, vision.tokens
        try:
            self._config = PreprocessorConfig.model_validate(dict(config))
        except ValidationError as error:
            raise _config_error(from_validation(error)) from None

    @abc.abstractmethod
    def layout(self, size: Size) -> PatchLayout:
        """What `patches` would make of an image of this size, which needs none of its pixels."""

    @abc.abstractmethod
    def prompt_text(self, layout: PatchLayout) -> str:
        """What takes the placeholder's place."""

    @abc.abstractmethod
    def patches(self, pixels: np.ndarray) -> Sequence[np.ndarray]:
        """Cut 8-bit [height, width, RGB] into patches of [RGB, side, side] in the encoder's range."""

    def _check_side(self, key: str, *sides: int | None) -> None:
        if any(side not in (None, self.patch_side) for side in sides):
            raise _config_error(f"{key}: The image encoder takes {self.patch_side} pixels a side.")

    def _peak_bytes(self, resizes: Sequence[Resize], patches: int) -> int:
        resizing_bytes = max(resize.peak_bytes for resize in resizes)
        normalizing_bytes = self.patch_side**2 * (patches * PATCH_PIXEL_BYTES + RESCALE_PIXEL_BYTES)
        return max(resizing_bytes, normalizing_bytes)
