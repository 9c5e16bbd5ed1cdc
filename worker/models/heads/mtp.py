"""Multi-token prediction (MTP): a layer or two that were trained with the model, and are in its checkpoint.

All families follow DeepSeek-V3's report. The features and the next token's embedding each get a norm, and one matrix
joins them. Layers of the model's own kind follow, then a norm, and the model's LM head. The features are the states
that an LM head gets, after the last norm. A checkpoint's first such module serves all rounds.
"""

from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int
from transformers import PreTrainedConfig

from podserve.worker.layers.weights import FUSED_TENSORS, Source
from podserve.worker.models.base import ATTENTION_SCALES, CausalLM
from podserve.worker.models.heads.base import DraftHead, projection
from podserve.worker.models.hybrid.nemotron_h import NEMOTRON_EXPERTS


class MTPHead(DraftHead):
    cure_for_missing_tensors = (
        "Fine-tunes and quantized copies often drop the prediction layers. To take them from the original, give "
        '{"method": "mtp", "model": ORIGINAL}.'
    )
    shared_modules = (
        ("model.embed_tokens", "model.embed_tokens"),
        ("target_norm", "model.norm"),
        ("lm_head", "lm_head"),
    )
    unused_tensors: tuple[str, ...] = ("*.rotary_emb.inv_freq", *ATTENTION_SCALES)

    def __init__(self, config: PreTrainedConfig, target: CausalLM, layers: list[Any], stored: dict[str, str]) -> None:
        """`stored` has the checkpoint's name for each of its own modules."""
        super().__init__(target, config.hidden_size, layers, target.make_norm(config))
        self.target_norm: Any = nnx.clone(target.model.norm)
        self.enorm: Any = target.make_norm(config)
        self.hnorm: Any = target.make_norm(config)
        self.eh_proj = projection(2 * config.hidden_size, config.hidden_size)
        self.stored_modules = tuple(stored.items())

    def adapt_source(self, path: str, source: Source) -> Source:
        for module, stored in self.stored_modules:
            if path.startswith(f"{module}."):
                return source.moved(module, stored)
        return source

    def may_leave(self, tensor: str) -> bool:
        is_own = any(tensor.startswith(f"{stored}.") for _, stored in self.stored_modules)
        return not is_own or super().may_leave(tensor)

    def project(self, target_hidden: Float[Array, "tokens embed"]) -> Float[Array, "tokens embed"]:
        return self.target_norm(target_hidden)

    def combine(
        self, input_ids: Int[Array, " tokens"], features: Float[Array, "tokens embed"], dtype: DTypeLike
    ) -> Float[Array, "tokens embed"]:
        return self.eh_proj(self.join(self.enorm(self.embed(input_ids, dtype)), self.hnorm(features)))

    def join(self, embeddings: Array, features: Array) -> Array:
        return jnp.concatenate([embeddings, features], axis=-1)

    def next_features(self, hidden: Float[Array, "rows embed"]) -> Float[Array, "rows embed"]:
        return self.model.norm(hidden)


class DeepseekMTP(MTPHead):
    """Also GLM's. It is stored as the layer after the last one, with copies of the embedding and the LM head."""

    unused_tensors = (*MTPHead.unused_tensors, "*.embed_tokens.*", "*.shared_head.head.*")

    def __init__(self, config: PreTrainedConfig, target: CausalLM) -> None:
        prefix = f"model.layers.{config.num_hidden_layers}"
        stored = {name: f"{prefix}.{name}" for name in ("enorm", "hnorm", "eh_proj")}
        stored |= {"model.layers.0": prefix, "model.norm": f"{prefix}.shared_head.norm"}
        super().__init__(config, target, [target.make_layer(config, config.num_hidden_layers - 1)], stored)


class Qwen3NextMTP(MTPHead):
    """Also Qwen3.5's. Its layer has full attention, so it needs no recurrent state."""

    def __init__(self, config: PreTrainedConfig, target: CausalLM) -> None:
        stored = {
            "enorm": "mtp.pre_fc_norm_embedding",
            "hnorm": "mtp.pre_fc_norm_hidden",
            "eh_proj": "mtp.fc",
            "model.layers.0": "mtp.layers.0",
            "model.norm": "mtp.norm",
        }
        config.layer_types = ["full_attention", *config.layer_types[1:]]
        super().__init__(config, target, [target.make_layer(config, 0)], stored)


class NemotronHMTP(MTPHead):
    """Nemotron 3's. A layer of that family has one part only, so it has two: attention, and experts."""

    tensor_names = FUSED_TENSORS | NEMOTRON_EXPERTS

    def __init__(self, config: PreTrainedConfig, target: CausalLM) -> None:
        stored = {name: f"mtp.layers.0.{name}" for name in ("enorm", "hnorm", "eh_proj")}
        stored |= {f"model.layers.{index}": f"mtp.layers.{index}" for index in range(2)}
        stored["model.norm"] = "mtp.layers.1.final_layernorm"
        config.layers_block_type = ["full_attention", "moe"]
        super().__init__(config, target, [target.make_layer(config, 0), target.make_layer(config, 1)], stored)


class MiMoMTP(MTPHead):
    def __init__(self, config: PreTrainedConfig, target: CausalLM) -> None:
        prefix = "model.mtp_layers.0"
        stored = {
            "enorm": f"{prefix}.token_layernorm",
            "hnorm": f"{prefix}.hidden_layernorm",
            "eh_proj": f"{prefix}.input_proj",
            "model.layers.0": prefix,
            "model.norm": f"{prefix}.final_layernorm",
        }
        super().__init__(config, target, [target.make_layer(config, 0)], stored)

    def join(self, embeddings: Array, features: Array) -> Array:
        return jnp.concatenate([features, embeddings], axis=-1)
