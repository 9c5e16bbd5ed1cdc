"""Mistral: Llama with a sliding window."""

from flax import nnx
from transformers import MistralConfig, PreTrainedConfig

from podserve.worker.layers.mlp import GatedMLP
from podserve.worker.models.base import CausalLM
from podserve.worker.models.configs.keys import honoured_keys, ignored_keys
from podserve.worker.models.configs.layer_types import sliding_window
from podserve.worker.models.dense.llama import LlamaAttention, LlamaDecoderLayer


class MistralForCausalLM(CausalLM):
    config_class = MistralConfig
    config_keys = honoured_keys("layer_types") | ignored_keys("use_sliding_window")
    equivalent_families = ("Ministral", "Llama")

    def make_layer(self, config: PreTrainedConfig, index: int) -> nnx.Module:
        self_attn = LlamaAttention(config, window=sliding_window(config, index))
        mlp = GatedMLP(config.hidden_size, config.intermediate_size, config.hidden_act)
        return LlamaDecoderLayer(config, self_attn, mlp)
