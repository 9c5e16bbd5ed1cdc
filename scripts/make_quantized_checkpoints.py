"""Make the small checkpoints in `tests/data/checkpoints/quantized`, each in a published layout.

What is expected of them is what transformers computes in float32 with the dequantized weights: neither activations nor
the cache are quantized. Needs torch and compressed-tensors. Name the checkpoints to make, or none to make them all.
"""

import argparse
import json
import re
import shutil
import tempfile
import zlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import transformers
from checkpoint_recipes import RECIPES, Settings
from checkpoint_results import continuation, draw_prompts, expect
from compressed_tensors import quantization
from compressed_tensors.compressors import BaseCompressor, ModelCompressor
from compressed_tensors.quantization.utils import calculate_qparams
from family_checkpoints import ATTEMPTS, DISTINCT_TOKENS, build, is_decisive, randomize, write
from make_test_checkpoints import FOLDER, save
from safetensors.torch import load_file, save_file
from transformers.integrations import finegrained_fp8, mxfp4
from transformers.quantizers.base import SequentialLlama4TextExperts

Tensors = dict[str, torch.Tensor]
BLOCK_QUANTIZED = re.compile(r"(?<!eh)_proj(_with_mqa|_qkvz)?\.weight$")
MXFP4_KEPT = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
LLAMA4_KEPT = "re:.*(lm_head|self_attn|router|vision_model|multi_modal|shared_expert|feed_forward.(gate|up|down)_proj)"


class Quantized(NamedTuple):
    config: Settings
    stored: Tensors
    dequantized: Tensors  # under the names of the unquantized checkpoint


def load(folder: Path, dtype: torch.dtype) -> Any:
    (architecture,) = json.loads((folder / "config.json").read_text())["architectures"]
    return getattr(transformers, architecture).from_pretrained(folder, dtype=dtype, attn_implementation="eager")


