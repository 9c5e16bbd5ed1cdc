"""The published formats of quantized weights. Each is a function from a checkpoint's folder to its tensors."""

import json
import re
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import transformers
from compressed_tensors import quantization
from compressed_tensors.compressors import BaseCompressor, ModelCompressor
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import load_file
from transformers.integrations import finegrained_fp8
from transformers.integrations.mxfp4 import FP4_VALUES, convert_moe_packed_tensors
from transformers.quantizers.base import SequentialLlama4TextExperts

from scripts.checkpoints.kinds import Settings

Tensors = dict[str, torch.Tensor]
BLOCK_QUANTIZED = re.compile(r"(?<!eh)_proj(_with_mqa|_qkvz)?\.weight$")
MXFP4_KEPT = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]


class Converted(NamedTuple):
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


def block_fp8(source: Path, rows: int, columns: int, list_kept: bool, scale_dtype: str = "float32") -> Converted:
    scale_type = getattr(torch, scale_dtype)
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
    return Converted(settings, stored, dequantized)


def mxfp4(source: Path) -> Converted:
    """By the OCP specification: the 32 inputs of a group share a power of two, which puts their largest in [4, 8)."""
    stored = load_file(source / "model.safetensors")
    dequantized = dict(stored)
    for key in sorted(key for key in stored if re.search(r"experts\.\w+_proj$", key)):
        groups = roughen(stored.pop(key).mT, 1, 32).float().unflatten(-1, (-1, 32))
        exponents = groups.abs().amax(-1).log2().floor() - 2
        distances = (groups.abs() / 2 ** exponents[..., None])[..., None] - torch.tensor(FP4_VALUES[:8])
        codes = (distances.abs().argmin(-1) + 8 * (groups < 0)).byte()
        blocks, scales = codes[..., 0::2] | codes[..., 1::2] << 4, (exponents + 127).byte()
        stored |= {f"{key}_blocks": blocks, f"{key}_scales": scales}
        dequantized[key] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return Converted({"modules_to_not_convert": MXFP4_KEPT, "quant_method": "mxfp4"}, stored, dequantized)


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


def compressed(source: Path, preset: str, ignore: list[str], group: int = 0, cache: bool = False) -> Converted:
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
    return Converted(config, stored, stack_experts(dequantized))
