"""Kimi's tokenizer: ranks in `tiktoken.model`, added tokens in the config, and a split pattern in a Python file."""

import ast
import os
from pathlib import Path
from unittest import mock

import tokenizers
from tiktoken.load import load_tiktoken_bpe
from tokenizers import AddedToken

from podserve.api.tokenizer.ranked_bpe import from_ranked_tokens
from podserve.common.checkpoint.sources import Folder
from podserve.common.checkpoint.tokenizer_files import CONVERT, TIKTOKEN, pattern_file

RESERVED_TOKENS = 256  # They follow the ranks, and the config names some of them.

_BEFORE_WORD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
# Every release from K2 to K3 has this one. It serves a copy of a checkpoint that was made without the Python files.
PUBLISHED_PATTERN = (
    r"[\p{Han}]+"
    rf"|{_BEFORE_WORD}{_UPPER}*{_LOWER}+{_CONTRACTION}"
    rf"|{_BEFORE_WORD}{_UPPER}+{_LOWER}*{_CONTRACTION}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def load_backend(source: Folder) -> tokenizers.Tokenizer:
    ranked = _read_ranks(source.small_file(TIKTOKEN))
    listed = source.json("tokenizer_config.json").get("added_tokens_decoder") or {}
    reserved = range(len(ranked), len(ranked) + RESERVED_TOKENS)
    if outside := [token_id for token_id in listed if int(token_id) not in reserved]:
        raise ValueError(
            f"it has {len(ranked)} tokens, so tokenizer_config.json cannot add one with id {outside[0]}. "
            "The file may be cut short: download it again."
        )
    added = []
    for token_id in reserved:
        entry = listed.get(str(token_id), {"content": f"<|reserved_token_{token_id}|>", "special": True})
        added.append(AddedToken(entry["content"], special=entry.get("special", False), normalized=False))
    return from_ranked_tokens([*ranked, *added], _read_pattern(source))


def _read_ranks(path: Path) -> list[bytes]:
    # tiktoken would keep a copy in /tmp, and go on reading that after the file had been replaced.
    with mock.patch.dict(os.environ, TIKTOKEN_CACHE_DIR=""):
        ranks = load_tiktoken_bpe(str(path))
    if sorted(ranks.values()) != list(range(len(ranks))):
        raise ValueError("its ranks do not count up from 0.")
    return sorted(ranks, key=ranks.__getitem__)


def _read_pattern(source: Folder) -> str:
    name = pattern_file(source)
    if name and source.small_file(name).exists():
        for node in ast.walk(ast.parse(source.small_file(name).read_bytes(), name)):
            match node:
                case ast.Assign([ast.Name("pat_str")], value) | ast.AnnAssign(ast.Name("pat_str"), _, value) if value:
                    return _literal_text(value, name)
    return PUBLISHED_PATTERN


def _literal_text(expression: ast.expr, file_name: str) -> str:
    """A string, or strings that are joined."""
    match expression:
        case ast.Constant(str(text)):
            return text
        case ast.Call(ast.Attribute(ast.Constant(str(separator)), "join"), [ast.List(items) | ast.Tuple(items)]):
            return separator.join(_literal_text(item, file_name) for item in items)
    raise ValueError(f"{file_name} computes its pat_str, and a checkpoint's code is never run. {CONVERT}")
