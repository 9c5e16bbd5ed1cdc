"""From a file's bytes to its size, which is cheap, and to the image that a person would see, which is not."""

import contextlib
import io
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image

from podserve.api.errors import RequestError
from podserve.config.limits import MAX_IMAGE_PIXELS, MAX_IMAGE_SIDE, MAX_JPEG_SCANS

FORMATS = "PNG", "JPEG", "WEBP", "GIF", "BMP"  # Pillow has dozens more, and one of them runs Ghostscript.
TOO_LARGE = f"An image may have {MAX_IMAGE_PIXELS} pixels at most, and {MAX_IMAGE_SIDE} along a side."
NOT_AN_IMAGE = "This is not a whole PNG, JPEG, WebP, GIF or BMP image."
# Peak bytes a pixel in `decode`. Each copy takes 4; libwebp keeps two canvases, and libjpeg a progressive file's scans.
PIXEL_BYTES, WEBP_PIXEL_BYTES = 13, 21
FILE_COPIES = 3
Transpose = Image.Transpose
# By EXIF orientation.
MIRRORS = {2: Transpose.FLIP_LEFT_RIGHT, 3: Transpose.ROTATE_180, 4: Transpose.FLIP_TOP_BOTTOM}
SIDEWAYS = {5: Transpose.TRANSPOSE, 6: Transpose.ROTATE_270, 7: Transpose.TRANSVERSE, 8: Transpose.ROTATE_90}


class Size(NamedTuple):
    width: int
    height: int

    @property
    def pixels(self) -> int:
        return self.width * self.height


def _png_exif(data: bytes) -> bytes | None:
    """It may follow the pixels, where Pillow finds it only by decoding them."""
    offset = 8
    while offset < len(data):  # A chunk is its length, its type, its data and a checksum.
        length = int.from_bytes(data[offset : offset + 4])
        if data[offset + 4 : offset + 8] == b"eXIf":
            return data[offset + 8 : offset + 8 + length]
        offset += 12 + length
    return None


def _webp_exif(data: bytes) -> bytes:
    offset = 12
    while offset < len(data):  # A chunk is its type, its length, and its data padded to an even length.
        length = int.from_bytes(data[offset + 4 : offset + 8], "little")
        if data[offset : offset + 4] == b"EXIF":
            return data[offset + 8 : offset + 8 + length]
        offset += 8 + length + length % 2
    return b""


def _webp_size(data: bytes) -> Size:
    """Pillow allocates the whole canvas just to open one."""
    kind, head = data[12:16], data[20:30]
    if kind == b"VP8X" and len(head) == 10:  # The canvas, less one, in 24 bits a side.
        return Size(int.from_bytes(head[4:7], "little") + 1, int.from_bytes(head[7:10], "little") + 1)
    if kind == b"VP8L" and head[:1] == b"\x2f":  # Lossless: likewise in 14 bits.
        bits = int.from_bytes(head[1:5], "little")
        return Size(bits % 2**14 + 1, (bits >> 14) % 2**14 + 1)
    if kind == b"VP8 " and head[3:6] == b"\x9d\x01\x2a":  # Lossy: 14 bits of size, and 2 of scale.
        return Size(int.from_bytes(head[6:8], "little") % 2**14, int.from_bytes(head[8:10], "little") % 2**14)
    return Size(0, 0)


def _upright_transpose(image: Image.Image, data: bytes) -> Transpose | None:
    try:
        if image.format == "PNG" and b"eXIf" in data:
            exif = _png_exif(data)
            if exif:
                image.info["exif"] = exif
        tags = Image.Image.getexif(image)  # A PNG's own method would decode it.
        return (MIRRORS | SIDEWAYS).get(tags.get(ExifTags.Base.Orientation, 1))
    except Exception:  # Viewers show an image whose tags are damaged.
        return None


def _eight_bits(image: Image.Image) -> Image.Image:
    """Pillow would clip 16-bit grey, not scale it."""
    values = np.asarray(image)
    grey = (values >> 8).astype(np.uint8)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def _on_white(image: Image.Image) -> Image.Image:
    image = image if image.mode == "RGBA" else image.convert("RGBA")
    page = Image.new("RGB", image.size, "white")
    page.paste(image, mask=image)
    return page


class EncodedImage:
    """A file whose header has been read and checked. `field` is where the request has it."""

    def __init__(self, data: bytes, field: str) -> None:
        self._data, self.field = data, field
        if data[:4] == b"RIFF" and data[8:12] == b"WEBP":
            width, height = _webp_size(data)
            tags_only = Image.Image()
            tags_only.info["exif"] = _webp_exif(data)
            self._transpose = _upright_transpose(tags_only, data)
            pixel_bytes = WEBP_PIXEL_BYTES
        else:
            with self._opened() as image:
                # A scan may take a few bytes, and costs a pass over all the pixels.
                if image.info.get("progressive") and data.count(b"\xff\xda") > MAX_JPEG_SCANS:
                    raise RequestError(f"A progressive JPEG may have {MAX_JPEG_SCANS} scans at most.", field)
                width, height = image.size
                self._transpose = _upright_transpose(image, data)
                pixel_bytes = PIXEL_BYTES
        if not width * height:
            raise RequestError(NOT_AN_IMAGE, field)
        if width * height > MAX_IMAGE_PIXELS or max(width, height) > MAX_IMAGE_SIDE:
            raise RequestError(f"{TOO_LARGE} This is {width} by {height}.", field)
        self.decoding_bytes = width * height * pixel_bytes + FILE_COPIES * len(data)
        self.decoded_bytes = width * height * 3 + FILE_COPIES * len(data)
        self.size = Size(height, width) if self._transpose in SIDEWAYS.values() else Size(width, height)

    def decode(self) -> Image.Image:
        """Upright, in RGB."""
        with self._opened() as image:
            image = _eight_bits(image) if image.mode.startswith("I") else image
            image = _on_white(image) if image.has_transparency_data else image.convert("RGB")
        return image if self._transpose is None else image.transpose(self._transpose)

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
            raise RequestError(NOT_AN_IMAGE, self.field) from None
