"""Sizes, orientation and colours, against Pillow."""

import io

import pytest
from PIL import Image, ImageOps

from podserve.api.multimodal.encoded_image import EncodedImage
from support.api.images import FIELD, noise, saved


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP"])
def test_an_image_is_turned_upright(kind):
    for orientation in range(10):
        exif = Image.Exif()
        exif[0x112] = orientation
        data = saved(noise(), kind, exif=exif)
        image = EncodedImage(data, "")
        truth = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
        assert image.size == truth.size == ((12, 20) if 5 <= orientation <= 8 else (20, 12))
        assert image.decode().tobytes() == truth.tobytes()


def test_a_png_is_turned_by_tags_that_follow_its_pixels():
    exif = Image.Exif()
    exif[0x112] = 6
    whole, plain = saved(noise(), exif=exif), saved(noise())
    start = whole.index(b"eXIf") - 4
    chunk = whole[start : start + 12 + int.from_bytes(whole[start : start + 4])]
    data = plain[:-12] + chunk + plain[-12:]
    assert EncodedImage(data, "").size == ImageOps.exif_transpose(Image.open(io.BytesIO(data))).size == (12, 20)


def flat(mode, colour):
    return Image.new(mode, (8, 8), colour)


@pytest.mark.parametrize(
    ("data", "colour"),
    [
        (saved(flat("RGBA", (0, 0, 255, 0))), (255, 255, 255)),
        (saved(flat("RGBA", (0, 0, 255, 51)), "WEBP", lossless=True), (204, 204, 255)),
        (saved(flat("LA", (0, 51))), (204, 204, 204)),
        (saved(flat("RGB", (1, 2, 3)), transparency=(1, 2, 3)), (255, 255, 255)),
        (saved(flat("P", (9, 80, 200))), (9, 80, 200)),
        (saved(flat("P", (0, 0, 255)), transparency=b"\x33"), (204, 204, 255)),
        (saved(flat("P", (9, 80, 200)), "GIF", transparency=0), (255, 255, 255)),
        (saved(flat("RGB", "red"), "GIF", save_all=True, append_images=[flat("RGB", "blue")]), (255, 0, 0)),
        (saved(flat("L", 77), "BMP"), (77, 77, 77)),
        (saved(flat("1", 1)), (255, 255, 255)),
        (saved(flat("I;16", 77 * 257)), (77, 77, 77)),
        (saved(flat("I;16", 1000), transparency=1000), (255, 255, 255)),
        (saved(flat("CMYK", (255, 0, 0, 0)), "JPEG", quality=100), (0, 255, 255)),
    ],
    ids=range(13),
)
def test_every_kind_of_colour_becomes_rgb_on_white(data, colour):
    assert EncodedImage(data, "").decode().getcolors() == [(64, colour)]


@pytest.mark.parametrize("options", [{}, {"lossless": True}, {"save_all": True, "append_images": [noise(21, 13)]}])
@pytest.mark.parametrize("orientation", [None, 3, 6])
def test_a_webp_is_measured_without_allocating_its_canvas(monkeypatch, options, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = saved(noise(21, 13).rotate(180), "WEBP", **options, exif=exif.tobytes() if orientation else b"")
    truth = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    with monkeypatch.context() as patch:
        patch.delattr(Image, "open")
        image = EncodedImage(data, FIELD)
    assert image.size == truth.size
    assert image.decode().tobytes() == truth.convert("RGB").tobytes()
