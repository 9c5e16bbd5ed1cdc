"""AutoRound's own format, by its rounding and export. Its tuning is left out: that changes only the numbers."""

import json
import tempfile
from pathlib import Path

import torch
from auto_round import AutoRound
from auto_round_extension.torch.qlinear_torch_zp import QuantLinear
from safetensors.torch import load_file

from scripts.checkpoints.formats.base import Converted, Tensors
from scripts.checkpoints.kinds import COMMITTED, Settings

PARTS = ("qweight", "qzeros", "scales")


def dequantize(stored: Tensors, module: str, shape: torch.Size, group: int) -> torch.Tensor:
    """What the library's layer makes of an identity matrix, in float32."""
    outputs, inputs = shape
    bits = 32 * len(stored[f"{module}.qweight"]) // inputs
    layer = QuantLinear(bits, group, inputs, outputs, bias=False)
    layer.load_state_dict({part: stored[f"{module}.{part}"] for part in PARTS})
    return layer.float()(torch.eye(inputs)).T


def convert(source: Path, group: int, layer_config: Settings) -> Converted:
    tokenizer = str(COMMITTED / "tokenizer")
    settings = {"bits": 4, "group_size": group, "iters": 0, "disable_opt_rtn": True, "enable_torch_compile": False}
    quantizer = AutoRound(str(source), tokenizer, layer_config=layer_config, device_map="cpu", **settings)
    with tempfile.TemporaryDirectory() as scratch:
        quantizer.quantize_and_save(scratch, format="auto_round:auto_gptq")
        (config,) = Path(scratch).rglob("config.json")
        stored = {key: tensor.clone() for key, tensor in load_file(config.parent / "model.safetensors").items()}
        described = json.loads(config.read_text())["quantization_config"]
    dequantized = load_file(source / "model.safetensors")
    for key, weight in dequantized.items():
        if key not in stored:
            dequantized[key] = dequantize(stored, key.removesuffix(".weight"), weight.shape, group)
    return Converted(described, stored, dequantized)
