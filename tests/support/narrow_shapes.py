"""The suite's shapes with experts, narrow enough for a CPU. They keep their numbers of experts."""

from podserve.bench.suite.shapes import SHAPES

COMMON = {"hidden_size": 128, "vocab_size": 4096, "num_attention_heads": 2, "quantization_config": None}
ATTENTION = {"num_key_value_heads": 1, "head_dim": 32}
EXPERTS = {"moe_intermediate_size": 8}
QWEN3_NEXT = {
    **ATTENTION,
    **EXPERTS,
    "num_hidden_layers": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "shared_expert_intermediate_size": 32,
}
CHANGES = {
    "gpt-oss-120b": {**ATTENTION, "num_hidden_layers": 2, "intermediate_size": 8},
    "qwen3-30b-a3b": {**ATTENTION, **EXPERTS, "num_hidden_layers": 12},
    "qwen3-next": QWEN3_NEXT,
    "qwen3.5-35b-a3b": QWEN3_NEXT | {"tie_word_embeddings": True},
    "deepseek-v3": {
        **EXPERTS,
        "num_key_value_heads": 2,
        "q_lora_rank": 32,
        "kv_lora_rank": 32,
        "intermediate_size": 64,
    },
    "nemotron-3-nano": {
        **ATTENTION,
        **EXPERTS,
        "hybrid_override_pattern": "MEMEM*E" * 2,
        "mamba_num_heads": 4,
        "mamba_head_dim": 16,
        "n_groups": 2,
        "ssm_state_size": 16,
        "moe_shared_expert_intermediate_size": 32,
    },
}


def narrow_config(name):
    return SHAPES[name].config | COMMON | CHANGES[name]


def narrow_settings(small):
    """Alike for all tests, which then share their compiled programs."""
    return small | {"max_num_seqs": 16, "block_size": 16, "num_blocks": 1024, "max_model_len": 512}
