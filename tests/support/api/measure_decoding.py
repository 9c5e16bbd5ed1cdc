"""Run with a checkpoint and an image's file. It prints what a fresh API server reserves and takes to decode that."""

import json
import re
import sys
from pathlib import Path

import numpy as np

from podserve.api.app import make_app
from podserve.api.frontend import Frontend
from podserve.api.multimodal import decoding
from podserve.api.multimodal.encoded_image import EncodedImage
from podserve.config.settings import parse_settings


def status_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


if __name__ == "__main__":
    settings = parse_settings({"model": sys.argv[1]})
    frontend = Frontend(settings)
    make_app(frontend, settings)
    processor, image = frontend.images.processor, EncodedImage(Path(sys.argv[2]).read_bytes(), "")
    reserved = decoding.decoding_bytes(image, processor.layout(image.size))

    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
    before = status_bytes("VmRSS")
    decoding.patch_pixels(processor, image, np.dtype("float32"))
    print(json.dumps({"reserved": reserved, "taken": status_bytes("VmHWM") - before, "modules": list(sys.modules)}))
