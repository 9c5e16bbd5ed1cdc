"""Published configs and tensor names. `tests/shapes/README.md` says where they are from."""

import shutil

import pytest

from podserve.api.tokenizer.chat_template import Tokenizer
from podserve.common.checkpoint.tensor_names import plain_name
from podserve.config.parallel import Layout
from podserve.worker.distributed.stages import whole_model
from podserve.worker.sizing.memory import StageMemory
from podserve.worker.sizing.roofline import Roofline
from support import DATA, edit_json
from support.models import SHAPES, config_of, from_config, from_folder, published_tensors


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("gemma-3-27b", 1247),
        ("gemma-4-26b-a4b", 1013),
        ("deepseek-v3", 91991),
        ("nemotron-3-nano", 6243),
        ("glm-4.7-flash", 9703),
    ],
)
def test_every_published_tensor_is_used_or_skipped_and_none_is_lacking(name, count):
    present, model = set(map(plain_name, published_tensors(name))), from_folder(SHAPES / name)
    assert len(present) == count
    for parameter in model.parameters + model.encoder_parameters:
        assert parameter.resolved(present).tensors().keys() <= present
    assert model.unknown_tensors([*present, "model.layers.62.norm.weight"]) == ["model.layers.62.norm.weight"]


@pytest.mark.parametrize(
    ("name", "total", "active"),  # in billions, as their makers state them, with the embedding
    [
        ("gemma-3-27b", 27.0, 27.0),
        ("seed-oss-36b", 36, 36),
        ("stablelm-2-1.6b", 1.64, 1.64),
        ("mixtral-8x7b", 46.7, 12.9),
        ("qwen3-30b-a3b", 30.5, 3.3),
        ("qwen3-235b-a22b", 235, 22),
        ("llama-4-scout", 108, 17),
        ("gpt-oss-120b", 116.8, 5.7),
        ("deepseek-v3", 671, 37),
        ("kimi-k2", 1026, 32.6),
        ("kimi-k2.5", 1026, 32.6),
        ("ministral-3-3b", 3.4, 3.4),
        ("mistral-small-4", 119, 6.5),
        ("olmo-3-7b", 7.3, 7.3),
        ("phi-3-mini", 3.8, 3.8),
        ("minimax-m2", 229, 11),
        ("nemotron-3-nano", 31.6, 3.6),
        ("nemotron-3-super", 120.6, 12.7),
        ("qwen3-next-80b", 80, 3.9),
    ],
)
def test_parameter_counts_are_the_published_ones(name, total, active):
    model = from_config(config_of(SHAPES / name))
    network, stage = model.network, whole_model(model)
    tables = network.vocab_size * network.hidden_size * (1 if network.tie_word_embeddings else 2)
    assert StageMemory(model, stage, Layout(), "bfloat16").weights() / 2e9 == pytest.approx(total, rel=0.04)
    assert (Roofline(model, stage).matmuls(1).flops / 2 + tables) / 1e9 == pytest.approx(active, rel=0.04)


@pytest.mark.parametrize(
    ("saved", "published"),
    [
        ("language_model.model.blocks.3.mlp.gate.weight", "language_model.model.layers.3.mlp.gate.weight"),
        ("model.mm_projector.pre_norm.bias", "mm_projector.pre_norm.bias"),
        ("model.language_model.language_model.language_model.norm.weight", "model.language_model.norm.weight"),
        ("model.language_model.visual.pos_embed.weight", "model.visual.pos_embed.weight"),
        ("backbone.embedding.weight", "backbone.embeddings.weight"),
        ("model.layers.0.moe.experts.1.up_proj.weight", "model.language_model.layers.0.experts.1.up_proj.weight"),
    ],
)
def test_the_names_under_which_a_model_is_saved_again_are_the_published_ones(saved, published):
    assert plain_name(saved) == plain_name(published)


def test_a_parameter_holds_its_real_shape_and_dtype():
    attention = from_config(config_of(SHAPES / "gpt-oss-120b")).network.model.layers[0].self_attn
    qkv, sinks = attention.qkv_proj.weight.get_value(), attention.attn.sinks.get_value()
    assert (qkv.shape, qkv.dtype, sinks.shape, sinks.dtype) == (((64 + 8 + 8) * 64, 2880), "bfloat16", (64,), "float32")


@pytest.mark.parametrize("name", sorted(path.parent.name for path in SHAPES.glob("*/config.json")))
def test_a_tokenizer_loads_beside_the_config(name, tmp_path):
    shutil.copytree(DATA / "tokenizer", tmp_path, dirs_exist_ok=True)
    shutil.copy(SHAPES / name / "config.json", tmp_path)
    if name == "kimi-k2":
        code = {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]}
        edit_json(tmp_path / "tokenizer_config.json", tokenizer_class="TikTokenTokenizer", auto_map=code)
    assert Tokenizer(tmp_path, 300).end_token == 3
