"""Recipes of families with recurrent layers."""

from scripts.checkpoints.kinds import Family, Recipe, Settings
from scripts.checkpoints.recipes.settings import (
    COMMON,
    GRANITE,
    GRANITE_ABLATIONS,
    SIGMOID_ABLATIONS,
)

NEMOTRON = (
    {"model_type": "nemotron_h", "head_dim": 16}
    | {"layer_norm_epsilon": 1e-5, "norm_eps": 1e-5, "tie_word_embeddings": False, "rope_theta": 10000}
    | {"attention_bias": False, "mlp_bias": False, "use_bias": False, "mlp_hidden_act": "relu2"}
    | {"mamba_num_heads": 6, "mamba_head_dim": 8, "n_groups": 2, "ssm_state_size": 16, "expand": 2}
    | {"conv_kernel": 4, "use_conv_bias": True, "mamba_proj_bias": False, "mamba_hidden_act": "silu"}
    | {"chunk_size": 16, "time_step_min": 0.5, "time_step_max": 1.0, "time_step_floor": 0.0001}
    | {"n_routed_experts": 8, "num_experts_per_tok": 3, "n_group": 1, "topk_group": 1, "norm_topk_prob": True}
    | {"moe_intermediate_size": 24, "n_shared_experts": 1, "moe_shared_expert_intermediate_size": 40}
    | {"routed_scaling_factor": 2.5}
)
GRANITE4 = (
    GRANITE
    | {"model_type": "granitemoehybrid", "normalization_function": "rmsnorm", "rope_scaling": None}
    | {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_expand": 2, "mamba_n_groups": 1, "mamba_d_state": 16}
    | {"mamba_d_conv": 4, "mamba_conv_bias": True, "mamba_proj_bias": False, "mamba_chunk_size": 16}
    | {"intermediate_size": 16, "shared_intermediate_size": 24}
)

QWEN3_5 = {
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 16,
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 2,
    "linear_key_head_dim": 16,
    "linear_num_value_heads": 6,
    "linear_value_head_dim": 8,
}
# Prompts are up to six times the indexer's budget. With many heads, few groups tie at a score of 0.
QWEN4 = QWEN3_5 | {"hc_count": 3, "hc_lowrank": 8, "linear_num_value_heads": 4}
QWEN4 |= {"indexer_n_heads": 12, "indexer_kv_heads": 1, "indexer_head_dim": 12, "indexer_budget": 16}
QWEN_EXPERTS = {
    "num_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 24,
}
QWEN_TOWER = {
    "depth": 1,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_heads": 2,
    "out_hidden_size": 32,
    "patch_size": 2,
}


def mrope(theta: float = 1000.0, fraction: float = 0.5) -> Settings:
    block = {"rope_type": "default", "rope_theta": theta, "partial_rotary_factor": fraction}
    return {"rope_parameters": block | {"mrope_interleaved": True, "mrope_section": [2, 1, 1]}}


def qwen_wrapper(model_type: str, tied: bool = False) -> Settings:
    tokens = {"image_token_id": 299, "video_token_id": 298, "vision_start_token_id": 296, "vision_end_token_id": 297}
    tower = QWEN_TOWER | {"model_type": model_type, "num_position_embeddings": 4}
    return tokens | {"model_type": model_type, "tie_word_embeddings": tied, "vision_config": tower}


RECIPES: dict[str, Recipe] = {
    "nemotron-h": Family(
        "NemotronHForCausalLM",
        NEMOTRON | {"num_hidden_layers": 5, "hybrid_override_pattern": "ME-*M"},
        # The last is what a server would compute that took time_step_min for a floor.
        [*SIGMOID_ABLATIONS, {"mlp_hidden_act": "relu"}, {"time_step_limit": [0.5, 1e9]}],
        constants={"group_size": 48},
        idle={"time_step_min": 1e-30},  # It only says how training begins.
        variant={"time_step_limit": [0.4, 1.2]},
        gains={"down_proj": 0.3, "down_proj.weight": 0.3},  # Squared activations would drown the other layers.
    ),
    # As Nemotron 3 Ultra is written: with a list of layers, and no count of them. The biases are for the layouts.
    "nemotron-latent": Family(
        "NemotronHForCausalLM",
        NEMOTRON
        | {"num_hidden_layers": ..., "layers_block_type": ["mamba", "moe", "attention"], "moe_latent_size": 16}
        | {"num_nextn_predict_layers": 1, "mtp_layers_block_type": ["attention", "moe"], "mlp_bias": True}
        | {"moe_shared_expert_overlap": False, "time_step_limit": [0.0, 1e30]},
        [*SIGMOID_ABLATIONS, {"mlp_bias": False}],
        gains={"down_proj": 0.3, "down_proj.weight": 0.3},
    ),
    "granite4-hybrid": Family(
        "GraniteMoeHybridForCausalLM",
        GRANITE4
        | {"layer_types": ["mamba", "attention"], "position_embedding_type": "nope"}
        | {"num_local_experts": 6, "num_experts_per_tok": 2},
        [*GRANITE_ABLATIONS, {"position_embedding_type": "rope"}, {"num_experts_per_tok": 3}],
        constants={"group_size": 32},
    ),
    "granite4-dense": Family(
        "GraniteMoeHybridForCausalLM",
        GRANITE4
        | {"layer_types": ["attention", "attention"], "position_embedding_type": "rope"}
        | {"num_local_experts": 0, "num_experts_per_tok": 0},
        [*GRANITE_ABLATIONS, {"position_embedding_type": "nope"}],
    ),
    "qwen3-next": Family(
        "Qwen3NextForCausalLM",
        COMMON
        | {"model_type": "qwen3_next", "num_hidden_layers": 3, "full_attention_interval": 3}
        | {"head_dim": 16, "partial_rotary_factor": 0.25, "rope_scaling": None, "linear_conv_kernel_dim": 4}
        | {"linear_num_key_heads": 2, "linear_key_head_dim": 16}
        | {"linear_num_value_heads": 4, "linear_value_head_dim": 8}
        | {"num_experts": 8, "num_experts_per_tok": 3, "norm_topk_prob": True, "moe_intermediate_size": 16}
        | {"shared_expert_intermediate_size": 24, "decoder_sparse_step": 1, "mlp_only_layers": []},
        [{"partial_rotary_factor": 0.5}, {"norm_topk_prob": False}, {"num_experts_per_tok": 2}],
    ),
    "qwen3.5": Family(
        "Qwen3_5ForConditionalGeneration",
        QWEN3_5
        | mrope()
        | {"model_type": "qwen3_5_text", "tie_word_embeddings": True, "attn_output_gate": True}
        | {"mamba_ssm_dtype": "float32", "mlp_only_layers": []},
        [mrope(theta=100.0), mrope(fraction=0.75)],
        wrapper=qwen_wrapper("qwen3_5", tied=True),
    ),
    "qwen3.5-moe": Family(
        "Qwen3_5MoeForConditionalGeneration",
        QWEN3_5 | QWEN_EXPERTS | mrope() | {"model_type": "qwen3_5_moe_text", "mtp_num_hidden_layers": 1},
        [mrope(theta=100.0), {"num_experts_per_tok": 2}],
        wrapper=qwen_wrapper("qwen3_5_moe"),
        stacked_experts=True,
    ),
    "qwen4": Family(
        "Qwen4ForConditionalGeneration",
        QWEN4
        | mrope()
        | {"model_type": "qwen4_text", "num_hidden_layers": 2, "layer_types": QWEN4["layer_types"][:2]}
        | {"indexer_compress_ratio": 4},
        [mrope(theta=100.0), {"indexer_budget": 20}, {"indexer_compress_ratio": 2}, {"output_gate_type": "sigmoid"}],
        wrapper=qwen_wrapper("qwen4"),
    ),
    # Two layers have n-grams, one on each PP stage. N-grams stop at the end token.
    "qwen4-moe": Family(
        "Qwen4ExpForConditionalGeneration",
        QWEN4
        | QWEN_EXPERTS
        | mrope()
        | {"model_type": "qwen4_exp_text", "indexer_compress_ratio": 4, "output_gate_type": "sigmoid"}
        | {"ple_layer_ids": [1, 3], "ple_embed_dim": 16, "heads_per_ngram": 2, "ngram_vocab_size_base": 50}
        | {"make_ngram_vocab_size_divisible_by": 6, "split_ngram_parts": 3},
        [{"indexer_budget": 20}, {"norm_topk_prob": False}, {"output_gate_type": "silu"}],
        wrapper=qwen_wrapper("qwen4_exp"),
        gains={"in_proj_a.weight": 2.0},
        planted={15: 1, 30: 1, 31: 1},
    ),
}
