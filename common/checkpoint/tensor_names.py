"""One name for a tensor, whichever class of transformers saved it."""

import re

TEXT_PREFIX = re.compile(
    r"^((language_model\.model|model\.language_model|model\.text_model|backbone)\.|(?=(embed_tokens|layers|norm)\.))"
)
VISION_PREFIX = re.compile(r"^(model\.)?(vision_tower\.(vision_model\.)?|vision_model\.)")
KV_SCALE = re.compile(r"\.(?:([kv])_proj\.(?:output|[kv])|(k)v|(?:attn\.)?([kv]))_scale$")  # as producers spell it


def plain_name(tensor: str) -> str:
    """What a tensor would be called in a checkpoint of the text model alone, or of the image encoder."""
    tensor = VISION_PREFIX.sub("vision_model.", tensor)
    tensor = tensor.replace("model.multi_modal_projector.", "multi_modal_projector.")
    # transformers saves Kimi K2.5 under these names, which are not the published ones.
    tensor = tensor.replace("language_model.model.blocks.", "model.layers.")
    tensor = tensor.replace("model.mm_projector.", "mm_projector.")
    tensor = TEXT_PREFIX.sub("model.", tensor).removeprefix("language_model.")
    return KV_SCALE.sub(r".attn.\1\2\3_scale", tensor)
