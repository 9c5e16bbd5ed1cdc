"""Which changes of a checkpoint's files make it another model."""

import json
import os

import fsspec
import numpy as np
import pytest
from safetensors.numpy import save_file

from podserve.common.checkpoint import fingerprint as fingerprints
from podserve.common.checkpoint.checkpoint import Checkpoint
from podserve.common.checkpoint.sources import Folder
from podserve.config.settings import Settings
from podserve.scheduler.engine.digests import model_digest
from support import DATA, copy_checkpoint, edit_json, load_tensors
from support.api.ranked import save_kimi, save_tekken, without_tokenizer
from support.stores import Objects, Store


def fingerprint(place, **settings):
    return fingerprints.fingerprint(Checkpoint(Settings(model=str(place), **settings))).model


def change(file, name, where):
    tensors = load_tensors(file)
    changed = tensors[name].copy()
    changed[where] += 1
    save_file(tensors | {name: changed}, file)


def test_one_number_in_any_tensor_of_any_shard_makes_another_model(tmp_path):
    seen, rng = [fingerprint(copy_checkpoint("qwen2", tmp_path))], np.random.default_rng(0)
    for file in sorted(tmp_path.glob("*.safetensors")):
        for name, tensor in load_tensors(file).items():
            change(file, name, tuple(rng.integers(tensor.shape)))
            seen.append(fingerprint(tmp_path))
    assert len(set(seen)) == len(seen) > 20


def test_a_large_checkpoint_is_sampled_in_every_tensor_and_expert(tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprints, "READ_WHOLE_UP_TO", 0)
    shapes = {"up_proj.weight": (1024, 1024), "experts": (16, 256, 256), "norm.weight": (4096,)}
    shapes["model.embed_tokens.weight"] = (512, 16)
    file = copy_checkpoint("llama", tmp_path) / "model.safetensors"
    save_file({name: np.zeros(shape, "f4") for name, shape in shapes.items()}, file)
    lengths, read = [], Folder.read
    monkeypatch.setattr(Folder, "read", lambda *where: lengths.append(where[3] - where[2]) or read(*where))
    seen = [fingerprint(tmp_path)]
    assert sum(lengths) < file.stat().st_size / 50
    lengths.clear()
    assert fingerprint(tmp_path) == seen[0] and not lengths, "files that were not written are not read again"
    trained = [("up_proj.weight", ...), ("norm.weight", 5), ("model.embed_tokens.weight", 511)]
    for name, where in trained + [("experts", expert) for expert in range(16)]:
        change(file, name, where)
        seen.append(fingerprint(tmp_path))
    assert len(set(seen)) == len(seen)


def test_the_same_weights_match_when_copied_or_saved_again(tmp_path, checkpoints, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    tensors = {}
    for file in copy_checkpoint("qwen2", tmp_path).glob("*.safetensors"):
        tensors |= load_tensors(file)
        file.unlink()
    (tmp_path / "model.safetensors.index.json").unlink()
    save_file(tensors, tmp_path / "model.safetensors", {"saved": "again"})
    os.utime(tmp_path / "model.safetensors", (0, 0))
    edit_json(tmp_path / "config.json", transformers_version="9")
    (tmp_path / "chat_template.jinja").write_text("A stream that is resumed has its tokens already.")
    with Store(checkpoints["qwen2"]) as server:
        assert fingerprint(tmp_path) == fingerprint(checkpoints["qwen2"]) == fingerprint(f"{server.url}/model")


@pytest.mark.parametrize(("save", "name"), [(save_tekken, "tekken.json"), (save_kimi, "tiktoken.model")])
def test_another_vocabulary_makes_another_model_in_a_folder_or_at_a_url(tmp_path, monkeypatch, save, name):
    monkeypatch.setenv("no_proxy", "*")
    save(without_tokenizer(tmp_path))
    before = fingerprint(tmp_path)
    (tmp_path / name).write_text((tmp_path / name).read_text().replace("dW5yZWFjaGFibGU=", "cXFxcQ=="))
    with Store(tmp_path) as server:
        assert before != fingerprint(tmp_path) == fingerprint(f"{server.url}/model")


def test_a_buckets_checksums_tell_without_a_read_of_the_weights(checkpoints, tmp_path):
    bucket, url = fsspec.filesystem("objects"), f"objects://{tmp_path.name}"
    files = {f"{url}/{path.name}": path.read_bytes() for path in checkpoints["qwen2"].iterdir()}
    bucket.pipe(files)
    before = fingerprint(url)
    bucket.pipe(files)
    assert fingerprint(url) == before
    shard = f"{url}/model-00001-of-00003.safetensors"
    bucket.pipe(shard, files[shard][:-1] + b"x")
    assert fingerprint(url) != before
    assert not [name for name in Objects.reads if tmp_path.name in name and name.endswith(".safetensors")]


@pytest.mark.parametrize("header", [b"", b"[]", json.dumps({"a": {"dtype": 1, "data_offsets": [0, "b"]}}).encode()])
def test_damaged_and_missing_shards_are_left_for_the_workers_to_report(tmp_path, checkpoints, header):
    first, second, _ = sorted(copy_checkpoint("qwen2", tmp_path).glob("*.safetensors"))
    first.write_bytes(len(header).to_bytes(8, "little") + header)
    second.unlink()
    assert fingerprint(tmp_path) != fingerprint(checkpoints["qwen2"])


@pytest.mark.parametrize(("name", "matters"), [("phi3", True), ("granite", True), ("llama-yarn", False)])
def test_engines_with_unlike_contexts_share_no_keys_if_rope_follows_the_length(name, matters):
    def digest(max_model_len):
        settings = Settings(model=str(DATA / name), max_model_len=max_model_len)
        return model_digest(settings, fingerprints.fingerprint(Checkpoint(settings)))

    assert (digest(None) != digest(512)) == matters
