"""Hub names, against a hub on loopback. The hub's client reads its variables once, so each case is a process."""

import json
import os
import subprocess
import sys

import pytest

from support import PODSERVE, as_flags
from support.stores import COMMIT, Store

# One stage of two, as its host would start it, with a peer that asks for nothing.
START_A_STAGE = """
import sys
from podserve.config.settings import parse_settings
from podserve.worker.distributed.rank import WorkerRank
from podserve.worker.startup import Startup
try:
    settings = parse_settings({"model": sys.argv[1], "download_dir": sys.argv[2], "pipeline_parallel_size": 2})
    worker_rank = WorkerRank(int(sys.argv[3]), 0, "127.0.0.1", "")
    Startup(settings, worker_rank, lambda _: None, lambda offer: [offer])._download()
    print("downloaded")
except ValueError as error:
    print(error)
"""


@pytest.fixture
def hub(checkpoints):
    with Store(checkpoints["qwen2"]) as hub:
        hub.files |= {"consolidated.safetensors": b"a second copy", "pytorch_model.bin": b"a third"}
        yield hub


def run(hub, folder, *command, offline=False):
    variables = {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": str(int(offline)), "HF_HOME": str(folder), "no_proxy": "*"}
    return subprocess.run(list(map(str, command)), env=os.environ | variables, capture_output=True, text=True)


def start_stage(hub, name, folder, stage=0, offline=False):
    result = run(hub, folder, sys.executable, "-c", START_A_STAGE, name, folder / "models", stage, offline=offline)
    (line,) = result.stdout.splitlines()
    return line


def weights_sent(hub):
    return {name for name, _ in hub.sent if name.endswith((".safetensors", ".bin"))}


def test_a_stage_downloads_only_its_own_files_and_they_then_open_offline(hub, tmp_path):
    index = json.loads(hub.files["model.safetensors.index.json"])["weight_map"]
    needed = {file for name, file in index.items() if name.startswith(("model.embed_tokens", "model.layers.0."))}
    assert start_stage(hub, "owner/model", tmp_path) == "downloaded"
    assert weights_sent(hub) == needed < set(index.values())
    assert {"config.json", "chat_template.jinja"} <= {name for name, _ in hub.sent}
    assert start_stage(hub, "owner/model", tmp_path, offline=True) == "downloaded"
    assert "could not be downloaded" in start_stage(hub, "owner/model", tmp_path, stage=1, offline=True)


def test_files_that_were_downloaded_one_by_one_open_offline_at_their_commit(hub, tmp_path):
    """That is how transformers fills the cache, and workers name the commit that the head chose."""
    fetch = "import sys, huggingface_hub as h; [h.hf_hub_download('owner/model', name) for name in sys.argv[1:]]"
    assert not run(hub, tmp_path, sys.executable, "-c", fetch, "config.json", "tokenizer.json").returncode
    result = run(hub, tmp_path, *PODSERVE, "plan", "owner/model", "--revision", COMMIT, "--tpu", "v6e-4", offline=True)
    assert not result.returncode, result.stderr


def test_a_mirror_that_only_serves_files_is_enough(hub, tmp_path, small, checkpoints):
    hub.mirror = True
    flags = as_flags(small | {"prompt": "a", "temperature": 0, "max_tokens": 4})
    models = "owner/model", checkpoints["qwen2"]
    mirrored, local = (run(hub, tmp_path, *PODSERVE, "generate", model, *flags) for model in models)
    assert not mirrored.returncode, mirrored.stderr
    assert mirrored.stdout == local.stdout != ""


def test_cached_files_open_while_the_hub_is_down(hub, tmp_path):
    assert start_stage(hub, "owner/model", tmp_path) == "downloaded"
    hub.failing = {*hub.files, "modules.json"}
    assert start_stage(hub, "owner/model", tmp_path) == "downloaded"


def test_a_small_file_that_fails_to_download_is_not_taken_for_absent(hub, tmp_path):
    hub.before_sending = lambda name: 403 if name == "model.safetensors.index.json" else None
    assert "could not be downloaded" in start_stage(hub, "owner/model", tmp_path)


def test_a_repository_without_a_config_says_so(hub, tmp_path):
    del hub.files["config.json"]
    assert start_stage(hub, "owner/model", tmp_path).endswith("/config.json is missing.")


def test_no_stage_downloads_anything_if_one_lacks_the_space(hub, tmp_path, small):
    index = json.loads(hub.files["model.safetensors.index.json"])["weight_map"]
    hub.sizes[index["lm_head.weight"]] = 2**60
    flags = as_flags(small | {"pipeline_parallel_size": 2, "prompt": "a"})
    result = run(hub, tmp_path, *PODSERVE, "generate", "owner/model", *flags)
    assert result.returncode == 1 and "must download 1073741824.0 GiB of weights, and its disk has" in result.stderr
    assert not weights_sent(hub)


@pytest.mark.parametrize(
    ("name", "offline", "said"),
    [
        ("owner/gated", False, "is gated"),
        ("owner/misspelt", False, "Check the spelling"),
        ("./no/such/folder", False, "neither a folder nor a hub name"),
        ("owner/model", True, "could not be downloaded"),
    ],
)
def test_a_name_that_cannot_be_fetched_gets_one_line(hub, tmp_path, name, offline, said):
    (line,) = run(hub, tmp_path, *PODSERVE, "generate", name, "--prompt", "a", offline=offline).stderr.splitlines()
    assert said in line