def roughen(weight: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    """Gives each block its own size, or a neighbour's scale would do almost as well as its own."""
    height, width = weight.shape[-2:]
    gains = 2 ** (torch.rand(*weight.shape[:-2], -(-height // rows), -(-width // columns)) * 2 - 1.25)
    return (weight * gains.repeat_interleave(rows, -2).repeat_interleave(columns, -1)[..., :height, :width]).bfloat16()


def block_fp8(
    source: Path, rows: int, columns: int, list_kept: bool, scale_type: torch.dtype = torch.float32
) -> Quantized:
    config = {"activation_scheme": "dynamic", "fmt": "e4m3", "quant_method": "fp8"}
    owner = SimpleNamespace(quantization_config=SimpleNamespace(weight_block_size=(rows, columns), scale_fmt="float"))
    weights = load_file(source / "model.safetensors")
    stored, dequantized = dict(weights), dict(weights)
    for key in filter(BLOCK_QUANTIZED.search, sorted(weights)):
        height, width = weights[key].shape
        # transformers knows only whole blocks, and zeros change no block's scale.
        whole = torch.nn.functional.pad(roughen(weights[key], rows, columns), (0, -width % columns, 0, -height % rows))
        values, scales = finegrained_fp8.Fp8Quantize(owner).convert({key: whole}).values()
        scales = scales.to(scale_type).float()
        restored = finegrained_fp8.Fp8Dequantize(owner).convert({"weight": values, "weight_scale_inv": scales})
        stored |= {key: values[:height, :width], f"{key}_scale_inv": scales.to(scale_type)}
        dequantized[key] = restored["weight"][:height, :width]
    settings: Settings = config | {"weight_block_size": [rows, columns]}
    if list_kept:  # Qwen lists most of what it keeps, and the norms of heads for Qwen3-Next alone.
        unlisted = re.compile(r"embed_tokens|^model\.norm" + ("" if "mtp.fc.weight" in weights else "|[qk]_norm"))
        kept = [key for key in sorted(weights) if not BLOCK_QUANTIZED.search(key) and not unlisted.search(key)]
        settings["modules_to_not_convert"] = [key.removesuffix(".weight") for key in kept]
    return Quantized(settings, stored, dequantized)


def microscaled_fp4(source: Path) -> Quantized:
    """By the OCP specification: the 32 inputs of a group share a power of two, which puts their largest in [4, 8)."""
    stored = load_file(source / "model.safetensors")
    dequantized = dict(stored)
    for key in sorted(key for key in stored if re.search(r"experts\.\w+_proj$", key)):
        groups = roughen(stored.pop(key).mT, 1, 32).float().unflatten(-1, (-1, 32))
        exponents = groups.abs().amax(-1).log2().floor() - 2
        distances = (groups.abs() / 2 ** exponents[..., None])[..., None] - torch.tensor(mxfp4.FP4_VALUES[:8])
        codes = (distances.abs().argmin(-1) + 8 * (groups < 0)).byte()
        blocks, scales = codes[..., 0::2] | codes[..., 1::2] << 4, (exponents + 127).byte()
        stored |= {f"{key}_blocks": blocks, f"{key}_scales": scales}
        dequantized[key] = mxfp4.convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return Quantized({"modules_to_not_convert": MXFP4_KEPT, "quant_method": "mxfp4"}, stored, dequantized)


def split_experts(model: Any) -> None:
    """compressed-tensors quantizes linear modules, which Llama 4's stacked experts are not."""
    for block in [module for module in model.modules() if type(module).__name__ == "Llama4TextMoe"]:
        stacked, block.experts = block.experts, SequentialLlama4TextExperts(model.config.text_config)
        for expert, both, down in zip(block.experts, stacked.gate_up_proj, stacked.down_proj, strict=True):
            expert.gate_proj.weight.data, expert.up_proj.weight.data = both.T.chunk(2)
            expert.down_proj.weight.data = down.T


def stack_experts(weights: Tensors) -> Tensors:
    result = {key: tensor for key, tensor in weights.items() if not re.search(r"experts\.\d", key)}
    for prefix in {key.split(".experts.")[0] + ".experts" for key in weights.keys() - result.keys()}:
        count = sum(key.startswith(prefix) for key in weights) // 3
        gate, up, down = (
            torch.stack([weights[f"{prefix}.{index}.{part}_proj.weight"].T for index in range(count)])
            for part in ("gate", "up", "down")
        )
        result |= {f"{prefix}.gate_up_proj": torch.cat([gate, up], -1), f"{prefix}.down_proj": down}
    return result


def magnify_cache(model: Any) -> None:
    """Takes keys and values far beyond FP8's 448, by factors that leave the model's function as it is."""
    for index, layer in enumerate(model.model.layers):
        attention, keys, values = layer.self_attn, 2 ** (9 + index), 2 ** (13 - index)
        for name, factor in {"q_proj": 1 / keys, "k_proj": keys, "v_proj": values, "o_proj": 1 / values}.items():
            getattr(attention, name).weight.mul_(factor)


def calibrate(model: Any) -> Tensors:
    """The largest inputs of linear modules, and the largest keys and values as they are cached: after RoPE."""
    peaks = {}
    hooks = [
        module.register_forward_pre_hook(lambda _, args, name=name: peaks.update({f"{name}.input": args[0]}))
        for name, module in model.model.named_modules(prefix="model")
        if isinstance(module, torch.nn.Linear)
    ]
    cache = model(input_ids=torch.randint(300, (32, 128)), use_cache=True).cache
    for hook in hooks:
        hook.remove()
    for index, layer in enumerate(cache.layers):
        peaks |= {f"model.layers.{index}.self_attn.k": layer.keys, f"model.layers.{index}.self_attn.v": layer.values}
    return {f"{name}_scale": seen.abs().max() for name, seen in peaks.items()}


def compressed(source: Path, preset: str, ignore: list[str], group: int = 0, cache: bool = False) -> Quantized:
    """llm-compressor's steps, with its default observer of minima and maxima."""
    model = load(source, torch.bfloat16)
    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    if group:
        scheme.weights.group_size = group
    split_experts(model)
    if cache:
        magnify_cache(model)
    peaks = calibrate(model) if cache else {}
    cache_scheme = quantization.QuantizationArgs(num_bits=8, type="float", strategy="tensor") if cache else None
    plan = quantization.QuantizationConfig(
        config_groups={"group_0": scheme}, ignore=ignore, kv_cache_scheme=cache_scheme
    )
    quantization.apply_quantization_config(model, plan)
    linears = {name: module for name, module in model.named_modules() if hasattr(module, "weight_scale")}
    for module in linears.values():
        if scheme.weights.strategy != "tensor":
            module.weight.data = roughen(module.weight, 1, group or module.in_features)
        sets = module.weight.reshape(*module.weight_scale.shape, -1)
        module.weight_scale.copy_(calculate_qparams(sets.amin(-1), sets.amax(-1), scheme.weights)[0])
    for name, peak in peaks.items():
        model.get_parameter(name).copy_(calculate_qparams(-peak, peak, scheme.input_activations)[0])
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    with tempfile.TemporaryDirectory() as scratch:
        compressor.update_config(scratch)
        config = json.loads((Path(scratch) / "config.json").read_text())["quantization_config"]

    stored = model.state_dict()
    if getattr(model.config, "tie_word_embeddings", False):
        del stored["lm_head.weight"]
    dequantized = {key: tensor for key, tensor in stored.items() if not re.search("_(scale|packed|shape)$", key)}
    for name, module in linears.items():
        # Products take the scale's type, and would be rounded in bfloat16.
        parts = module.state_dict() | {"weight_scale": module.weight_scale.float()}
        restored = BaseCompressor.get_value_from_registry(config["format"]).decompress(parts, scheme)
        dequantized[f"{name}.weight"] = restored["weight"]
    return Quantized(config, stored, stack_experts(dequantized))


# For each checkpoint: the unquantized one, changes to its recipe if the format needs other sizes, and the format.
CHECKPOINTS: dict[str, tuple[str, Settings, Callable[[Path], Quantized]]] = {
    # Blocks end inside heads, the last ones are partial, and two shards share the first.
    "deepseek-fp8": (
        "deepseek-v3",
        {"num_hidden_layers": 2, "hidden_size": 136, "intermediate_size": 176, "qk_nope_head_dim": 28, "v_head_dim": 36}
        | {"n_routed_experts": 6, "n_group": 2, "topk_group": 1, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
        partial(block_fp8, rows=128, columns=128, list_kept=False),
    ),
    # Experts are three groups wide in these three, so that two shards share one.
    "qwen3-moe-fp8-rows": (
        "qwen3-moe",
        {"moe_intermediate_size": 48},
        partial(block_fp8, rows=1, columns=16, list_kept=True, scale_type=torch.bfloat16),
    ),
    "qwen3-next-fp8": (
        "qwen3-next",
        {"moe_intermediate_size": 48, "shared_expert_intermediate_size": 32},
        partial(block_fp8, rows=16, columns=16, list_kept=True),
    ),
    "gpt-oss-mxfp4": ("gpt-oss", {"hidden_size": 64, "intermediate_size": 96}, microscaled_fp4),
    "llama4-fp8": ("llama4", {}, partial(compressed, preset="FP8_DYNAMIC", ignore=[LLAMA4_KEPT])),
    "llama-fp8-static": ("llama", {}, partial(compressed, preset="FP8", ignore=["lm_head"], cache=True)),
    "deep-int8": ("deep", {}, partial(compressed, preset="W8A8", ignore=["lm_head", r"re:model\.layers\.1\."])),
    # The preset's groups of 128 are wider than this model.
    "llama-int8-packed": ("llama", {}, partial(compressed, preset="W8A16", ignore=["lm_head"], group=16)),
}


def draw_cases(model: Any, distinct: int) -> list[dict[str, Any]]:
    for _ in range(ATTEMPTS):
        cases = []
        for prompt in draw_prompts():
            output = continuation(model, prompt)
            if len(set(output)) < distinct or not is_decisive(model, prompt, output):
                break
            cases.append(expect(model, prompt, output))
        else:
            return cases
    raise SystemExit("No draw of prompts was decisive.")


def save_tensors(tensors: Tensors, folder: Path) -> None:
    copies = {key: tensor.contiguous().clone() for key, tensor in tensors.items()}
    save_file(copies, folder / "model.safetensors", metadata={"format": "pt"})


def make(name: str, folder: Path, scratch: Path) -> None:
    base, change, quantize = CHECKPOINTS[name]
    source, plain = scratch / "source", scratch / "plain"
    torch.manual_seed(zlib.crc32(name.encode()))
    if change:
        recipe = replace(RECIPES[base], settings=RECIPES[base].settings | change)
        model = build(recipe)
        randomize(model, recipe)
        write(model, recipe, source)
    else:
        shutil.copytree(FOLDER / base, source)
    result = quantize(source)
    shutil.rmtree(folder, ignore_errors=True)
    for target, tensors in ((plain, result.dequantized), (folder, result.stored)):
        shutil.copytree(source, target, ignore=shutil.ignore_patterns("*.safetensors", "*.jsonl"))
        save_tensors(tensors, target)
    config = json.loads((source / "config.json").read_text()) | {"quantization_config": result.config}
    (folder / "config.json").write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")
    # A tied head mostly repeats the last token.
    distinct = 1 if config.get("tie_word_embeddings") else DISTINCT_TOKENS
    save(folder / "expected.jsonl", draw_cases(load(plain, torch.float32), distinct))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(CHECKPOINTS), help=", ".join(CHECKPOINTS))
    parser.add_argument("--folder", type=Path, default=FOLDER / "quantized")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - CHECKPOINTS.keys():
        parser.error(f"unknown names: {', '.join(sorted(unknown))}")
    torch.set_grad_enabled(False)
    for name in arguments.names:
        with tempfile.TemporaryDirectory() as scratch:
            make(name, arguments.folder / name, Path(scratch))


if __name__ == "__main__":
    main()
