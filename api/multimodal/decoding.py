"""From a picture to the pixels of its tiles, in this process or in a child."""

import pickle
import subprocess
import sys

import numpy as np

from podserve.api.errors import RequestError
from podserve.api.memory_budget import MIB, SMALL_BYTES
from podserve.api.multimodal.encoded_image import EncodedImage
from podserve.api.multimodal.image_processors import Tiling
from podserve.common.allocator import trim_host_memory

# Pillow holds the GIL while it clears and copies a canvas. For a larger one, that would stall the streams.
IN_PROCESS_BYTES = 200 * MIB
CHILD = sys.executable, "-P", "-m", "podserve.api.multimodal.decoding"
CHILD_BYTES = 100 * MIB  # its interpreter and imports


def decoding_bytes(tiling: Tiling, picture: EncodedImage) -> int:
    """The peak of `tile_pixels`."""
    first_pass = 4 * tiling.side * max(picture.size)  # Pillow resizes one direction at a time.
    tiles = 32 * tiling.count(picture.size) * tiling.side**2  # resized twice, and then as numbers
    return picture.decoding_bytes + first_pass + tiles + (CHILD_BYTES if _needs_child(picture) else 0)


def tile_pixels(tiling: Tiling, picture: EncodedImage, dtype: np.dtype) -> list[bytes]:
    if _needs_child(picture):
        child = subprocess.run(CHILD, input=pickle.dumps((tiling, picture, dtype)), stdout=subprocess.PIPE, check=True)
        result = pickle.loads(child.stdout)
        if isinstance(result, RequestError):
            raise result
        return result
    try:
        return _decode(tiling, picture, dtype)
    finally:
        if picture.decoding_bytes > SMALL_BYTES:
            trim_host_memory()


def _needs_child(picture: EncodedImage) -> bool:
    return picture.decoding_bytes > IN_PROCESS_BYTES


def _decode(tiling: Tiling, picture: EncodedImage, dtype: np.dtype) -> list[bytes]:
    return [tiling.pixels(square, dtype) for square in tiling.cut(picture.decode())]


def main() -> None:
    try:
        result: list[bytes] | RequestError = _decode(*pickle.load(sys.stdin.buffer))
    except RequestError as error:
        result = error
    pickle.dump(result, sys.stdout.buffer)


if __name__ == "__main__":
    main()
