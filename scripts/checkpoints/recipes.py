"""The table of recipes: what each folder or file in `tests/data/checkpoints` is. `kinds.py` explains their fields."""

from dataclasses import replace

from scripts.checkpoints.kinds import (
    Adapter,
    Dense,
    Embedder,
    Family,
    ImageModel,
    Pictures,
    Quantized,
    Recipe,
    Rounding,
    SamplingCases,
    Tokenizer,
    Trained,
)
from scripts.checkpoints.settings import (
    ATTENTION,
    COMMON,
    DEEPSEEK,
    DEEPSEEK_YARN,
    FULL,
    GEMMA,
    GEMMA_ABLATIONS,
    GEMMA_TOKENS,
    GPT_OSS_YARN,
    HYBRID,
    IMAGE_TOKENS,
    LLAMA4_KEPT,
    MLP,
    PATCH_TOKENS,
    PLAIN_ROPE,
    SEEING_TOWER,
    SIGMOID_ABLATIONS,
    SLIDING,
    STABLELM,
    UNUSED_TOWER,
    gemma3_rope,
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
        COMMON
        | {"model_type": "granitemoe", "tie_word_embeddings": True, "attention_bias": False}
        | {"num_local_experts": 6, "num_experts_per_tok": 2, "intermediate_size": 32}
        | {"embedding_multiplier": 3.0, "attention_multiplier": 0.25}
        | {"residual_multiplier": 0.6, "logits_scaling": 1.5},
        [
            {"embedding_multiplier": 1.0},
            {"attention_multiplier": 8**-0.5},
            {"residual_multiplier": 1.0},
            {"logits_scaling": 1.0},
            {"num_experts_per_tok": 3},
        ],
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
    "nemotron-h": Family(
        "NemotronHForCausalLM",
        {"model_type": "nemotron_h", "num_hidden_layers": 5, "hybrid_override_pattern": "ME-*M", "head_dim": 16}
        | {"layer_norm_epsilon": 1e-5, "norm_eps": 1e-5, "tie_word_embeddings": False, "rope_theta": 10000}
        | {"attention_bias": False, "mlp_bias": False, "use_bias": False, "mlp_hidden_act": "relu2"}
        | {"mamba_num_heads": 6, "mamba_head_dim": 8, "n_groups": 2, "ssm_state_size": 16, "expand": 2}
        | {"conv_kernel": 4, "use_conv_bias": True, "mamba_proj_bias": False, "mamba_hidden_act": "silu"}
        | {"chunk_size": 16, "time_step_min": 0.5, "time_step_max": 1.0, "time_step_floor": 0.0001}
        | {"n_routed_experts": 8, "num_experts_per_tok": 3, "n_group": 1, "topk_group": 1, "norm_topk_prob": True}
        | {"moe_intermediate_size": 24, "n_shared_experts": 1, "moe_shared_expert_intermediate_size": 40}
        | {"routed_scaling_factor": 2.5},
        # The last is what a server would compute that took time_step_min for a floor.
        [*SIGMOID_ABLATIONS, {"mlp_hidden_act": "relu"}, {"time_step_limit": [0.5, 1e9]}],
        constants={"group_size": 48},
        idle={"time_step_min": 1e-30},  # It only says how training begins.
        variant={"time_step_limit": [0.4, 1.2]},
        gains={"down_proj": 0.3, "down_proj.weight": 0.3},  # Squared activations would drown the other layers.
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
    # Blocks end inside heads, the last ones are partial, and two TP ranks share the first.
    "quantized/deepseek-fp8": Quantized(
        "deepseek-v3",
        "block_fp8",
        {"rows": 128, "columns": 128, "list_kept": False},
        {"num_hidden_layers": 2, "hidden_size": 136, "intermediate_size": 176, "qk_nope_head_dim": 28, "v_head_dim": 36}
        | {"n_routed_experts": 6, "n_group": 2, "topk_group": 1, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    ),
    # Experts are three groups wide in these three, so that two TP ranks share one.
    "quantized/qwen3-moe-fp8-rows": Quantized(
        "qwen3-moe",
        "block_fp8",
        {"rows": 1, "columns": 16, "list_kept": True, "scale_dtype": "bfloat16"},
        {"moe_intermediate_size": 48},
        roundings={"activations": Rounding(fp8_activations=True, group_size=16)},
    ),
    "quantized/qwen3-next-fp8": Quantized(
        "qwen3-next",
        "block_fp8",
        {"rows": 16, "columns": 16, "list_kept": True},
        {"moe_intermediate_size": 48, "shared_expert_intermediate_size": 32},
        roundings={"activations": Rounding(fp8_activations=True, group_size=16)},
    ),
    "quantized/gpt-oss-mxfp4": Quantized("gpt-oss", "mxfp4", resized={"hidden_size": 64, "intermediate_size": 96}),
    "quantized/llama4-fp8": Quantized("llama4", "compressed", {"preset": "FP8_DYNAMIC", "ignore": [LLAMA4_KEPT]}),
    "quantized/llama-fp8-static": Quantized(
        "llama",
        "compressed",
        {"preset": "FP8", "ignore": ["lm_head"], "cache": True},
        roundings={
            "activations and cache": Rounding(fp8_activations=True, fp8_cache=True),
            "cache": Rounding(fp8_cache=True),
        },
    ),
    "quantized/deep-int8": Quantized(
        "deep",
        "compressed",
        {"preset": "W8A8", "ignore": ["lm_head", r"re:model\.layers\.1\."]},
    ),
    # The preset's groups of 128 are wider than this model.
    "quantized/llama-int8-packed": Quantized(
        "llama", "compressed", {"preset": "W8A16", "ignore": ["lm_head"], "group": 16}
    ),
    "features/adapters/all": Adapter("deep", {"r": 4, "lora_alpha": 8, "target_modules": ATTENTION + MLP}),
    "features/adapters/some": Adapter(
        "deep",
        {"r": 3, "lora_alpha": 4, "use_rslora": True, "target_modules": ["q_proj", "v_proj", "down_proj"]}
        | {"layers_to_transform": [0, 1, 7, 10], "rank_pattern": {"v_proj": 2, "layers.10.mlp.down_proj": 5}}
        | {"alpha_pattern": {"down_proj": 6, "layers.1.self_attn.q_proj": 9}},
    ),
    "features/adapters/hybrid": Adapter("qwen3-next", {"r": 2, "lora_alpha": 3, "target_modules": HYBRID}),
    "features/adapters/quantized": Adapter(
        "quantized/llama-int8-packed", {"r": 4, "lora_alpha": 6, "target_modules": ATTENTION + MLP}
    ),
    "features/embed-last": Embedder("lasttoken", normalize=True, keeps_model=True),
    "features/embed-mean": Embedder("mean", options={"prompts": {"query": "query: "}, "default_prompt_name": "query"}),
    "features/pictures": Pictures(),
    "features/gemma3-images": ImageModel(
        "Gemma3",
        replace(
            GEMMA3,
            settings=GEMMA3.settings | {"num_hidden_layers": 4, "layer_types": [SLIDING, FULL] * 2},
            wrapper={"model_type": "gemma3", "mm_tokens_per_image": 9, "eos_token_id": 1}
            | {"boi_token_index": 268, "eoi_token_index": 269, "image_token_index": 270}
            | {
                "vision_config": SEEING_TOWER
                | {"model_type": "siglip_vision_model", "image_size": 24, "vision_use_head": False}
            },
            gains={"patch_embedding.weight": 0.3},
        ),
        list(GEMMA_TOKENS.values()),
        GEMMA_TOKENS,
        {"size": {"height": 24, "width": 24}, "resample": 2, "image_seq_length": 9}
        | {"do_convert_rgb": None, "do_pan_and_scan": None},
        {"image_seq_length": 9},
    ),
    "features/idefics3": ImageModel(
        "Idefics3",
        Family(
            "Idefics3ForConditionalGeneration",
            COMMON | {"model_type": "llama", "num_hidden_layers": 4, "head_dim": 8, "pad_token_id": 1},
            [],
            wrapper={"model_type": "idefics3", "image_token_id": 268, "scale_factor": 2, "tie_word_embeddings": False}
            | {"vision_config": SEEING_TOWER | {"model_type": "idefics3", "image_size": 16}},
            gains={"patch_embedding.weight": 0.3, "modality_projection.proj.weight": 0.3},
        ),
        ["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>", *PATCH_TOKENS],
        {},
        {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}, "resample": 1}
        | {"do_convert_rgb": True, "do_image_splitting": True, "do_pad": True},
        {"image_seq_len": 4},
    ),
    "smollm2.jsonl": Trained("HuggingFaceTB/SmolLM2-135M-Instruct"),
    "granite.jsonl": Trained("ibm-granite/granite-3.1-1b-a400m-instruct"),
}
