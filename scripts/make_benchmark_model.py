"""Write a folder with a model's shape and no weights, to serve with `--load-format dummy`. Default: Llama-3.1-8B's.

Its tokenizer gives each id a word, so that every sampled token costs the server what a real one would.

    python scripts/make_benchmark_model.py FOLDER [CONFIG.json]
"""

import itertools
import json
import string
import sys
from pathlib import Path

import tokenizers

from podserve.bench.reference_model import LLAMA_8B
from podserve.common.checkpoint.model_config import config_value, text_config


def main() -> None:
    folder = Path(sys.argv[1])
    config = json.loads(Path(sys.argv[2]).read_text()) if sys.argv[2:] else LLAMA_8B
    folder.mkdir(parents=True, exist_ok=True)
    words = ("Ġ" + "".join(letters) for letters in itertools.product(string.ascii_lowercase, repeat=4))
    pieces = itertools.chain(sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), words)
    vocabulary = dict(zip(pieces, range(config_value(text_config(config), "vocab_size")), strict=False))
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], ignore_merges=True))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))
    (folder / "config.json").write_text(json.dumps(config, indent=2))


if __name__ == "__main__":
    main()
