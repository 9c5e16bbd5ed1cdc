"""Gemma 4's assistant: a few narrow Gemma 4 layers that have only queries, and read the target's KV cache.

Each reads the target's last cache of its type. Drafts leave no keys, so all rounds see the same ones.
"""

import dataclasses
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int
from transformers import PreTrainedConfig

from podserve.config.errors import SetupError
from podserve.worker.distributed import collectives
from podserve.worker.layers.attention import Heads, PagedAttention
from podserve.worker.layers.batch import ForwardBatch
from podserve.worker.layers.embedding import VocabParallelEmbedding
from podserve.worker.layers.linear import ReplicatedLinear
from podserve.worker.layers.weights import Role, Source
from podserve.worker.models.base import CausalLM
from podserve.worker.models.configs.keys import Only, honoured_keys
from podserve.worker.models.heads.base import NO_CHANCE, DraftHead, TokenTable, check_target_size, projection
from podserve.worker.models.moe.gemma4 import Gemma4DecoderLayer, Gemma4ForCausalLM, Gemma4Hidden


class TargetAttention(PagedAttention):
    """The assistant may have fewer query heads than the target. Padded to as many, they fit the target's kernel."""

    def read(self, q: Array, batch: ForwardBatch) -> Float[Array, "tokens heads head_dim"]:
        spec, tp_size = self.cache.spec, collectives.tp_size()
        num_tokens, num_heads, head_dim = q.shape
        kv_heads = spec.kv_heads.width(tp_size)
        own_group, group = num_heads // kv_heads, spec.query_heads.width(tp_size) // kv_heads
        by_group = (num_tokens, kv_heads, -1, head_dim)
        padded = jnp.pad(q.reshape(by_group), ((0, 0), (0, 0), (0, group - own_group), (0, 0)))
        output = super().read(padded.reshape(num_tokens, -1, head_dim), batch)
        return output.reshape(by_group)[:, :, :own_group].reshape(q.shape)


@dataclass(frozen=True)
class ClusterOfEachToken:
    """Inverts `token_ordering`, which lists the tokens cluster by cluster."""

    num_clusters: int
    vocab_size: int

    def __call__(self, ordering: np.ndarray) -> np.ndarray:
        if not np.array_equal(np.sort(ordering), np.arange(self.vocab_size)):
            raise SetupError("The assistant's token_ordering does not list each token once. Download it again.")
        return 1 + ordering.argsort() // (self.vocab_size // self.num_clusters)


class Gemma4TokenClusters(nnx.Module):
    """The smaller assistants draft only tokens of the few clusters whose centroids score best."""

    def __init__(self, config: PreTrainedConfig) -> None:
        if config.vocab_size % config.num_centroids or config.centroid_intermediate_top_k > config.num_centroids:
            raise ValueError(f"{config.centroid_intermediate_top_k} of {config.num_centroids} centroids")
        self.num_clusters, self.top_k = config.num_centroids, config.centroid_intermediate_top_k
        self.centroids = ReplicatedLinear(config.hidden_size, config.num_centroids, role=Role.GATE)
        self.clusters = TokenTable(config.vocab_size)

    def __call__(self, normed: Float[Array, "rows embed"], logits: Array) -> Float[Array, "rows vocab"]:
        scores = self.centroids(normed).astype(jnp.float32)
        lowest = lax.top_k(scores, self.top_k)[0][:, -1:]
        return jnp.where(self.clusters.look_up(scores) >= lowest, logits, NO_CHANCE)


