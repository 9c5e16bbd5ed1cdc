"""Hub names, against a hub on loopback."""

import json
import os
import subprocess

import huggingface_hub
import pytest

from podserve.common.checkpoint.checkpoint import Checkpoint
from podserve.config.errors import SetupError
from podserve.config.settings import Settings
from podserve.worker.distributed.rank import WorkerRank
from podserve.worker.startup import Startup
from support import PODSERVE, expected
from support.checks import check
from support.layouts import quick_llm
from support.stores import COMMIT, as_the_hub

NAME = "owner/model"
INDEX = "model.safetensors.index.json"


@pytest.fixture
def hub(checkpoints, monkeypatch):
    with as_the_hub(checkpoints["qwen2"], monkeypatch) as hub:
        hub.files |= {"consolidated.safetensors": b"a second copy", "pytorch_model.bin": b"a third"}
        yield hub


def go_offline(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


def download_stage(cache, stage=0):
    """One PP stage of two, as its host would start it, with a peer that asks for nothing."""
    settings = Settings(model=NAME, download_dir=str(cache), pipeline_parallel_size=2)
    Startup(settings, WorkerRank(stage, 0, "127.0.0.1", ""), lambda progress: None, lambda offer: [offer])._download()


def weights_sent(hub):
    return {name for name, _ in hub.sent if name.endswith((".safetensors", ".bin"))}


def test_a_stage_downloads_only_its_own_files_and_they_then_open_offline(hub, tmp_path, monkeypatch):
    index = json.loads(hub.files[INDEX])["weight_map"]
    needed = {file for name, file in index.items() if name.startswith(("model.embed_tokens", "model.layers.0."))}
    download_stage(tmp_path)
    assert weights_sent(hub) == needed < set(index.values())
    assert {"config.json", "chat_template.jinja"} <= {name for name, _ in hub.sent}
    go_offline(monkeypatch)
    download_stage(tmp_path)
    with pytest.raises(SetupError, match="could not be downloaded"):
        download_stage(tmp_path, stage=1)


def test_files_that_were_downloaded_one_by_one_open_offline_at_their_commit(hub, tmp_path, monkeypatch):
    """That is how transformers fills the cache, and workers name the commit that the engine chose."""
    for name in ("config.json", "tokenizer.json"):
        huggingface_hub.hf_hub_download(NAME, name, cache_dir=tmp_path)
    go_offline(monkeypatch)
    assert Checkpoint(Settings(model=NAME, revision=COMMIT, download_dir=str(tmp_path))).source.commit == COMMIT


def test_a_mirror_that_only_serves_files_is_enough(hub, tmp_path, small):
    hub.mirror = True
    with quick_llm(NAME, download_dir=str(tmp_path), **small) as llm:
        check(llm, expected("qwen2")[:2])


def test_cached_files_open_while_the_hub_is_down(hub, tmp_path):
    download_stage(tmp_path)
    hub.failing = {*hub.files, "modules.json"}
    hub.sent.clear()
    download_stage(tmp_path)
    assert not hub.sent


def test_a_small_file_that_fails_to_download_is_not_taken_for_absent(hub, tmp_path):
    hub.before_sending = lambda name: 403 if name == INDEX else None
    with pytest.raises(SetupError, match="could not be downloaded"):
        download_stage(tmp_path)


def test_a_repository_without_a_config_says_so(hub, tmp_path):
    del hub.files["config.json"]
    with pytest.raises(SetupError, match=r"/config\.json is missing\.$"):
        download_stage(tmp_path)


def test_no_stage_downloads_anything_if_one_lacks_the_space(hub, tmp_path, small):
    hub.sizes[json.loads(hub.files[INDEX])["weight_map"]["lm_head.weight"]] = 2**60
    with pytest.raises(ValueError, match=r"must download 1073741824\.0 GiB of weights, and its disk has"):
        quick_llm(NAME, download_dir=str(tmp_path), pipeline_parallel_size=2, **small)
    assert not weights_sent(hub)


@pytest.mark.parametrize(
    ("name", "offline", "said"),
    [
        ("owner/gated", False, "is gated"),
        ("owner/misspelt", False, "Check the spelling"),
        ("./no/such/folder", False, "neither a folder nor a hub name"),
        (NAME, True, "could not be downloaded"),
    ],
)
def test_a_name_that_cannot_be_fetched_gets_one_line(hub, tmp_path, monkeypatch, name, offline, said):
    if offline:
        go_offline(monkeypatch)
    with pytest.raises(SetupError, match=said) as refusal:
        Checkpoint(Settings(model=name, download_dir=str(tmp_path)))
    assert "\n" not in str(refusal.value)


def test_the_command_reads_the_hubs_variables_and_prints_nothing_but_that_line(hub, tmp_path):
    variables = {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0", "HF_HOME": str(tmp_path)}
    command = [*PODSERVE, "generate", "owner/gated", "--prompt", "a"]
    result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1 and "is gated" in line
