"""Make small Gemma 3 and Idefics3 checkpoints that see, and what transformers answers in chats with pictures."""

import json
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import transformers
from checkpoint_recipes import COMMON, FULL, RECIPES, SLIDING, Recipe, Settings
from checkpoint_results import continuation, expect, log_probabilities, require_difference
from family_checkpoints import ATTEMPTS, DISTINCT_TOKENS, build, is_decisive, randomize, write
from make_test_checkpoints import make_tokenizer, save
from PIL import Image, ImageDraw

Chat = list[dict[str, Any]]
LONGEST_PROMPT = 115
TEMPLATE = """{{ bos_token }}{% for message in messages %}<|user|>{{ message.role }}
{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}\
{% if part.type == 'image' %}IMAGE{% elif part.type == 'text' %}{{ part.text }}{% endif %}{% endfor %}{% endif %}\
<|end|>{% endfor %}{% if add_generation_prompt %}<|user|>assistant
{% endif %}"""
TOWER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 4, "patch_size": 4}
TOWER |= {"hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6, "num_channels": 3}
PIXELS = {"do_resize": True, "do_rescale": True, "rescale_factor": 1 / 255, "do_normalize": True}
PIXELS |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
GEMMA_TOKENS = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
TILE_TOKENS = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]


@dataclass(frozen=True)
class Family:
    name: str  # as in transformers' classes
    recipe: Recipe
    tokens: list[str]  # added to the tokenizer from 268 on; the template writes the first for an image
    named_tokens: dict[str, str]
    preprocessor: Settings
    processor: Settings


FAMILIES = {
    "gemma3-images": Family(
        "Gemma3",
        replace(
            RECIPES["gemma3"],
            settings=RECIPES["gemma3"].settings | {"num_hidden_layers": 4, "layer_types": [SLIDING, FULL] * 2},
            wrapper={"model_type": "gemma3", "mm_tokens_per_image": 9, "eos_token_id": 1}
            | {"boi_token_index": 268, "eoi_token_index": 269, "image_token_index": 270}
            | {
                "vision_config": TOWER
                | {"model_type": "siglip_vision_model", "image_size": 24, "vision_use_head": False}
            },
            gains={"patch_embedding.weight": 0.3},
        ),
        list(GEMMA_TOKENS.values()),
        GEMMA_TOKENS,
        {"size": {"height": 24, "width": 24}, "resample": 2, "image_seq_length": 9}
        | {"do_convert_rgb": None, "do_pan_and_scan": None},
        {"image_seq_length": 9},
    ),
    "idefics3": Family(
        "Idefics3",
        Recipe(
            "Idefics3ForConditionalGeneration",
            COMMON | {"model_type": "llama", "num_hidden_layers": 4, "head_dim": 8, "pad_token_id": 1},
            [],
            wrapper={"model_type": "idefics3", "image_token_id": 268, "scale_factor": 2, "tie_word_embeddings": False}
            | {"vision_config": TOWER | {"model_type": "idefics3", "image_size": 16}},
            gains={"patch_embedding.weight": 0.3, "modality_projection.proj.weight": 0.3},
        ),
        ["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>", *TILE_TOKENS],
        {},
        {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}, "resample": 1}
        | {"do_convert_rgb": True, "do_image_splitting": True, "do_pad": True},
        {"image_seq_len": 4},
    ),
}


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


