"""Seed-OSS: Llama with one switch for the biases of queries, keys and values, and another for that of the output."""

from flax import nnx
from transformers import PreTrainedConfig, SeedOssConfig

from podserve.worker.layers.mlp import GatedMLP
from podserve.worker.models.base import CausalLM
from podserve.worker.models.dense.llama import LlamaAttention, LlamaDecoderLayer


class SeedOssForCausalLM(CausalLM):
    config_class = SeedOssConfig

    def make_layer(self, config: PreTrainedConfig, index: int) -> nnx.Module:
        self_attn = LlamaAttention(config, qkv_bias=config.attention_bias, output_bias=config.attention_out_bias)
        mlp = GatedMLP(config.hidden_size, config.intermediate_size, config.hidden_act, bias=config.mlp_bias)
        return LlamaDecoderLayer(config, self_attn, mlp)
