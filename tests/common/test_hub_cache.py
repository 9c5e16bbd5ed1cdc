"""Starts without the hub, from caches that were filled in different ways."""

import contextlib
import json

import huggingface_hub
import pytest

from podserve.api.frontend import Frontend
from podserve.common.checkpoint.checkpoint import Checkpoint
from podserve.config.errors import SetupError
from podserve.config.settings import Settings
from support import FEATURES, copy_checkpoint
from support.api.ranked import KIMI_ALTERNATIVES, save_kimi, save_tekken, without_tokenizer
from support.stores import COMMIT, as_the_hub

NAME = "owner/model"
# What commit 065eadd asks for, and what transformers does for a causal model and its tokenizer.
OF_BOTH = ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"]
OF_BOTH += ["special_tokens_map.json", "added_tokens.json", "chat_template.jinja", "tokenizer.model"]
OF_THE_RELEASE = [*OF_BOTH, "vocab.json", "merges.txt", "chat_template.json", "model.safetensors.index.json"]
OF_THE_RELEASE += ["preprocessor_config.json", "processor_config.json", "modules.json"]


class Cache:
    def __init__(self, hub, folder, monkeypatch):
        self.hub, self.folder, self._monkeypatch = hub, folder, monkeypatch
        self.snapshot = folder / "models--owner--model" / "snapshots" / COMMIT

    def fetch(self, names):
        for name in names:
            with contextlib.suppress(OSError):
                huggingface_hub.hf_hub_download(NAME, name, cache_dir=self.folder)

    def download_all(self, **options):
        huggingface_hub.snapshot_download(NAME, cache_dir=self.folder, endpoint=self.hub.url, **options)

    def start(self, offline=False, **settings):
        with self._monkeypatch.context() as patch:
            patch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", offline)
            settings = Settings(model=NAME, download_dir=str(self.folder), **settings)
            Checkpoint(settings).source.download(["model.safetensors"])
            return Frontend(settings)


@pytest.fixture
def cache(checkpoints, tmp_path, monkeypatch):
    with as_the_hub(checkpoints["llama"], monkeypatch) as hub:
        yield Cache(hub, tmp_path / "hub", monkeypatch)


def serve(cache, folder):
    cache.hub.files = {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*.*")}


@pytest.mark.parametrize(
    "name", ["generation_config.json", "tokenizer_config.json", "tokenizer.json", "chat_template.jinja"]
)
@pytest.mark.parametrize("filler", ["one by one", "hf download", "podserve through a mirror"])
def test_a_file_that_was_not_fetched_is_not_taken_for_absent(cache, name, filler):
    if filler == "one by one":
        cache.fetch(set(OF_THE_RELEASE) - {name})
    elif filler == "hf download":
        cache.download_all(ignore_patterns=name)
    else:
        cache.hub.mirror = True
        cache.start()
        (cache.snapshot / name).unlink()
    with pytest.raises(SetupError, match=f"{name} of {NAME} is not in the cache.* HF_HUB_OFFLINE is set"):
        cache.start(offline=True)
    cache.start()
    cache.start(offline=True)


def test_mistrals_own_file_is_not_taken_for_absent_since_transformers_never_fetches_it(cache, checkpoints):
    serve(cache, checkpoints["mistral4"])
    cache.hub.files["params.json"] = b'{"yarn": {"apply_scale": false}}'
    cache.fetch(OF_THE_RELEASE)
    with pytest.raises(SetupError, match=f"params.json of {NAME} is not in the cache"):
        cache.start(offline=True)


def test_an_outage_is_named_as_the_cause(cache):
    cache.fetch(set(cache.hub.files) - {"generation_config.json"})
    cache.hub.failing = set(cache.hub.files)
    with pytest.raises(SetupError, match=r"generation_config.json of .*503"):
        cache.start()


def test_an_image_model_needs_its_processors_config(cache):
    serve(cache, FEATURES / "gemma3-images")
    cache.fetch(set(OF_THE_RELEASE) - {"processor_config.json"})
    with pytest.raises(SetupError, match=r"processor_config.json of"):
        cache.start(offline=True)
    cache.start(offline=True, language_model_only=True)


def test_an_embedding_model_needs_its_default_prompt_and_no_end_tokens(cache, tmp_path):
    serve(cache, copy_checkpoint("features/embed-last", tmp_path / "model"))
    names = {*OF_THE_RELEASE, *cache.hub.files} - {"generation_config.json"}
    cache.hub.files["modules.json"] = json.dumps([{"type": "Transformer", "path": ""}]).encode()
    cache.fetch(names - {"config_sentence_transformers.json"})
    with pytest.raises(SetupError, match=r"config_sentence_transformers.json of"):
        cache.start(offline=True)
    cache.fetch(names)
    cache.start(offline=True)


FILLERS = {
    "podserve": Cache.start,
    "the release": lambda cache: cache.fetch(OF_THE_RELEASE),
    "transformers": lambda cache: cache.fetch(OF_BOTH),
    "hf download": Cache.download_all,
}


@pytest.mark.parametrize("filler", FILLERS)
def test_files_that_the_hub_said_are_absent_are_not_missed(cache, filler):
    del cache.hub.files["generation_config.json"], cache.hub.files["chat_template.jinja"]
    FILLERS[filler](cache)
    assert cache.start(offline=True).tokenizer.size


@pytest.mark.parametrize("filler", ["podserve", "the release", "transformers"])
def test_a_cache_that_a_mirror_filled_starts(cache, filler):
    cache.hub.mirror = True
    del cache.hub.files["chat_template.jinja"]
    if filler == "podserve":  # No other client keeps a mirror's 404.
        del cache.hub.files["generation_config.json"]
    FILLERS[filler](cache)
    assert cache.start(offline=True).tokenizer.size


def test_a_mirror_is_asked_again_for_what_it_once_lacked(cache):
    cache.hub.mirror = True
    content = cache.hub.files.pop("generation_config.json")
    cache.start()
    cache.hub.files["generation_config.json"] = content
    cache.start()
    assert (cache.snapshot / "generation_config.json").read_bytes() == content


@pytest.mark.parametrize("save", [save_tekken, lambda folder: save_kimi(folder, [r"\p{N}+", *KIMI_ALTERNATIVES])])
def test_a_tokenizer_in_other_files_is_fetched_and_then_opens_offline(cache, tmp_path, save):
    folder = without_tokenizer(tmp_path / "model")
    save(folder)
    serve(cache, folder)
    expected = Frontend(Settings(model=str(folder))).tokenizer.encode("1234")
    assert cache.start().tokenizer.encode("1234") == expected
    assert cache.start(offline=True).tokenizer.encode("1234") == expected


def test_a_cache_with_only_what_mistrals_clients_fetch_starts(cache, tmp_path):
    save_tekken(without_tokenizer(tmp_path / "model"))
    serve(cache, tmp_path / "model")
    cache.fetch(["config.json", "generation_config.json", "tekken.json", "model.safetensors"])
    assert cache.start(offline=True).tokenizer.end_token == 2
