"""llm-compressor's formats, by compressed-tensors."""

import json
import re
import tempfile
from pathlib import Path
from typing import Any

import torch
from compressed_tensors import quantization
from compressed_tensors.compressors import BaseCompressor, ModelCompressor
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from transformers.quantizers.base import SequentialLlama4TextExperts

from scripts.checkpoints.formats.base import (
    Converted,
    Tensors,
    as_linear,
    input_of,
    load,
    lopsided,
    magnify_cache,
    roughen,
)
from scripts.checkpoints.kinds import Settings


def split_experts(model: Any) -> None:
    """compressed-tensors quantizes linear modules, which stacked experts are not."""
    for block in [module for module in model.modules() if type(module).__name__ == "Llama4TextMoe"]:
        stacked, block.experts = block.experts, SequentialLlama4TextExperts(model.config.text_config)
        for expert, both, down in zip(block.experts, stacked.gate_up_proj, stacked.down_proj, strict=True):
            expert.gate_proj.weight.data, expert.up_proj.weight.data = both.T.chunk(2)
            expert.down_proj.weight.data = down.T
    for block in [module for module in model.modules() if hasattr(getattr(module, "experts", None), "gate_up_proj")]:
        stacked, block.experts = block.experts, torch.nn.ModuleList()
        for both, down in zip(stacked.gate_up_proj, stacked.down_proj, strict=True):
            parts = zip(("gate_proj", "up_proj", "down_proj"), (*both.chunk(2), down), strict=True)
            block.experts.append(torch.nn.ModuleDict({name: as_linear(weight) for name, weight in parts}))


def stack_experts(weights: Tensors) -> Tensors:
    """Llama 4's. Other families' checkpoints have them one by one."""
    result = {key: tensor for key, tensor in weights.items() if not re.search(r"feed_forward\.experts\.\d", key)}
    for prefix in {key.split(".experts.")[0] + ".experts" for key in weights.keys() - result.keys()}:
        count = sum(key.startswith(prefix) for key in weights) // 3
        gate, up, down = (
            torch.stack([weights[f"{prefix}.{index}.{part}_proj.weight"].T for index in range(count)])
            for part in ("gate", "up", "down")
        )
        result |= {f"{prefix}.gate_up_proj": torch.cat([gate, up], -1), f"{prefix}.down_proj": down}
    return result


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


def observe(module: Any, weights: Any) -> None:
    """Sets the scales and zero points from each group's minimum and maximum."""
    group = weights.group_size or module.in_features
    if not weights.symmetric:
        module.weight.data = lopsided(module.weight, group)
    elif weights.strategy != "tensor":
        module.weight.data = roughen(module.weight, 1, group)
    global_scale = getattr(module, "weight_global_scale", None)
    if global_scale is not None:  # Fused parts each keep their own, which llm-compressor would make equal.
        global_scale.copy_(generate_gparam(module.weight.min(), module.weight.max()))
    sets = module.weight.reshape(*module.weight_scale.shape, -1)
    scales, zero_points = calculate_qparams(sets.amin(-1), sets.amax(-1), weights, global_scale)
    module.weight_scale.copy_(scales)
    if not weights.symmetric:
        module.weight_zero_point.copy_(zero_points)
    if hasattr(module, "input_global_scale"):
        module.input_global_scale.fill_(100)


def dequantize(module: Any, scheme: Any, format: str) -> torch.Tensor:
    """In float32. Products take the scale's type, and the library would round those of FP4 to bfloat16."""
    parts = module.state_dict()
    if parts["weight_scale"].dtype != torch.uint8:
        parts["weight_scale"] = parts["weight_scale"].float()
    global_scale = parts.pop("weight_global_scale", 1)  # Without it, bfloat16 holds each product exactly.
    return BaseCompressor.get_value_from_registry(format).decompress(parts, scheme)["weight"].float() / global_scale


def scatter_groups(stored: Tensors, dequantized: Tensors, weights: Any) -> None:
    """The act-order `group`, which the library no longer writes: `weight_g_idx` has the group of each column."""
    orders: Tensors = {}
    for name in [key.removesuffix(".weight_packed") for key in stored if key.endswith(".weight_packed")]:
        shape = dequantized[f"{name}.weight"].shape
        order = orders.setdefault(input_of(name), torch.randperm(shape[1]))
        codes = unpack_from_int32(stored[f"{name}.weight_packed"], weights.num_bits, shape)
        stored[f"{name}.weight_packed"] = pack_to_int32(codes[:, order], weights.num_bits)
        stored[f"{name}.weight_g_idx"] = (order // weights.group_size).int()
        dequantized[f"{name}.weight"] = dequantized[f"{name}.weight"][:, order]


def convert(
    source: Path,
    preset: str,
    ignore: list[str],
    weights: Settings | None = None,
    cache: bool = False,
    act_order: bool = False,
) -> Converted:
    """llm-compressor's steps, with its default observer. `weights` has changes to the preset's."""
    model = load(source, torch.bfloat16)
    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = scheme.weights.model_copy(update=weights)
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
        observe(module, scheme.weights)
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
    dequantized = {
        key: tensor for key, tensor in stored.items() if not re.search("_(scale|zero_point|packed|shape)$", key)
    }
    for name, module in linears.items():
        dequantized[f"{name}.weight"] = dequantize(module, scheme, config["format"])
    if act_order:
        scatter_groups(stored, dequantized, scheme.weights)
        config["config_groups"]["group_0"]["weights"]["actorder"] = "group"
    return Converted(config, stored, stack_experts(dequantized))
