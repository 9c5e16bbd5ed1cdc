"""EAGLE-3 (arXiv 2503.01840): one Llama layer, whose features mix a low, a middle and a high layer of the target.

Its attention reads the token's embedding and the features side by side, and only the features enter its residual
stream. Its LM head has only the commonest tokens. Heads come in two layouts: that of the EAGLE repository, which
SpecForge and NVIDIA also write, and that of the speculators library.
"""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int
from transformers import LlamaConfig, PreTrainedConfig

from podserve.config.errors import SetupError
from podserve.worker.distributed import collectives
from podserve.worker.layers.batch import ForwardBatch
from podserve.worker.layers.embedding import VocabParallelEmbedding
from podserve.worker.layers.linear import QKVParallelLinear
from podserve.worker.layers.mlp import GatedMLP
from podserve.worker.layers.norm import RMSNorm
from podserve.worker.layers.weights import Source
from podserve.worker.models.base import ATTENTION_SCALES, CausalLM
from podserve.worker.models.configs.keys import Only, check_keys, honoured_keys, ignored_keys
from podserve.worker.models.configs.layer_types import WINDOW_KEYS, refuse_windows
from podserve.worker.models.dense.llama import LlamaAttention, LlamaDecoderLayer
from podserve.worker.models.heads.base import DraftHead, TokenTable, check_target_size, projection

LAYER_IDS = "eagle_aux_hidden_state_layer_ids"
EAGLE_CONFIG_KEYS = {
    **honoured_keys(LAYER_IDS),
    **dict.fromkeys(("use_aux_hidden_state", "use_input_layernorm_in_first_layer", "use_last_layernorm"), Only(True)),
    **dict.fromkeys(("use_mtp_layernorm", "next_layer_regular"), Only(False)),
    "parallel_draft_step": Only(1),
}


class Eagle3DecoderLayer(LlamaDecoderLayer):
    def __init__(self, config: PreTrainedConfig) -> None:
        self_attn = LlamaAttention(config, qkv_bias=config.attention_bias, output_bias=config.attention_bias)
        self_attn.qkv_proj = QKVParallelLinear(2 * config.hidden_size, self_attn.heads, bias=config.attention_bias)
        mlp = GatedMLP(config.hidden_size, config.intermediate_size, config.hidden_act, bias=config.mlp_bias)
        super().__init__(config, self_attn, mlp)
        self.hidden_norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.norm_before_residual = bool(getattr(config, "norm_before_residual", False))

    def __call__(self, inputs: Float[Array, "tokens columns"], batch: ForwardBatch) -> Float[Array, "tokens embed"]:
        embeddings, features = jnp.split(inputs, 2, axis=-1)
        normed = self.hidden_norm(features)
        hidden = normed if self.norm_before_residual else features
        hidden += self.self_attn(jnp.concatenate([self.input_layernorm(embeddings), normed], axis=-1), batch)
        return hidden + self.mlp(self.post_attention_layernorm(hidden), batch)


@dataclass(frozen=True)
class RowOfEachToken:
    """Inverts `d2t`, which says by how much each row's token is greater than the row. A gather beats a scatter."""

    num_rows: int
    vocab_size: int

    def __call__(self, d2t: np.ndarray) -> np.ndarray:
        numbers = np.zeros(self.vocab_size, np.int32)
        if d2t.shape == (self.num_rows,):
            tokens = d2t + np.arange(self.num_rows)
            if tokens.min() >= 0 and tokens.max() < self.vocab_size:
                numbers[tokens] = 1 + np.arange(self.num_rows)
        if np.count_nonzero(numbers) != self.num_rows:
            raise SetupError(
                f"The head's d2t does not name {self.num_rows} of the model's {self.vocab_size} tokens. Choose a head "
                "that was trained for this model."
            )
        return numbers


