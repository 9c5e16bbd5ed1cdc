"""Writes each kind of head with random weights, beside a copy of a small checkpoint."""

import functools
import json
import re
from typing import NamedTuple

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from support import VOCAB_SIZE, copy_checkpoint, edit_json
from support.heads import reference
from support.heads.layers import Weights


class Pair(NamedTuple):
    folder: object  # of the model
    speculation: dict
    reference: reference.Head


def random_tensors(shapes):
    """Matrices keep about the scale of their inputs, and no norm is close to doing nothing."""
    rng, tensors = np.random.default_rng(0), {}
    for name, shape in sorted(shapes.items()):
        if name.endswith("bias"):
            values = rng.normal(0, 0.2, shape)
        elif len(shape) == 1:
            values = rng.uniform(0.5, 1.5, shape)
        else:
            values = rng.normal(0, 1.5 / np.sqrt(shape[-1]), shape)
        tensors[name] = values.astype(ml_dtypes.bfloat16)
    return tensors


def write(folder, tensors, config=None):
    folder.mkdir(exist_ok=True)
    for file in folder.glob("model*.safetensors*"):
        file.unlink()
    save_file(tensors, folder / "model.safetensors")
    if config:
        (folder / "config.json").write_text(json.dumps(config))
    return folder


def shapes_under(tensors, prefix, new_prefix):
    return {new_prefix + name.removeprefix(prefix): tensors[name].shape for name in tensors if name.startswith(prefix)}


def mtp(name, root):
    """The prediction layers are made like the model's own. DeepSeek's and GLM's also hold copies of two tables."""
    folder = copy_checkpoint("qwen2" if name == "mimo" else name, root / "model")
    if name == "mimo":
        edit_json(
            folder / "config.json",
            model_type="mimo",
            architectures=["MiMoForCausalLM"],
            layer_types=...,
            use_sliding_window=False,
        )
    config, tensors = reference.read_config(folder), Weights.read(folder).tensors
    size, last, copies = config["hidden_size"], config.get("num_hidden_layers"), {}
    if name == "mimo":
        prefix, norms, join = "model.mtp_layers.0.", "token_layernorm hidden_layernorm final_layernorm", "input_proj"
        shapes = shapes_under(tensors, "model.layers.0.", prefix)
    elif name.startswith("nemotron"):
        prefix, norms, join = "mtp.layers.", "0.enorm 0.hnorm 1.final_layernorm", "0.eh_proj"
        shapes = shapes_under(tensors, "backbone.layers.2.", "mtp.layers.0.")
        shapes |= shapes_under(tensors, "backbone.layers.1.", "mtp.layers.1.")
    elif name.startswith("qwen3"):
        prefix, norms, join = "mtp.", "pre_fc_norm_embedding pre_fc_norm_hidden norm", "fc"
        with_attention = next(key.partition("self_attn")[0] for key in tensors if re.match(r"model.*self_attn", key))
        shapes = shapes_under(tensors, with_attention, "mtp.layers.0.")
    else:
        prefix, norms, join = f"model.layers.{last}.", "enorm hnorm shared_head.norm", "eh_proj"
        shapes = shapes_under(tensors, f"model.layers.{last - 1}.", prefix)
        copies[f"{prefix}embed_tokens.weight"] = tensors["model.embed_tokens.weight"]
        copies[f"{prefix}shared_head.head.weight"] = tensors["lm_head.weight"]
    shapes |= {f"{prefix}{norm}.weight": (size,) for norm in norms.split()}
    shapes[f"{prefix}{join}.weight"] = size, 2 * size
    write(folder, tensors | random_tensors(shapes) | copies)
    return Pair(folder, {"method": "mtp"}, reference.MTP(folder))


def mlp_shapes(layer, size, inner):
    return {f"{layer}.mlp.{name}_proj.weight": (inner, size) for name in ("gate", "up")} | {
        f"{layer}.mlp.down_proj.weight": (size, inner)
    }


