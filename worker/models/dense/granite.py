"""Granite: Llama with multipliers on the embeddings, the attention scores, the residuals and the logits."""

from typing import Any

from flax import nnx
from jaxtyping import Array, Float
from transformers import GraniteConfig, PreTrainedConfig

from podserve.worker.layers.batch import ForwardBatch
from podserve.worker.layers.mlp import GatedMLP
from podserve.worker.models.base import CausalLM
from podserve.worker.models.configs.layer_types import WINDOW_KEYS, refuse_windows
from podserve.worker.models.dense.llama import LlamaAttention, LlamaDecoderLayer


class GraniteAttention(LlamaAttention):
    def __init__(self, config: PreTrainedConfig) -> None:
        bias = config.attention_bias
        super().__init__(config, qkv_bias=bias, output_bias=bias, scale=config.attention_multiplier)


class GraniteDecoderLayer(LlamaDecoderLayer):
    def __init__(self, config: PreTrainedConfig, mlp: Any) -> None:
        super().__init__(config, GraniteAttention(config), mlp)
        self.residual_multiplier = config.residual_multiplier

    def __call__(self, hidden: Float[Array, "tokens embed"], batch: ForwardBatch) -> Float[Array, "tokens embed"]:
        hidden += self.residual_multiplier * self.self_attn(self.input_layernorm(hidden), batch)
        return hidden + self.residual_multiplier * self.mlp(self.post_attention_layernorm(hidden), batch)


class GraniteBase(CausalLM):
    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__(config)
        self.embedding_scale = config.embedding_multiplier
        self.logit_scale = 1 / config.logits_scaling


class GraniteForCausalLM(GraniteBase):
    config_class = GraniteConfig
    config_keys = WINDOW_KEYS

    def make_layer(self, config: PreTrainedConfig, index: int) -> nnx.Module:
        refuse_windows(config)
        mlp = GatedMLP(config.hidden_size, config.intermediate_size, config.hidden_act, bias=config.mlp_bias)
        return GraniteDecoderLayer(config, mlp)
