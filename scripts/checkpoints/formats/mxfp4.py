"""GPT-OSS's experts."""

import re
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers.integrations.mxfp4 import FP4_VALUES, convert_moe_packed_tensors

from scripts.checkpoints.formats.base import Converted, roughen

MXFP4_KEPT = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]


def convert(source: Path) -> Converted:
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
