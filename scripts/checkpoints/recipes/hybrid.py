"""Recipes of families with recurrent layers."""

from scripts.checkpoints.kinds import (
    Family,
    Recipe,
)
from scripts.checkpoints.recipes.settings import (
    COMMON,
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
}
