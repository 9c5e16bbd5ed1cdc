"""Recipes of families without experts, and of what is drawn with them."""

from scripts.checkpoints.kinds import (
    Dense,
    Family,
    Recipe,
    SamplingCases,
    Tokenizer,
)
from scripts.checkpoints.recipes.settings import (
    COMMON,
    FULL,
    GEMMA,
    GEMMA_ABLATIONS,
    GRANITE,
    GRANITE_ABLATIONS,
    IMAGE_TOKENS,
    MISTRAL3,
    PLAIN_ROPE,
    SLIDING,
    STABLELM,
    UNUSED_TOWER,
    YARN,
    gemma3_rope,
    mistral_rope,
    rope,
)

GEMMA3 = Family(
    "Gemma3ForConditionalGeneration",
    GEMMA
    | gemma3_rope()
    | {"model_type": "gemma3_text", "num_hidden_layers": 3, "layer_types": [SLIDING, SLIDING, FULL]},
    [*GEMMA_ABLATIONS, gemma3_rope(local=1000.0), gemma3_rope(theta=100.0), gemma3_rope(factor=1.0)],
    wrapper=IMAGE_TOKENS
    | {"model_type": "gemma3", "mm_tokens_per_image": 4, "eos_token_id": 1}
    | {
        "vision_config": UNUSED_TOWER
        | {"model_type": "siglip_vision_model", "intermediate_size": 16, "vision_use_head": False}
    },
    renames={r"^vision_tower\.(?!vision_model)": "vision_tower.vision_model."},
)
LONGROPE = {
    "type": "longrope",
    "short_factor": [1.0, 1.1, 1.2, 1.5, 2.0, 2.5],
    "long_factor": [1.0, 1.5, 3.0, 6.0, 10.0, 16.0],
}

