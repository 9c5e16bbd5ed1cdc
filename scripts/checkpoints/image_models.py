"""Makes a small checkpoint that sees, and what transformers computes in chats with pictures."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image

from scripts.checkpoints.expected import (
    ATTEMPTS,
    DISTINCT_TOKENS,
    continuation,
    expect,
    is_decisive,
    log_probabilities,
    require_difference,
    save_config,
    save_lines,
)
from scripts.checkpoints.families import build, randomize, seed_by_name, write
from scripts.checkpoints.kinds import COMMITTED, ImageModel, Settings
from scripts.checkpoints.tokenizer import make_tokenizer

Chat = list[dict[str, Any]]
PICTURES = COMMITTED / "features" / "pictures"
LONGEST_PROMPT = 115
TEMPLATE = """{{ bos_token }}{% for message in messages %}<|user|>{{ message.role }}
{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}\
{% if part.type == 'image' %}IMAGE{% elif part.type == 'text' %}{{ part.text }}{% endif %}{% endfor %}{% endif %}\
<|end|>{% endfor %}{% if add_generation_prompt %}<|user|>assistant
{% endif %}"""
PIXELS = {"do_resize": True, "do_rescale": True, "rescale_factor": 1 / 255, "do_normalize": True}
PIXELS |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}


def turn(*parts: str) -> dict[str, Any]:
    content = [
        {"type": "image_url", "image_url": {"url": part}} if part.endswith(".png") else {"type": "text", "text": part}
        for part in parts
    ]
    return {"role": "user", "content": content}


CHATS: list[Chat] = [
    [turn("Is ", "a.png", " like ", "b.png", "?")],
    [turn("Is ", "b.png", " like ", "a.png", "?")],
    [turn("Say what you can see in this picture:", "a.png")],
    [turn("b.png", "What?"), {"role": "assistant", "content": "A box."}, turn("And", "a.png")],
    [{"role": "user", "content": "Tell me of the sea."}],
]


def make_processor(recipe: ImageModel, folder: Path) -> Any:
    """Writes the published layout, which transformers reads but no longer saves."""
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(recipe.tokens, special_tokens=True)
    tokenizer.chat_template = TEMPLATE.replace("IMAGE", recipe.tokens[0])
    tokenizer.save_pretrained(folder)
    kind = {"processor_class": f"{recipe.name}Processor"}
    named = recipe.named_tokens | {"extra_special_tokens": recipe.named_tokens} if recipe.named_tokens else {}
    files = {
        "tokenizer": json.loads((folder / "tokenizer_config.json").read_text()) | named,
        "preprocessor": PIXELS | recipe.preprocessor | {"image_processor_type": f"{recipe.name}ImageProcessor"},
        "processor": recipe.processor,
    }
    for name, settings in files.items():
        save_config(folder / f"{name}_config.json", settings | kind)
    processor = transformers.AutoProcessor.from_pretrained(folder)
    processor.image_processor = getattr(transformers, f"{recipe.name}ImageProcessorPil").from_pretrained(folder)
    return processor


def encode(processor: Any, chat: Chat) -> tuple[list[int], Settings]:
    """The prompt, and the model's other inputs."""
    plain, images = json.loads(json.dumps(chat)), []
    for part in [part for message in plain if isinstance(message["content"], list) for part in message["content"]]:
        if part["type"] == "image_url":
            images.append(Image.open(PICTURES / part.pop("image_url")["url"]))
            part["type"] = "image"
    text = processor.tokenizer.apply_chat_template(plain, add_generation_prompt=True, tokenize=False)
    inputs = processor(text=text, images=[images] if images else None, add_special_tokens=False, return_tensors="pt")
    prompt = inputs["input_ids"][0].tolist()
    if len(prompt) > LONGEST_PROMPT or prompt.count(processor.tokenizer.bos_token_id) != 1:
        raise SystemExit(f"{text!r} is too long at {len(prompt)} tokens, or has not exactly one BOS.")
    return prompt, {key: value for key, value in inputs.items() if key not in ("input_ids", "attention_mask")}


def seeing(model: Any, inputs: Settings) -> Callable[..., Any]:
    """The model as one of text alone, which is shown the images whenever it starts from the first token."""

    def call(input_ids: torch.Tensor, cache: Any = None, **options: Any) -> Any:
        shown = dict(inputs) if cache is None else {}
        if (types := shown.get("token_type_ids")) is not None:
            shown["token_type_ids"] = torch.nn.functional.pad(types, (0, input_ids.shape[1] - types.shape[1]))
        return model(input_ids=input_ids, cache=cache, **shown, **options)

    return call


def draw_weights(model: Any, recipe: ImageModel, cases: list[tuple[list[int], Settings]]) -> None:
    """Until all outputs are varied, decisive, and free of special tokens, which would end them or ask for pixels."""
    special = {*range(5), *range(268, 268 + len(recipe.tokens))}
    for _ in range(ATTEMPTS):
        randomize(model, recipe.model)
        for prompt, inputs in cases:
            viewer = seeing(model, inputs)
            output = continuation(viewer, prompt)
            if special & set(output) or len(set(output)) < DISTINCT_TOKENS or not is_decisive(viewer, prompt, output):
                break
        else:
            return
    raise SystemExit(f"{recipe.name}: no draw of weights was decisive.")


def require_other_output(model: Any, row: Settings, inputs: Settings, other: Settings, change: str) -> None:
    """As `require_difference`, but only the output counts: chats give no log-probabilities for prompts."""
    tokens, start = row["prompt"] + row["output"], len(row["prompt"]) - 1
    baseline = log_probabilities(seeing(model, inputs), tokens)
    baseline[:start] = log_probabilities(seeing(model, other), tokens)[:start]
    require_difference(baseline, seeing(model, other), tokens, change)


def make(recipe: ImageModel, folder: Path) -> None:
    seed_by_name(folder)
    processor, model = make_processor(recipe, folder), build(recipe.model)
    cases = [encode(processor, chat) for chat in CHATS]
    draw_weights(model, recipe, cases)
    write(model, recipe.model, folder)
    loaded = type(model).from_pretrained(folder, dtype=torch.float32)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), atol=0, rtol=0)
    rows = []
    for chat, (prompt, inputs) in zip(CHATS, cases, strict=True):
        viewer = seeing(model, inputs)
        rows.append({"messages": chat} | expect(viewer, prompt, continuation(viewer, prompt)))
        if "token_type_ids" in inputs and "pixel_values" in inputs:
            require_other_output(model, rows[-1], inputs, inputs | {"token_type_ids": None}, "Causal attention")
    require_other_output(model, rows[0], cases[0][1], cases[1][1], f"{recipe.name}: swapping the images")
    save_lines(folder / "expected.jsonl", rows)
