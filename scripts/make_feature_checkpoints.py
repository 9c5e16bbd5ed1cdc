"""Make the adapters, embedding models and image models in `tests/data/checkpoints/features`, with their results.

Needs torch, peft, sentence-transformers and pillow. Name the groups to make, or none to make them all.
"""

import argparse
import json
import re
import shutil
import tempfile
import zlib
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from checkpoint_recipes import PLAIN_ROPE, SHAPE, Settings
from checkpoint_results import NOTICEABLE, continuation, expect, log_probabilities, require_difference
from family_checkpoints import ATTEMPTS, is_decisive
from image_checkpoints import make_image_models
from make_test_checkpoints import FOLDER, randomize, save
from safetensors.torch import load_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Normalize, Pooling, Transformer

ATTENTION, MLP = ["q_proj", "k_proj", "v_proj", "o_proj"], ["gate_proj", "up_proj", "down_proj"]
HYBRID = [*ATTENTION, "in_proj_qkvz", "in_proj_ba", "out_proj", *(f"shared_expert.{name}" for name in MLP)]
ADAPTERS: dict[str, tuple[str, Settings]] = {
    "all": ("deep", {"r": 4, "lora_alpha": 8, "target_modules": ATTENTION + MLP}),
    "some": (
        "deep",
        {"r": 3, "lora_alpha": 4, "use_rslora": True, "target_modules": ["q_proj", "v_proj", "down_proj"]}
        | {"layers_to_transform": [0, 1, 7, 10], "rank_pattern": {"v_proj": 2, "layers.10.mlp.down_proj": 5}}
        | {"alpha_pattern": {"down_proj": 6, "layers.1.self_attn.q_proj": 9}},
    ),
    "hybrid": ("qwen3-next", {"r": 2, "lora_alpha": 3, "target_modules": HYBRID}),
    "quantized": ("quantized/llama-int8-packed", {"r": 4, "lora_alpha": 6, "target_modules": ATTENTION + MLP}),
}
STORY = "A lighthouse keeper counted the ships that passed at night, "
TEXTS = ["Hi", "Where is the cat?", "def add(a, b):\n    return a + b", STORY + "then slept."]
TEXTS += [STORY + "and wrote all their names in a big green book."]


def dequantize(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """compressed-tensors packs four weights, each raised by 128, into an int32."""
    result = {key: each.float() for key, each in tensors.items() if not re.search("_(scale|packed|shape)$", key)}
    for name in [key.removesuffix("_packed") for key in tensors if key.endswith("_packed")]:
        values, scales = tensors[f"{name}_packed"].view(torch.uint8).float() - 128, tensors[f"{name}_scale"].float()
        result[name] = (values.reshape(*scales.shape, -1) * scales[..., None]).flatten(1)
    return result


def load_base(name: str) -> Any:
    config = transformers.AutoConfig.from_pretrained(FOLDER / name)
    source, weights = FOLDER / name, None
    if hasattr(config, "quantization_config"):
        del config.quantization_config
        source, weights = None, dequantize(load_file(source / "model.safetensors"))
    model = getattr(transformers, config.architectures[0]).from_pretrained(
        source, config=config, state_dict=weights, dtype=torch.float32, attn_implementation="eager"
    )
    model.name_or_path = model.config.name_or_path = name  # peft writes it down.
    return model


def draw_adapter(model: Any, prompts: list[list[int]]) -> None:
    for _ in range(ATTEMPTS):
        for key, weight in model.named_parameters():
            if "lora_" in key:
                gain = 1 if "lora_A" in key else 0.2
                weight.copy_((torch.randn_like(weight) * gain * weight.shape[1] ** -0.5).bfloat16())
        if all(is_decisive(model, prompt, continuation(model, prompt)) for prompt in prompts):
            return
    raise SystemExit("No draw of an adapter was decisive.")


def make_adapter(base: str, settings: Settings, folder: Path) -> None:
    torch.manual_seed(zlib.crc32(folder.name.encode()))
    cases = [json.loads(line) for line in (FOLDER / base / "expected.jsonl").read_text().splitlines()]
    prompts, model = [case["prompt"] for case in cases], load_base(base)
    again = expect(model, prompts[3], cases[3]["output"])
    torch.testing.assert_close(again["logprobs"], cases[3]["logprobs"], atol=1e-4, rtol=0)

    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **settings)).eval()
    draw_adapter(model, prompts)
    model.peft_config["default"].target_modules = sorted(settings["target_modules"])  # A set's order would vary.
    model.bfloat16().save_pretrained(folder, save_embedding_layers=False)
    (folder / "README.md").unlink()
    keys = load_file(folder / "adapter_model.safetensors")
    targets = {target for key in keys for target in settings["target_modules"] if f".{target}.lora_" in key}
    if targets != set(settings["target_modules"]) or any(re.search(r"\.(experts|gate)\.", key) for key in keys):
        raise SystemExit(f"{folder.name} adapts other modules than its targets: {sorted(keys)}")

    model = peft.PeftModel.from_pretrained(load_base(base), folder)
    rows = [expect(model, prompt, continuation(model, prompt)) for prompt in prompts]
    for tokens in (row["prompt"] + row["output"] for row in rows):
        baseline = log_probabilities(model, tokens)
        with model.disable_adapter():
            require_difference(baseline, model, tokens, f"The adapter {folder.name}")
    save(folder / "expected.jsonl", rows)


