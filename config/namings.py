"""Each architecture's tensor names. The loader reads by them, and quantization rules match them."""

from podserve.config.names import Names, Naming, Stored, in_layers, under

GATED_MLP: Names = {"up": ["gate_proj", "up_proj"], "down": "down_proj"}
ATTENTION: Names = {
    "qkv": ["q_proj", "k_proj", "v_proj"],
    "output": "o_proj",
    "q_norm": "q_norm",
    "k_norm": "k_norm",
    "key_scale": "k_scale",
    "value_scale": "v_scale",
}
# An image encoder is a model of its own.
VISION = ("vision_model.*", "multi_modal_projector.*", "model.connector.*", "mm_projector.*")
UNUSED = ("*.rotary_emb.inv_freq", "*.[qkv]_scale", "*.prob_*scale", *VISION)

# Also Mistral, Qwen2, Qwen3 and Qwen3-MoE.
LLAMA = Naming({"embedding": "model.embed_tokens", "norm": "model.norm", "head": "lm_head"}, UNUSED).extended(
    in_layers(
        {"before_mixer": "input_layernorm", "before_mlp": "post_attention_layernorm"},
        under("mixer", "self_attn", ATTENTION),
        under("mlp", "mlp", {**GATED_MLP, "router": "gate"}),
        under("mlp.routed", "mlp.experts.#", GATED_MLP),
    )
)

GEMMA_NORMS = {
    "after_mixer": "post_attention_layernorm",
    "before_mlp": "pre_feedforward_layernorm",
    "after_mlp": "post_feedforward_layernorm",
}
MIXTRAL: Names = {"router": "gate", "routed.up": ["experts.#.w1", "experts.#.w3"], "routed.down": "experts.#.w2"}
GRANITE = {"router": "router.layer", "routed.up": "input_linear", "routed.down": "output_linear"}

STACKED_EXPERTS = {
    "up.weight": Stored(("gate_up_proj",), transposed=True),
    "down.weight": Stored(("down_proj",), transposed=True),
}
LLAMA4 = LLAMA.extended(
    in_layers(
        under("mlp", "feed_forward", {**GATED_MLP, "router": "router"}),
        under("mlp.routed", "feed_forward.experts.#", GATED_MLP),
        under("mlp.shared", "feed_forward.shared_expert", GATED_MLP),
    )
)


def _gpt_oss(transposed: bool) -> Naming:
    routed = {
        "up.weight": Stored(("gate_up_proj",), transposed, alternating=True),
        "up.bias": Stored(("gate_up_proj_bias",), transposed=True, alternating=True),
        "down.weight": Stored(("down_proj",), transposed),
        "down.bias": Stored(("down_proj_bias",)),
    }
    others = {"mixer.sinks": "self_attn.sinks", "mlp.router": "mlp.router"}
    return LLAMA.extended(in_layers(others, under("mlp.routed", "mlp.experts", routed)))


LATENT_ATTENTION = {
    "q": "q_proj",
    "q_down": "q_a_proj",
    "q_norm": "q_a_layernorm",
    "q_up": "q_b_proj",
    "kv_down": "kv_a_proj_with_mqa",
    "kv_norm": "kv_a_layernorm",
    "kv_up": "kv_b_proj",
}
DEEPSEEK = in_layers(
    under("mixer", "self_attn", LATENT_ATTENTION),
    under("mlp.shared", "mlp.shared_experts", GATED_MLP),
    {"mlp.router.correction": "mlp.gate.e_score_correction_bias"},
)

RECURRENT = {"convolution": "conv1d", "step_bias": "dt_bias", "log_rate": "A_log", "readout": "out_proj"}
PLAIN_MLP = {"up": "up_proj", "down": "down_proj"}
NEMOTRON_H = {"embedding": "model.embeddings", "norm": "model.norm_f", "head": "lm_head"} | in_layers(
    {"before": "norm"},
    under("mixer", "mixer", {**ATTENTION, **RECURRENT, "inputs": "in_proj", "skip": "D", "gain": "norm.weight"}),
    under("mlp", "mixer", {**PLAIN_MLP, "router": "gate", "router.correction": "gate.e_score_correction_bias"}),
    under("mlp.routed", "mixer.experts.#", PLAIN_MLP),
    under("mlp.shared", "mixer.shared_experts", PLAIN_MLP),
)
QWEN3_NEXT = in_layers(
    under("mixer", "linear_attn", {**RECURRENT, "inputs": "in_proj_qkvz", "gates": "in_proj_ba", "norm": "norm"}),
    under("mlp.shared", "mlp.shared_expert", GATED_MLP),
    {"mlp.shared_gate": "mlp.shared_expert_gate"},
)

NAMINGS = {
    "deepseek": LLAMA.extended(DEEPSEEK),
    "gemma": LLAMA.extended(in_layers(GEMMA_NORMS)),
    "gpt_oss": _gpt_oss(transposed=True),
    "granite": LLAMA.extended(in_layers(under("mlp", "block_sparse_moe", GRANITE))),
    "llama": LLAMA,
    "llama4": LLAMA4.extended(in_layers(under("mlp.routed", "feed_forward.experts", STACKED_EXPERTS))),
    "mixtral": LLAMA.extended(in_layers(under("mlp", "block_sparse_moe", MIXTRAL))),
    "nemotron_h": Naming(NEMOTRON_H, (*UNUSED, "mtp.*")),
    "qwen3_next": LLAMA.extended(QWEN3_NEXT, "mtp.*"),
}
# Where a method of quantization stores the experts in another way.
BY_METHOD = {("gpt_oss", "mxfp4"): _gpt_oss(transposed=False), ("llama4", "compressed-tensors"): LLAMA4}
