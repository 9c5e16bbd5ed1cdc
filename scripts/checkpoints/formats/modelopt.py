"""NVIDIA's formats, by Model Optimizer's own calibration and export."""

import json
import re
import tempfile
from pathlib import Path
from typing import Any

import modelopt.torch.quantization as mtq
import torch
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.quantization.qtensor import NVFP4QTensor
from safetensors.torch import load_file

from scripts.checkpoints.formats.base import Converted, Tensors, load, magnify_cache, roughen

FILE = "hf_quant_config.json"
SCALE = re.compile(r"[._](weight|input|k|v)_scale(_2)?$")


def quantizers(preset: str, modules: str) -> list[dict[str, Any]]:
    """Those that a preset turns on, for the modules that match."""
    entries = [entry for entry in getattr(mtq, preset)["quant_cfg"] if "cfg" in entry]
    return [entry | {"quantizer_name": modules + entry["quantizer_name"], "enable": True} for entry in entries]


def dequantize(stored: Tensors, key: str) -> torch.Tensor:
    """Llama 4 and GPT-OSS have all their experts in one tensor, with the inputs first."""
    is_stacked = not key.endswith(".weight")
    scale_key = f"{key}_weight_scale" if is_stacked else f"{key}_scale"
    codes, scales = stored[key], stored[scale_key]
    if codes.dtype == torch.float8_e4m3fn:
        return codes.float() * (scales[:, None] if scales.ndim else scales)
    if is_stacked:
        codes, scales = codes.mT.contiguous(), scales.mT.contiguous()
    packed = NVFP4QTensor(torch.Size([*codes.shape[:-1], 2 * codes.shape[-1]]), torch.float32, codes)
    weight = packed.dequantize(scale=scales, double_scale=stored[f"{scale_key}_2"], block_sizes={-1: 16})
    return weight.mT if is_stacked else weight


def convert(source: Path, presets: dict[str, str], cache: bool = False, side_file: bool = False) -> Converted:
    """`presets` has the name of one of the library's configs for each pattern of modules."""
    model = load(source, torch.bfloat16)
    for name, weight in model.named_parameters():
        if name.endswith(("_proj", "_proj.weight")):
            weight.copy_(roughen(weight, 1, 16))
    entries = [{"quantizer_name": "*", "enable": False}]
    for modules, preset in presets.items():
        entries += quantizers(preset, modules)
    entries += [{"quantizer_name": name, "enable": False} for name in ("*router*", "*mlp.gate.*", "*embed_tokens*")]
    if cache:
        magnify_cache(model)
        entries += quantizers("FP8_KV_CFG", "")
    tokens = torch.randint(300, (32, 128))
    mtq.quantize(model, {"quant_cfg": entries, "algorithm": "max"}, lambda model: model(input_ids=tokens))
    with tempfile.TemporaryDirectory() as scratch:
        export_hf_checkpoint(model, export_dir=scratch)
        stored = {key: tensor.clone() for key, tensor in load_file(Path(scratch) / "model.safetensors").items()}
        described = json.loads((Path(scratch) / (FILE if side_file else "config.json")).read_text())

    dequantized = {key: tensor for key, tensor in stored.items() if not SCALE.search(key)}
    for key, tensor in dequantized.items():
        if tensor.dtype in (torch.uint8, torch.float8_e4m3fn):
            dequantized[key] = dequantize(stored, key)
    if side_file:
        return Converted(described, stored, dequantized, FILE)
    return Converted(described["quantization_config"], stored, dequantized)
