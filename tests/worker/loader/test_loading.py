"""What loads, and that what cannot be served is refused in one line that names the file or the cause."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from podserve.cluster import LLM, SamplingParams
from support import DATA, copy_checkpoint, edit_json, expected, load_tensors
from support.checks import GREEDY, check, status
from support.layouts import layout, quick_llm
from support.models import config_of
from support.weights import assert_same, load, mesh

SHARD = "model-00002-of-00003.safetensors"


def truncate(path, length):
    path.write_bytes(path.read_bytes()[:length])


def edit_tensors(folder, **changes):
    weights = load_file(folder / SHARD) | changes
    save_file(weights, folder / SHARD)


def only_pickles(folder):
    for path in folder.glob("model*"):
        path.rename(folder / path.name.replace("model", "pytorch_model").replace("safetensors", "bin"))


def quantize_one(folder):
    name, weight = min(load_file(folder / SHARD).items())
    edit_tensors(folder, **{name: np.zeros(weight.shape, np.int8)})


FAULTS = {
    "a missing shard": (lambda folder: (folder / SHARD).unlink(), f"{SHARD} is missing"),
    "a truncated shard": (lambda folder: truncate(folder / SHARD, -100), f"{SHARD} is truncated"),
    "an empty shard": (lambda folder: truncate(folder / SHARD, 0), f"{SHARD} is truncated"),
    "only .bin weights": (only_pickles, "convert them to safetensors"),
    "an unused tensor": (lambda folder: edit_tensors(folder, extra=np.ones(2, np.float32)), "tensor extra, which"),
    "an integer tensor": (quantize_one, "is stored as I8"),
    "a missing tensor": (
        lambda folder: edit_json(folder / "config.json", model_type="qwen3", architectures=..., head_dim=8),
        "lacks the tensor model.layers.0.self_attn.k_norm.weight",
    ),
    "a wrong shape": (lambda folder: edit_json(folder / "config.json", intermediate_size=40), "has shape (32, 48)"),
    "no config": (lambda folder: (folder / "config.json").unlink(), "config.json is missing"),
    "a truncated config": (lambda folder: truncate(folder / "config.json", 50), "config.json"),
    "no tokenizer": (lambda folder: (folder / "tokenizer.json").unlink(), "tokenizer.json is missing"),
    "a truncated tokenizer": (lambda folder: truncate(folder / "tokenizer.json", 50), "Cannot load the tokenizer"),
    "a wrong default": (
        lambda folder: edit_json(folder / "generation_config.json", top_p=7),
        "generation_config.json, top_p",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_checkpoint_is_refused(fault, tmp_path, small):
    damage, said = FAULTS[fault]
    damage(copy_checkpoint("qwen2", tmp_path))
    with pytest.raises(ValueError) as refusal:
        LLM(tmp_path, **small)
    assert said in str(refusal.value)
    assert "\n" not in str(refusal.value)


def test_dummy_weights_need_no_files_and_follow_the_seed(tmp_path, small):
    folder = copy_checkpoint("llama", tmp_path)
    (folder / "model.safetensors").unlink()
    outputs = []
    for seed in (1, 1, 2):
        with quick_llm(folder, load_format="dummy", seed=seed, **small) as llm:
            outputs.append(llm.generate("the cat", SamplingParams(**GREEDY))[0].outputs[0].logprobs)
            assert status(llm).workers[0].bytes_read == 0
    assert outputs[0] == outputs[1] != outputs[2]


def test_a_tied_head_that_is_stored_anyway_and_float16_weights_load(tmp_path, small):
    folder = copy_checkpoint("qwen3", tmp_path)
    weights = {name: weight.astype(np.float16) for name, weight in load_file(folder / "model.safetensors").items()}
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"]
    weights["model.layers.0.self_attn.rotary_emb.inv_freq"] = np.ones(8, np.float32)
    save_file(weights, folder / "model.safetensors")
    with quick_llm(folder, **small) as llm:
        check(llm, expected("qwen3"))


def test_a_stored_head_that_differs_is_used_though_the_config_says_tied(tmp_path, small):
    edit_json(copy_checkpoint("llama", tmp_path) / "config.json", tie_word_embeddings=True)
    with quick_llm(tmp_path, **small) as llm:
        check(llm, expected("llama"))


def test_a_tied_head_that_is_stored_anyway_serves_the_last_stage(tmp_path, small):
    weights = load_file(copy_checkpoint("qwen3", tmp_path) / "model.safetensors")
    save_file(weights | {"lm_head.weight": weights["model.embed_tokens.weight"]}, tmp_path / "model.safetensors")
    with quick_llm(tmp_path, **small | layout(pp=2)) as llm:
        check(llm, expected("qwen3"))


def test_a_fault_in_one_stages_weights_names_the_stage_and_stops_the_others(tmp_path, small):
    weights = load_file(copy_checkpoint("deep", tmp_path) / "model.safetensors")
    weights["model.layers.10.input_layernorm.weight"] = weights["model.norm.weight"][1:]
    save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=r"^Stage 2, host 0: model\.layers\.10\.input_layernorm.weight has shape"):
        LLM(tmp_path, **small | layout(pp=3))


def test_granites_experts_load_stacked_or_one_by_one(tmp_path):
    path = copy_checkpoint("granitemoe", tmp_path) / "model.safetensors"
    tensors = load_tensors(path)
    projections = {"input_linear.weight": ["gate_proj", "up_proj"], "output_linear.weight": ["down_proj"]}
    for layer in range(config_of("granitemoe")["num_hidden_layers"]):
        block = f"model.layers.{layer}.block_sparse_moe"
        for stacked, names in projections.items():
            for expert, matrix in enumerate(tensors.pop(f"{block}.{stacked}")):
                for name, part in zip(names, np.split(matrix, len(names)), strict=True):
                    tensors[f"{block}.experts.{expert}.{name}.weight"] = part
    save_file(tensors, path)
    (one_by_one, _, _), (published, _, _) = load(tmp_path, mesh(tp=2)), load(DATA / "granitemoe", mesh(tp=2))
    assert_same(one_by_one, published)
