"""Recipes of quantized checkpoints."""

from scripts.checkpoints.kinds import (
    Quantized,
    Recipe,
    Rounding,
)
from scripts.checkpoints.recipes.settings import (
    LLAMA4_KEPT,
)

# Experts are three groups wide, so that two TP ranks share one.
SMALL_MOE = {"num_hidden_layers": 2, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
SMALL_DEEPSEEK = {"num_hidden_layers": 2, "n_routed_experts": 4, "n_group": 2, "topk_group": 1} | {
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 24,
}

RECIPES: dict[str, Recipe] = {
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
    "quantized/mistral4-fp8-static": Quantized("mistral4", "mistral_fp8"),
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
        "llama", "compressed", {"preset": "W8A16", "ignore": ["lm_head"], "weights": {"group_size": 16}}
    ),
    "quantized/llama-int8-asymmetric": Quantized(
        "llama", "compressed", {"preset": "W8A8", "ignore": ["lm_head"], "weights": {"symmetric": False}}
    ),
    "quantized/deepseek-w4a16-asymmetric": Quantized(
        "deepseek-v3",
        "compressed",
        {"preset": "W4A16_ASYM", "ignore": ["lm_head"], "weights": {"group_size": 8}},
        SMALL_DEEPSEEK,
    ),
    "quantized/deepseek-w4a16-act-order": Quantized(
        "deepseek-v3",
        "compressed",
        {"preset": "W4A16", "ignore": ["lm_head"], "weights": {"group_size": 8}, "act_order": True},
        SMALL_DEEPSEEK,
    ),
    "quantized/llama-nvfp4": Quantized("llama", "compressed", {"preset": "NVFP4", "ignore": ["lm_head"]}),
    "quantized/qwen3-moe-mxfp4": Quantized(
        "qwen3-moe",
        "compressed",
        {"preset": "MXFP4A16", "ignore": ["lm_head", "re:.*self_attn.*"]},
        SMALL_MOE | {"moe_intermediate_size": 96, "intermediate_size": 32},
    ),
    "quantized/qwen3-moe-awq": Quantized(
        "qwen3-moe",
        "awq",
        {"group": 32},
        SMALL_MOE | {"hidden_size": 64, "intermediate_size": 32, "moe_intermediate_size": 96},
    ),
    "quantized/qwen3-moe-gptq-act-order": Quantized(
        "qwen3-moe",
        "gptq",
        {"bits": 4, "group_size": 16, "sym": False, "desc_act": True, "dynamic": {"+:.*o_proj": {"bits": 8}}},
        SMALL_MOE,
    ),
    "quantized/llama-gptq-v2": Quantized(
        "llama",
        "gptq",
        {"bits": 4, "group_size": 16, "sym": True, "desc_act": False, "format": "gptq_v2", "side_file": True}
        | {"dynamic": {r"-:.*\.0\..*o_proj": {}, ".*down_proj": {"bits": 8, "group_size": -1, "sym": False}}},
    ),
    "quantized/qwen3-moe-auto-round": Quantized(
        "qwen3-moe",
        "auto_round",
        {"group": 32, "layer_config": {".*o_proj": {"bits": 8, "sym": False}, "1.mlp.down_proj": {"bits": 16}}},
        SMALL_MOE | {"intermediate_size": 32, "moe_intermediate_size": 96},
    ),
    "quantized/llama-modelopt-fp8": Quantized(
        "llama",
        "modelopt",
        {"presets": {"*layers": "FP8_DEFAULT_CFG"}, "cache": True, "side_file": True},
        roundings={"activations and cache": Rounding(fp8_activations=True, fp8_cache=True)},
    ),
    # As Qwen3.6's: attention in FP8, and the MLPs, the experts and the LM head in NVFP4.
    "quantized/qwen3-moe-modelopt-mixed": Quantized(
        "qwen3-moe",
        "modelopt",
        {"presets": {"*self_attn": "FP8_DEFAULT_CFG", "*mlp": "W4A16_NVFP4_CFG", "lm_head": "W4A16_NVFP4_CFG"}},
        SMALL_MOE,
    ),
    # These two have all their experts in one tensor, with the inputs first.
    "quantized/gpt-oss-modelopt-nvfp4": Quantized(
        "gpt-oss",
        "modelopt",
        {"presets": {"*experts": "NVFP4_DEFAULT_CFG"}, "side_file": True},
        {"intermediate_size": 48},
    ),
    "quantized/llama4-modelopt-fp8": Quantized(
        "llama4",
        "modelopt",
        {"presets": {"*feed_forward": "FP8_DEFAULT_CFG", "language_model*self_attn": "FP8_PER_CHANNEL_PER_TOKEN_CFG"}},
    ),
}
