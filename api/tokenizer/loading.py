"""Loads any checkpoint's vocabulary as a `tokenizers.Tokenizer`, so that nothing else depends on its file's kind.

mistral-common and tiktoken are slow to import, so the modules that use them are imported only for their own files.
"""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tokenizers

from podserve.api.tokenizer.ranked_bpe import split_by
from podserve.common.checkpoint.sources import Folder
from podserve.common.checkpoint.tokenizer_files import TEKKEN, TIKTOKEN, check_tokenizer_files, vocabulary_file
from podserve.config.errors import SetupError

if TYPE_CHECKING:
    from podserve.api.tokenizer.tekken import MistralTemplate


def load_tokenizer(folder: Path) -> tuple[Any, tokenizers.Tokenizer]:
    """transformers' tokenizer, for its chat template and its names of special tokens, and the one that gives ids."""
    # transformers would warn that torch is missing, and about tokenizer classes that are not used here.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    source = Folder(folder)
    check_tokenizer_files(source)
    name = vocabulary_file(source)
    with _explained(folder, name):
        if name == TEKKEN:
            from podserve.api.tokenizer import tekken

            backend = tekken.load_backend(folder / TEKKEN)
            return _load_configs(folder, bos_token=tekken.BOS, eos_token=tekken.EOS), backend
        if name == TIKTOKEN:
            from podserve.api.tokenizer import kimi

            return _load_configs(folder), kimi.load_backend(source)
        hf_tokenizer = _load_with_transformers(folder)
        rebuilt = hf_tokenizer.backend_tokenizer
        return hf_tokenizer, _load_tokenizer_json(source, rebuilt) if name == "tokenizer.json" else rebuilt


def load_mistral_template(folder: Path, own_template: str) -> "MistralTemplate | None":
    """Mistral's checkpoints may have no template, or one that is only a part of their format, without its tools."""
    is_partial = "[INST]" in own_template and "tools" not in own_template
    if not (folder / TEKKEN).exists() or (own_template and not is_partial):
        return None
    from podserve.api.tokenizer.tekken import MistralTemplate

    with _explained(folder, TEKKEN):
        return MistralTemplate(folder / TEKKEN)


@contextlib.contextmanager
def _explained(folder: Path, name: str | None) -> Iterator[None]:
    try:
        yield
    except SetupError:
        raise
    except Exception as error:  # These libraries raise every kind, and some of their assertions hold a vocabulary.
        cause = f"the key {error} is missing." if isinstance(error, KeyError) else " ".join(str(error).split())
        raise SetupError(
            f"Cannot load the tokenizer in {folder} from {name}: {cause[:500] or 'it is damaged.'}"
        ) from None


def _load_configs(folder: Path, **special_tokens: Any) -> Any:
    """Without a vocabulary, which transformers would convert by guesses of its own."""
    from transformers import PreTrainedTokenizerFast

    empty = tokenizers.Tokenizer(tokenizers.models.BPE())
    return PreTrainedTokenizerFast.from_pretrained(folder, vocab_file="", tokenizer_object=empty, **special_tokens)


def _load_with_transformers(folder: Path) -> Any:
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False, mistral_format=False)
    except Exception:
        # It also reads config.json, and fails on a model type or a tokenizer class that only a checkpoint's code has.
        if not (folder / "tokenizer.json").exists():
            raise
        return PreTrainedTokenizerFast.from_pretrained(folder)


def _load_tokenizer_json(source: Folder, rebuilt: tokenizers.Tokenizer) -> tokenizers.Tokenizer:
    """transformers rebuilds a tokenizer from the class that its config names, which may be another kind altogether."""
    backend = tokenizers.Tokenizer.from_file(source.locate("tokenizer.json"))
    # Some checkpoints list their last tokens only in tokenizer_config.json.
    listed = source.json("tokenizer_config.json").get("added_tokens_decoder") or {}
    known = backend.get_added_tokens_decoder()
    for token_id, token in sorted(rebuilt.get_added_tokens_decoder().items()):
        is_id_free = backend.id_to_token(token_id) in (None, token.content)
        if str(token_id) in listed and token_id not in known and is_id_free:
            backend.add_tokens([token])
    # Some of Mistral's, such as Small 3.1's, were converted with another pattern than the model was trained on.
    pattern = source.json(TEKKEN).get("config", {}).get("pattern")
    if pattern and isinstance(backend.decoder, tokenizers.decoders.ByteLevel):
        backend.pre_tokenizer = split_by(pattern)
    return backend
