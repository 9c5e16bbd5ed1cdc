"""The model class for each `model_type` of a `config.json`."""

import pkgutil

from podserve.config.errors import SetupError
from podserve.worker.models.base import CausalLM

MODELS = {
    "llama": "dense.llama:LlamaForCausalLM",
    "mistral": "dense.mistral:MistralForCausalLM",
    "qwen2": "dense.qwen2:Qwen2ForCausalLM",
    "qwen3": "dense.qwen3:Qwen3ForCausalLM",
    "gemma2": "dense.gemma2:Gemma2ForCausalLM",
    "gemma3": "dense.gemma3:Gemma3ForCausalLM",
    "gemma3_text": "dense.gemma3:Gemma3ForCausalLM",
    "gemma4_text": "moe.gemma4:Gemma4ForCausalLM",
    "gemma4_unified_text": "moe.gemma4:Gemma4UnifiedForCausalLM",
    "seed_oss": "dense.seed_oss:SeedOssForCausalLM",
    "stablelm": "dense.stablelm:StableLmForCausalLM",
    "mimo": "dense.qwen2:Qwen2ForCausalLM",
    "ministral3": "dense.ministral3:Ministral3ForCausalLM",
    "granite": "dense.granite:GraniteForCausalLM",
    "phi3": "dense.phi3:Phi3ForCausalLM",
    "olmo3": "dense.olmo3:Olmo3ForCausalLM",
    "mixtral": "moe.mixtral:MixtralForCausalLM",
    "qwen3_moe": "moe.qwen3_moe:Qwen3MoeForCausalLM",
    "granitemoe": "moe.granitemoe:GraniteMoeForCausalLM",
    "granitemoeshared": "moe.granitemoe:GraniteMoeSharedForCausalLM",
    "llama4": "moe.llama4:Llama4ForCausalLM",
    "llama4_text": "moe.llama4:Llama4ForCausalLM",
    "gpt_oss": "moe.gpt_oss:GptOssForCausalLM",
    "deepseek_v3": "moe.deepseek_v3:DeepseekV3ForCausalLM",
    "kimi_k2": "moe.deepseek_v3:DeepseekV3ForCausalLM",
    "deepseek_v2": "moe.deepseek_v2:DeepseekV2ForCausalLM",
    "glm4_moe": "moe.glm4_moe:Glm4MoeForCausalLM",
    "glm4_moe_lite": "moe.glm4_moe_lite:Glm4MoeLiteForCausalLM",
    "mistral4": "moe.mistral4:Mistral4ForCausalLM",
    "minimax_m2": "moe.minimax_m2:MiniMaxM2ForCausalLM",
    "granitemoehybrid": "hybrid.granitemoehybrid:GraniteMoeHybridForCausalLM",
    "nemotron_h": "hybrid.nemotron_h:NemotronHForCausalLM",
    "qwen3_next": "hybrid.qwen3_next:Qwen3NextForCausalLM",
    "qwen3_5_text": "hybrid.qwen3_5:Qwen3_5ForCausalLM",
    "qwen3_5_moe_text": "hybrid.qwen3_5:Qwen3_5MoeForCausalLM",
    "qwen4_text": "hybrid.qwen4:Qwen4ForCausalLM",
    "qwen4_moe_text": "hybrid.qwen4:Qwen4MoeForCausalLM",
    "qwen4_exp_text": "hybrid.qwen4:Qwen4MoeForCausalLM",
}


def model_class(model_type: object) -> type[CausalLM]:
    if not isinstance(model_type, str) or model_type not in MODELS:
        raise SetupError(f"Model type {model_type!r} is not supported. Supported: {', '.join(MODELS)}.")
    return pkgutil.resolve_name(f"{__package__}.{MODELS[model_type]}")
