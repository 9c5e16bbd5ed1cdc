"""Mistral's and Kimi's tokenizers as they are published, cut from the real vocabulary that mistral-common ships."""

import base64
import functools
import json
from importlib import resources

import tiktoken
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
from mistral_common.tokens.tokenizers.tekken import Tekkenizer

from support import copy_checkpoint, edit_json

REAL_TEKKEN = resources.files("mistral_common") / "data" / "tekken_240718.json"
RANKS = 2000
SIZE = RANKS + 256
LATER_MARKERS = {
    "v7": [],
    "v11": ["[ARGS]", "[CALL_ID]"],
    "v13": ["[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]"],
    "v15": ["[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]", "[MODEL_SETTINGS]", "[/MODEL_SETTINGS]"],
}

LETTERS = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
KIMI_ALTERNATIVES = [
    r"[\p{Han}]+",
    r"[^\r\n\p{L}\p{N}]?" + "*".join(LETTERS) + r"+(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"[^\r\n\p{L}\p{N}]?" + "+".join(LETTERS) + r"*(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    *(r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"),
]
# By their distance from the last rank. As in Kimi's config, there are gaps, and not all are flagged as special.
KIMI_SPECIAL = {0: "[BOS]", 1: "[EOS]", 2: "<|im_end|>", 3: "<|im_user|>", 17: "<|im_middle|>", 255: "[PAD]"}
KIMI_UNFLAGGED = {11: "<|tool_calls_section_begin|>", 22: "<think>", 23: "</think>"}
KIMI_TEMPLATE = (
    "{% for message in messages %}<|im_user|>{{ message.role }}<|im_middle|>{{ message.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_user|>assistant<|im_middle|><think>{% endif %}"
)


@functools.cache
def _real_tekken():
    real = json.loads(REAL_TEKKEN.read_bytes())
    tokens = [base64.b64decode(entry["token_bytes"]) for entry in real["vocab"][: RANKS - 10]]
    # Tokens that span a boundary of one split pattern or another, so that a wrong pattern shows in the ids.
    spanning = [b"12", b"123", b"1234", b"aB", b"n't", b"a\xe8", b" \xe8\xaa", b"./", b"\n/", b"unreachable"]
    assert not set(spanning) & set(tokens)
    return tokens + spanning, real["config"]["pattern"]


def save_tekken(folder, version="v13", ranks=RANKS, specials=SIZE - RANKS, **more):
    """Returns the truth: mistral-common's reading of the file."""
    tokens, pattern = _real_tekken()
    vocab = [
        {"rank": rank, "token_bytes": base64.b64encode(token).decode(), "token_str": None}
        for rank, token in enumerate([*tokens, b"past the default size"])
    ]
    sizes = {"default_vocab_size": ranks + specials, "default_num_special_tokens": specials}
    content = {"config": {"pattern": pattern, "version": version, **sizes}, "vocab": vocab, **more}
    if version in LATER_MARKERS:  # The first files left these to the library.
        markers = [token["token_str"] for token in Tekkenizer.DEPRECATED_SPECIAL_TOKENS] + LATER_MARKERS[version]
        content["special_tokens"] = [
            {"rank": rank, "token_str": marker, "is_control": True} for rank, marker in enumerate(markers)
        ]
    if version == "v15":
        efforts = {"type": "enum", "values": ["none", "high"], "accepts_none": True, "default": "none"}
        content["model_settings_builder"] = {"reasoning_effort": efforts}
    (folder / "tekken.json").write_text(json.dumps(content))
    return MistralTokenizer.from_file(folder / "tekken.json")


def save_kimi(folder, alternatives=KIMI_ALTERNATIVES, module="tokenization_kimi"):
    """Returns the truth: tiktoken's encoding, made as Kimi's class makes it. The Python file fails if it is run."""
    tokens, _ = _real_tekken()
    lines = [f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(tokens)]
    (folder / "tiktoken.model").write_text("".join(lines))
    code = f"raise SystemExit\nclass TikTokenTokenizer:\n    pat_str = '|'.join({alternatives!r})\n"
    (folder / f"{module}.py").write_text(code)
    named = KIMI_SPECIAL | KIMI_UNFLAGGED
    config = {
        "added_tokens_decoder": {
            RANKS + offset: {"content": text, "special": offset in KIMI_SPECIAL} for offset, text in named.items()
        },
        "additional_special_tokens": ["<|im_end|>", "<|im_user|>"],
        "extra_special_tokens": {},
        "bos_token": "[BOS]",
        "eos_token": "[EOS]",
        "tokenizer_class": "TikTokenTokenizer",
        "auto_map": {"AutoTokenizer": [f"{module}.TikTokenTokenizer", None]},
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "chat_template.jinja").write_text(KIMI_TEMPLATE)
    added = {named.get(token - RANKS, f"<|reserved_token_{token}|>"): token for token in range(RANKS, SIZE)}
    ranks = {token: rank for rank, token in enumerate(tokens)}
    return tiktoken.Encoding("kimi", pat_str="|".join(alternatives), mergeable_ranks=ranks, special_tokens=added)


def without_tokenizer(folder, vocab_size=SIZE):
    """The small Llama, for one of the tokenizers above."""
    copy_checkpoint("llama", folder)
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        (folder / name).unlink()
    edit_json(folder / "config.json", vocab_size=vocab_size, eos_token_id=None)
    edit_json(folder / "generation_config.json", eos_token_id=...)
    return folder
