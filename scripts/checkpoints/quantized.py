"""Makes a quantized checkpoint in a published format.

`expected.jsonl` has what transformers computes in float32 with the dequantized weights. `rounded.json` has the
log-probabilities of the same tokens when activations or the KV cache are quantized too.
"""

import importlib
import json
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file

from scripts.checkpoints.expected import ATTEMPTS, DISTINCT_TOKENS, draw_cases, save_config, save_lines, token_logprobs
from scripts.checkpoints.families import build, randomize, seed_by_name, write
from scripts.checkpoints.formats.base import Tensors, load
from scripts.checkpoints.kinds import COMMITTED, Family, Quantized, Rounding
from scripts.checkpoints.recipes import RECIPES

FP8_MAX = 448.0


def to_fp8(x: torch.Tensor) -> torch.Tensor:
    return x.clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn).float()


class RoundedActivations(torch.overrides.TorchFunctionMode):
    """While entered, rounds to FP8 what is multiplied by any of these weights, or by one expert's part."""

    def __init__(self, weights: list[torch.Tensor], rounding: Rounding) -> None:
        super().__init__()
        self._storages = {weight.untyped_storage().data_ptr() for weight in weights}
        self._rounding = rounding

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is torch.nn.functional.linear and args[1].untyped_storage().data_ptr() in self._storages:
            args = (self._round(args[0]), *args[1:])
        return func(*args, **kwargs or {})

    def _round(self, x: torch.Tensor) -> torch.Tensor:
        groups = x.unflatten(-1, (-1, self._rounding.group_size or x.shape[-1]))
        scales = groups.abs().amax(-1, keepdim=True) / FP8_MAX
        return (to_fp8(groups / scales) * scales).flatten(-2)


class Fp8Cache(transformers.DynamicCache):
    def __init__(self, config: Any, stored: Tensors) -> None:
        super().__init__(config=config)
        self._stored = stored

    def update(self, keys: torch.Tensor, values: torch.Tensor, layer: int, *args: Any, **kwargs: Any) -> Any:
        k_scale, v_scale = (self._scale(f"model.layers.{layer}.self_attn", kind) for kind in "kv")
        keys, values = to_fp8(keys / k_scale) * k_scale, to_fp8(values / v_scale) * v_scale
        return super().update(keys, values, layer, *args, **kwargs)

    def _scale(self, attention: str, kind: str) -> torch.Tensor:
        """By compressed-tensors' name for it, or by ModelOpt's."""
        name = f"{attention}.{kind}_scale"
        return self._stored[name if name in self._stored else f"{attention}.{kind}_proj.{kind}_scale"].float()


def rounded_logprobs(model: Any, source: Any, stored: Tensors, rounding: Rounding, tokens: list[int]) -> list[float]:
    """The weights that were quantized are those in which `model` differs from `source`."""
    quantized = [weight for name, weight in model.named_parameters() if not weight.equal(source.get_parameter(name))]
    cache = Fp8Cache(model.config, stored) if rounding.fp8_cache else None
    with RoundedActivations(quantized if rounding.fp8_activations else [], rounding):
        logits = model(input_ids=torch.tensor([tokens]), cache=cache, use_cache=rounding.fp8_cache).logits
    return token_logprobs(logits[0].log_softmax(-1), tokens)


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
                rounded[name] = [
                    rounded_logprobs(model, unquantized, converted.stored, rounding, case["prompt"] + case["output"])
                    for case in cases
                ]
            save_lines(folder / "rounded.json", [rounded])
