"""Makes a small random checkpoint with the tensor names and config.json of a published one."""

import copy
import json
import math
import re
import zlib
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file

from scripts.checkpoints.expected import (
    ATTEMPTS,
    draw_cases,
    expect,
    log_probabilities,
    require_difference,
    save_config,
    save_lines,
    token_logprobs,
)
from scripts.checkpoints.kinds import Family, Settings

STATE_AGE = 40
VISION = re.compile("vision|visual|multi_modal|mm_projector")
TRAINED_BUFFERS = ("e_score_correction_bias", "layer_scalar")
NORMS_THAT_ADD_ONE = re.compile("(Gemma[23]|Qwen(3Next|3_5|4).*)RMSNorm")


def seed_by_name(folder: Path) -> None:
    """So that each checkpoint can be made alone."""
    torch.manual_seed(zlib.crc32(folder.name.encode()))


def configure(recipe: Family, settings: Settings) -> Any:
    """Under its class's own model type, by which transformers fuses and splits experts: it does not know kimi_k2."""
    kind = getattr(transformers, recipe.architecture).config_class
    return kind.from_dict(copy.deepcopy(settings) | {"model_type": kind.model_type})


def build(recipe: Family, change: Settings | None = None) -> Any:
    kind, config = getattr(transformers, recipe.architecture), configure(recipe, recipe.config(change))
    return kind._from_config(config, dtype=torch.float32, attn_implementation="eager").eval()


def tensors(model: Any) -> dict[str, torch.Tensor]:
    buffers = {name: buffer for name, buffer in model.named_buffers() if name.endswith(TRAINED_BUFFERS)}
    return dict(model.named_parameters()) | buffers


def draw(model: Any, name: str, shape: torch.Size) -> torch.Tensor:
    module = model.get_submodule(name.rpartition(".")[0])
    noise = torch.randn(shape)
    if name.endswith("A_log"):  # The slowest head remembers hundreds of tokens, the fastest a few.
        return torch.linspace(math.log(0.003), math.log(0.2), shape[0])[torch.randperm(shape[0])] + noise * 0.2
    if name.endswith("e_score_correction_bias"):  # Positive, as some routers mask groups with 0 and some with -inf.
        return torch.rand(shape) * 0.3
    if name.endswith(".D"):
        return 1 + noise * 0.5
    if name.endswith(("layer_scalar", "router.scale", "per_expert_scale")):
        return 1 + noise * 0.2
    if name.endswith("conv1d.weight"):
        return noise * 0.5
    if noise.ndim > 1:
        transposed = type(module).__name__ in ("Llama4TextExperts", "GptOssExperts")
        if name.endswith("bias"):
            return noise * 0.3
        return noise * 1.5 * shape[1 if transposed else -1] ** -0.5
    if "Norm" not in type(module).__name__:
        return noise * (0.6 if name.endswith("dt_bias") else 0.3)
    scale = 1 + noise * 0.3
    if model.config.tie_word_embeddings and name.endswith("model.norm.weight"):
        scale[::2] *= -1  # Or a tied head would mostly repeat the last token.
    return scale - 1 if NORMS_THAT_ADD_ONE.fullmatch(type(module).__name__) else scale


def randomize(model: Any, recipe: Family) -> None:
    """Values are exact in bfloat16, in which they are stored."""
    for name, tensor in tensors(model).items():
        gain = math.prod(factor for end, factor in recipe.gains.items() if name.endswith(end))
        tensor.copy_((draw(model, name, tensor.shape) * gain).bfloat16())


def draw_weights(model: Any, recipe: Family, name: str) -> list[dict[str, Any]]:
    """Gives the model new weights until all its cases are varied and decisive, and returns those."""
    for _ in range(ATTEMPTS):
        randomize(model, recipe)
        if cases := draw_cases(model, planted=recipe.planted):
            return cases
    raise SystemExit(f"{name}: no draw of weights was decisive.")


