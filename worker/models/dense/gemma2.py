"""Gemma 2: a norm before and after each part of a layer, windows in alternate layers, and soft caps."""

from typing import Any

from flax import nnx
from jaxtyping import Array, Float
from transformers import Gemma2Config, PreTrainedConfig

from podserve.worker.layers.batch import ForwardBatch
from podserve.worker.layers.mlp import GatedMLP
from podserve.worker.layers.norm import GemmaRMSNorm
from podserve.worker.models.base import CausalLM
from podserve.worker.models.configs.keys import Only, ignored_keys
from podserve.worker.models.configs.layer_types import sliding_window
from podserve.worker.models.dense.llama import LlamaAttention

GEMMA_KEYS = {
    **ignored_keys("hidden_act sliding_window_size"),  # earlier names, which were published beside the ones that count
    "use_bidirectional_attention": Only(False),
}


class Gemma2Attention(LlamaAttention):
    def __init__(self, config: PreTrainedConfig, index: int, **options: Any) -> None:
        super().__init__(
            config,
            qkv_bias=config.attention_bias,
            output_bias=config.attention_bias,
            scale=config.query_pre_attn_scalar**-0.5,
            window=sliding_window(config, index),
            soft_cap=config.attn_logit_softcapping,
            **options,
        )


class Gemma2DecoderLayer(nnx.Module):
    def __init__(self, config: PreTrainedConfig, self_attn: Gemma2Attention) -> None:
        self.input_layernorm = GemmaRMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = self_attn
        self.post_attention_layernorm = GemmaRMSNorm(config.hidden_size, config.rms_norm_eps)
        self.pre_feedforward_layernorm = GemmaRMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = GatedMLP(config.hidden_size, config.intermediate_size, config.hidden_activation)
        self.post_feedforward_layernorm = GemmaRMSNorm(config.hidden_size, config.rms_norm_eps)

    def __call__(self, hidden: Float[Array, "tokens embed"], batch: ForwardBatch) -> Float[Array, "tokens embed"]:
        attended = self.self_attn(self.input_layernorm(hidden), batch)
        hidden += self.post_attention_layernorm(attended)
        mixed = self.mlp(self.pre_feedforward_layernorm(hidden))
        return hidden + self.post_feedforward_layernorm(mixed)


class GemmaBase(CausalLM):
    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__(config)
        self.embedding_scale = config.hidden_size**0.5
        self.logit_soft_cap = config.final_logit_softcapping

    def make_norm(self, config: PreTrainedConfig) -> nnx.Module:
        return GemmaRMSNorm(config.hidden_size, config.rms_norm_eps)


class Gemma2ForCausalLM(GemmaBase):
    config_class = Gemma2Config
    config_keys = GEMMA_KEYS | {"sliding_window_pattern": Only(2)}

    def make_layer(self, config: PreTrainedConfig, index: int) -> nnx.Module:
        return Gemma2DecoderLayer(config, Gemma2Attention(config, index))
