"""Mistral's FP8, as its published tensors are described: one scale for each matrix, and one for its inputs."""

import re
from pathlib import Path

import torch
from safetensors.torch import load_file

from scripts.checkpoints.formats.base import Converted, roughen

QUANTIZED = re.compile(r"^language_model\..*_proj(_with_mqa)?(\.weight)?$")
FP8 = torch.float8_e4m3fn


def convert(source: Path) -> Converted:
    weights = load_file(source / "model.safetensors")
    stored, dequantized = dict(weights), dict(weights)
    for key in filter(QUANTIZED.search, sorted(weights)):
        weight = roughen(weights[key], *weights[key].shape[-2:]).float()
        has_experts = weight.ndim == 3
        scale = (weight.abs().amax((-2, -1), keepdim=has_experts) / torch.finfo(FP8).max).bfloat16()
        codes = (weight / scale).clamp(torch.finfo(FP8).min, torch.finfo(FP8).max).to(FP8)
        of_inputs = f"{key}_activation_scale" if has_experts else key.replace(".weight", ".activation_scale")
        stored |= {key: codes, f"{key}_scale_inv": scale, of_inputs: torch.rand(weight.shape[:-2]).bfloat16()}
        dequantized[key] = codes.float() * scale.float()
    kept = ["model.vision_tower", "model.multi_modal_projector", "lm_head"]
    config = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None, "dequantize": False}
    return Converted(config | {"modules_to_not_convert": kept}, stored, dequantized)
