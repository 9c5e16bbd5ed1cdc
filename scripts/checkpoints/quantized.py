"""Makes a quantized checkpoint in a published format.

`expected.jsonl` has what transformers computes in float32 with the dequantized weights. `rounded.json` has
cases of its own, in which activations or the KV cache are quantized too.
"""

import importlib
import json
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from scripts.checkpoints.expected import ATTEMPTS, DISTINCT_TOKENS, draw_cases, save_config, save_lines
from scripts.checkpoints.families import build, randomize, seed_by_name, write
from scripts.checkpoints.formats.base import Tensors, load
from scripts.checkpoints.kinds import COMMITTED, Family, Quantized
from scripts.checkpoints.recipes import RECIPES
from scripts.checkpoints.rounding import draw_rounded_cases


def write_source(recipe: Quantized, folder: Path) -> None:
    """The unquantized checkpoint."""
    if not recipe.resized:
        shutil.copytree(COMMITTED / recipe.base, folder)
        return
    base = RECIPES[recipe.base]
    assert isinstance(base, Family)
    resized = replace(base, settings=base.settings | recipe.resized)
    model = build(resized)
    randomize(model, resized)
    write(model, resized, folder)


def write_with_tensors(source: Path, tensors: Tensors, folder: Path) -> None:
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors", "*.jsonl"))
    copies = {key: tensor.contiguous().clone() for key, tensor in tensors.items()}
    save_file(copies, folder / "model.safetensors", metadata={"format": "pt"})


def draw_decisive_cases(model: Any, distinct: int) -> list[dict[str, Any]]:
    for _ in range(ATTEMPTS):
        if cases := draw_cases(model, distinct):
            return cases
    raise SystemExit("No draw of prompts was decisive.")


def make(recipe: Quantized, folder: Path) -> None:
    format = importlib.import_module(f"scripts.checkpoints.formats.{recipe.format}")  # Each needs its own library.
    seed_by_name(folder)
    with tempfile.TemporaryDirectory() as scratch:
        source, dequantized = Path(scratch) / "source", Path(scratch) / "dequantized"
        write_source(recipe, source)
        converted = format.convert(source, **recipe.options)
        write_with_tensors(source, converted.dequantized, dequantized)
        write_with_tensors(source, converted.stored, folder)
        config = json.loads((source / "config.json").read_text())
        if converted.side_file:
            save_config(folder / converted.side_file, converted.config)
        else:
            save_config(folder / "config.json", config | {"quantization_config": converted.config})

        model = load(dequantized, torch.float32)
        # A tied head mostly repeats the last token.
        cases = draw_decisive_cases(model, 1 if config.get("tie_word_embeddings") else DISTINCT_TOKENS)
        save_lines(folder / "expected.jsonl", cases)
        if recipe.roundings:
            model.set_experts_implementation("eager")  # The others do not multiply through `linear`.
            unquantized, rounded = load(source, torch.float32), {}
            for name, rounding in recipe.roundings.items():
                rounded[name] = draw_rounded_cases(model, unquantized, converted.stored, rounding)
            save_lines(folder / "rounded.json", [rounded])
