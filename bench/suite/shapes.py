"""The suite's shapes, sets and workloads. A config has only the keys that set a model's cost."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import pydantic

from podserve.bench.load import Workload
from podserve.bench.reference_model import LLAMA_8B
from podserve.config.errors import SetupError, suggest
from podserve.config.files import read_json
from podserve.config.settings import settings_by_name

ONE_USER = Workload(users=1, input_len=1024, output_len=256)
MANY_USERS = Workload(users=64, input_len=1024, output_len=256)
LONG_PROMPTS = Workload(users=8, input_len=8192, output_len=8)
LIMITED_CONTEXT = {"max_model_len": 32768}
SET_FORMAT = "A set gives each name an object with title and config, and optionally settings and workloads."


class Shape(pydantic.BaseModel, frozen=True, extra="forbid"):
    title: str  # in the table
    config: dict[str, Any]  # its config.json
    settings: Annotated[dict[str, Any], pydantic.AfterValidator(settings_by_name)] = LIMITED_CONTEXT
    workloads: tuple[Workload, ...] = pydantic.Field((ONE_USER, MANY_USERS, LONG_PROMPTS), min_length=1)


NEMOTRON_3_NANO = {
    "model_type": "nemotron_h",
    "vocab_size": 131072,
    "hidden_size": 2688,
    "hybrid_override_pattern": "MEMEM*E" * 5 + "MEMEMEM*E" + "MEMEMEME",
    "max_position_embeddings": 262144,
    "num_attention_heads": 32,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "mamba_num_heads": 64,
    "mamba_head_dim": 64,
    "n_groups": 8,
    "ssm_state_size": 128,
    "n_routed_experts": 128,
    "num_experts_per_tok": 6,
    "routed_scaling_factor": 2.5,
    "moe_intermediate_size": 1856,
    "moe_shared_expert_intermediate_size": 3712,
}
QWEN3_NEXT = {
    "model_type": "qwen3_next",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "num_hidden_layers": 24,  # Of 48, which one H200 cannot hold.
    "max_position_embeddings": 262144,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
QWEN3_5_27B = {
    "model_type": "qwen3_5_text",
    "vocab_size": 248320,
    "hidden_size": 5120,
    "num_hidden_layers": 64,
    "max_position_embeddings": 262144,
    "num_attention_heads": 24,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 48,
    "intermediate_size": 17408,
}
QWEN3_5_35B = QWEN3_NEXT | {
    "model_type": "qwen3_5_moe_text",
    "vocab_size": 248320,
    "num_hidden_layers": 40,
    "num_experts": 256,
    "num_experts_per_tok": 8,
}
QWEN3_30B = {
    "model_type": "qwen3_moe",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "num_hidden_layers": 48,
    "max_position_embeddings": 40960,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "moe_intermediate_size": 768,
}
GPT_OSS_120B = {
    "model_type": "gpt_oss",
    "vocab_size": 201088,
    "hidden_size": 2880,
    "num_hidden_layers": 36,
    "max_position_embeddings": 131072,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "sliding_window": 128,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
    "intermediate_size": 2880,
    "quantization_config": {
        "quant_method": "mxfp4",
        "modules_to_not_convert": ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"],
    },
}
DEEPSEEK_V3 = {
    "model_type": "deepseek_v3",
    "vocab_size": 129280,
    "hidden_size": 7168,
    "num_hidden_layers": 8,  # of 61
    "first_k_dense_replace": 3,
    "max_position_embeddings": 163840,
    "num_attention_heads": 128,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "intermediate_size": 18432,
    "n_routed_experts": 256,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "moe_intermediate_size": 2048,
    "quantization_config": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
}
GEMMA_3_27B = {
    "model_type": "gemma3_text",
    "hidden_size": 5376,
    "num_hidden_layers": 62,
    "num_attention_heads": 32,
    "num_key_value_heads": 16,
    "head_dim": 128,
    "sliding_window": 1024,
    "intermediate_size": 21504,
}
LLAMA_1B = LLAMA_8B | {
    "hidden_size": 2048,
    "num_hidden_layers": 16,
    "intermediate_size": 8192,
    "tie_word_embeddings": True,
}

SETS = {
    "hybrids": {
        "nemotron-3-nano": Shape(title="Nemotron 3 Nano", config=NEMOTRON_3_NANO),
        "qwen3-next": Shape(title="Qwen3-Next, 24 layers", config=QWEN3_NEXT),
        "qwen3.5-27b": Shape(title="Qwen3.5-27B", config=QWEN3_5_27B),
    },
    "experts": {
        "qwen3-30b-a3b": Shape(title="Qwen3-30B-A3B", config=QWEN3_30B),
        "gpt-oss-120b": Shape(title="GPT-OSS-120B", config=GPT_OSS_120B),
        "deepseek-v3": Shape(title="DeepSeek-V3, 8 layers", config=DEEPSEEK_V3),
        "qwen3.5-35b-a3b": Shape(title="Qwen3.5-35B-A3B", config=QWEN3_5_35B),
    },
    "dense": {
        "gemma-3-27b": Shape(title="Gemma-3-27B", config=GEMMA_3_27B),
        "llama-3.1-8b": Shape(
            title="Llama-3.1-8B", config=LLAMA_8B, workloads=(ONE_USER, Workload(128, 1024, 1024), LONG_PROMPTS)
        ),
        "llama-3.1-8b-int4": Shape(
            title="Llama-3.1-8B, int4", config=LLAMA_8B, settings=LIMITED_CONTEXT | {"quantization": "int4"}
        ),
        "llama-3.2-1b": Shape(title="Llama-3.2-1B", config=LLAMA_1B, workloads=(ONE_USER, Workload(256, 128, 512))),
    },
}
SHAPES = {name: shape for shapes in SETS.values() for name, shape in shapes.items()}


def choose_shapes(names: Sequence[str]) -> dict[str, Shape]:
    """A name is that of a set, a shape, a model's folder, or a JSON file with a set. With none, all are chosen."""
    chosen: dict[str, Shape] = {}
    for given in names or SETS:
        for name, shape in _find_shapes(given).items():
            if chosen.setdefault(name, shape) != shape:
                raise SetupError(f"Two different shapes are named {name}. Rename that of {given}, or run it apart.")
    return chosen


def _find_shapes(name: str) -> dict[str, Shape]:
    if name in SETS:
        return SETS[name]
    if name in SHAPES:
        return {name: SHAPES[name]}
    path = Path(name)
    if path.is_dir():
        title = path.resolve().name
        return {title: Shape(title=title, config=read_json(path / "config.json"))}
    if path.is_file():
        return _read_set(path)
    known = [*SETS, *SHAPES]
    raise SetupError(
        f"{name} is no set, shape, folder or file.{suggest(name, known)} The names are {', '.join(known)}."
    )


def _read_set(path: Path) -> dict[str, Shape]:
    shapes = read_json(path)
    if not shapes:
        raise SetupError(f"{path} has no shapes. {SET_FORMAT}")
    if "model_type" in shapes:
        raise SetupError(f"{path} is a model's config, and not a set. Name the folder that has it as config.json.")
    try:
        return pydantic.TypeAdapter(dict[str, Shape]).validate_python(shapes)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        place, said = ".".join(map(str, first["loc"])), first["msg"].removeprefix("Value error, ").rstrip(".")
        raise SetupError(f"{path} has a bad {place}: {said}. {SET_FORMAT}") from None
