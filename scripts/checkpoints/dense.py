"""Makes the dense checkpoints and the sampling cases.

They draw from one stream of random numbers, in the table's order, so each replays those before it.
"""

import copy
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.generation import logits_process

from scripts.checkpoints.expected import (
    continuation,
    draw_prompts,
    expect,
    log_probabilities,
    require_difference,
    save_lines,
)
from scripts.checkpoints.kinds import SHAPE, Dense, SamplingCases, Settings
from scripts.checkpoints.recipes import RECIPES

PROCESSORS = {
    "repetition_penalty": logits_process.RepetitionPenaltyLogitsProcessor,
    "temperature": logits_process.TemperatureLogitsWarper,
    "min_p": logits_process.MinPLogitsWarper,
    "top_k": logits_process.TopKLogitsWarper,
    "top_p": logits_process.TopPLogitsWarper,
}


def build(model_type: str, settings: Settings) -> Any:
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(SHAPE | settings))
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


def randomize(model: Any) -> None:
    """Weights large enough for attention to be sharp, and exact in bfloat16, in which they are stored."""
    for name, weight in model.named_parameters():
        noise = torch.randn_like(weight)
        if weight.ndim == 2:
            weight.copy_(noise * 1.5 * weight.shape[1] ** -0.5)
        else:
            weight.copy_(noise * 0.3 + ("norm" in name))
        weight.copy_(weight.bfloat16())


def draw(recipe: Dense) -> tuple[Any, list[list[int]]]:
    """A model and its prompts. Building the ablated models moves the stream too."""
    model = build(recipe.model_type, recipe.settings)
    randomize(model)
    prompts = draw_prompts()
    baseline = log_probabilities(model, prompts[3])
    for change in recipe.ablations:
        ablated = build(recipe.model_type, recipe.settings | change)
        ablated.load_state_dict(model.state_dict(), strict=False)
        require_difference(baseline, ablated, prompts[3], f"{recipe.model_type}: {change}")
    return model, prompts


def expect_sampling(recipe: SamplingCases) -> list[dict[str, Any]]:
    logits = (torch.randn(1, 300) * 2).bfloat16().float() + torch.rand(1, 300) / 64
    history = torch.randint(300, (1, 60))
    rows = [{"logits": logits[0].tolist(), "history": history[0].tolist()}]
    for settings in recipe.cases:
        scores = logits
        for name, value in settings.items():
            scores = PROCESSORS[name](value)(history, scores)
        chances = [float(f"{chance:.5g}") for chance in scores.softmax(-1)[0].tolist()]
        rows.append({"settings": settings, "chances": chances})
    return rows


def make(recipe: Dense | SamplingCases, path: Path) -> None:
    torch.manual_seed(0)
    for earlier in RECIPES.values():
        if earlier is recipe:
            break
        if isinstance(earlier, Dense):
            draw(earlier)
    if isinstance(recipe, SamplingCases):
        save_lines(path, expect_sampling(recipe))
        return
    model, prompts = draw(recipe)
    cases = [expect(model, prompt, continuation(model, prompt)) for prompt in prompts]
    model.bfloat16().save_pretrained(path, max_shard_size=recipe.max_shard_size)
    save_lines(path / "expected.jsonl", cases)