def make_adapters(folder: Path) -> None:
    for name, (base, settings) in ADAPTERS.items():
        make_adapter(base, settings, folder / "adapters" / name)


def make_embedder(source: str, folder: Path, pooling: str, *last: Any, **options: Any) -> None:
    body = Transformer(source, model_kwargs={"dtype": torch.float32, "attn_implementation": "eager"})
    model = SentenceTransformer(modules=[body, Pooling(SHAPE["hidden_size"], pooling), *last], device="cpu", **options)
    vectors = torch.stack([model.encode(text, convert_to_tensor=True) for text in TEXTS])
    if torch.pdist(vectors).min() < NOTICEABLE:
        raise SystemExit(f"{folder.name} embeds two texts alike.")
    model.bfloat16().save(str(folder), create_model_card=False)
    for path in folder.glob("tokenizer*"):
        path.unlink()
    rows = zip(TEXTS, vectors.double().round(decimals=6).tolist(), strict=True)
    save(folder / "expected.jsonl", [{"text": text, "embedding": vector} for text, vector in rows])


def make_embedders(folder: Path) -> None:
    """`embed-mean` keeps only its sentence-transformers files: its model is that of `embed-last`."""
    torch.manual_seed(0)
    settings = SHAPE | PLAIN_ROPE | {"num_hidden_layers": 4, "head_dim": 8, "tie_word_embeddings": False}
    model = transformers.Qwen3Model(transformers.Qwen3Config(**settings))
    randomize(model)
    with tempfile.TemporaryDirectory() as source:
        model.save_pretrained(source)
        tokenizer = transformers.AutoTokenizer.from_pretrained(FOLDER / "tokenizer", pad_token="</s>")
        tokenizer.chat_template = None  # Or sentence-transformers would embed each text as a user's message.
        tokenizer.save_pretrained(source)
        make_embedder(source, folder / "embed-last", "lasttoken", Normalize())
        make_embedder(source, folder / "embed-mean", "mean", prompts={"query": "query: "}, default_prompt_name="query")
    for name in ("config.json", "model.safetensors"):
        (folder / "embed-mean" / name).unlink()


GROUPS = {"adapters": make_adapters, "embeddings": make_embedders, "images": make_image_models}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(GROUPS), help=", ".join(GROUPS))
    parser.add_argument("--folder", type=Path, default=FOLDER / "features")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - GROUPS.keys():
        parser.error(f"unknown names: {', '.join(sorted(unknown))}")
    torch.set_grad_enabled(False)
    for name in arguments.names:
        with tempfile.TemporaryDirectory() as scratch:
            GROUPS[name](Path(scratch))
            for made in Path(scratch).iterdir():
                shutil.rmtree(arguments.folder / made.name, ignore_errors=True)
                shutil.copytree(made, arguments.folder / made.name)


if __name__ == "__main__":
    main()