RECIPES: dict[str, Recipe] = {
    "tokenizer": Tokenizer(),
    "llama": Dense(
        "llama",
        rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=64),
        [PLAIN_ROPE, rope("linear")],
    ),
    "llama-linear": Dense(
        "llama",
        rope("linear") | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
        [PLAIN_ROPE, {"attention_bias": False}, {"mlp_bias": False}],
    ),
    "llama-yarn": Dense(
        "llama",
        rope("yarn", original_max_position_embeddings=64) | {"head_dim": 16, "num_key_value_heads": 1},
        [PLAIN_ROPE, rope("yarn", original_max_position_embeddings=64, attention_factor=1.0)],
    ),
    "mistral": Dense(
        "mistral",
        # Heads of 64, in groups of 3, so that the GPU kernel can serve this one too.
        {"sliding_window": 10, "head_dim": 64, "num_attention_heads": 3, "num_key_value_heads": 1},
        [{"sliding_window": None}, {"sliding_window": 11}],
    ),
    "qwen2": Dense(
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 10, "max_window_layers": 1},
        [{"use_sliding_window": False}, {"max_window_layers": 0}],
        max_shard_size="30KB",
    ),
    "qwen3": Dense("qwen3", {"head_dim": 16, "tie_word_embeddings": True}, [PLAIN_ROPE]),
    # For layouts: layers 1 and 10, SmolLM2's heads, and sizes that four TP ranks do not divide.
    "deep": Dense(
        "llama",
        {"num_hidden_layers": 11, "num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 4}
        | {"hidden_size": 18, "intermediate_size": 50, "attention_bias": True, "mlp_bias": True}
        | {"tie_word_embeddings": True},
        [{"num_hidden_layers": 10}],
    ),
    "sampling.jsonl": SamplingCases(
        [
            {"temperature": 0.6},
            {"top_k": 7},
            {"top_p": 0.8},
            {"min_p": 0.05},
            {"repetition_penalty": 1.7},
            {"repetition_penalty": 1.3, "temperature": 1.4, "min_p": 0.02, "top_k": 40, "top_p": 0.9},
        ]
    ),
    "gemma2": Family(
        "Gemma2ForCausalLM",
        GEMMA
        | {"model_type": "gemma2", "num_hidden_layers": 4, "rope_theta": 1000.0}
        | {"attn_logit_softcapping": 4.0, "final_logit_softcapping": 6.0},
        [
            *GEMMA_ABLATIONS,
            {"attn_logit_softcapping": None},
            {"final_logit_softcapping": None},
            {"layer_types": [SLIDING] * 4},
        ],
    ),
    "gemma3": GEMMA3,
    "gemma3-text": Family(
        "Gemma3ForCausalLM",
        GEMMA
        | {"model_type": "gemma3_text", "num_hidden_layers": 3, "num_key_value_heads": 1, "sliding_window_pattern": 2}
        | {"rope_theta": 1000.0, "rope_local_base_freq": 100.0, "rope_scaling": {"rope_type": "linear", "factor": 4.0}}
        | {"attn_logit_softcapping": None, "final_logit_softcapping": None},
        [
            *GEMMA_ABLATIONS,
            {"sliding_window_pattern": 3},
            {"rope_theta": 100.0},
            {"rope_local_base_freq": 1000.0},
            {"rope_scaling": None},
        ],
    ),
    "seed-oss": Family(
        "SeedOssForCausalLM",
        COMMON
        | {"model_type": "seed_oss", "head_dim": 12, "rope_scaling": {"rope_type": "default"}}
        | {"attention_bias": True, "attention_out_bias": False, "mlp_bias": False}
        | {"attention_dropout": 0.1, "residual_dropout": 0.1},
        [{"rope_theta": 100.0}, {"attention_bias": False}],
    ),
    "stablelm": Family(
        "StableLmForCausalLM",
        STABLELM | {"num_attention_heads": 2, "partial_rotary_factor": 0.25, "use_qkv_bias": True},
        [{"partial_rotary_factor": 0.5}, {"rope_theta": 100.0}, {"use_qkv_bias": False}],
        gains={"norm.bias": 0.2},
    ),
    "stablelm-parallel": Family(
        "StableLmForCausalLM",
        STABLELM
        | {"partial_rotary_factor": 0.5, "layer_norm_eps": 0.05, "use_qkv_bias": False}
        | {"qk_layernorm": True, "use_parallel_residual": True},
        [
            {"partial_rotary_factor": 0.25},
            {"layer_norm_eps": 1e-5},
            {"qk_layernorm": False},
            {"use_parallel_residual": False},
        ],
        gains={"norm.bias": 0.2},
    ),
    # Its variant is past the trained length, where dynamic RoPE is no longer the plain one.
    "granite": Family(
        "GraniteForCausalLM",
        GRANITE | {"model_type": "granite", "mlp_bias": False, "rope_scaling": {"type": "dynamic", "factor": 4.0}},
        GRANITE_ABLATIONS,
        idle={"rope_scaling": None},
        variant={"max_position_embeddings": 16},
    ),
    "ministral3": Family(
        "Mistral3ForConditionalGeneration",
        COMMON
        | {"model_type": "ministral3", "head_dim": 16, "sliding_window": None, "tie_word_embeddings": True}
        | mistral_rope(),
        [mistral_rope(llama_4_scaling_beta=0.0), mistral_rope(factor=1.0), mistral_rope(mscale_all_dim=0.0)],
        wrapper=MISTRAL3,
    ),
    # Its variant is past the trained length, where the long factors apply.
    "phi3": Family(
        "Phi3ForCausalLM",
        COMMON
        | {"model_type": "phi3", "num_attention_heads": 2, "num_key_value_heads": 1, "partial_rotary_factor": 0.75}
        | {"original_max_position_embeddings": 128, "rope_scaling": LONGROPE, "sliding_window": 512}
        | {"full_attn_mod": 1, "interpolate_factor": 1, "lm_head_bias": False, "pad_token_id": 1}
        | {"attention_bias": False, "mlp_bias": False, "resid_pdrop": 0.0, "embd_pdrop": 0.0},
        [
            {"rope_scaling": LONGROPE | {"short_factor": [1.0] * 6}},
            {"rope_scaling": LONGROPE | {"attention_factor": 1.0}},
            {"sliding_window": 10},
        ],
        variant={"original_max_position_embeddings": 16},
    ),
    "olmo3": Family(
        "Olmo3ForCausalLM",
        COMMON
        | {"model_type": "olmo3", "attention_bias": False, "sliding_window": 10, "layer_types": [SLIDING, FULL]}
        | {"rope_theta": 500000, "rope_scaling": YARN | {"rope_type": "yarn", "attention_factor": 1.2}},
        [{"sliding_window": 11}, {"layer_types": [SLIDING, SLIDING]}, {"rope_scaling": None}],
    ),
}
