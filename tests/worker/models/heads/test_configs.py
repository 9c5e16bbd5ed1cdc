"""Which head a setting and a checkpoint mean, and what is refused before any weight is read."""

import json
import math

import pytest

from podserve.common.checkpoint.checkpoint import Checkpoint
from podserve.common.checkpoint.tensor_names import plain_name
from podserve.config.errors import SetupError
from podserve.config.settings import parse_settings
from podserve.worker.distributed.stages import split_layers
from podserve.worker.loader.draft import own_parameters
from support import DATA, copy_checkpoint, edit_json
from support.heads.checkpoints import HEADS, eagle3, write
from support.layouts import full
from support.models import SHAPES, from_folder, published_tensors

MTP = {"method": "mtp"}


def method_of(folder, speculation):
    settings = parse_settings({"model": str(folder), "speculative_config": speculation})
    return Checkpoint(settings).pinned.speculative_config.method


@pytest.mark.parametrize("method", ["mtp", "deepseek_mtp", "qwen3_next_mtp", "glm4_moe_mtp"])
def test_vllms_names_for_mtp_are_one(method):
    assert method_of(DATA / "deepseek-v3", {"method": method, "draft_tensor_parallel_size": 1}) == "mtp"


@pytest.mark.parametrize(
    ("name", "method"), [("eagle3", "eagle3"), ("eagle3 of speculators", "eagle3"), ("assistant", "mtp")]
)
def test_a_heads_config_tells_its_method(name, method, tmp_path):
    folder, head = HEADS[name](tmp_path).folder, str(tmp_path / "head")
    assert method_of(folder, {"model": head}) == method
    assert method_of(folder, {"model": str(folder)}) == "draft_model"
    with pytest.raises(SetupError, match=f'is a head for "method": "{method}"'):
        method_of(folder, {"method": "draft_model", "model": head})


@pytest.mark.parametrize("name", [full("deepseek-v3"), "glm-4.7-flash"])
def test_every_published_tensor_of_the_prediction_layer_is_used_or_a_copy_and_none_is_lacking(name):
    model, present = from_folder(SHAPES / name, speculative_config=MTP), set(map(plain_name, published_tensors(name)))
    used = {tensor for parameter in own_parameters(model.draft) for tensor in parameter.tensors()}
    prefix = f"model.layers.{model.num_layers}."
    stored = {model.format.weight_of(tensor) for tensor in present if tensor.startswith(prefix)}
    assert used == stored - {f"{prefix}embed_tokens.weight", f"{prefix}shared_head.head.weight"}
    assert model.draft.unknown_tensors([*present, f"{prefix}norm.weight"]) == [f"{prefix}norm.weight"]


def test_the_published_assistant_has_its_78_8_million_parameters_and_keeps_its_caches_on_the_last_stage():
    model = from_folder(SHAPES / "gemma-4-e4b", speculative_config={"model": str(SHAPES / "gemma-4-e4b-assistant")})
    count = sum(math.prod(parameter.spec.shape) for parameter in own_parameters(model.draft))
    assert count == pytest.approx(78.8e6, abs=0.05e6)
    read = [model.caches[number] for number in model.draft.network.shared_caches]
    assert [cache.layers[0] for cache in read] == [22, 23]  # The 18 layers after these have no caches of their own.
    assert [cache.spec for cache in read] == [cache.spec for cache in model.draft.caches]
    assert 22 in split_layers(model, 2)[-1].layers


def test_heads_that_read_other_layers_compile_other_programs(tmp_path):
    folder, speculation, _ = eagle3(tmp_path)
    before = from_folder(folder, speculative_config=speculation)
    edit_json(tmp_path / "head" / "config.json", eagle_aux_hidden_state_layer_ids=[1, 2, 3])
    after = from_folder(folder, speculative_config=speculation)
    assert before.identity != after.identity and before.draft.identity != after.draft.identity


