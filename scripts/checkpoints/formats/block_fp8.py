"""FP8 with a scale for each block, by transformers' quantizer."""

import re
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import load_file
from transformers.integrations import finegrained_fp8

from scripts.checkpoints.formats.base import Converted, roughen
from scripts.checkpoints.kinds import Settings

BLOCK_QUANTIZED = re.compile(r"(?<!eh)_proj(_with_mqa|_qkvz)?\.weight$")


def convert(source: Path, rows: int, columns: int, list_kept: bool, scale_dtype: str = "float32") -> Converted:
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
