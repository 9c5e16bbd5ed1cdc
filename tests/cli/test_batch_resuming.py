"""A batch that is resumed after its files were replaced, and one that an earlier release began."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.numpy import save_file

from podserve.cluster.offline.batch.origin import Origins
from podserve.config.settings import parse_settings
from support import FEATURES, ROOT, copy_checkpoint, edit_json, load_tensors
from support.batch_jobs import HELLO, bodies, body, job_fixture  # noqa: F401
from support.stores import COMMIT, as_the_hub

VERSION_1 = ROOT / "tests" / "data" / "batch_version_1"  # written by commit 065eadd, with these flags
VERSION_1_FLAGS = {"seed": 7, "max_tokens": 5, "dtype": "float32", "revision": "main", "generation_config": "vllm"}
VERSION_1_FLAGS |= {"max_queued_requests": 1}


def train(file, part):
    tensors = load_tensors(file)
    name = min(name for name in tensors if part in name)
    save_file(tensors | {name: -tensors[name]}, file)


def append(file):
    file.write_text(file.read_text() + "a")


@pytest.fixture
def files(job, tmp_path):
    """Flags that name a file of every kind, beside a copy of the model."""
    job.model = copy_checkpoint("qwen2", tmp_path / "model")
    shutil.copytree(FEATURES / "adapters" / "some", tmp_path / "adapter")
    shutil.copy(job.model / "chat_template.jinja", tmp_path)
    (tmp_path / "generation_config.json").write_text('{"temperature": 0.5}')
    return {
        "lora_modules": f"mine={tmp_path / 'adapter'}",
        "chat_template": tmp_path / "chat_template.jinja",
        "generation_config": tmp_path,
    }


# The file, its change, the flag that names it, and the cause that is given.
CHANGES = [
    ("model/model-00003-of-00003.safetensors", lambda file: train(file, "weight"), None, "other weights"),
    ("model/config.json", lambda file: edit_json(file, rms_norm_eps=0.1), None, "config.json"),
    ("model/tokenizer.json", lambda file: edit_json(file, normalizer={"type": "Lowercase"}), None, "vocabulary"),
    ("model/tokenizer_config.json", lambda file: edit_json(file, eos_token="a"), None, "of the tokenizer"),
    ("model/chat_template.jinja", append, None, "another chat template"),
    ("model/generation_config.json", lambda file: edit_json(file, top_k=3), None, "another generation_config"),
    ("model/generation_config.json", Path.unlink, "generation_config", "another generation_config"),
    ("generation_config.json", lambda file: edit_json(file, top_k=3), "generation_config", "another generation_config"),
    ("chat_template.jinja", append, "chat_template", "another chat template"),
    ("adapter/adapter_model.safetensors", lambda file: train(file, "lora_B"), "lora_modules", "another adapter"),
]


@pytest.mark.parametrize(("name", "change", "flag", "cause"), CHANGES)
def test_a_replaced_file_is_refused_by_name_until_it_is_back(job, files, tmp_path, capsys, name, change, flag, cause):
    flags = {flag: files[flag]} if flag else {}
    lines = [HELLO | {"model": "mine" if flag == "lora_modules" else None}]
    job.write(lines)
    assert job.run(**flags) == 0
    before, original = job.target.read_bytes(), (tmp_path / name).read_bytes()
    change(tmp_path / name)
    job.write(lines * 2)
    capsys.readouterr()
    assert job.run(**flags) == 1
    assert cause in capsys.readouterr().err and job.target.read_bytes() == before
    (tmp_path / name).write_bytes(original)
    assert job.run(**flags) == 0 and len(job.results()) == 2


def test_a_copy_of_the_model_and_files_that_no_completion_used_are_no_reason_to_refuse(job, files, tmp_path):
    job.write(bodies(2))
    assert job.run(**files) == 0
    job.model = copy_checkpoint("qwen2", tmp_path / "copy")
    edit_json(job.model / "generation_config.json", transformers_version="9")
    append(files["chat_template"])
    train(tmp_path / "adapter" / "adapter_model.safetensors", "lora_B")
    job.write(bodies(4))
    assert job.run(**files) == 0
    job.check(4)


def test_a_moved_branch_is_refused_and_its_earlier_commit_goes_on(job, tmp_path, monkeypatch, capsys):
    with as_the_hub(job.model, monkeypatch) as hub:
        job.model, flags = "owner/model", {"download_dir": tmp_path / "hub"}
        job.write(bodies(2))
        assert job.run(**flags) == 0
        hub.commit = "b" * 40
        job.write(bodies(4))
        assert job.run(**flags) == 1 and f"Give --revision {COMMIT}" in capsys.readouterr().err
        assert job.run(**flags, revision=COMMIT) == 0
    job.check(4)


@pytest.fixture
def earlier(job, tmp_path, monkeypatch):
    """The rows of version 1, by line."""
    monkeypatch.chdir(tmp_path)
    job.model = copy_checkpoint("llama", Path("model"))
    shutil.copy(VERSION_1 / "in.jsonl", job.source)
    return {json.loads(row)["line"]: row for row in (VERSION_1 / "out.jsonl").read_bytes().splitlines(keepends=True)}


def test_an_output_of_version_1_resumes_whole(job, earlier):
    job.target.write_bytes(b"".join(earlier.values())[:-30])
    assert job.run(**VERSION_1_FLAGS) == 1  # Two of its lines are bad.
    rows, results = job.target.read_bytes().splitlines(keepends=True), job.results()
    assert rows[:-2] == [row for number, row in earlier.items() if number not in (6, 10)]
    assert results[10]["response"]["choices"] == json.loads(earlier[10])["response"]["choices"]
    assert results[6]["response"]["status_code"] == 200, "a line that only version 1 could not read"
    assert job.run(**VERSION_1_FLAGS) == 1 and job.target.read_bytes() == b"".join(rows)


def test_an_output_of_version_1_still_refuses_other_flags_and_then_other_weights(job, earlier, capsys):
    job.target.write_bytes(earlier[1])
    assert job.run(**VERSION_1_FLAGS | {"revision": "v2"}) == 1 and job.target.read_bytes() == earlier[1]
    job.run(**VERSION_1_FLAGS)
    train(job.model / "model.safetensors", "mlp")
    assert job.run(**VERSION_1_FLAGS) == 1 and "from other weights" in capsys.readouterr().err


def test_the_same_files_keep_the_digests_that_stored_outputs_have(tmp_path):
    origin, _ = Origins(parse_settings({"model": str(copy_checkpoint("llama", tmp_path))})).everything
    assert origin == ("b76700fbf8", "df0805491f", "60a63cc970", "8876a67da6", "")
