"""The shape of a checkpoint's image encoder. The API server cuts images to it, and workers build it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from podserve.config.errors import SetupError

FAMILIES = {"gemma3": "gemma3", "idefics3": "idefics3", "smolvlm": "idefics3"}  # by the outer model_type
ENCODER_TYPES = ("siglip_vision_model", "idefics3", "idefics3_vision", "smolvlm", "smolvlm_vision")


@dataclass(frozen=True)
class VisionSpec:
    """A SigLIP encoder, which reads square patches of an image and makes the same number of tokens of each."""

    family: str
    merge_size: int  # SigLIP's positions along the side of one token
    # These are transformers' keys.
    hidden_size: int
    intermediate_size: int
    num_attention_heads: int
    num_hidden_layers: int
    layer_norm_eps: float
    image_size: int  # the side of what it reads, in pixels
    patch_size: int  # the side of one of its positions

    @property
    def num_positions(self) -> int:
        return (self.image_size // self.patch_size) ** 2

    @property
    def tokens(self) -> int:
        return self.num_positions // self.merge_size**2


def read_vision(config: Mapping[str, Any]) -> VisionSpec | None:
    family = FAMILIES.get(config.get("outer_type", ""))
    if not family or not config.get("vision_config"):
        return None
    from transformers import Idefics3VisionConfig, SiglipVisionConfig  # An engine's process never needs these.

    unsupported = SetupError("The image encoder in config.json is not supported. Use --language-model-only.")
    defaults = SiglipVisionConfig() if family == "gemma3" else Idefics3VisionConfig()
    try:
        encoder = defaults.to_dict() | config["vision_config"]
        if encoder["model_type"] and encoder["model_type"] not in ENCODER_TYPES:
            raise SetupError(
                f"The image encoder {encoder['model_type']!r} is not supported. Use --language-model-only."
            )
        side = encoder["image_size"] // encoder["patch_size"]
        if family == "gemma3":
            merge_size = side // math.isqrt(config.get("mm_tokens_per_image", 256))
        else:
            merge_size = config.get("scale_factor", 2)
        if encoder["hidden_act"] != "gelu_pytorch_tanh" or encoder["num_channels"] != 3 or side % merge_size:
            raise unsupported
    except (TypeError, ZeroDivisionError):
        raise unsupported from None
    values = encoder | {"family": family, "merge_size": merge_size}
    return VisionSpec(**{field.name: values[field.name] for field in fields(VisionSpec)})
