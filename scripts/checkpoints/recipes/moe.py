"""Recipes of families with experts."""

from scripts.checkpoints.kinds import Family, Recipe, Settings
from scripts.checkpoints.recipes.settings import (
    COMMON,
    DEEPSEEK,
    DEEPSEEK_YARN,
    FULL,
    GPT_OSS_YARN,
    GRANITE,
    GRANITE_ABLATIONS,
    IMAGE_TOKENS,
    MISTRAL3,
    SIGMOID_ABLATIONS,
    SLIDING,
    UNUSED_TOWER,
    mistral_rope,
)

GLM_EXPERTS = (
    {"first_k_dense_replace": 1, "num_nextn_predict_layers": 1, "rope_scaling": None}
    | {"n_routed_experts": 6, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1, "norm_topk_prob": True}
    | {"moe_intermediate_size": 16, "n_shared_experts": 1, "routed_scaling_factor": 1.8}
)

GEMMA4 = {
    "model_type": "gemma4_text",
    "hidden_activation": "gelu_pytorch_tanh",
    "head_dim": 8,
    "global_head_dim": 16,
    "sliding_window": 10,
    "final_logit_softcapping": 6.0,
    "tie_word_embeddings": True,
}
GEMMA4_TOWER = {"model_type": "gemma4_vision", "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
GEMMA4_TOWER |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 4, "patch_size": 2}
GEMMA4_WRAPPER = {"model_type": "gemma4", "audio_config": None, "tie_word_embeddings": True}
GEMMA4_WRAPPER |= {"vision_config": GEMMA4_TOWER | {"position_embedding_size": 4}, "vision_soft_tokens_per_image": 4}


def gemma4_rope(local: float = 100.0, theta: float = 1000.0, fraction: float = 0.25) -> Settings:
    proportional = {"rope_type": "proportional", "rope_theta": theta, "partial_rotary_factor": fraction}
    return {"rope_parameters": {SLIDING: {"rope_type": "default", "rope_theta": local}, FULL: proportional}}