def forget(mixer: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: torch.Tensor) -> torch.Tensor:
    """A hook that makes a recurrent layer's last outputs forget tokens that are at least STATE_AGE older."""
    hidden = args[0] if args else kwargs["hidden_states"]
    recent = mixer.forward(hidden[:, STATE_AGE:])
    return torch.cat([output[:, : 2 * STATE_AGE], recent[:, STATE_AGE:]], dim=1)


def check_features(model: Any, recipe: Family, name: str, tokens: list[int]) -> None:
    """Fails unless each feature, each tensor of the text model and each old recurrent state shows in the results."""
    baseline = log_probabilities(model, tokens)

    def variant(change: Settings | None = None) -> Any:
        other = build(recipe, change)
        other.load_state_dict(model.state_dict(), strict=False)  # A change may add or remove tensors.
        return other

    for change in recipe.ablations:
        require_difference(baseline, variant(change), tokens, f"{name}: {change}")
    for attribute, value in recipe.constants.items():
        other = variant()
        for module in other.modules():
            if hasattr(module, attribute):
                setattr(module, attribute, value)
        require_difference(baseline, other, tokens, f"{name}: {attribute} = {value}")
    for key, tensor in tensors(model).items():
        if not VISION.search(key):
            kept = tensor.clone()
            tensor.zero_()
            require_difference(baseline, model, tokens, f"{name}: zeroing {key}")
            tensor.copy_(kept)
    for key, module in model.named_modules():
        if hasattr(module, "A_log"):
            with module.register_forward_hook(forget, with_kwargs=True):
                require_difference(baseline, model, tokens, f"{name}: the old state of {key}")


