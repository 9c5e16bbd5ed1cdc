"""Images for requests, and scripted workers that take their patches."""

import base64
import io
import json
import struct
import zlib

import anthropic
import ml_dtypes
import numpy as np
import openai
import pytest
from PIL import Image
from transformers.models.gemma3.image_processing_pil_gemma3 import Gemma3ImageProcessorPil
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from support import FEATURES
from support.api.scripted import ScriptedExecutor
from support.servers import KEY

GEMMA, IDEFICS = "gemma3-images", "idefics3"
PROCESSORS = {GEMMA: Gemma3ImageProcessorPil, IDEFICS: Idefics3ImageProcessorPil}
PATCH_TOKENS, DTYPES = {GEMMA: 9, IDEFICS: 4}, {GEMMA: ml_dtypes.bfloat16, IDEFICS: np.float32}
FIELD = "messages[0].content[0].image_url"


def noise(width=20, height=12, channels=3):
    return Image.fromarray(np.random.default_rng(width).integers(256, size=(height, width, channels), dtype=np.uint8))


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def inline(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def block(data):
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": inline(data)[22:]}}


def part(url):
    return {"type": "image_url", "image_url": {"url": url, "detail": "low"}}


def text(words):
    return {"type": "text", "text": words}


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


def claiming(width, height):
    """A PNG with this size in its header, and too few pixels."""
    data, header = saved(noise()), b"IHDR" + struct.pack(">II5B", width, height, 8, 2, 0, 0, 0)
    return data[:12] + header + zlib.crc32(header).to_bytes(4) + data[33:]


PNG = saved(noise())
IMAGE = part(inline(PNG))


def true_pixels(folder, name, files):
    images = [Image.open(io.BytesIO(file)).convert("RGB") for file in files]
    pixels = np.asarray(PROCESSORS[name].from_pretrained(folder)([images] if name == IDEFICS else images).pixel_values)
    return pixels.reshape(-1, *pixels.shape[-3:])


class SeeingExecutor(ScriptedExecutor):
    def __init__(self, name):
        super().__init__()
        self.name, self.patches = name, []

    async def start(self, report):
        ready = await super().start(report)
        capacity = ready.capacity
        capacity.patch_tokens, capacity.dtype = PATCH_TOKENS[self.name], np.dtype(DTYPES[self.name]).name
        side = json.loads((FEATURES / self.name / "config.json").read_text())["vision_config"]["image_size"]
        capacity.max_num_batched_tokens, capacity.patch_bytes = 32, 3 * side**2 * np.dtype(DTYPES[self.name]).itemsize
        return ready

    def send(self, step):
        self.patches += [span_patch.patch for span_patch in step.dp_ranks[0].patches]
        super().send(step)


def ask(server, messages, **options):
    """The prompt, and the patches that the workers got."""
    server.executor.patches.clear()
    reply = server.chat(messages, max_tokens=1, extra_body={"return_token_ids": True}, **options)
    return reply.choices[0].prompt_token_ids, list(server.executor.patches)


def refusal(server, messages, **options):
    with pytest.raises(openai.BadRequestError) as raised:
        server.chat(messages, **{"max_tokens": 1} | options)
    return raised.value


def anthropic_messages(server):
    client = anthropic.DefaultHttpxClient(trust_env=False)
    return anthropic.Anthropic(base_url=server.url, api_key=KEY, max_retries=0, http_client=client).messages
