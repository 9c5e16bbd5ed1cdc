"""Phi-3 and Phi-4: Mistral with partial RoPE, whose checkpoints hold the projections of one input in one tensor."""

from typing import Any

from flax import nnx
from transformers import Phi3Config, PreTrainedConfig

from podserve.worker.layers.attention import Heads
from podserve.worker.layers.mlp import GatedMLP
from podserve.worker.layers.rotary import RotaryEmbedding
from podserve.worker.models.base import CausalLM
from podserve.worker.models.configs.keys import Only, ignored_keys
from podserve.worker.models.dense.llama import LlamaAttention, LlamaDecoderLayer

EARLIER_NAMES_OF_LONGROPE = ("su", "yarn")


class Phi3ForCausalLM(CausalLM):
    config_class = Phi3Config
    config_keys = ignored_keys("resid_pdrop embd_pdrop") | {"full_attn_mod": Only(1), "interpolate_factor": Only(1)}
    tensor_names = {}  # Its tensors are fused as our parameters are.
    ships_code = True

    @classmethod
    def normalize_config(cls, config: dict[str, Any]) -> dict[str, Any]:
        scaling = config.get("rope_scaling") or {}
        if scaling.get("rope_type", scaling.get("type")) in EARLIER_NAMES_OF_LONGROPE:
            config["rope_scaling"] = scaling | {"rope_type": "longrope"}
        return config

    def make_layer(self, config: PreTrainedConfig, index: int) -> nnx.Module:
        window = config.sliding_window
        if window and window >= config.max_position_embeddings:  # This is how the long models say that they have none.
            window = None
        rotary_emb = RotaryEmbedding(config, Heads.from_config(config).head_dim, partial=True)
        mlp = GatedMLP(config.hidden_size, config.intermediate_size, config.hidden_act)
        return LlamaDecoderLayer(config, LlamaAttention(config, rotary_emb=rotary_emb, window=window), mlp)
