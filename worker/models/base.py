"""What all language models share: an embedding, a stack of decoder layers, a norm and an LM head.

A family subclasses `CausalLM`, and supplies `config_class` and `make_layer`. Its modules have the attribute names of
the checkpoint, so a parameter's path is the name of its tensor, unless `tensor_names` says otherwise.

Building a model allocates nothing: each parameter holds its shape and dtype until the loader fills it. The forward
pass is written for one device, and the layers in `worker/layers/` do the sharding and quantized products.
"""

import dataclasses
import fnmatch
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int
from transformers import PreTrainedConfig

from podserve.config.errors import SetupError
from podserve.worker.layers.batch import ForwardBatch
from podserve.worker.layers.caches import Cache
from podserve.worker.layers.embedding import VocabParallelEmbedding
from podserve.worker.layers.norm import RMSNorm
from podserve.worker.layers.rotary import RotaryEmbedding
from podserve.worker.layers.weights import FUSED_TENSORS, Source
from podserve.worker.models.configs.keys import KeyRule

# What passes from layer to layer, and so from stage to stage: any pytree of [tokens, ...] arrays in the model's dtype.
Hidden = Any

ATTENTION_SCALES = ("*.[qkv]_scale", "*.[qkv]_zero_point", "*.prob_*scale")
IMAGE_TENSORS = ("vision_model.*", "model.visual.*", "multi_modal_projector.*", "model.connector.*", "mm_projector.*")


class DecoderStack(nnx.Module):
    """transformers' `LlamaModel`. On a pipeline stage, the layers and weights that other stages have are None."""

    def __init__(self, embed_tokens: VocabParallelEmbedding, layers: list[Any], norm: Any) -> None:
        self.embed_tokens = embed_tokens
        self.layers = nnx.List(layers)
        self.norm = norm


class LayerTracer:
    """Runs a step's layers, and traces those that differ only in their arrays twice rather than once each.

    The first of a kind runs as it is, since it may leave values in the batch for later layers. The others call one
    jitted function, which XLA inlines.
    """

    def __init__(self, batch: ForwardBatch) -> None:
        self._batch = batch
        self._kinds: list[Any] = []
        self._run_like = jax.jit(self._run_kind, static_argnums=0)

    def __call__(self, layer: Any, hidden: Hidden) -> Hidden:
        kind, caches, *others = nnx.split(layer, Cache, ...)
        if kind not in self._kinds:
            self._kinds.append(kind)
            return layer(hidden, self._batch)
        hidden, caches, expert_ids = self._run_like(self._kinds.index(kind), caches, others, hidden)
        nnx.update(layer, caches)
        self._batch.expert_ids += expert_ids
        return hidden

    def _run_kind(self, index: int, caches: Any, others: Any, hidden: Hidden) -> tuple[Hidden, Any, list[Array]]:
        layer = nnx.merge(self._kinds[index], caches, *others)
        batch = dataclasses.replace(self._batch, expert_ids=[])
        return layer(hidden, batch), nnx.state(layer, Cache), batch.expert_ids


