"""Recipes of quantized checkpoints."""

from scripts.checkpoints.kinds import (
    Quantized,
    Recipe,
    Rounding,
)
from scripts.checkpoints.recipes.settings import (
    LLAMA4_KEPT,
)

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
}
