"""From a file's bytes to its size, which is cheap, and to the picture that a person would see, which is not."""

import contextlib
import io
from collections.abc import Iterator

import numpy as np
from PIL import ExifTags, Image

from ...config.limits import MAX_IMAGE_PIXELS, MAX_IMAGE_SIDE, MAX_JPEG_SCANS
from ..errors import RequestError

FORMATS = "PNG", "JPEG", "WEBP", "GIF", "BMP"  # Pillow has dozens more, and one of them runs Ghostscript.
TOO_LARGE = f"An image may have {MAX_IMAGE_PIXELS} pixels at most, and {MAX_IMAGE_SIDE} along a side."
Turn = Image.Transpose
# By EXIF orientation.
MIRRORS = {2: Turn.FLIP_LEFT_RIGHT, 3: Turn.ROTATE_180, 4: Turn.FLIP_TOP_BOTTOM}
SIDEWAYS = {5: Turn.TRANSPOSE, 6: Turn.ROTATE_270, 7: Turn.TRANSVERSE, 8: Turn.ROTATE_90}


def _png_exif(data: bytes) -> bytes | None:
    """It may follow the pixels, where Pillow finds it only by decoding them."""
    at = 8
    while at < len(data) and data[at + 4 : at + 8] != b"eXIf":
        at += 12 + int.from_bytes(data[at : at + 4])
    return data[at + 8 : at + 8 + int.from_bytes(data[at : at + 4])] or None


def _turn(image: Image.Image, data: bytes) -> Turn | None:
    try:
        if image.format == "PNG" and b"eXIf" in data and (exif := _png_exif(data)):
            image.info["exif"] = exif
        return (MIRRORS | SIDEWAYS).get(Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1))
    except Exception:  # Viewers show a picture whose tags are damaged.
        return None


def _eight_bits(image: Image.Image) -> Image.Image:
    """Pillow would clip 16-bit grey, not scale it."""
    values = np.asarray(image)
    grey = (values >> 8).astype(np.uint8)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def _on_white(image: Image.Image) -> Image.Image:
    page, image = Image.new("RGB", image.size, "white"), image.convert("RGBA")
    page.paste(image, mask=image)
    return page


class Picture:
    def __init__(self, data: bytes, field: str) -> None:
        self._data, self.field = data, field
        with self._opened() as image:
            width, height = image.size
            if width * height > MAX_IMAGE_PIXELS or max(width, height) > MAX_IMAGE_SIDE:
                raise RequestError(f"{TOO_LARGE} This is {width} by {height}.", field)
            # A scan may take a few bytes, and costs a pass over all the pixels.
            if image.info.get("progressive") and data.count(b"\xff\xda") > MAX_JPEG_SCANS:
                raise RequestError(f"A progressive JPEG may have {MAX_JPEG_SCANS} scans at most.", field)
            self._turn = _turn(image, data)
        self.size = (height, width) if self._turn in SIDEWAYS.values() else (width, height)

    def decode(self) -> Image.Image:
        """Upright, in RGB."""
        with self._opened() as image:
            image = _eight_bits(image) if image.mode.startswith("I") else image
            image = _on_white(image) if image.has_transparency_data else image.convert("RGB")
        return image if self._turn is None else image.transpose(self._turn)

    @contextlib.contextmanager
    def _opened(self) -> Iterator[Image.Image]:
        try:
            with Image.open(io.BytesIO(self._data), formats=FORMATS) as image:
                yield image
        except (RequestError, MemoryError):
            raise
        except Image.DecompressionBombError:
            raise RequestError(TOO_LARGE, self.field) from None
        except Exception:  # Pillow's readers raise many kinds.
            raise RequestError("This is not a whole PNG, JPEG, WebP, GIF or BMP image.", self.field) from None