RECIPES: dict[str, Recipe] = {
    "mixtral": Family(
        "MixtralForCausalLM",
        COMMON | {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": None},
        [{"num_experts_per_tok": 1}, {"num_experts_per_tok": 3}],
    ),
    "qwen3-moe": Family(
        "Qwen3MoeForCausalLM",
        COMMON
        | {"model_type": "qwen3_moe", "num_hidden_layers": 3, "head_dim": 16, "attention_bias": False}
        | {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 16, "norm_topk_prob": True}
        | {"decoder_sparse_step": 1, "mlp_only_layers": [1], "use_sliding_window": False, "sliding_window": None},
        [{"norm_topk_prob": False}, {"num_experts_per_tok": 2}],
    ),
    "granitemoe": Family(
        "GraniteMoeForCausalLM",
        GRANITE
        | {"model_type": "granitemoe", "num_local_experts": 6, "num_experts_per_tok": 2, "intermediate_size": 32},
        [*GRANITE_ABLATIONS, {"num_experts_per_tok": 3}],
    ),
    "granitemoeshared": Family(
        "GraniteMoeSharedForCausalLM",
        GRANITE
        | {"model_type": "granitemoeshared", "num_local_experts": 4, "num_experts_per_tok": 2}
        | {"intermediate_size": 16, "shared_intermediate_size": 24},
        [*GRANITE_ABLATIONS, {"shared_intermediate_size": 0}],
    ),
    "llama4": Family(
        "Llama4ForConditionalGeneration",
        COMMON
        | {"model_type": "llama4_text", "num_hidden_layers": 4, "head_dim": 8, "attention_bias": False}
        | {"attention_chunk_size": 10, "no_rope_layers": [1, 1, 1, 0], "use_qk_norm": True}
        | {"attn_temperature_tuning": True, "floor_scale": 8, "attn_scale": 0.5}
        | {"interleave_moe_layer_step": 2, "num_local_experts": 4, "num_experts_per_tok": 1}
        | {"intermediate_size": 24, "intermediate_size_mlp": 48}
        | {
            "rope_scaling": {"rope_type": "llama3", "factor": 4.0, "original_max_position_embeddings": 64}
            | {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
        },
        [
            {"attention_chunk_size": 11},
            {"layer_types": ["chunked_attention"] * 4},
            {"no_rope_layers": [1, 1, 1, 1], "layer_types": ["chunked_attention"] * 3 + [FULL]},
            {"use_qk_norm": False},
            {"attn_temperature_tuning": False},
            {"floor_scale": 9},
            {"attn_scale": 0.1},
            {"rope_scaling": None},
            {"num_experts_per_tok": 2},
        ],
        wrapper=IMAGE_TOKENS
        | {
            "model_type": "llama4",
            "vision_config": UNUSED_TOWER
            | {"model_type": "llama4_vision_model", "intermediate_size": 32, "vision_output_dim": 8}
            | {"projector_input_dim": 8, "projector_output_dim": 8, "rope_theta": 10000},
        },
        gains={"layers.3.self_attn.o_proj.weight": 3.0},  # so that the one layer without RoPE is heard
    ),
    "gemma4-moe": Family(
        "Gemma4ForConditionalGeneration",
        GEMMA4
        | gemma4_rope()
        | {"layer_types": [SLIDING, FULL], "attention_k_eq_v": True, "num_global_key_value_heads": 1}
        | {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 3, "moe_intermediate_size": 16}
        | {"hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"},
        [
            {"sliding_window": 11},
            {"final_logit_softcapping": None},
            {"top_k_experts": 2},
            gemma4_rope(local=1000.0),
            gemma4_rope(theta=100.0),
            gemma4_rope(fraction=0.5),
        ],
        wrapper=GEMMA4_WRAPPER,
    ),
    # As in E2B. The layers that share could take the wrong one of two caches, and PP 2 can split it.
    "gemma4-shared": Family(
        "Gemma4ForConditionalGeneration",
        GEMMA4
        | gemma4_rope()
        | {"num_hidden_layers": 5, "layer_types": [SLIDING, FULL, SLIDING, SLIDING, FULL], "num_kv_shared_layers": 2}
        | {"hidden_size_per_layer_input": 6, "vocab_size_per_layer_input": 300, "use_double_wide_mlp": True},
        [{"sliding_window": 11}, gemma4_rope(fraction=0.5)],
        wrapper=GEMMA4_WRAPPER,
    ),
    "gemma4-unified": Family(
        "Gemma4UnifiedForConditionalGeneration",
        GEMMA4
        | gemma4_rope()
        | {"model_type": "gemma4_unified_text", "layer_types": [SLIDING, FULL]}
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
        [{"sliding_window": 11}, gemma4_rope(fraction=0.5)],
        wrapper={"model_type": "gemma4_unified", "vision_config": None, "audio_config": None},
    ),
    "gpt-oss": Family(
        "GptOssForCausalLM",
        COMMON
        | {"model_type": "gpt_oss", "head_dim": 16, "attention_bias": True, "rope_scaling": GPT_OSS_YARN}
        | {"sliding_window": 10, "layer_types": [SLIDING, FULL], "swiglu_limit": 7.0}
        | {"num_local_experts": 8, "num_experts_per_tok": 3, "experts_per_token": 3, "intermediate_size": 24},
        [
            {"sliding_window": 11},
            {"layer_types": [SLIDING, SLIDING]},
            {"rope_scaling": GPT_OSS_YARN | {"truncate": True}},
            {"rope_scaling": GPT_OSS_YARN | {"attention_factor": 1.0}},
            {"num_experts_per_tok": 2},
            {"swiglu_limit": 1e9},
            {"swiglu_alpha": 1.0},
        ],
        # The activations must reach swiglu_limit.
        gains={"gate_up_proj": 3.0, "gate_up_proj_bias": 3.0, "down_proj": 0.1, "sinks": 10.0},
    ),
    "deepseek-v3": Family(
        "DeepseekV3ForCausalLM",
        DEEPSEEK
        | {"model_type": "deepseek_v3", "q_lora_rank": 24, "rope_scaling": DEEPSEEK_YARN, "num_nextn_predict_layers": 1}
        | {"n_routed_experts": 16, "num_experts_per_tok": 3, "n_group": 4, "topk_group": 2}
        | {"moe_intermediate_size": 8, "n_shared_experts": 1, "routed_scaling_factor": 2.5},
        [
            *SIGMOID_ABLATIONS,
            {"topk_group": 4},
            {"rope_interleave": False},
            {"rope_scaling": None},
            {"rope_scaling": DEEPSEEK_YARN | {"mscale": 0.7}},
            {"rope_scaling": DEEPSEEK_YARN | {"mscale_all_dim": 1.3}},
        ],
    ),
    "kimi-k2": Family(
        "DeepseekV3ForCausalLM",
        DEEPSEEK
        | {"model_type": "kimi_k2", "num_hidden_layers": 2, "q_lora_rank": None, "num_nextn_predict_layers": 0}
        | {"n_routed_experts": 12, "num_experts_per_tok": 3, "n_group": 1, "topk_group": 1}
        | {"moe_intermediate_size": 16, "n_shared_experts": 2, "routed_scaling_factor": 2.827},
        [*SIGMOID_ABLATIONS, {"rope_interleave": False}],
    ),
    "kimi-k25": Family(
        "Kimi_K25ForConditionalGeneration",
        DEEPSEEK
        | {"model_type": "kimi_k2", "architectures": ["DeepseekV3ForCausalLM"], "num_hidden_layers": 2}
        | {"q_lora_rank": 24, "rope_scaling": DEEPSEEK_YARN, "num_nextn_predict_layers": 0}
        | {"n_routed_experts": 6, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
        | {"moe_intermediate_size": 32, "n_shared_experts": 1, "routed_scaling_factor": 2.827},
        [*SIGMOID_ABLATIONS, {"rope_scaling": None}],
        wrapper={"model_type": "kimi_k25", "architectures": ["KimiK25ForConditionalGeneration"]}
        | {"tie_word_embeddings": False, "ignore_index": -100, "media_placeholder_token_id": 299}
        | {"use_unified_vision_chunk": True, "video_placeholder": "<|video|>", "projection_hidden_size": 8}
        | {"vision_config": UNUSED_TOWER | {"intermediate_size": 8, "pos_emb_height": 2, "pos_emb_width": 2}},
        renames={r"\.model\.blocks\.": ".model.layers.", r"^model\.mm_": "mm_", r"encoder\.patch_": "patch_"},
    ),
    "minimax-m2": Family(
        "MiniMaxM2ForCausalLM",
        COMMON
        | {"model_type": "minimax_m2", "head_dim": 16, "rotary_dim": 8, "attn_type_list": [1, 1]}
        | {"use_qk_norm": True, "qk_norm_type": "per_layer", "use_routing_bias": True, "scoring_func": "sigmoid"}
        | {"num_local_experts": 6, "num_experts_per_tok": 2, "intermediate_size": 32, "shared_intermediate_size": 0}
        | {"use_mtp": True, "num_mtp_modules": 3, "mtp_transformer_layers": 1},
        [{"rotary_dim": 16}, {"rope_theta": 100.0}, {"num_experts_per_tok": 3}],
    ),
    "deepseek-v2": Family(
        "DeepseekV2ForCausalLM",
        DEEPSEEK
        | {"model_type": "deepseek_v2", "num_hidden_layers": 2, "q_lora_rank": None, "rope_scaling": DEEPSEEK_YARN}
        | {"scoring_func": "softmax", "topk_method": "group_limited_greedy", "norm_topk_prob": False, "seq_aux": True}
        | {"n_routed_experts": 9, "num_experts_per_tok": 3, "n_group": 3, "topk_group": 2}
        | {"moe_intermediate_size": 8, "n_shared_experts": 2, "routed_scaling_factor": 4.0},
        [
            {"topk_method": "greedy"},
            {"routed_scaling_factor": 1.0},
            {"rope_scaling": DEEPSEEK_YARN | {"mscale_all_dim": 1.3}},
        ],
        gains={"gate.weight": 0.5},  # so that the experts which the groups shut out have some weight
    ),
    "glm4-moe": Family(
        "Glm4MoeForCausalLM",
        COMMON
        | GLM_EXPERTS
        | {"model_type": "glm4_moe", "head_dim": 16, "partial_rotary_factor": 0.5}
        | {"attention_bias": True, "use_qk_norm": True},
        [*SIGMOID_ABLATIONS, {"partial_rotary_factor": 1.0}, {"attention_bias": False}, {"use_qk_norm": False}],
    ),
    "glm4-moe-lite": Family(
        "Glm4MoeLiteForCausalLM",
        DEEPSEEK
        | GLM_EXPERTS
        | {"model_type": "glm4_moe_lite", "num_hidden_layers": 2, "q_lora_rank": 24, "v_head_dim": 20}
        | {"partial_rotary_factor": 1.0, "scoring_func": ..., "moe_layer_freq": ...},
        [*SIGMOID_ABLATIONS, {"rope_interleave": False}],
    ),
    "mistral4": Family(
        "Mistral3ForConditionalGeneration",
        DEEPSEEK
        | mistral_rope()
        | {"model_type": "mistral4", "num_hidden_layers": 2, "first_k_dense_replace": 0, "q_lora_rank": 24}
        | {"qk_nope_head_dim": 8, "qk_head_dim": 16, "head_dim": 16, "v_head_dim": 16, "rope_interleave": True}
        | {"n_routed_experts": 6, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1, "mlp_bias": False}
        | {"moe_intermediate_size": 16, "n_shared_experts": 1, "routed_scaling_factor": 1.5}
        | dict.fromkeys(("scoring_func", "topk_method", "moe_layer_freq"), ...),
        [
            *SIGMOID_ABLATIONS,
            {"rope_interleave": False},
            mistral_rope(llama_4_scaling_beta=0.0),
            mistral_rope(mscale_all_dim=0.0, attention_factor=1.0),
        ],
        wrapper=MISTRAL3 | {"tie_word_embeddings": False},
    ),
}
