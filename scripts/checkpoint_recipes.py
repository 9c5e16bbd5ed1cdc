"""What each of the small checkpoints in `tests/data/checkpoints` is. `make_test_checkpoints.py` makes them."""

from dataclasses import dataclass, field
from typing import Any

Settings = dict[str, Any]

SHAPE = {
    "vocab_size": 300,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
PLAIN_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1000.0}}


def rope(kind: str, **parameters: float) -> Settings:
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 1000.0, "factor": 4.0, **parameters}}


# For each checkpoint: its family, its settings, and changes to them that must show.
DENSE: dict[str, tuple[str, Settings, list[Settings]]] = {
    "llama": (
        "llama",
        rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=64),
        [PLAIN_ROPE, rope("linear")],
    ),
    "llama-linear": (
        "llama",
        rope("linear") | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
        [PLAIN_ROPE, {"attention_bias": False}, {"mlp_bias": False}],
    ),
    "llama-yarn": (
        "llama",
        rope("yarn", original_max_position_embeddings=64) | {"head_dim": 16, "num_key_value_heads": 1},
        [PLAIN_ROPE, rope("yarn", original_max_position_embeddings=64, attention_factor=1.0)],
    ),
    "mistral": (
        "mistral",
        # Heads of 64, in groups of 3, so that the GPU kernel can serve this one too.
        {"sliding_window": 10, "head_dim": 64, "num_attention_heads": 3, "num_key_value_heads": 1},
        [{"sliding_window": None}, {"sliding_window": 11}],
    ),
    "qwen2": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 10, "max_window_layers": 1},
        [{"use_sliding_window": False}, {"max_window_layers": 0}],
    ),
    "qwen3": ("qwen3", {"head_dim": 16, "tie_word_embeddings": True}, [PLAIN_ROPE]),
    # For layouts: layers 1 and 10, SmolLM2's heads, and sizes that four shards do not divide.
    "deep": (
        "llama",
        {"num_hidden_layers": 11, "num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 4}
        | {"hidden_size": 18, "intermediate_size": 50, "attention_bias": True, "mlp_bias": True}
        | {"tie_word_embeddings": True},
        [{"num_hidden_layers": 10}],
    ),
}


@dataclass(frozen=True)
class Recipe:
    """A checkpoint in the form that its family is published in, which is not always what transformers saves."""

    architecture: str  # transformers' class
    settings: Settings  # the text model's, written to config.json as they stand here
    ablations: list[Settings]  # changes to them that must show
    constants: Settings = field(default_factory=dict)  # likewise, for modules' attributes that no setting reaches
    idle: Settings = field(default_factory=dict)  # changes that must not show
    variant: Settings = field(default_factory=dict)  # a change whose results for a prompt are kept in variant.json
    wrapper: Settings | None = None  # a multimodal config.json, less its text_config
    gains: dict[str, float] = field(default_factory=dict)  # factors on random tensors, by how their names end
    renames: dict[str, str] = field(default_factory=dict)  # from patterns in saved names to the published ones

    def config(self, change: Settings | None = None) -> Settings:
        text = SHAPE | self.settings | (change or {})
        body = text if self.wrapper is None else self.wrapper | {"text_config": text}
        return {"architectures": [self.architecture], "torch_dtype": "bfloat16"} | body


COMMON = {"hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 1000.0, "tie_word_embeddings": False}
YARN = {"factor": 4.0, "original_max_position_embeddings": 64, "beta_fast": 32.0, "beta_slow": 1.0}
DEEPSEEK_YARN = YARN | {"type": "yarn", "mscale": 1.3, "mscale_all_dim": 0.7}
GPT_OSS_YARN = YARN | {"rope_type": "yarn", "truncate": False}
SLIDING, FULL = "sliding_attention", "full_attention"
IMAGE_TOKENS = {"boi_token_index": 297, "eoi_token_index": 298, "image_token_index": 299}
TOWER = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 8, "patch_size": 2}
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
SIGMOID_ABLATIONS: list[Settings] = [
    {"norm_topk_prob": False},
    {"routed_scaling_factor": 1.0},
    {"num_experts_per_tok": 1},
]


def gemma3_rope(local: float = 100.0, theta: float = 1000.0, factor: float = 4.0) -> Settings:
    return {
        "rope_parameters": {
            SLIDING: {"rope_type": "default", "rope_theta": local},
            FULL: {"rope_type": "linear", "rope_theta": theta, "factor": factor},
        }
    }


RECIPES = {
    "mixtral": Recipe(
        "MixtralForCausalLM",
        COMMON | {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": None},
        [{"num_experts_per_tok": 1}, {"num_experts_per_tok": 3}],
    ),
    "qwen3-moe": Recipe(
        "Qwen3MoeForCausalLM",
        COMMON
        | {"model_type": "qwen3_moe", "num_hidden_layers": 3, "head_dim": 16, "attention_bias": False}
        | {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 16, "norm_topk_prob": True}
        | {"decoder_sparse_step": 1, "mlp_only_layers": [1], "use_sliding_window": False, "sliding_window": None},
        [{"norm_topk_prob": False}, {"num_experts_per_tok": 2}],
    ),
    "granitemoe": Recipe(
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
    "llama4": Recipe(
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
            "vision_config": TOWER
            | {"model_type": "llama4_vision_model", "intermediate_size": 32, "vision_output_dim": 8}
            | {"projector_input_dim": 8, "projector_output_dim": 8, "rope_theta": 10000},
        },
        gains={"layers.3.self_attn.o_proj.weight": 3.0},  # so that the one layer without RoPE is heard
    ),
    "gemma2": Recipe(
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
    "gemma3": Recipe(
        "Gemma3ForConditionalGeneration",
        GEMMA
        | gemma3_rope()
        | {"model_type": "gemma3_text", "num_hidden_layers": 3, "layer_types": [SLIDING, SLIDING, FULL]},
        [*GEMMA_ABLATIONS, gemma3_rope(local=1000.0), gemma3_rope(theta=100.0), gemma3_rope(factor=1.0)],
        wrapper=IMAGE_TOKENS
        | {"model_type": "gemma3", "mm_tokens_per_image": 4, "eos_token_id": 1}
        | {
            "vision_config": TOWER
            | {"model_type": "siglip_vision_model", "intermediate_size": 16, "vision_use_head": False}
        },
        renames={r"^vision_tower\.(?!vision_model)": "vision_tower.vision_model."},
    ),
    "gemma3-text": Recipe(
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
    "gpt-oss": Recipe(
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
    "deepseek-v3": Recipe(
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
    "kimi-k2": Recipe(
        "DeepseekV3ForCausalLM",
        DEEPSEEK
        | {"model_type": "kimi_k2", "num_hidden_layers": 2, "q_lora_rank": None, "num_nextn_predict_layers": 0}
        | {"n_routed_experts": 12, "num_experts_per_tok": 3, "n_group": 1, "topk_group": 1}
        | {"moe_intermediate_size": 16, "n_shared_experts": 2, "routed_scaling_factor": 2.827},
        [*SIGMOID_ABLATIONS, {"rope_interleave": False}],
    ),
    "nemotron-h": Recipe(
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
    "qwen3-next": Recipe(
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
}
