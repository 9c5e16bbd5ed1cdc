"""Makes the pictures that the image models are shown."""

from pathlib import Path

from PIL import Image, ImageDraw

from scripts.checkpoints.kinds import Pictures


def gradient(bands: list[Image.Image], width: int, height: int) -> Image.Image:
    return Image.merge("RGB", bands).resize((width, height))


def make(recipe: Pictures, folder: Path) -> None:
    """Idefics3 splits the first into two rows of two patches, and the second into two rows of one."""
    ramp, glow = Image.linear_gradient("L"), Image.radial_gradient("L")
    wide = gradient([ramp, ramp.rotate(90), glow], 53, 37)
    ImageDraw.Draw(wide).ellipse((3, 5, 16, 20), fill="red")
    tall = gradient([glow, ramp.rotate(180), ramp.rotate(270)], 21, 47)
    ImageDraw.Draw(tall).rectangle((3, 5, 16, 20), fill="navy")

    folder.mkdir()
    for name, picture in {"a.png": wide, "b.png": tall}.items():
        ImageDraw.Draw(picture).line((0, picture.height, picture.width, picture.height // 3), fill="white", width=2)
        picture.save(folder / name)
