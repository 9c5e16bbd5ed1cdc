"""Each family's image processor, and what it writes in the prompt for an image.

The pixels come from transformers' own processors, in the form that needs only Pillow and NumPy.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from transformers.image_processing_backends import PilBackend
from transformers.models.gemma3.image_processing_pil_gemma3 import Gemma3ImageProcessorPil
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from podserve.api.http.schemas import Json
from podserve.api.multimodal.encoded_image import Size
from podserve.api.multimodal.image_processor import FIXED_OPTIONS, ImageProcessor, PatchLayout, Resize
from podserve.api.tokenizer.vocabulary import Vocabulary
from podserve.common.checkpoint.vision import VisionSpec


class Gemma3(ImageProcessor):
    """The whole image, squeezed into one patch."""

    def __init__(self, vision: VisionSpec, config: Mapping[str, Any], vocabulary: Vocabulary) -> None:
        super().__init__(vision, config, vocabulary)
        self._check_side("size", self._config.size.width, self._config.size.height)
        size = {"width": self.patch_side, "height": self.patch_side}
        self._processor = Gemma3ImageProcessorPil(size=size, **self._config.pixel_options())
        self.placeholder = vocabulary.named("boi_token", "<start_of_image>")
        self.token = vocabulary.named("image_token", "<image_soft_token>")
        self._end = vocabulary.named("eoi_token", "<end_of_image>")

    def layout(self, size: Size) -> PatchLayout:
        resize = Resize(size, Size(self.patch_side, self.patch_side))
        return PatchLayout(patches=1, peak_bytes=self._peak_bytes([resize], patches=1))

    def prompt_text(self, layout: PatchLayout) -> str:
        return f"\n\n{self.placeholder}{self.token * self.patch_tokens}{self._end}\n\n"

    def patches(self, pixels: np.ndarray) -> Sequence[np.ndarray]:
        return self._processor(pixels, input_data_format="channels_last")["pixel_values"]


def _blank(size: Size) -> np.ndarray:
    """An image, channels first, that takes no memory."""
    return np.broadcast_to(np.uint8(0), (3, size.height, size.width))


class _RecordingBackend(PilBackend):
    """Notes each resize, and does none."""

    resizes: list[Resize]

    def resize(self, image: np.ndarray, size: Any, *_: Any, **__: Any) -> np.ndarray:
        _channels, height, width = image.shape
        self.resizes.append(Resize(Size(width, height), Size(size.width, size.height)))
        return _blank(self.resizes[-1].target)


class _Idefics3DryRun(Idefics3ImageProcessorPil, _RecordingBackend):
    """Its `get_number_of_image_patches` ignores `do_resize` and rounds in another way, so its real steps are run."""


class Idefics3(ImageProcessor):
    """A grid of patches, row by row, and then the whole image in one more."""

    def __init__(self, vision: VisionSpec, config: Mapping[str, Any], vocabulary: Vocabulary) -> None:
        super().__init__(vision, config, vocabulary)
        self._check_side("max_image_size", self._config.max_image_size.longest_edge)
        self._sizing: Json = {
            "do_resize": self._config.do_resize,
            "size": self._first_size(),
            "do_image_splitting": self._config.do_image_splitting,
            "max_image_size": {"longest_edge": self.patch_side},
        }
        self._processor = Idefics3ImageProcessorPil(**self._sizing, **self._config.pixel_options())
        self.placeholder = self.token = vocabulary.named("image_token", "<image>")
        self._border = vocabulary.named("fake_image_token", "<fake_token_around_image>")
        self._whole = vocabulary.named("global_image_token", "<global-img>")

    def layout(self, size: Size) -> PatchLayout:
        options: Json = {"do_rescale": False, "do_normalize": False, "return_row_col_info": True, **FIXED_OPTIONS}
        dry_run = _Idefics3DryRun(**self._sizing, **options)
        dry_run.resizes = []
        result = dry_run(_blank(size), input_data_format="channels_first")
        rows, columns = result["rows"][0][0], result["cols"][0][0]
        patches = rows * columns + 1
        return PatchLayout(patches, self._peak_bytes(dry_run.resizes, patches), rows, columns)

    def prompt_text(self, layout: PatchLayout) -> str:
        patch, text = self.token * self.patch_tokens, ""
        for row in range(1, layout.rows + 1):
            for column in range(1, layout.columns + 1):
                text += f"{self._border}<row_{row}_col_{column}>{patch}"
            text += "\n"
        if layout.rows:
            text += "\n"
        return text + self._border + self._whole + patch + self._border

    def patches(self, pixels: np.ndarray) -> Sequence[np.ndarray]:
        (patches,) = self._processor(pixels, input_data_format="channels_last")["pixel_values"]
        return patches

    def _first_size(self) -> Json:
        size = self._config.size
        if size.width and size.height and not size.longest_edge:
            return {"width": size.width, "height": size.height}
        return {"longest_edge": size.longest_edge or 4 * self.patch_side}


IMAGE_PROCESSORS: dict[str, type[ImageProcessor]] = {"gemma3": Gemma3, "idefics3": Idefics3}
