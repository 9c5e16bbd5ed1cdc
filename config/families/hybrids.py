"""The families in which most layers keep a recurrent state instead of keys and values."""

import math

from podserve.config.errors import SetupError
from podserve.config.families.common import (
    GROUPED_ROUTING_FIXED,
    GROUPED_ROUTING_KEYS,
    Config,
    attention,
    check_divides,
    experts,
    grouped_routing,
    layer_types,
    mlp,
    model,
)
from podserve.config.families.experts import QWEN_EXPERTS_KEYS, qwen_mlp
from podserve.config.families.keys import DECODER
from podserve.config.mixers import DeltaSpec, MambaSpec
from podserve.config.mlps import MlpSpec
from podserve.config.model import LayerSpec, ModelSpec
from podserve.config.rope import read_rope

NEMOTRON_KEYS = DECODER.plus(
    read=f"""
        layers_block_type layer_types hybrid_override_pattern layer_norm_epsilon attention_head_dim
        mlp_hidden_act mlp_bias moe_intermediate_size moe_shared_expert_intermediate_size {GROUPED_ROUTING_KEYS}
        mamba_num_heads mamba_head_dim ssm_state_size n_groups conv_kernel use_conv_bias time_step_limit
        mamba_n_groups mamba_d_conv mamba_conv_bias mamba_dt_limit
    """,
    # They concern training, other programs' kernels or the prediction layer, or repeat other keys.
    harmless="""
        time_step_min time_step_max time_step_floor time_step_rank mamba_dt_min mamba_dt_max rescale_prenorm_residual
        chunk_size mamba_chunk_size mamba_ssm_cache_dtype moe_shared_expert_overlap residual_in_fp32
        expand mamba_expand norm_eps use_mamba_kernels mtp_layers_block_type num_nextn_predict_layers
    """,
    fixed={"mamba_hidden_act": "silu", "n_shared_experts": 1, **GROUPED_ROUTING_FIXED},
    copies={
        "num_local_experts": "n_routed_experts",
        "mamba_state_dim": "ssm_state_size",
        "mamba_num_groups": "n_groups",
    },
)
QWEN3_NEXT_KEYS = QWEN_EXPERTS_KEYS.plus(
    read="""
        layer_types full_attention_interval shared_expert_intermediate_size linear_conv_kernel_dim
        linear_key_head_dim linear_value_head_dim linear_num_key_heads linear_num_value_heads
    """,
    fixed={"hidden_act": "silu"},
)

NEMOTRON_DEFAULTS = {
    "max_position_embeddings": 4096,
    "num_key_value_heads": 8,
    "mlp_hidden_act": "relu2",
    "n_groups": 8,
    "conv_kernel": 4,
    "use_conv_bias": True,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 1.0,
}
NEMOTRON_OLD_KEYS = {
    "mamba_n_groups": "n_groups",
    "mamba_d_conv": "conv_kernel",
    "mamba_conv_bias": "use_conv_bias",
    "mamba_dt_limit": "time_step_limit",
}


def _time_step_limit(config: Config) -> tuple[float, float]:
    """JSON has no infinity, so transformers writes {"__float__": "Infinity"}."""
    given = config.get("time_step_limit") or (0, math.inf)
    low, high = (float(end["__float__"] if isinstance(end, dict) else end) for end in given)
    if not low <= high:
        raise SetupError(f"config.json has time_step_limit {given}. Give the lower end first.")
    return low, high if high < 1e38 else math.inf  # Others write a number that float32 cannot hold.


def _mamba(config: Config) -> MambaSpec:
    check_divides(config["n_groups"], "groups", config["mamba_num_heads"], "Mamba heads")
    return MambaSpec(
        heads=config["mamba_num_heads"],
        groups=config["n_groups"],
        key_dim=config["ssm_state_size"],
        value_dim=config["mamba_head_dim"],
        taps=config["conv_kernel"],
        conv_bias=config["use_conv_bias"],
        time_step_limit=_time_step_limit(config),
    )


def _nemotron_layer(config: Config, kind: str) -> LayerSpec:
    def plain(width: str, bias: bool = config.get("mlp_bias", False)) -> MlpSpec:
        return mlp(config, width, bias, key="mlp_hidden_act")

    match kind:
        case "M" | "mamba" | "linear_attention":
            return LayerSpec(_mamba(config), None, norms=1)
        case "*" | "attention" | "full_attention":
            return LayerSpec(attention({**config, "attention_bias": False}, rope=None), None, norms=1)
        case "-" | "mlp":
            return LayerSpec(None, plain("intermediate_size"), norms=1)
        case "E" | "moe":
            expert, shared = plain("moe_intermediate_size", bias=False), plain("moe_shared_expert_intermediate_size")
            mixture = experts(config["n_routed_experts"], expert, grouped_routing(config), shared=shared)
            return LayerSpec(None, mixture, norms=1)
    raise SetupError(f"config.json has a layer of type {kind!r}. Supported: M (Mamba), * (attention), - and E.")


def nemotron_h(config: Config) -> ModelSpec:
    renamed = {new: config[old] for old, new in NEMOTRON_OLD_KEYS.items() if old in config}
    config = {**NEMOTRON_DEFAULTS, **config, **renamed, "rms_norm_eps": config.get("layer_norm_epsilon", 1e-5)}
    config["head_dim"] = config.get("head_dim") or config.get("attention_head_dim") or 128
    if config["mlp_hidden_act"] != "relu2":  # The others come with a gate, which this family lacks.
        raise SetupError(f"mlp_hidden_act {config['mlp_hidden_act']!r} is not supported; only relu2 is.")
    kinds = config.get("layers_block_type") or config.get("layer_types") or config["hybrid_override_pattern"]
    return model(config, "nemotron_h", (_nemotron_layer(config, kind) for kind in kinds))


def qwen3_next(config: Config) -> ModelSpec:
    defaults = {"max_position_embeddings": 32768, "head_dim": 256, "num_key_value_heads": 2, "norm_topk_prob": True}
    config = {**defaults, "partial_rotary_factor": 0.25, **config}
    delta = DeltaSpec(
        heads=config["linear_num_value_heads"],
        groups=config["linear_num_key_heads"],
        key_dim=config["linear_key_head_dim"],
        value_dim=config["linear_value_head_dim"],
        taps=config.get("linear_conv_kernel_dim", 4),
    )
    check_divides(delta.groups, "key heads", delta.heads, "value heads")
    full = attention(config, rope=read_rope(config, config["head_dim"], partial=True), qk_norm=True, gated=True)
    shared = mlp(config, "shared_expert_intermediate_size")
    layers = (
        LayerSpec(full if kind == "full_attention" else delta, qwen_mlp(config, index, shared=shared, shared_gate=True))
        for index, kind in enumerate(layer_types(config, "linear_attention", config.get("full_attention_interval", 4)))
    )
    return model(config, "qwen3_next", layers, norm_offset=1)
