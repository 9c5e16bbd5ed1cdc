"""From a file's bytes to its size, which is cheap, and to the picture that a person would see, which is not."""

import contextlib
import io
from collections.abc import Iterator

import numpy as np
from PIL import ExifTags, Image

from podserve.api.errors import RequestError
from podserve.config.limits import MAX_IMAGE_PIXELS, MAX_IMAGE_SIDE, MAX_JPEG_SCANS

FORMATS = "PNG", "JPEG", "WEBP", "GIF", "BMP"  # Pillow has dozens more, and one of them runs Ghostscript.
TOO_LARGE = f"An image may have {MAX_IMAGE_PIXELS} pixels at most, and {MAX_IMAGE_SIDE} along a side."
NOT_AN_IMAGE = "This is not a whole PNG, JPEG, WebP, GIF or BMP image."
# Peak bytes a pixel in `decode`. Each copy takes 4; libwebp keeps two canvases, and libjpeg a progressive file's scans.
PIXEL_BYTES, WEBP_PIXEL_BYTES = 13, 21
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


def _webp_header(data: bytes) -> tuple[tuple[int, int], bytes]:
    """Its size and its EXIF tags. Pillow allocates the whole canvas just to open one."""
    at = 12
    while at < len(data) and data[at : at + 4] != b"EXIF":
        length = int.from_bytes(data[at + 4 : at + 8], "little")
        at += 8 + length + length % 2
    exif = data[at + 8 : at + 8 + int.from_bytes(data[at + 4 : at + 8], "little")]
    kind, head = data[12:16], data[20:30]
    if kind == b"VP8X" and len(head) == 10:  # The canvas, less one, in 24 bits a side.
        size = int.from_bytes(head[4:7], "little") + 1, int.from_bytes(head[7:10], "little") + 1
    elif kind == b"VP8L" and head[:1] == b"\x2f":  # Lossless: likewise in 14 bits.
        bits = int.from_bytes(head[1:5], "little")
        size = bits % 2**14 + 1, (bits >> 14) % 2**14 + 1
    elif kind == b"VP8 " and head[3:6] == b"\x9d\x01\x2a":  # Lossy: 14 bits of size, and 2 of scale.
        size = int.from_bytes(head[6:8], "little") % 2**14, int.from_bytes(head[8:10], "little") % 2**14
    else:
        size = 0, 0
    return size, exif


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
    image = image if image.mode == "RGBA" else image.convert("RGBA")
    page = Image.new("RGB", image.size, "white")
    page.paste(image, mask=image)
    return page


class EncodedImage:
    def __init__(self, data: bytes, field: str) -> None:
        self._data, self.field = data, field
        if data[:4] == b"RIFF" and data[8:12] == b"WEBP":
            (width, height), exif = _webp_header(data)
            tags = Image.Image()
            tags.info["exif"] = exif
            self._turn, pixel_bytes = _turn(tags, data), WEBP_PIXEL_BYTES
        else:
            with self._opened() as image:
                # A scan may take a few bytes, and costs a pass over all the pixels.
                if image.info.get("progressive") and data.count(b"\xff\xda") > MAX_JPEG_SCANS:
                    raise RequestError(f"A progressive JPEG may have {MAX_JPEG_SCANS} scans at most.", field)
                (width, height), self._turn = image.size, _turn(image, data)
                pixel_bytes = PIXEL_BYTES
        if not width * height:
            raise RequestError(NOT_AN_IMAGE, field)
        if width * height > MAX_IMAGE_PIXELS or max(width, height) > MAX_IMAGE_SIDE:
            raise RequestError(f"{TOO_LARGE} This is {width} by {height}.", field)
        self.decoding_bytes = width * height * pixel_bytes + 3 * len(data)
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
            raise RequestError(NOT_AN_IMAGE, self.field) from None
