"""Qwen2, Qwen2.5 and MiMo: Llama with biases on queries, keys and values."""

from flax import nnx
from transformers import PreTrainedConfig, Qwen2Config

from podserve.worker.layers.mlp import GatedMLP
from podserve.worker.models.base import CausalLM
from podserve.worker.models.configs.keys import Only, ignored_keys
from podserve.worker.models.configs.layer_types import sliding_window
from podserve.worker.models.dense.llama import LlamaAttention, LlamaDecoderLayer


class Qwen2ForCausalLM(CausalLM):
    config_class = Qwen2Config
    config_keys = ignored_keys("attention_bias") | {"qkv_bias": Only(True)}  # It has its biases in any case.
    equivalent_families = ("MiMo",)
    unused_tensors = (*CausalLM.unused_tensors, "model.mtp_layers.*")  # MiMo's, which predict further tokens

    def make_layer(self, config: PreTrainedConfig, index: int) -> nnx.Module:
        self_attn = LlamaAttention(config, qkv_bias=True, window=sliding_window(config, index))
        mlp = GatedMLP(config.hidden_size, config.intermediate_size, config.hidden_act)
        return LlamaDecoderLayer(config, self_attn, mlp)