def eagle3(root, layers=(2, 5, 8), layer="midlayer", size=18, rows=100, embedding=False, lm_head=True, **keys):
    """For the model with 11 layers of size 18. `layers` are those whose inputs the `keys` name."""
    folder = copy_checkpoint("deep", root / "model")
    config = {"model_type": "llama", "vocab_size": VOCAB_SIZE, "hidden_size": size, "intermediate_size": 40}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 8}
    config |= {"rms_norm_eps": 1e-3, "rope_theta": 500.0, "max_position_embeddings": 16, "tie_word_embeddings": False}
    if "speculators_model_type" in keys:
        config = {"architectures": ["Eagle3Speculator"], "transformer_layer_config": config}
    config = {"architectures": ["LlamaForCausalLM"], "draft_vocab_size": rows} | config | keys

    shapes = {"fc.weight": (size, 18 * len(layers)), "norm.weight": (size,), **mlp_shapes(layer, size, 40)}
    shapes |= {
        f"{layer}.{norm}.weight": (size,) for norm in ("hidden_norm", "input_layernorm", "post_attention_layernorm")
    }
    shapes |= {
        f"{layer}.self_attn.{name}_proj.weight": (width, 2 * size)
        for name, width in zip("qkv", (48, 16, 16), strict=True)
    }
    shapes[f"{layer}.self_attn.o_proj.weight"] = size, 48
    if lm_head:
        shapes["lm_head.weight"] = rows, size
    if embedding:
        shapes["embed_tokens.weight"] = VOCAB_SIZE, size
    if keys.get("norm_before_fc"):
        shapes["input_norm.weight"] = (18 * len(layers),)
    if keys.get("fc_norm"):
        shapes |= {f"fc_norm.{index}.weight": (18,) for index in range(len(layers))}
    tensors = random_tensors(shapes)
    if rows < VOCAB_SIZE:
        kept = np.sort(np.random.default_rng(1).permutation(VOCAB_SIZE)[:rows])
        tensors |= {"d2t": kept - np.arange(rows), "t2d": np.isin(np.arange(VOCAB_SIZE), kept)}
    head = write(root / "head", tensors, config)
    return Pair(folder, {"model": str(head)}, reference.Eagle3(folder, head, layers))


def assistant(name, root, heads, clustered):
    folder = copy_checkpoint(name, root / "model")
    target, size = reference.read_config(folder), 12
    same = "model_type vocab_size head_dim global_head_dim num_key_value_heads num_global_key_value_heads"
    same += " attention_k_eq_v sliding_window rope_parameters"
    kinds = ["sliding_attention", "sliding_attention", "full_attention"]
    text = {key: target[key] for key in same.split() if key in target}
    text |= {"hidden_size": size, "intermediate_size": 20, "num_attention_heads": heads, "layer_types": kinds}
    text |= {"num_hidden_layers": 3, "num_kv_shared_layers": 3, "hidden_size_per_layer_input": 0}
    config = {"model_type": target["model_type"].replace("text", "assistant"), "text_config": text}
    config |= {"backbone_hidden_size": 32, "tie_word_embeddings": True, "use_ordered_embeddings": clustered}
    config |= {"num_centroids": 20, "centroid_intermediate_top_k": 10}

    shapes = {"pre_projection.weight": (size, 64), "post_projection.weight": (32, size)}
    shapes |= {"model.embed_tokens.weight": (VOCAB_SIZE, size), "model.norm.weight": (size,)}
    for index, kind in enumerate(kinds):
        layer, head_dim = f"model.layers.{index}", target["global_head_dim" if kind == "full_attention" else "head_dim"]
        for norm in "input", "post_attention", "pre_feedforward", "post_feedforward":
            shapes[f"{layer}.{norm}_layernorm.weight"] = (size,)
        shapes |= mlp_shapes(layer, size, 20) | {f"{layer}.layer_scalar": (1,)}
        shapes[f"{layer}.self_attn.q_proj.weight"] = heads * head_dim, size
        shapes[f"{layer}.self_attn.q_norm.weight"] = (head_dim,)
        shapes[f"{layer}.self_attn.o_proj.weight"] = size, heads * head_dim
    ordering = {}
    if clustered:
        shapes["masked_embedding.centroids.weight"] = 20, size
        ordering["masked_embedding.token_ordering"] = np.random.default_rng(1).permutation(VOCAB_SIZE)
    head = write(root / "head", random_tensors(shapes) | ordering, config)
    return Pair(folder, {"method": "mtp", "model": str(head)}, reference.Gemma4Assistant(folder, head))


MTP_MODELS = (
    "deepseek-v3",
    "glm4-moe",
    "glm4-moe-lite",
    "qwen3-next",
    "qwen3.5",
    "qwen3.5-moe",
    "nemotron-latent",
    "mimo",
)
SPECULATORS = {"layer": "layers.0", "embedding": True, "speculators_model_type": "eagle3"}
# Each writes a `Pair` into a folder.
HEADS = {
    **{name: functools.partial(mtp, name) for name in MTP_MODELS},
    "eagle3": eagle3,
    "eagle3 of speculators": functools.partial(
        eagle3,
        **SPECULATORS,
        layers=(1, 4, 11),
        eagle_aux_hidden_state_layer_ids=[1, 4, 11],
        norm_before_residual=True,
        norm_before_fc=True,
    ),
    "eagle3, narrow": functools.partial(
        eagle3, size=12, embedding=True, target_hidden_size=18, fc_norm=True, norm_output=True
    ),
    "eagle3 without tables": functools.partial(
        eagle3,
        layers=(1, 7, 10),
        eagle_config={"eagle_aux_hidden_state_layer_ids": [0, 6, 9], "use_aux_hidden_state": True},
        rows=VOCAB_SIZE,
        lm_head=False,
    ),
    "assistant": functools.partial(assistant, "gemma4-unified", heads=4, clustered=False),
    "assistant, clustered": functools.partial(assistant, "gemma4-shared", heads=2, clustered=True),
}