@pytest.mark.parametrize(
    ("folder", "speculation", "said"),
    [
        ("llama", MTP, "mtp works with the model types deepseek_v3.* not with llama"),
        ("gemma4-moe", MTP, '"model": ASSISTANT'),
        (SHAPES / "nemotron-3-nano", MTP, "has no prediction layers"),
        ("qwen3.5", MTP | {"model": str(DATA / "deepseek-v3")}, "layers of a deepseek_v3 model do not fit"),
        ("qwen3.5", MTP | {"model": str(SHAPES / "qwen3.5-27b")}, "hidden size of 5120, and this one has 32"),
        ("qwen3.5", {"model": str(DATA / "qwen3.5")}, 'cannot have recurrent layers.*"mtp"'),
        ("llama", {"model": str(SHAPES / "llama-3.1-8b-eagle3")}, "hidden size of 4096, and this one has 32"),
        ("llama", {"model": str(SHAPES / "gemma-4-e4b-assistant")}, "an assistant for Gemma 4"),
        ("gemma4-moe", {"model": str(SHAPES / "gemma-4-e4b-assistant")}, "hidden size of 2560"),
        ("llama", {"method": "eagle3"}, '"model": MODEL'),
        ("llama", {"method": "eagle", "model": "any"}, "EAGLE-1 and EAGLE-2 heads are not supported"),
    ],
)
def test_a_head_that_the_model_cannot_have_is_refused(folder, speculation, said):
    with pytest.raises(SetupError, match=said):
        from_folder(folder, speculative_config=speculation)


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"vocab_size": 301}, "vocabulary of 301, and this one has 300"),
        ({"eagle_aux_hidden_state_layer_ids": [2, 16, 29]}, r"layers \[2, 16, 29\] of a model that has 11"),
        ({"eagle_config": {"use_aux_hidden_state": False}}, "use_aux_hidden_state False"),
        ({"eagle_config": [1]}, "a value that a llama model cannot have"),
        ({"num_hidden_layers": 2}, "num_hidden_layers 2"),
        ({"kv_lora_rank": 512}, "kv_lora_rank 512"),
        ({"sliding_window": 4}, "sliding_window 4"),
        ({"speculators_model_type": "dflash"}, "of the kind dflash"),
        ({"norm_before_fc": True}, r"lacks the tensor input_norm\.weight"),
    ],
)
def test_an_eagle3_head_that_would_compute_something_else_is_refused(changes, said, tmp_path):
    folder, speculation, _ = eagle3(tmp_path)
    edit_json(tmp_path / "head" / "config.json", **changes)
    with pytest.raises(SetupError, match=said):
        from_folder(folder, speculative_config=speculation)


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"sliding_window": 12}, "sliding_attention is not this model's"),
        ({"num_key_value_heads": 1}, "do not fit this model's KV cache"),
        ({"num_attention_heads": 6}, "do not fit this model's KV cache"),
    ],
)
def test_an_assistant_for_other_caches_is_refused(changes, said, tmp_path):
    folder, speculation, _ = HEADS["assistant"](tmp_path)
    path = tmp_path / "head" / "config.json"
    edit_json(path, text_config=json.loads(path.read_text())["text_config"] | changes)
    with pytest.raises(SetupError, match=said):
        from_folder(folder, speculative_config=speculation)


def test_a_tensor_that_the_head_does_not_use_is_refused(tmp_path):
    folder, speculation, reference = eagle3(tmp_path)
    tensors = reference.weights.tensors
    write(tmp_path / "head", tensors | {"fc.bias": tensors["norm.weight"]})
    with pytest.raises(SetupError, match=r"holds the tensor fc\.bias"):
        from_folder(folder, speculative_config=speculation)


def test_a_pickled_head_is_refused_with_the_way_to_convert_it(tmp_path):
    folder, speculation, _ = eagle3(tmp_path)
    (tmp_path / "head" / "model.safetensors").rename(tmp_path / "head" / "pytorch_model.bin")
    with pytest.raises(SetupError, match=r"pickled weights are never loaded.*save_file"):
        from_folder(folder, speculative_config=speculation)


def test_a_config_that_counts_no_prediction_layers_is_refused(tmp_path):
    edit_json(copy_checkpoint("deepseek-v3", tmp_path) / "config.json", num_nextn_predict_layers=0)
    with pytest.raises(SetupError, match="has no prediction layers"):
        from_folder(tmp_path, speculative_config=MTP)
