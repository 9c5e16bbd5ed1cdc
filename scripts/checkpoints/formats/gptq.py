"""GPTQ, by GPTQModel's solver and packing. Each matrix is calibrated on random inputs of unlike sizes."""

import json
import tempfile
from pathlib import Path
from typing import Any

import torch
from gptqmodel import QuantizeConfig
from gptqmodel.nn_modules.qlinear.torch import TorchLinear
from gptqmodel.quantization.gptq import GPTQ
from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module
from safetensors.torch import load_file

from scripts.checkpoints.formats.base import PROJECTION, Converted, Tensors, as_linear, input_of, lopsided

FILE = "quantize_config.json"


def quantize(weight: torch.Tensor, inputs: torch.Tensor, config: Any) -> Any:
    linear = as_linear(weight.half())
    solver = GPTQ(linear, config)
    solver.quantizer.configure(perchannel=True)
    solver.add_batch(inputs, linear(inputs))
    rounded, scales, zeros, g_idx, *_ = solver.quantize()
    packed = TorchLinear(config.bits, config.group_size, config.sym, config.desc_act, *weight.shape[::-1])
    packed.pack_original(as_linear(rounded), scales, zeros, g_idx)
    return packed


def dequantize(packed: Any) -> torch.Tensor:
    """The library's result for scales of 1, which is exact, times the scales in float32."""
    scales, packed.scales = packed.scales, torch.ones_like(packed.scales)
    packed.post_init()
    steps, packed.scales = packed.dequantize_weight(), scales
    return (steps.float() * scales[packed.g_idx.long()].float()).T


def convert(source: Path, side_file: bool = False, **settings: Any) -> Converted:
    """`settings` are those of GPTQModel's `QuantizeConfig`."""
    settings["act_group_aware"] = False
    config, stored = QuantizeConfig(**settings), load_file(source / "model.safetensors")
    dequantized = dict(stored)
    inputs: Tensors = {}
    for key in filter(PROJECTION.search, sorted(stored)):
        module, width = key.removesuffix(".weight"), stored[key].shape[1]
        changes = config.dynamic_get(module)
        if changes is False:
            continue
        own = QuantizeConfig(**settings | {"dynamic": None} | (changes or {}))
        seen = inputs.setdefault(input_of(module), (torch.randn(1, 512, width) * (0.5 + torch.rand(width))).half())
        packed = quantize(lopsided(stored.pop(key), config.group_size), seen, own)
        dequantized[key] = dequantize(packed)
        if config.format == "gptq":
            convert_gptq_v2_to_v1_format_module(packed, own)
        stored |= {f"{module}.{name}": getattr(packed, name) for name in ("qweight", "qzeros", "scales", "g_idx")}
    with tempfile.TemporaryDirectory() as scratch:
        config.save_pretrained(scratch)
        described = json.loads((Path(scratch) / FILE).read_text())
    described.pop("meta", None)  # It has the paths and the settings of this run.
    return Converted(described, stored, dequantized, FILE if side_file else None)
