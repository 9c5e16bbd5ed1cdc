"""Llama, and the families that differ from it only in their specs: Mistral, Qwen2 and Qwen3."""

from typing import ClassVar

from flax import nnx
from jaxtyping import Array, Float

from ...config.model import LayerSpec, ModelSpec
from ..layers.attention import Attention, Batch
from ..layers.basic import GatedMlp, RmsNorm
from .decoder import Decoder


class LlamaLayer(nnx.Module):
    def __init__(self, model: ModelSpec, layer: LayerSpec) -> None:
        self.before_attention = RmsNorm(model.embed, model.norm_epsilon)
        self.attention = Attention(model.embed, layer.attention, model.norm_epsilon)
        self.before_mlp = RmsNorm(model.embed, model.norm_epsilon)
        self.mlp = GatedMlp(model.embed, layer.mlp)

    def __call__(self, x: Float[Array, "tokens embed"], cache: Array, batch: Batch) -> tuple[Array, Array]:
        attended, cache = self.attention(self.before_attention(x), cache, batch)
        x += attended
        return x + self.mlp(self.before_mlp(x)), cache


class Llama(Decoder):
    CHECKPOINT_NAMES: ClassVar[dict[str, list[str]]] = Decoder.CHECKPOINT_NAMES | {
        "layers.*.before_attention": ["model.layers.*.input_layernorm"],
        "layers.*.attention.qkv": [f"model.layers.*.self_attn.{part}_proj" for part in "qkv"],
        "layers.*.attention.q_norm": ["model.layers.*.self_attn.q_norm"],
        "layers.*.attention.k_norm": ["model.layers.*.self_attn.k_norm"],
        "layers.*.attention.output": ["model.layers.*.self_attn.o_proj"],
        "layers.*.before_mlp": ["model.layers.*.post_attention_layernorm"],
        "layers.*.mlp.gate_up": ["model.layers.*.mlp.gate_proj", "model.layers.*.mlp.up_proj"],
        "layers.*.mlp.down": ["model.layers.*.mlp.down_proj"],
    }

    def make_layer(self, model: ModelSpec, layer: LayerSpec) -> nnx.Module:
        return LlamaLayer(model, layer)
