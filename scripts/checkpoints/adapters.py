"""Makes a LoRA adapter, and what peft computes with it."""

import json
import re
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from safetensors.torch import load_file

from scripts.checkpoints.expected import (
    ATTEMPTS,
    continuation,
    expect,
    is_decisive,
    log_probabilities,
    require_difference,
    save_lines,
)
from scripts.checkpoints.families import seed_by_name
from scripts.checkpoints.kinds import COMMITTED, Adapter


def dequantize(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """compressed-tensors packs four weights, each raised by 128, into an int32."""
    result = {key: tensor.float() for key, tensor in tensors.items() if not re.search("_(scale|packed|shape)$", key)}
    for name in [key.removesuffix("_packed") for key in tensors if key.endswith("_packed")]:
        values, scales = tensors[f"{name}_packed"].view(torch.uint8).float() - 128, tensors[f"{name}_scale"].float()
        result[name] = (values.reshape(*scales.shape, -1) * scales[..., None]).flatten(1)
    return result


def load_base(name: str) -> Any:
    config = transformers.AutoConfig.from_pretrained(COMMITTED / name)
    source, weights = COMMITTED / name, None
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


def make(recipe: Adapter, folder: Path) -> None:
    base, settings = recipe.base, recipe.lora_config
    seed_by_name(folder)
    cases = [json.loads(line) for line in (COMMITTED / base / "expected.jsonl").read_text().splitlines()]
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
    save_lines(folder / "expected.jsonl", rows)
