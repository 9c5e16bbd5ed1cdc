"""From an image's file to the pixels of its patches, in this process or in a child."""

import pickle
import subprocess
import sys

import numpy as np

from podserve.api.errors import RequestError
from podserve.api.memory_budget import MIB, SMALL_BYTES
from podserve.api.multimodal.encoded_image import EncodedImage
from podserve.api.multimodal.image_processor import ImageProcessor, PatchLayout
from podserve.common.allocator import trim_host_memory

# Pillow holds the GIL while it clears and copies a canvas. For a larger one, that would stall the streams.
IN_PROCESS_BYTES = 200 * MIB
CHILD_COMMAND = sys.executable, "-P", "-m", "podserve.api.multimodal.decoding"
CHILD_BYTES = 100 * MIB  # its interpreter and imports


def decoding_bytes(image: EncodedImage, layout: PatchLayout) -> int:
    """The peak of `patch_pixels`."""
    processing_bytes = image.decoded_bytes + layout.peak_bytes
    child_bytes = CHILD_BYTES if _needs_child(image) else 0
    return max(image.decoding_bytes, processing_bytes) + child_bytes


def patch_pixels(processor: ImageProcessor, image: EncodedImage, dtype: np.dtype) -> list[bytes]:
    if _needs_child(image):
        return _decode_in_child(processor, image, dtype)
    try:
        return _decode(processor, image, dtype)
    finally:
        if image.decoding_bytes > SMALL_BYTES:
            trim_host_memory()


def _needs_child(image: EncodedImage) -> bool:
    return image.decoding_bytes > IN_PROCESS_BYTES


def _decode(processor: ImageProcessor, image: EncodedImage, dtype: np.dtype) -> list[bytes]:
    pixels = np.asarray(image.decode())
    return [patch.astype(dtype).tobytes() for patch in processor.patches(pixels)]


def _decode_in_child(processor: ImageProcessor, image: EncodedImage, dtype: np.dtype) -> list[bytes]:
    arguments = pickle.dumps((processor, image, dtype))
    child = subprocess.run(CHILD_COMMAND, input=arguments, stdout=subprocess.PIPE, check=True)
    result = pickle.loads(child.stdout)
    if isinstance(result, RequestError):
        raise result
    return result


def main() -> None:
    try:
        result: list[bytes] | RequestError = _decode(*pickle.load(sys.stdin.buffer))
    except RequestError as error:
        result = error
    pickle.dump(result, sys.stdout.buffer)


if __name__ == "__main__":
    main()
