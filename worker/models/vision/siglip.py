"""The SigLIP image encoder, and the projectors with which Gemma 3 and Idefics3 make tokens of its output."""

from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float

from podserve.common.checkpoint.vision import VisionSpec
from podserve.worker.distributed.shard_specs import Even
from podserve.worker.layers.linear import (
    ColumnParallelLinear,
    MergedColumnParallelLinear,
    ReplicatedLinear,
    RowParallelLinear,
)
from podserve.worker.layers.norm import GemmaRMSNorm, LayerNorm
from podserve.worker.layers.weights import FUSED_TENSORS, Source, stored_as, weight
from podserve.worker.models.configs.keys import (
    ANY_MODEL_KEYS,
    check_keys,
    honoured_keys,
    ignored_keys,
    warn_of_unknown_keys,
)

SIGLIP_KEYS = {
    **ANY_MODEL_KEYS,
    **honoured_keys("""
        hidden_size intermediate_size num_hidden_layers num_attention_heads num_channels image_size patch_size
        layer_norm_eps hidden_act
    """),
    # The head's output is not used, and the processor has sizes of its own.
    **ignored_keys("""
        vision_use_head use_base_siglip max_image_size size num_image_tokens num_positions projection_dim
        tie_word_embeddings
    """),
}


class SiglipAttention(nnx.Module):
    def __init__(self, spec: VisionSpec) -> None:
        self.head_dim = spec.hidden_size // spec.num_attention_heads
        heads = Even.of_heads(spec.num_attention_heads, self.head_dim)
        self.qkv_proj = MergedColumnParallelLinear(spec.hidden_size, [heads, heads, heads], bias=True)
        self.out_proj = RowParallelLinear(heads, spec.hidden_size, bias=True)

    def __call__(self, hidden: Float[Array, "positions embed"]) -> Float[Array, "positions embed"]:
        by_head = [part.reshape(len(hidden), -1, self.head_dim).swapaxes(0, 1) for part in self.qkv_proj(hidden)]
        # A head at a time, since all of Gemma's scores at once would take a gigabyte.
        return self.out_proj(lax.map(self._attend, by_head).swapaxes(0, 1))

    def _attend(self, head: list[Array]) -> Float[Array, "positions head_dim"]:
        q, k, v = head
        scores = jnp.matmul(q, k.T, preferred_element_type=jnp.float32) * self.head_dim**-0.5
        return jax.nn.softmax(scores).astype(v.dtype) @ v


class SiglipMLP(nnx.Module):
    def __init__(self, spec: VisionSpec) -> None:
        self.fc1 = ColumnParallelLinear(spec.hidden_size, spec.intermediate_size, bias=True)
        self.fc2 = RowParallelLinear(spec.intermediate_size, spec.hidden_size, bias=True)

    def __call__(self, hidden: Float[Array, "positions embed"]) -> Float[Array, "positions embed"]:
        return self.fc2(jax.nn.gelu(self.fc1(hidden)))


class SiglipEncoderLayer(nnx.Module):
    def __init__(self, spec: VisionSpec) -> None:
        self.layer_norm1 = LayerNorm(spec.hidden_size, spec.layer_norm_eps)
        self.self_attn = SiglipAttention(spec)
        self.layer_norm2 = LayerNorm(spec.hidden_size, spec.layer_norm_eps)
        self.mlp = SiglipMLP(spec)

    def __call__(self, hidden: Float[Array, "positions embed"]) -> Float[Array, "positions embed"]:
        hidden += self.self_attn(self.layer_norm1(hidden))
        return hidden + self.mlp(self.layer_norm2(hidden))


class SiglipEncoder(nnx.Module):
    def __init__(self, spec: VisionSpec) -> None:
        self.layers = nnx.List([SiglipEncoderLayer(spec) for _ in range(spec.num_hidden_layers)])

    def __call__(self, hidden: Float[Array, "positions embed"]) -> Float[Array, "positions embed"]:
        for layer in self.layers:
            hidden = layer(hidden)
        return hidden