def make_pictures(folder: Path) -> None:
    """Idefics3 cuts the first into two rows of two tiles, and the second into two rows of one."""
    folder.mkdir(parents=True)
    for name, (width, height) in {"a": (53, 37), "b": (21, 47)}.items():
        ramp, glow = Image.linear_gradient("L"), Image.radial_gradient("L")
        bands = [ramp, ramp.rotate(90), glow] if name == "a" else [glow, ramp.rotate(180), ramp.rotate(270)]
        picture = Image.merge("RGB", bands).resize((width, height))
        pen = ImageDraw.Draw(picture)
        (pen.ellipse if name == "a" else pen.rectangle)((3, 5, 16, 20), fill="red" if name == "a" else "navy")
        pen.line((0, height, width, height // 3), fill="white", width=2)
        picture.save(folder / f"{name}.png")


def make_processor(family: Family, folder: Path) -> Any:
    """Writes the published layout, which transformers reads but no longer saves."""
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(family.tokens, special_tokens=True)
    tokenizer.chat_template = TEMPLATE.replace("IMAGE", family.tokens[0])
    tokenizer.save_pretrained(folder)
    kind = {"processor_class": f"{family.name}Processor"}
    named = family.named_tokens | {"extra_special_tokens": family.named_tokens} if family.named_tokens else {}
    files = {
        "tokenizer": json.loads((folder / "tokenizer_config.json").read_text()) | named,
        "preprocessor": PIXELS | family.preprocessor | {"image_processor_type": f"{family.name}ImageProcessor"},
        "processor": family.processor,
    }
    for name, settings in files.items():
        (folder / f"{name}_config.json").write_text(json.dumps(settings | kind, indent=2, sort_keys=True) + "\n")
    processor = transformers.AutoProcessor.from_pretrained(folder)
    processor.image_processor = getattr(transformers, f"{family.name}ImageProcessorPil").from_pretrained(folder)
    return processor


def encode(processor: Any, chat: Chat, pictures: Path) -> tuple[list[int], Settings]:
    """The prompt, and the model's other inputs."""
    plain, images = json.loads(json.dumps(chat)), []
    for part in [part for message in plain if isinstance(message["content"], list) for part in message["content"]]:
        if part["type"] == "image_url":
            images.append(Image.open(pictures / part.pop("image_url")["url"]))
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


def draw_weights(model: Any, family: Family, cases: list[tuple[list[int], Settings]]) -> None:
    """Until all answers are varied, decisive, and free of special tokens, which would end them or ask for pixels."""
    special = {*range(5), *range(268, 268 + len(family.tokens))}
    for _ in range(ATTEMPTS):
        randomize(model, family.recipe)
        for prompt, inputs in cases:
            viewer = seeing(model, inputs)
            output = continuation(viewer, prompt)
            if special & set(output) or len(set(output)) < DISTINCT_TOKENS or not is_decisive(viewer, prompt, output):
                break
        else:
            return
    raise SystemExit(f"{family.name}: no draw of weights was decisive.")


def require_other_answer(model: Any, row: Settings, inputs: Settings, other: Settings, change: str) -> None:
    """As `require_difference`, but only the answer counts: chats give no log-probabilities for prompts."""
    tokens, start = row["prompt"] + row["output"], len(row["prompt"]) - 1
    baseline = log_probabilities(seeing(model, inputs), tokens)
    baseline[:start] = log_probabilities(seeing(model, other), tokens)[:start]
    require_difference(baseline, seeing(model, other), tokens, change)


def make_image_model(family: Family, folder: Path, pictures: Path) -> None:
    torch.manual_seed(zlib.crc32(folder.name.encode()))
    processor, model = make_processor(family, folder), build(family.recipe)
    cases = [encode(processor, chat, pictures) for chat in CHATS]
    draw_weights(model, family, cases)
    write(model, family.recipe, folder)
    loaded = type(model).from_pretrained(folder, dtype=torch.float32)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), atol=0, rtol=0)
    rows = []
    for chat, (prompt, inputs) in zip(CHATS, cases, strict=True):
        viewer = seeing(model, inputs)
        rows.append({"messages": chat} | expect(viewer, prompt, continuation(viewer, prompt)))
        if "token_type_ids" in inputs and "pixel_values" in inputs:
            require_other_answer(model, rows[-1], inputs, inputs | {"token_type_ids": None}, "Causal attention")
    require_other_answer(model, rows[0], cases[0][1], cases[1][1], f"{family.name}: swapping the images")
    save(folder / "expected.jsonl", rows)


def make_image_models(folder: Path) -> None:
    make_pictures(folder / "pictures")
    for name, family in FAMILIES.items():
        make_image_model(family, folder / name, folder / "pictures")