class CausalLM(nnx.Module):
    # transformers' class, which supplies the defaults. The model must honour each of its fields, or list it below.
    config_class: ClassVar[type[PreTrainedConfig]]
    # The keys of config.json that are neither such fields nor in `COMMON_KEYS`, and the fields that are not honoured.
    config_keys: ClassVar[Mapping[str, KeyRule]] = {}
    # The parameters whose tensors have other names, by the end of their path or of their module's.
    tensor_names: ClassVar[Mapping[str, Source]] = FUSED_TENSORS
    # The modules outside the layers that `embed` and `to_hidden` use. The other ones are used after the last layer.
    input_modules: ClassVar[tuple[str, ...]] = ("model.embed_tokens",)
    # Other families of which config.json may name a class, as `Llama` for `LlamaForCausalLM`.
    equivalent_families: ClassVar[tuple[str, ...]] = ()
    # Its makers publish it with code of their own, which transformers has since taken in.
    ships_code: ClassVar[bool] = False

    # Patterns of the tensors that a checkpoint may hold and the model does not need.
    unused_tensors: tuple[str, ...] = ("*.rotary_emb.inv_freq", *ATTENTION_SCALES, *IMAGE_TENSORS)
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_soft_cap: float | None = None

    def __init__(self, config: PreTrainedConfig) -> None:
        layers = self.make_layers(config)
        if not layers:
            raise SetupError("config.json describes a model with no layers.")
        embed_tokens = VocabParallelEmbedding(config.vocab_size, config.hidden_size)
        self.model = DecoderStack(embed_tokens, layers, self.make_norm(config))
        self.lm_head = VocabParallelEmbedding(config.vocab_size, config.hidden_size)

        self.vocab_size: int = config.vocab_size
        self.hidden_size: int = config.hidden_size
        self.tie_word_embeddings = bool(config.tie_word_embeddings)  # If so, the loader gives both one array.
        ropes = (module.rope for _, module in nnx.iter_modules(self) if isinstance(module, RotaryEmbedding))
        longest = config.max_position_embeddings
        self.max_positions: int = max((rope.max_positions or longest for rope in ropes), default=longest)

    @classmethod
    def normalize_config(cls, config: dict[str, Any]) -> dict[str, Any]:
        """Rewrites the spellings in published files that `config_class` does not take."""
        return config

    def adapt_source(self, path: str, source: Source) -> Source:
        """The last word on a parameter's tensors, after `tensor_names`. It is for what depends on the config."""
        return source

    def may_leave(self, tensor: str) -> bool:
        """Whether a checkpoint may hold this tensor, though no parameter is made of it."""
        return any(fnmatch.fnmatchcase(tensor, pattern) for pattern in self.unused_tensors)

    def make_layers(self, config: PreTrainedConfig) -> list[nnx.Module]:
        """A family whose layers share parts overrides this in place of `make_layer`."""
        return [self.make_layer(config, index) for index in range(config.num_hidden_layers)]

    def make_layer(self, config: PreTrainedConfig, index: int) -> nnx.Module:
        """A module that is called as `layer(hidden, batch)`, and returns the next `hidden`."""
        raise NotImplementedError

    def make_norm(self, config: PreTrainedConfig) -> nnx.Module:
        """The norm before the LM head."""
        return RMSNorm(config.hidden_size, config.rms_norm_eps)

    def embed(self, input_ids: Int[Array, " tokens"], dtype: DTypeLike) -> Float[Array, "tokens embed"]:
        embeddings = self.model.embed_tokens(input_ids)  # The table's dtype may be narrower or wider than the model's.
        embeddings = embeddings.astype(jnp.promote_types(embeddings.dtype, dtype))
        return (embeddings * self.embedding_scale).astype(dtype)

    def to_hidden(self, embeddings: Float[Array, "tokens embed"], input_ids: Int[Array, " tokens"]) -> Hidden:
        """The first layer's input. A model that passes more than one array overrides this and the next two methods."""
        return embeddings

    def from_hidden(self, hidden: Hidden) -> Float[Array, "tokens embed"]:
        return hidden

    def hidden_shapes(self) -> Hidden:
        """The pytree of `Hidden`, with the shape of one token's part of each array."""
        return jax.ShapeDtypeStruct((self.hidden_size,), jnp.bfloat16)

    def __call__(self, hidden: Hidden, batch: ForwardBatch, taps: dict[int, Array | None] | None = None) -> Hidden:
        """`taps` gets the input of each of its layers that runs here. The last layer's output counts as one more."""
        taps = {} if taps is None else taps
        run, layers = LayerTracer(batch), self.model.layers
        for index, layer in enumerate(layers):
            if layer is None:
                continue
            if index in taps:
                taps[index] = self.from_hidden(hidden)
            with jax.named_scope(f"layer {index}"):
                hidden = run(layer, hidden)
        if len(layers) in taps and layers[-1] is not None:
            taps[len(layers)] = self.from_hidden(hidden)
        return hidden

    def compute_logits(self, hidden: Float[Array, "rows embed"]) -> Float[Array, "rows vocab"]:
        return self.lm_head.logits(self.model.norm(hidden), self.logit_scale, self.logit_soft_cap)

    def pool(self, hidden: Float[Array, "tokens embed"], rows: Int[Array, " tokens"], num_rows: int) -> Array:
        """Sums of the last hidden states, for embeddings. A token whose row is past the end counts for none."""
        return jax.ops.segment_sum(self.model.norm(hidden).astype(jnp.float32), rows, num_rows)
