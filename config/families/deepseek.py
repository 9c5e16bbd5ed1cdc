"""DeepSeek-V3, and the models that have its architecture."""

from dataclasses import replace

from podserve.config.families.common import (
    GROUPED_ROUTING_FIXED,
    GROUPED_ROUTING_KEYS,
    Config,
    experts,
    grouped_routing,
    mlp,
    model,
)
from podserve.config.families.keys import DECODER
from podserve.config.mixers import LatentSpec
from podserve.config.model import LayerSpec, ModelSpec
from podserve.config.rope import read_rope

KEYS = DECODER.plus(
    read=f"""
        hidden_act q_lora_rank kv_lora_rank qk_nope_head_dim qk_rope_head_dim v_head_dim rope_interleave
        moe_intermediate_size n_shared_experts first_k_dense_replace num_nextn_predict_layers num_mtp_layers
        {GROUPED_ROUTING_KEYS}
    """,
    harmless="ep_size qk_head_dim num_key_value_heads",
    fixed={"moe_layer_freq": 1, **GROUPED_ROUTING_FIXED},
    copies={"num_local_experts": "n_routed_experts", "num_experts": "n_routed_experts"},
)

DEFAULTS = {
    "max_position_embeddings": 4096,
    "q_lora_rank": 1536,
    "n_group": 8,
    "topk_group": 4,
    "routed_scaling_factor": 2.5,
    "n_shared_experts": 1,
    "first_k_dense_replace": 3,
}


def _attention(config: Config) -> LatentSpec:
    plain_dim, rope_dim = config["qk_nope_head_dim"], config["qk_rope_head_dim"]
    rope = replace(read_rope(config, rope_dim), interleaved=config.get("rope_interleave", True))
    return LatentSpec(
        heads=config["num_attention_heads"],
        query_rank=config["q_lora_rank"],
        latent=config["kv_lora_rank"],
        plain_dim=plain_dim,
        rope_dim=rope_dim,
        value_dim=config["v_head_dim"],
        rope=rope,
        scale=(plain_dim + rope_dim) ** -0.5 * rope.head_amplitude**2,
    )


def deepseek_v3(config: Config) -> ModelSpec:
    config = {**DEFAULTS, "num_nextn_predict_layers": config.get("num_mtp_layers", 1), **config}
    mixer, expert = _attention(config), mlp(config, "moe_intermediate_size")
    shared = replace(expert, width=expert.width * count) if (count := config["n_shared_experts"]) else None
    mixture = experts(config["n_routed_experts"], expert, grouped_routing(config), shared=shared)
    layers = (
        LayerSpec(mixer, mlp(config) if index < config["first_k_dense_replace"] else mixture)
        for index in range(config["num_hidden_layers"])
    )
    return model(config, "deepseek", layers, unused_layers=config["num_nextn_predict_layers"] or 0)
