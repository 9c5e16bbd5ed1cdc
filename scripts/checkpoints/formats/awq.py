"""AWQ, by AutoAWQ's rounding and packing. Its search for input scales is left out: that changes only the numbers."""

from pathlib import Path
from types import SimpleNamespace

import torch
from awq.models._config import AwqConfig
from awq.modules.linear.gemm import WQLinear_GEMM
from awq.quantize.quantizer import AwqQuantizer
from awq.utils.packing_utils import dequantize_gemm
from safetensors.torch import load_file

from scripts.checkpoints.formats.base import PROJECTION, Converted, as_linear, lopsided


def convert(source: Path, group: int) -> Converted:
    stored = load_file(source / "model.safetensors")
    dequantized = dict(stored)
    settings = SimpleNamespace(group_size=group, zero_point=True, w_bit=4)
    for key in filter(PROJECTION.search, sorted(stored)):
        weight, scales, zeros = AwqQuantizer.pseudo_quantize_tensor(settings, lopsided(stored.pop(key), group).half())
        packed = WQLinear_GEMM.from_linear(as_linear(weight), 4, group, scales=scales.T, zeros=zeros.T)
        stored |= packed.state_dict(prefix=key.removesuffix("weight"))
        dequantized[key] = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, group).T
        torch.testing.assert_close(dequantized[key].half(), weight)
    config = AwqConfig(q_group_size=group, modules_to_not_convert=["mlp.gate"]).to_transformers_dict()
    return Converted(config, stored, dequantized)
