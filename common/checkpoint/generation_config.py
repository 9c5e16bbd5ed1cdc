"""What a `generation_config.json` may ask of the sampler."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from podserve.common.checkpoint.sources import Folder
from podserve.config.errors import SetupError
from podserve.config.files import read_json
from podserve.config.limits import MAX_LOGIT_BIASES
from podserve.config.settings import Settings

NAME = "generation_config.json"
# These would change which tokens can follow, and the sampler lacks them. Each has the value at which it does nothing.
UNSUPPORTED = {
    "begin_suppress_tokens": None,
    "constraints": None,
    "dola_layers": None,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None,
    "force_words_ids": None,
    "forced_bos_token_id": None,
    "guidance_scale": 1,
    "min_length": 1,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "sequence_bias": None,
    "stop_strings": None,
    "token_healing": False,
    "top_h": None,
    "typical_p": 1,
    "watermarking_config": None,
}


def read_generation_config(source: Folder, settings: Settings) -> dict[str, Any]:
    """The one that --generation-config chooses."""
    match settings.generation_config:
        case "auto":
            config = source.json(NAME)
        case "vllm":
            config = {}
        case folder:
            config = read_json(Path(folder).expanduser() / NAME)
    for key, neutral in UNSUPPORTED.items():
        if config.get(key) and config[key] != neutral:
            raise _refusal(key)
    banned_tokens(config)  # It refuses what it cannot read.
    return config


def banned_tokens(config: Mapping[str, Any]) -> list[int]:
    banned = config.get("suppress_tokens") or []
    words = config.get("bad_words_ids") or []
    if not isinstance(words, list) or not all(isinstance(word, list) and len(word) == 1 for word in words):
        raise _refusal("bad_words_ids that are not single tokens")
    if not isinstance(banned, list):
        raise _refusal("suppress_tokens that are not a list")
    banned = banned + [token for (token,) in words]
    if len(banned) > MAX_LOGIT_BIASES or not all(isinstance(token, int) for token in banned):
        raise _refusal(f"suppress_tokens or bad_words_ids other than up to {MAX_LOGIT_BIASES} token ids")
    return banned


def _refusal(what: str) -> SetupError:
    return SetupError(
        f"{NAME} has {what}, which the sampler cannot apply. To do without, give --generation-config a folder with a "
        "copy that lacks it, or use --generation-config vllm."
    )
