"""The keys that most families share."""

from collections.abc import Iterable, Mapping
from typing import Any

from podserve.config.errors import SetupError
from podserve.config.families.keys import refusal
from podserve.config.mixers import AttentionSpec
from podserve.config.mlps import Activation, ExpertsSpec, MlpSpec, Routing
from podserve.config.model import LayerSpec, ModelSpec, Norm
from podserve.config.namings import BY_METHOD, NAMINGS
from podserve.config.rope import read_rope

Config = Mapping[str, Any]

ACTIVATIONS: dict[str, Activation] = {
    "silu": "swiglu",
    "swish": "swiglu",
    "gelu_pytorch_tanh": "geglu",
    "relu2": "relu2",
}
WINDOW_KEYS = "layer_types sliding_window use_sliding_window"
GROUPED_ROUTING_KEYS = "n_routed_experts num_experts_per_tok norm_topk_prob routed_scaling_factor n_group topk_group"
GROUPED_ROUTING_FIXED = {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}


def refuse_windows(config: Config) -> None:
    """For a family that has none. A conversion from another may leave one behind that is off, or too wide to matter."""
    if set(config.get("layer_types") or ()) - {"full_attention"}:
        raise refusal("config.json", "layer_types", config["layer_types"])
    window = config.get("sliding_window")
    if window and config.get("use_sliding_window", True) and window < config["max_position_embeddings"]:
        raise refusal("config.json", "sliding_window", window)


def check_divides(parts: int, parts_name: str, whole: int, whole_name: str) -> None:
    if parts < 1 or whole % parts:
        raise SetupError(f"config.json has {whole} {whole_name}, which {parts} {parts_name} do not divide.")


def attention(config: Config, window: int | None = None, **features: Any) -> AttentionSpec:
    heads = config["num_attention_heads"]
    kv_heads = config.get("num_key_value_heads") or heads
    check_divides(kv_heads, "KV heads", heads, "attention heads")
    head_dim = config.get("head_dim") or config["hidden_size"] // heads
    bias = config.get("attention_bias", False)
    features = {"qkv_bias": bias, "output_bias": bias, **features}
    rope = features.pop("rope") if "rope" in features else read_rope(config, head_dim)
    return AttentionSpec(heads, kv_heads, head_dim, rope, window, **features)


def mlp(config: Config, width: str = "intermediate_size", bias: bool = False, key: str = "hidden_act") -> MlpSpec:
    """`key` names the activation."""
    if (name := config.get(key, "silu")) not in ACTIVATIONS:
        raise SetupError(f"{key} {name!r} is not supported. Supported: {', '.join(ACTIVATIONS)}.")
    return MlpSpec(config[width], bias, ACTIVATIONS[name])


def experts(count: int, expert: MlpSpec, routing: Routing, **shared: Any) -> ExpertsSpec:
    check_divides(routing.groups, "groups", count, "experts")
    if not 0 < routing.chosen <= (eligible := count // routing.groups * min(routing.chosen_groups, routing.groups)):
        raise SetupError(f"config.json gives a token {routing.chosen} experts, and {eligible} to choose from.")
    return ExpertsSpec(count, expert, routing, **shared)


def grouped_routing(config: Config) -> Routing:
    return Routing(
        config["num_experts_per_tok"],
        "sigmoid",
        normalized=config.get("norm_topk_prob", True),
        scale=config["routed_scaling_factor"],
        corrected=True,
        groups=config["n_group"] or 1,
        chosen_groups=config["topk_group"] or 1,
    )


def layer_types(config: Config, usual: str, period: int = 0) -> list[str]:
    """Unless the config lists them, the last of each `period` layers has full attention."""
    count = config["num_hidden_layers"]
    if not (kinds := config.get("layer_types")):
        return ["full_attention" if period and (index + 1) % period == 0 else usual for index in range(count)]
    if len(kinds) != count or not set(kinds) <= {usual, "full_attention"}:
        raise SetupError(f"layer_types in config.json must name {usual} or full_attention for each of {count} layers.")
    return kinds


def windows(config: Config, period: int = 0) -> list[int | None]:
    kinds = layer_types(config, "sliding_attention", period)
    return [config["sliding_window"] if kind == "sliding_attention" else None for kind in kinds]


def model(
    config: Config, architecture: str, layers: Iterable[LayerSpec], norm_offset: float = 0, **features: Any
) -> ModelSpec:
    if not (layers := tuple(layers)):
        raise SetupError("config.json describes a model with no layers.")
    reaches = [rope.reach for layer in layers if (rope := getattr(layer.mixer, "rope", None))]
    quantization = config.get("quantization_config")  # config/published.py checks it.
    method = str(quantization.get("quant_method")) if isinstance(quantization, Mapping) else ""
    return ModelSpec(
        model_type=config["model_type"],
        architecture=architecture,
        naming=BY_METHOD.get((architecture, method), NAMINGS[architecture]),
        vocab_size=config["vocab_size"],
        embed=config["hidden_size"],
        norm=Norm(config.get("rms_norm_eps", 1e-6), norm_offset),
        tied_embeddings=config.get("tie_word_embeddings", False),
        max_positions=max([config["max_position_embeddings"], *reaches]),
        layers=layers,
        **features,
    )
