"""The files that the servers need: model folders for dummy weights, and random adapters."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import tokenizers
from safetensors.numpy import save_file

from podserve.bench.model_folder import write_model_folder
from podserve.common.checkpoint.lora import CONFIG, WEIGHTS

END_TOKEN = "<|end|>"
# Calls are in Hermes' format.
TEMPLATE = """{% if tools %}{{ tools | tojson }}{% endif %}
{% for message in messages %}{{ message.content }}
{%- for call in message.tool_calls %}<tool_call>
{{ call.function | tojson }}
</tool_call>{% endfor %}{{ eos_token }}{% endfor %}"""
ADAPTER_RANK = 32


def write_chat_folder(folder: Path, config: Mapping[str, Any], tokenizer_file: Path | None) -> None:
    """With an end token and a template. A mask's cost depends on the vocabulary, so a real tokenizer is better."""
    write_model_folder(folder, dict(config) | {"vocab_size": config["vocab_size"] - 1})
    tokenizer = tokenizers.Tokenizer.from_file(str(tokenizer_file or folder / "tokenizer.json"))
    tokenizer.add_special_tokens([END_TOKEN])
    if tokenizer.get_vocab_size() > config["vocab_size"]:
        raise SystemExit(f"The tokenizer has more than the shape's {config['vocab_size']} tokens.")
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": END_TOKEN, "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "config.json").write_text(json.dumps(dict(config)))


def write_adapters(root: Path, config: Mapping[str, Any], count: int) -> list[str]:
    """For all seven projections of a Llama. Returns them as NAME=PATH. They are copies, which no server looks for."""
    hidden, wide = config["hidden_size"], config["intermediate_size"]
    kv = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    shapes = {
        "self_attn.q_proj": (hidden, hidden),
        "self_attn.k_proj": (kv, hidden),
        "self_attn.v_proj": (kv, hidden),
        "self_attn.o_proj": (hidden, hidden),
        "mlp.gate_proj": (wide, hidden),
        "mlp.up_proj": (wide, hidden),
        "mlp.down_proj": (hidden, wide),
    }
    rng, tensors = np.random.default_rng(0), {}
    for module, (outputs, inputs) in shapes.items():
        for name, shape in ("lora_A", (ADAPTER_RANK, inputs)), ("lora_B", (outputs, ADAPTER_RANK)):
            tensor = rng.normal(0, 0.01, shape).astype(ml_dtypes.bfloat16)
            for layer in range(config["num_hidden_layers"]):
                tensors[f"base_model.model.model.layers.{layer}.{module}.{name}.weight"] = tensor
    first = root / "0"
    first.mkdir(parents=True)
    save_file(tensors, first / WEIGHTS)
    (first / CONFIG).write_text(json.dumps({"peft_type": "LORA", "r": ADAPTER_RANK, "lora_alpha": ADAPTER_RANK}))
    for number in range(1, count):
        shutil.copytree(
            first, root / str(number), copy_function=lambda source, target: Path(target).hardlink_to(source)
        )
    return [f"adapter-{number}={root / str(number)}" for number in range(count)]
