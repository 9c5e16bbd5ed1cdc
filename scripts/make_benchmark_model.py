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

from podserve.common.checkpoint.model_config import config_value, text_config

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "transformers_version": "5.27.1",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 131072,
    "rope_theta": 500000.0,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}


def main() -> None:
    folder, config = Path(sys.argv[1]), json.loads(Path(sys.argv[2]).read_text()) if sys.argv[2:] else CONFIG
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
