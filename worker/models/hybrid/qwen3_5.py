"""Qwen3.5 and 3.6: Qwen3-Next with DeltaNet's projections unpacked, and a dense MLP or experts in every layer."""

from collections.abc import Callable
from typing import ClassVar

import jax
from flax import nnx
from jaxtyping import Array, Float
from transformers import PreTrainedConfig, Qwen3_5MoeTextConfig, Qwen3_5TextConfig

from podserve.worker.layers.linear import ColumnParallelLinear, MergedColumnParallelLinear
from podserve.worker.layers.mlp import GatedMLP
from podserve.worker.layers.recurrent import GatedDeltaNet
from podserve.worker.layers.weights import FUSED_TENSORS, Role, stored_as
from podserve.worker.models.configs.keys import Only, ignored_keys
from podserve.worker.models.hybrid.qwen3_next import (
    Qwen3NextDecoderLayer,
    Qwen3NextForCausalLM,
    Qwen3NextSparseMoeBlock,
)


class Qwen3_5GatedDeltaNet(GatedDeltaNet):
    def __init__(self, config: PreTrainedConfig, output_gate: Callable[[Array], Array] = jax.nn.silu) -> None:
        super().__init__(config, output_gate)
        keys, values = self.per_key_head(self.key_dim), self.per_key_head(self.group_size * self.value_dim)
        each_head = self.per_key_head(self.group_size)
        self.in_proj_qkv = MergedColumnParallelLinear(config.hidden_size, [keys, keys, values])
        self.in_proj_z = ColumnParallelLinear(config.hidden_size, values)
        self.in_proj_ba = MergedColumnParallelLinear(config.hidden_size, [each_head, each_head], role=Role.GATE)

    def project(self, hidden: Float[Array, "tokens embed"]) -> tuple[Array, Array, Array]:
        return self.in_proj_qkv.multiply(hidden), self.in_proj_z(hidden), self.in_proj_ba.multiply(hidden)


class Qwen3_5ForCausalLM(Qwen3NextForCausalLM):
    config_class: ClassVar[type[PreTrainedConfig]] = Qwen3_5TextConfig
    config_keys = {
        **Qwen3NextForCausalLM.config_keys,
        **ignored_keys("mamba_ssm_dtype"),  # The state is always float32.
        "attn_output_gate": Only(True),
        "output_gate_type": Only("swish"),
        "mlp_only_layers": Only([]),
    }
    tensor_names = FUSED_TENSORS | {"in_proj_ba": stored_as("in_proj_b", "in_proj_a")}

    def make_layer(self, config: PreTrainedConfig, index: int) -> nnx.Module:
        return Qwen3NextDecoderLayer(config, index, Qwen3_5GatedDeltaNet, self.make_mlp(config))

    def make_mlp(self, config: PreTrainedConfig) -> nnx.Module:
        return GatedMLP(config.hidden_size, config.intermediate_size, config.hidden_act)


class Qwen3_5MoeForCausalLM(Qwen3_5ForCausalLM):
    config_class = Qwen3_5MoeTextConfig
    config_keys = Qwen3_5ForCausalLM.config_keys | {"norm_topk_prob": Only(True)}

    def make_mlp(self, config: PreTrainedConfig) -> nnx.Module:
        return Qwen3NextSparseMoeBlock(config)
