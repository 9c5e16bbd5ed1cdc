"""The SigLIP encoder of a multimodal checkpoint. It reads square tiles, and makes the same number of tokens of each."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from podserve.config.cuts import Even
from podserve.config.errors import SetupError
from podserve.config.names import Names, Naming, Stored, under

SIGLIP = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12, "patch_size": 16}
IDEFICS3 = {"hidden_size": 1152, "intermediate_size": 3072, "num_attention_heads": 16, "patch_size": 32}
COMMON = {"num_hidden_layers": 12, "image_size": 224, "layer_norm_eps": 1e-6, "hidden_act": "gelu_pytorch_tanh"}
MODEL_TYPES = ("siglip_vision_model", "idefics3", "idefics3_vision", "smolvlm", "smolvlm_vision")
KEYS = {
    "embed": "hidden_size",
    "heads": "num_attention_heads",
    "width": "intermediate_size",
    "layers": "num_hidden_layers",
    "epsilon": "layer_norm_eps",
    "size": "image_size",
    "patch": "patch_size",
}

LAYER: Names = {
    "before_attention": "layer_norm1",
    "qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "output": "self_attn.out_proj",
    "before_mlp": "layer_norm2",
    "up": "mlp.fc1",
    "down": "mlp.fc2",
}
TOWER: Names = {
    "patches": "vision_model.embeddings.patch_embedding",
    "positions": "vision_model.embeddings.position_embedding.weight",
    "norm": "vision_model.post_layernorm",
    **under("layers.*", "vision_model.encoder.layers.*", LAYER),
}
GEMMA_PROJECTOR: Names = {
    "pooled_norm": "multi_modal_projector.mm_soft_emb_norm",
    "projection.weight": Stored(("multi_modal_projector.mm_input_projection_weight",), transposed=True),
}


@dataclass(frozen=True)
class VisionSpec:
    family: str  # gemma3 averages neighbouring patches, and idefics3 stacks them.
    naming: Naming = field(compare=False, repr=False)
    embed: int
    heads: int
    width: int  # of the MLP
    layers: int
    epsilon: float
    size: int  # of a tile's side, in pixels
    patch: int
    merged: int  # patches along the side of one token
    outputs: int  # the text model's width

    @property
    def patches(self) -> int:
        return (self.size // self.patch) ** 2

    @property
    def tokens(self) -> int:
        """Of a tile."""
        return self.patches // self.merged**2

    @property
    def both_ways(self) -> bool:
        """Whether a tile's tokens see each other in the text model, the later ones too."""
        return self.family == "gemma3"

    @property
    def projected(self) -> int:
        return self.embed if self.family == "gemma3" else self.embed * self.merged**2

    @property
    def by_head(self) -> Even:
        return Even(self.embed, self.embed // self.heads)

    def numbers(self, shards: int) -> int:
        """The weights on one device."""
        heads, width = self.by_head.width(shards), Even(self.width).width(shards)
        layer = self.embed * (4 * heads + 2 * width + 6) + 3 * heads + width
        ends = 3 * self.patch**2 + self.patches + 3 + (self.family == "gemma3")
        return self.layers * layer + ends * self.embed + self.projected * self.outputs

    def activations(self, shards: int) -> int:
        """An upper estimate for one tile. Its heads attend one at a time."""
        return self.patches * (2 * self.patches + 6 * self.embed + 2 * Even(self.width).width(shards))


def read_vision(config: Mapping[str, Any], outputs: int) -> VisionSpec | None:
    family = {"gemma3": "gemma3", "idefics3": "idefics3", "smolvlm": "idefics3"}.get(config.get("outer_type", ""))
    if not family or not config.get("vision_config"):
        return None
    tower = COMMON | (SIGLIP if family == "gemma3" else IDEFICS3) | config["vision_config"]
    if (kind := tower.get("model_type")) and kind not in MODEL_TYPES:
        raise SetupError(f"The image encoder {kind!r} is not supported. Use --language-model-only.")
    side = tower["image_size"] // tower["patch_size"]
    if family == "gemma3":
        merged, projector = side // math.isqrt(config.get("mm_tokens_per_image", 256)), GEMMA_PROJECTOR
    else:
        merged, projector = config.get("scale_factor", 2), {"projection": "model.connector.modality_projection.proj"}
    if tower["hidden_act"] != COMMON["hidden_act"] or tower.get("num_channels", 3) != 3 or not merged or side % merged:
        raise SetupError("The image encoder in config.json is not supported. Use --language-model-only.")
    sizes = {name: tower[key] for name, key in KEYS.items()}
    return VisionSpec(family, Naming({**TOWER, **projector}), merged=merged, outputs=outputs, **sizes)