class Eagle3Head(DraftHead):
    config_class = LlamaConfig
    config_keys = {
        **WINDOW_KEYS,
        **honoured_keys(f"""
            draft_vocab_size target_hidden_size norm_before_residual norm_before_fc fc_norm norm_output
            eagle_config {LAYER_IDS}
        """),
        **ignored_keys("""
            transformer_layer_config speculators_config speculators_model_type embed_requires_grad has_lm_head
        """),
        "num_hidden_layers": Only(1),
    }
    cure_for_missing_tensors = "Check that it is an EAGLE-3 head, and not one of EAGLE-1 or EAGLE-2."
    unused_tensors = ("*.rotary_emb.inv_freq", *ATTENTION_SCALES, "t2d", "d2t", "verifier_*")

    def __init__(self, config: PreTrainedConfig, target: CausalLM) -> None:
        refuse_windows(config)
        hidden_size = config.hidden_size
        check_target_size("hidden size", getattr(config, "target_hidden_size", None) or hidden_size, target.hidden_size)
        check_target_size("vocabulary", config.vocab_size, target.vocab_size)
        super().__init__(target, hidden_size, [Eagle3DecoderLayer(config)], RMSNorm(hidden_size, config.rms_norm_eps))
        self.target_layers = find_target_layers(config, len(target.model.layers))
        self.norm_output = bool(getattr(config, "norm_output", False))

        count, eps = len(self.target_layers), config.rms_norm_eps
        width = count * target.hidden_size
        self.input_norm = RMSNorm(width, eps) if getattr(config, "norm_before_fc", False) else None
        has_fc_norm = getattr(config, "fc_norm", False)
        self.fc_norm = nnx.List([RMSNorm(target.hidden_size, eps) for _ in range(count if has_fc_norm else 0)])
        self.fc = projection(width, hidden_size)

        num_rows = getattr(config, "draft_vocab_size", None) or target.vocab_size
        self.model.embed_tokens = VocabParallelEmbedding(target.vocab_size, hidden_size)
        self.lm_head = VocabParallelEmbedding(num_rows, hidden_size)
        self.rows = None if num_rows == target.vocab_size else TokenTable(target.vocab_size)
        if hidden_size == target.hidden_size:
            self.shared_modules = (("model.embed_tokens", "model.embed_tokens"),)
            self.may_bring_embedding, self.may_lack_lm_head = True, not self.rows

    @classmethod
    def normalize_config(cls, config: dict[str, Any]) -> dict[str, Any]:
        check_keys(config.get("eagle_config") or {}, EAGLE_CONFIG_KEYS, "The eagle_config in config.json")
        return config

    def adapt_source(self, path: str, source: Source) -> Source:
        if path == "rows.weight":
            return Source(("d2t",), convert=RowOfEachToken(self.lm_head.vocab_size, self.vocab_size))
        return source

    def project(self, target_hidden: Float[Array, "tokens columns"]) -> Float[Array, "tokens embed"]:
        if self.input_norm:
            target_hidden = self.input_norm(target_hidden)
        if self.fc_norm:
            parts = zip(self.fc_norm, jnp.split(target_hidden, len(self.fc_norm), axis=-1), strict=True)
            target_hidden = jnp.concatenate([norm(part) for norm, part in parts], axis=-1)
        return self.fc(target_hidden)

    def combine(
        self, input_ids: Int[Array, " tokens"], features: Float[Array, "tokens embed"], dtype: DTypeLike
    ) -> Float[Array, "tokens columns"]:
        return jnp.concatenate([self.embed(input_ids, dtype), features], axis=-1)

    def next_features(self, hidden: Float[Array, "rows embed"]) -> Float[Array, "rows embed"]:
        return self.model.norm(hidden) if self.norm_output else hidden

    def compute_logits(self, hidden: Float[Array, "rows embed"]) -> Float[Array, "rows vocab"]:
        logits = super().compute_logits(hidden)
        return self.rows.look_up(collectives.all_gather(logits, axis=1)) if self.rows else logits


def find_target_layers(config: PreTrainedConfig, num_layers: int) -> tuple[int, ...]:
    """The speculators library names the layers whose inputs it takes, and `eagle_config` those whose outputs."""
    outputs = (getattr(config, "eagle_config", None) or {}).get(LAYER_IDS) or ()
    usual = [2, num_layers // 2, num_layers - 3]
    layers = getattr(config, LAYER_IDS, None) or [index + 1 for index in outputs] or usual
    if not all(isinstance(index, int) and 0 <= index <= num_layers for index in layers):
        raise SetupError(
            f"The draft head reads the layers {layers} of a model that has {num_layers}. Choose a head that was "
            "trained for this model."
        )
    return tuple(layers)
