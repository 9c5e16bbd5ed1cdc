"""Settings that several recipes share."""

from scripts.checkpoints.kinds import Settings

PLAIN_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1000.0}}


def rope(kind: str, **parameters: float) -> Settings:
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 1000.0, "factor": 4.0, **parameters}}


COMMON = {"hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 1000.0, "tie_word_embeddings": False}
YARN = {"factor": 4.0, "original_max_position_embeddings": 64, "beta_fast": 32.0, "beta_slow": 1.0}
DEEPSEEK_YARN = YARN | {"type": "yarn", "mscale": 1.3, "mscale_all_dim": 0.7}
GPT_OSS_YARN = YARN | {"rope_type": "yarn", "truncate": False}
SLIDING, FULL = "sliding_attention", "full_attention"
IMAGE_TOKENS = {"boi_token_index": 297, "eoi_token_index": 298, "image_token_index": 299}
# For checkpoints that have an image encoder which the tests leave unused.
UNUSED_TOWER = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 8, "patch_size": 2}
GEMMA = {
    "head_dim": 16,
    "hidden_activation": "gelu_pytorch_tanh",
    "query_pre_attn_scalar": 12,
    "rms_norm_eps": 1e-6,
    "sliding_window": 10,
    "attention_bias": False,
}
GEMMA_ABLATIONS: list[Settings] = [{"sliding_window": 11}, {"query_pre_attn_scalar": 16}, {"hidden_activation": "silu"}]
DEEPSEEK = COMMON | {
    "num_hidden_layers": 3,
    "num_key_value_heads": 4,
    "attention_bias": False,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 8,
    "v_head_dim": 10,
    "first_k_dense_replace": 1,
    "moe_layer_freq": 1,
    "norm_topk_prob": True,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
}
STABLELM = {"model_type": "stablelm", "hidden_act": "silu", "layer_norm_eps": 1e-5, "rope_theta": 1000.0}
STABLELM |= {"tie_word_embeddings": False, "hidden_dropout": 0.0, "attention_dropout": 0.0}
SIGMOID_ABLATIONS: list[Settings] = [
    {"norm_topk_prob": False},
    {"routed_scaling_factor": 1.0},
    {"num_experts_per_tok": 1},
]

GRANITE = COMMON | {"tie_word_embeddings": True, "attention_bias": False, "embedding_multiplier": 3.0}
GRANITE |= {"attention_multiplier": 0.25, "residual_multiplier": 0.6, "logits_scaling": 1.5}
GRANITE_ABLATIONS: list[Settings] = [
    {"embedding_multiplier": 1.0},
    {"attention_multiplier": 8**-0.5},
    {"residual_multiplier": 1.0},
    {"logits_scaling": 1.0},
]
MISTRAL3 = {
    "model_type": "mistral3",
    "image_token_index": 299,
    "spatial_merge_size": 2,
    "vision_config": UNUSED_TOWER | {"model_type": "pixtral", "intermediate_size": 8, "head_dim": 4},
}


def mistral_rope(**changes: float) -> Settings:
    scaling = {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3}
    parameters = YARN | scaling | {"rope_type": "yarn", "type": "yarn", "rope_theta": 1000.0}
    parameters |= {"factor": 8.0, "original_max_position_embeddings": 32}
    return {"rope_theta": ..., "rope_parameters": parameters | changes}


def gemma3_rope(local: float = 100.0, theta: float = 1000.0, factor: float = 4.0) -> Settings:
    return {
        "rope_parameters": {
            SLIDING: {"rope_type": "default", "rope_theta": local},
            FULL: {"rope_type": "linear", "rope_theta": theta, "factor": factor},
        }
    }


LLAMA4_KEPT = "re:.*(lm_head|self_attn|router|vision_model|multi_modal|shared_expert|feed_forward.(gate|up|down)_proj)"
ATTENTION, MLP = ["q_proj", "k_proj", "v_proj", "o_proj"], ["gate_proj", "up_proj", "down_proj"]
HYBRID = [*ATTENTION, "in_proj_qkvz", "in_proj_ba", "out_proj", *(f"shared_expert.{name}" for name in MLP)]
SEEING_TOWER = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "patch_size": 4,
}
SEEING_TOWER |= {"hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6, "num_channels": 3}
GEMMA_TOKENS = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
PATCH_TOKENS = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
