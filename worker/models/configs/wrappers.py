"""Multimodal configs, which hold a text model in `text_config`."""

from typing import NamedTuple


class Wrapper(NamedTuple):
    family: str  # how the names of transformers' classes begin
    keys: str  # its own, which concern only images


LLAVA_KEYS = """
    image_seq_length multimodal_projector_bias projector_hidden_act vision_feature_layer vision_feature_select_strategy
"""
GEMMA4_KEYS = "audio_config vision_soft_tokens_per_image"
IDEFICS_KEYS = "scale_factor perceiver_config pixel_shuffle_factor use_resampler use_reentrant_checkpointing"

# By model_type. Given only text, each of these computes what its text model does. Others need not: PaliGemma reads its
# prompt in both directions. `read_vision` says which are served with their images.
WRAPPERS = {
    "gemma3": Wrapper("Gemma3", "mm_tokens_per_image"),
    "gemma4": Wrapper("Gemma4", GEMMA4_KEYS),
    "gemma4_unified": Wrapper("Gemma4Unified", GEMMA4_KEYS),
    "qwen3_5": Wrapper("Qwen3_5", ""),
    "qwen3_5_moe": Wrapper("Qwen3_5Moe", ""),
    "qwen4": Wrapper("Qwen4", ""),
    "qwen4_moe": Wrapper("Qwen4Moe", ""),
    "qwen4_exp": Wrapper("Qwen4Exp", ""),
    "idefics2": Wrapper("Idefics2", IDEFICS_KEYS),
    "idefics3": Wrapper("Idefics3", IDEFICS_KEYS),
    "smolvlm": Wrapper("SmolVLM", IDEFICS_KEYS),
    "llama4": Wrapper("Llama4", ""),
    "mistral3": Wrapper("Mistral3", f"{LLAVA_KEYS} spatial_merge_size"),
    "llava": Wrapper("Llava", LLAVA_KEYS),
    "vipllava": Wrapper("VipLlava", f"{LLAVA_KEYS} projector_layernorm_eps vision_feature_layers"),
    "internvl": Wrapper("InternVL", f"{LLAVA_KEYS} downsample_ratio"),
    "fast_vlm": Wrapper("FastVlm", LLAVA_KEYS),
    "got_ocr2": Wrapper("GotOcr2", "image_seq_length"),
    "perception_lm": Wrapper("PerceptionLM", "projector_pooling_ratio vision_use_cls_token"),
    "kimi_vl": Wrapper("KimiVL", ""),
    "kimi_k25": Wrapper(
        "KimiK25", "projection_hidden_size projection_layer_norm_eps use_unified_vision_chunk video_placeholder"
    ),
}
