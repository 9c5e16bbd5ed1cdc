"""One name for a tensor, whichever class of transformers saved it."""

import re

# Early releases of transformers 5 repeat `language_model` when they save a fine-tune of Qwen3.5.
TEXT_PREFIX = re.compile(
    r"^((language_model\.model|model(\.language_model)+|model\.text_model|backbone)\.|(?=(embed_tokens|layers|norm)\.))"
)
VISION_PREFIX = re.compile(r"^(model\.)?(vision_tower\.(vision_model\.)?|vision_model\.)")
# The scales of a KV cache, as producers spell them.
KV_SCALE = re.compile(r"\.(?:([kv])_proj\.(?:output|[kv])|(k)v|(?:attn\.|qkv_proj\.)?([kv]))_scale$")
# Parts of names that differ from the published ones.
RESPELLED = {
    "model.multi_modal_projector.": "multi_modal_projector.",
    "language_model.model.blocks.": "model.layers.",  # Kimi K2.5, as transformers saves it
    "model.mm_projector.": "mm_projector.",  # likewise
    "backbone.embedding.": "backbone.embeddings.",  # Nemotron, as early releases of transformers 5 save it
    ".moe.experts.": ".experts.",  # Gemma 4, as some quantizers save it for vLLM
    "midlayer.": "layers.0.",  # the one layer of an EAGLE-3 head, in the older of its two spellings
}


def plain_name(tensor: str) -> str:
    """What a tensor would be called in a checkpoint of the text model alone, or of the image encoder."""
    tensor = VISION_PREFIX.sub("vision_model.", tensor)
    for saved, published in RESPELLED.items():
        tensor = tensor.replace(saved, published)
    tensor = TEXT_PREFIX.sub("model.", tensor).removeprefix("language_model.")
    return KV_SCALE.sub(r".attn.\1\2\3_scale", tensor)