def prediction_layer(config: Settings, weights: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Tensors for predicting further tokens, which are published, but which transformers neither saves nor runs."""
    if config["model_type"] == "qwen3_next" or config.get("mtp_num_hidden_layers"):
        prefix, block = "mtp.", "layers.0."
        norms, tables, merge = ["norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"], [], "fc"
    elif config["model_type"] == "nemotron_h":
        return nemotron_prediction_layer(config, weights)
    elif config.get("num_nextn_predict_layers"):
        prefix, block = f"model.layers.{config['num_hidden_layers']}.", ""
        norms, tables, merge = ["enorm", "hnorm", "shared_head.norm"], ["embed_tokens", "shared_head.head"], "eh_proj"
    else:
        return {}
    width, last = config["hidden_size"], f"model.layers.{config['num_hidden_layers'] - 1}."
    shapes = {key.replace(last, block): tuple(weights[key].shape) for key in sorted(weights) if key.startswith(last)}
    shapes |= {f"{norm}.weight": (width,) for norm in norms}
    shapes |= {f"{table}.weight": (config["vocab_size"], width) for table in tables}
    shapes[f"{merge}.weight"] = (width, 2 * width)
    return {prefix + key: torch.randn(shape).bfloat16() for key, shape in shapes.items()}


def nemotron_prediction_layer(config: Settings, weights: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Each of its parts is a layer of its own, like the model's first of that type."""
    if not config.get("num_nextn_predict_layers"):
        return {}
    width = config["hidden_size"]
    shapes = {f"{norm}.weight": (width,) for norm in ("0.enorm", "0.hnorm", "1.final_layernorm")}
    tensors = {key: torch.randn(shape) for key, shape in shapes.items()}
    tensors["0.eh_proj.weight"] = torch.randn(width, 2 * width)
    for index, layer_type in enumerate(config["mtp_layers_block_type"]):
        like = f"backbone.layers.{config['layers_block_type'].index(layer_type)}."
        for key in sorted(weights):
            if key.startswith(like):
                tensors[key.replace(like, f"{index}.")] = torch.randn(weights[key].shape)
    return {f"mtp.layers.{key}": tensor.bfloat16() for key, tensor in tensors.items()}


def stale_buffers(config: Settings) -> dict[str, torch.Tensor]:
    """Kimi K2 is published with RoPE frequencies in every layer, of a size that does not fit its heads."""
    if config["model_type"] != "kimi_k2":
        return {}
    layers = range(config["num_hidden_layers"])
    return {f"model.layers.{layer}.self_attn.rotary_emb.inv_freq": torch.rand(3).bfloat16() for layer in layers}


def stale_projections(config: Settings) -> dict[str, torch.Tensor]:
    """Gemma 4's layers that share KV are published with the projections that they do not use."""
    layers = range(config["num_hidden_layers"] - config.get("num_kv_shared_layers", 0), config["num_hidden_layers"])
    names = (f"layers.{layer}.self_attn.{name}" for layer in layers for name in ("k_proj", "v_proj", "k_norm"))
    return {f"model.language_model.{name}.weight": torch.rand(3).bfloat16() for name in names}


def write(model: Any, recipe: Family, folder: Path) -> set[str]:
    """Returns the names of the tensors that transformers has no use for."""
    copy.deepcopy(model).bfloat16().save_pretrained(folder, save_original_format=not recipe.stacked_experts)
    weights = {}
    for key, tensor in load_file(folder / "model.safetensors").items():
        for pattern, published in recipe.renames.items():
            key = re.sub(pattern, published, key)
        weights[key] = tensor.clone()  # The file is mapped, and about to be replaced.
    text_config = recipe.config().get("text_config", recipe.config())
    extra = prediction_layer(text_config, weights) | stale_buffers(text_config) | stale_projections(text_config)
    weights |= extra
    weights |= {key: tensor.float() for key, tensor in weights.items() if "e_score_correction" in key}
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    save_config(folder / "config.json", recipe.config())
    return set(extra)


def check_written(recipe: Family, folder: Path, cases: list[dict[str, Any]], extra: set[str]) -> None:
    config = configure(recipe, json.loads((folder / "config.json").read_text()))
    loaded, report = getattr(transformers, recipe.architecture).from_pretrained(
        folder, config=config, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    # Loading fuses the prediction layer's experts, under names that the file does not have.
    fused = {re.sub(r"\.\d+\.(up|down)_proj\.weight$", r".\1_proj", key).replace(".up_", ".gate_up_") for key in extra}
    unused = set(report["unexpected_keys"]) - extra - fused
    if unused or report["missing_keys"] or report["mismatched_keys"]:
        raise SystemExit(f"{folder.name} does not load back: {report}")
    same = build(recipe, recipe.idle)
    same.load_state_dict(loaded.state_dict())
    for model, problem in ((loaded, "once loaded back"), (same, f"with {recipe.idle}")):
        for case in cases:
            again = expect(model, case["prompt"], case["output"])
            if max(abs(a - b) for a, b in zip(again["logprobs"], case["logprobs"], strict=True)) > 2e-5:
                raise SystemExit(f"{folder.name} gives other results {problem}.")


def write_variant(model: Any, recipe: Family, folder: Path, prompt: list[int]) -> None:
    """Only a prompt is scored, since transformers leaves `time_step_limit` out when it decodes."""
    variant = build(recipe, recipe.variant)
    variant.load_state_dict(model.state_dict())
    table = log_probabilities(variant, prompt)
    require_difference(table, model, prompt, f"{folder.name}: {recipe.variant}")
    results = {"change": recipe.variant, "prompt": prompt, "logprobs": token_logprobs(table, prompt)}
    (folder / "variant.json").write_text(json.dumps(results) + "\n")


def make(recipe: Family, folder: Path) -> None:
    model = build(recipe)
    seed_by_name(folder)
    cases = draw_weights(model, recipe, folder.name)
    check_features(model, recipe, folder.name, cases[3]["prompt"])
    extra = write(model, recipe, folder)
    check_written(recipe, folder, cases, extra)
    if recipe.variant:
        write_variant(model, recipe, folder, cases[2]["prompt"])
    save_lines(folder / "expected.jsonl", cases)
