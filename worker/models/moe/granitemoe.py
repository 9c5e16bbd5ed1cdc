"""GraniteMoE: Mixtral with multipliers on the embeddings, the attention scores, the residuals and the logits."""

from flax import nnx
from jaxtyping import Array, Float
from transformers import GraniteMoeConfig, PreTrainedConfig

from podserve.worker.layers.batch import ForwardBatch
from podserve.worker.layers.weights import FUSED_TENSORS, stored_as
from podserve.worker.models.base import CausalLM
from podserve.worker.models.configs.keys import SameAs
from podserve.worker.models.configs.layer_types import WINDOW_KEYS, refuse_windows
from podserve.worker.models.dense.llama import LlamaAttention, LlamaDecoderLayer
from podserve.worker.models.moe.mixtral import MixtralSparseMoeBlock


class GraniteMoeDecoderLayer(LlamaDecoderLayer):
    def __init__(self, config: PreTrainedConfig) -> None:
        bias = config.attention_bias
        self_attn = LlamaAttention(config, qkv_bias=bias, output_bias=bias, scale=config.attention_multiplier)
        super().__init__(config, self_attn, MixtralSparseMoeBlock(config))
        self.residual_multiplier = config.residual_multiplier

    def __call__(self, hidden: Float[Array, "tokens embed"], batch: ForwardBatch) -> Float[Array, "tokens embed"]:
        hidden += self.residual_multiplier * self.self_attn(self.input_layernorm(hidden), batch)
        return hidden + self.residual_multiplier * self.mlp(self.post_attention_layernorm(hidden), batch)


class GraniteMoeForCausalLM(CausalLM):
    config_class = GraniteMoeConfig
    config_keys = WINDOW_KEYS | {"num_experts": SameAs("num_local_experts")}
    tensor_names = FUSED_TENSORS | {
        "mlp.gate": stored_as("block_sparse_moe.router.layer"),
        "mlp.experts.gate_up_proj": stored_as("block_sparse_moe.input_linear"),
        "mlp.experts.down_proj": stored_as("block_sparse_moe.output_linear"),
    }

    def __init__(self, config: PreTrainedConfig) -> None:
        refuse_windows(config)
        super().__init__(config)
        self.embedding_scale = config.embedding_multiplier
        self.logit_scale = 1 / config.logits_scaling

    def make_layer(self, config: PreTrainedConfig, index: int) -> nnx.Module:
        return GraniteMoeDecoderLayer(config)
