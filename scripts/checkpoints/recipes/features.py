"""Recipes of adapters, embedders, image models and trained models."""

from dataclasses import replace

from scripts.checkpoints.kinds import (
    Adapter,
    Embedder,
    Family,
    ImageModel,
    Pictures,
    Recipe,
    Trained,
)
from scripts.checkpoints.recipes.dense import GEMMA3
from scripts.checkpoints.recipes.settings import (
    ATTENTION,
    COMMON,
    FULL,
    GEMMA_TOKENS,
    HYBRID,
    MLP,
    PATCH_TOKENS,
    SEEING_TOWER,
    SLIDING,
)

RECIPES: dict[str, Recipe] = {
    "features/adapters/all": Adapter("deep", {"r": 4, "lora_alpha": 8, "target_modules": ATTENTION + MLP}),
    "features/adapters/some": Adapter(
        "deep",
        {"r": 3, "lora_alpha": 4, "use_rslora": True, "target_modules": ["q_proj", "v_proj", "down_proj"]}
        | {"layers_to_transform": [0, 1, 7, 10], "rank_pattern": {"v_proj": 2, "layers.10.mlp.down_proj": 5}}
        | {"alpha_pattern": {"down_proj": 6, "layers.1.self_attn.q_proj": 9}},
    ),
    "features/adapters/hybrid": Adapter("qwen3-next", {"r": 2, "lora_alpha": 3, "target_modules": HYBRID}),
    "features/adapters/quantized": Adapter(
        "quantized/llama-int8-packed", {"r": 4, "lora_alpha": 6, "target_modules": ATTENTION + MLP}
    ),
    "features/embed-last": Embedder("lasttoken", normalize=True, keeps_model=True),
    "features/embed-mean": Embedder("mean", options={"prompts": {"query": "query: "}, "default_prompt_name": "query"}),
    "features/pictures": Pictures(),
    "features/gemma3-images": ImageModel(
        "Gemma3",
        replace(
            GEMMA3,
            settings=GEMMA3.settings | {"num_hidden_layers": 4, "layer_types": [SLIDING, FULL] * 2},
            wrapper={"model_type": "gemma3", "mm_tokens_per_image": 9, "eos_token_id": 1}
            | {"boi_token_index": 268, "eoi_token_index": 269, "image_token_index": 270}
            | {
                "vision_config": SEEING_TOWER
                | {"model_type": "siglip_vision_model", "image_size": 24, "vision_use_head": False}
            },
            gains={"patch_embedding.weight": 0.3},
        ),
        list(GEMMA_TOKENS.values()),
        GEMMA_TOKENS,
        {"size": {"height": 24, "width": 24}, "resample": 2, "image_seq_length": 9}
        | {"do_convert_rgb": None, "do_pan_and_scan": None},
        {"image_seq_length": 9},
    ),
    "features/idefics3": ImageModel(
        "Idefics3",
        Family(
            "Idefics3ForConditionalGeneration",
            COMMON | {"model_type": "llama", "num_hidden_layers": 4, "head_dim": 8, "pad_token_id": 1},
            [],
            wrapper={"model_type": "idefics3", "image_token_id": 268, "scale_factor": 2, "tie_word_embeddings": False}
            | {"vision_config": SEEING_TOWER | {"model_type": "idefics3", "image_size": 16}},
            gains={"patch_embedding.weight": 0.3, "modality_projection.proj.weight": 0.3},
        ),
        ["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>", *PATCH_TOKENS],
        {},
        {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}, "resample": 1}
        | {"do_convert_rgb": True, "do_image_splitting": True, "do_pad": True},
        {"image_seq_len": 4},
    ),
    "smollm2.jsonl": Trained("HuggingFaceTB/SmolLM2-135M-Instruct"),
    "granite.jsonl": Trained("ibm-granite/granite-3.1-1b-a400m-instruct"),
}