class Gemma4Assistant(DraftHead):
    config_class = Gemma4ForCausalLM.config_class
    config_keys = {
        **Gemma4ForCausalLM.config_keys,
        **honoured_keys("backbone_hidden_size use_ordered_embeddings num_centroids centroid_intermediate_top_k"),
        **dict.fromkeys(("enable_moe_block", "use_double_wide_mlp"), Only(False)),
        "hidden_size_per_layer_input": Only(0),
    }
    unused_tensors = ("lm_head.weight", "model.embed_tokens.weight", "masked_embedding.*")

    def __init__(self, config: PreTrainedConfig, target: CausalLM) -> None:
        if not isinstance(target, Gemma4ForCausalLM):
            raise SetupError("This head is an assistant for Gemma 4. Choose one that was trained for this model.")
        check_target_size("hidden size", config.backbone_hidden_size, target.hidden_size)
        check_target_size("vocabulary", config.vocab_size, target.vocab_size)
        # Of the target's layers that have caches, the last of each type, by the type's window.
        writers = [layer for layer in target.model.layers if not layer.self_attn.shares_kv]
        numbers = {layer.self_attn.attn.cache.spec.window: number for number, layer in enumerate(writers)}

        attentions: dict[int, TargetAttention] = {}
        layers, shared = [], [("model.embed_tokens", "model.embed_tokens"), ("target_norm", "model.norm")]
        for index, layer_type in enumerate(config.layer_types):
            window = config.sliding_window if layer_type == "sliding_attention" else None
            if window not in numbers:
                raise SetupError(f"The assistant's {layer_type} is not this model's. Choose the model's own assistant.")
            number = numbers[window]
            if number not in attentions:
                attentions[number] = _attention_like(writers[number], Heads.from_config(config.per_layer_config[index]))
                theirs = f"model.layers.{writers[number].index}.self_attn.attn"  # with the scales of an FP8 cache
                shared.append((f"model.layers.{index}.self_attn.attn", theirs))
            layers.append(Gemma4DecoderLayer(config, index, attentions[number]))

        super().__init__(target, config.hidden_size, layers, self.make_norm(config))
        self.shared_caches, self.shared_modules = tuple(attentions), tuple(shared)
        self.feature_size, self.embedding_scale = target.hidden_size, target.embedding_scale
        self.target_norm: Any = nnx.clone(target.model.norm)
        self.pre_projection = projection(2 * target.hidden_size, config.hidden_size)
        self.post_projection = projection(config.hidden_size, target.hidden_size)
        self.lm_head = VocabParallelEmbedding(config.vocab_size, config.hidden_size)
        self.masked_embedding = Gemma4TokenClusters(config) if config.use_ordered_embeddings else None
        self.lm_head_name = "model.embed_tokens" if config.tie_word_embeddings else "lm_head"

    @classmethod
    def normalize_config(cls, config: dict[str, Any]) -> dict[str, Any]:
        defaults = {"use_ordered_embeddings": False, "num_centroids": 2048, "centroid_intermediate_top_k": 32}
        return defaults | config | {"hidden_size_per_layer_input": 0}

    def adapt_source(self, path: str, source: Source) -> Source:
        if self.masked_embedding and path == "masked_embedding.clusters.weight":
            convert = ClusterOfEachToken(self.masked_embedding.num_clusters, self.vocab_size)
            return Source(("masked_embedding.token_ordering",), convert=convert)
        return source.moved("lm_head", self.lm_head_name)

    def project(self, target_hidden: Float[Array, "tokens features"]) -> Float[Array, "tokens features"]:
        return self.target_norm(target_hidden)

    def combine(
        self, input_ids: Int[Array, " tokens"], features: Float[Array, "tokens features"], dtype: DTypeLike
    ) -> Gemma4Hidden:
        joined = jnp.concatenate([self.embed(input_ids, dtype), features], axis=-1)
        return Gemma4Hidden(self.pre_projection(joined), None)

    def __call__(
        self, hidden: Gemma4Hidden, batch: ForwardBatch, taps: dict[int, Array | None] | None = None
    ) -> Gemma4Hidden:
        """Its queries are rotated as those of the first token that the target has not cached."""
        return super().__call__(hidden, dataclasses.replace(batch, positions=batch.positions + 1, rotations={}), taps)

    def from_hidden(self, hidden: Gemma4Hidden) -> Float[Array, "tokens embed"]:
        return hidden.residual

    def next_features(self, hidden: Float[Array, "rows embed"]) -> Float[Array, "rows features"]:
        return self.post_projection(self.model.norm(hidden))

    def compute_logits(self, hidden: Float[Array, "rows embed"]) -> Float[Array, "rows vocab"]:
        logits = super().compute_logits(hidden)
        return self.masked_embedding(self.model.norm(hidden), logits) if self.masked_embedding else logits


def _attention_like(layer: Gemma4DecoderLayer, own: Heads) -> TargetAttention:
    spec = layer.self_attn.attn.cache.spec
    theirs = Heads(spec.query_heads.size, spec.kv_heads.size, spec.head_dim)
    if (own.num_kv_heads, own.head_dim) != (theirs.num_kv_heads, theirs.head_dim) or own.num_heads > theirs.num_heads:
        raise SetupError("The assistant's heads do not fit this model's KV cache. Choose the model's own assistant.")
    return TargetAttention(theirs, scale=1.0, window=spec.window)
