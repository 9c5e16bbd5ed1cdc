"""A folder with a model's shape and no weights, to serve with `--load-format dummy`."""

import itertools
import json
import string
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers

from podserve.common.checkpoint.model_config import config_value, text_config
from podserve.config.errors import SetupError


def write_model_folder(folder: Path, config: Mapping[str, Any]) -> None:
    """Its tokenizer gives each id a word, so that every sampled token costs the server what a real one would."""
    vocab_size = config_value(text_config(dict(config)), "vocab_size")
    if not isinstance(vocab_size, int):
        raise SetupError(f"The config's vocab_size is {vocab_size!r}. Give a whole number, without quotes.")
    folder.mkdir(parents=True, exist_ok=True)
    words = ("Ġ" + "".join(letters) for letters in itertools.product(string.ascii_lowercase, repeat=4))
    pieces = itertools.chain(sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), words)
    vocabulary = dict(zip(pieces, range(vocab_size), strict=False))
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], ignore_merges=True))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))
    (folder / "config.json").write_text(json.dumps(config, indent=2))