class SiglipVisionModel(nnx.Module):
    def __init__(self, spec: VisionSpec) -> None:
        self.side, self.patch_size = spec.image_size // spec.patch_size, spec.patch_size
        self.patch_embedding = ReplicatedLinear(3 * spec.patch_size**2, spec.hidden_size, bias=True)
        self.position_embedding = weight((None, "embed"), spec.num_positions, spec.hidden_size)
        self.encoder = SiglipEncoder(spec)
        self.post_layernorm = LayerNorm(spec.hidden_size, spec.layer_norm_eps)

    def __call__(self, pixels: Float[Array, "3 size size"]) -> Float[Array, "side side embed"]:
        side, size = self.side, self.patch_size
        squares = pixels[:, : side * size, : side * size].reshape(3, side, size, side, size)
        hidden = self.patch_embedding(squares.transpose(1, 3, 0, 2, 4).reshape(side * side, -1))
        hidden += self.position_embedding[...]
        return self.post_layernorm(self.encoder(hidden)).reshape(side, side, -1)


class ImageEncoder(nnx.Module):
    """Turns one square patch of an image into tokens. Each token comes from a square of SigLIP's positions."""

    tensor_names: ClassVar[Mapping[str, Source]]
    # Whether a patch's tokens see each other in the language model, the later ones too.
    bidirectional: ClassVar[bool] = False

    def __init__(self, spec: VisionSpec, text_size: int) -> None:
        self.spec = spec
        self.vision_model = SiglipVisionModel(spec)

    def __call__(self, pixels: Float[Array, "3 size size"]) -> Float[Array, "tokens text_size"]:
        hidden, merged = self.vision_model(pixels), self.spec.merge_size
        side = len(hidden) // merged
        squares = hidden.reshape(side, merged, side, merged, -1).swapaxes(1, 2)
        return self.project(squares.reshape(side * side, merged * merged, -1))

    def project(self, squares: Float[Array, "tokens positions embed"]) -> Float[Array, "tokens text_size"]:
        raise NotImplementedError

    def activation_size(self, tp_size: int) -> int:
        """An upper estimate of the numbers that it holds at once."""
        spec = self.spec
        per_position = 2 * spec.num_positions + 6 * spec.hidden_size + 2 * Even(spec.intermediate_size).width(tp_size)
        return spec.num_positions * per_position


SIGLIP_TENSORS = FUSED_TENSORS | {
    "patch_embedding": stored_as("embeddings.patch_embedding"),
    "position_embedding": stored_as("embeddings.position_embedding.weight"),
}


class Gemma3ImageEncoder(ImageEncoder):
    """It averages the positions of a token."""

    tensor_names = SIGLIP_TENSORS | {
        "mm_soft_emb_norm": stored_as("multi_modal_projector.mm_soft_emb_norm"),
        "mm_input_projection.weight": stored_as("multi_modal_projector.mm_input_projection_weight", transposed=True),
    }
    bidirectional = True

    def __init__(self, spec: VisionSpec, text_size: int) -> None:
        super().__init__(spec, text_size)
        self.mm_soft_emb_norm = GemmaRMSNorm(spec.hidden_size, spec.layer_norm_eps)
        self.mm_input_projection = ReplicatedLinear(spec.hidden_size, text_size)

    def project(self, squares: Float[Array, "tokens positions embed"]) -> Float[Array, "tokens text_size"]:
        return self.mm_input_projection(self.mm_soft_emb_norm(squares.mean(axis=1)))


class Idefics3ImageEncoder(ImageEncoder):
    """It concatenates the positions of a token."""

    tensor_names = SIGLIP_TENSORS | {"modality_projection": stored_as("model.connector.modality_projection.proj")}

    def __init__(self, spec: VisionSpec, text_size: int) -> None:
        super().__init__(spec, text_size)
        self.modality_projection = ReplicatedLinear(spec.hidden_size * spec.merge_size**2, text_size)

    def project(self, squares: Float[Array, "tokens positions embed"]) -> Float[Array, "tokens text_size"]:
        return self.modality_projection(squares.reshape(len(squares), -1))


IMAGE_ENCODERS = {"gemma3": Gemma3ImageEncoder, "idefics3": Idefics3ImageEncoder}


def build_image_encoder(spec: VisionSpec, vision_config: Mapping[str, Any], text_size: int) -> ImageEncoder:
    warn_of_unknown_keys(check_keys(vision_config, SIGLIP_KEYS, "The vision_config in config.json"))
    return IMAGE_ENCODERS[spec.family](spec, text_size)
