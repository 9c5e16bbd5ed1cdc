"""Text to token ids, and each token id to its bytes."""

import os
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from ..config.errors import SetupError
from .errors import RequestError

SPACE_MARK = "▁"


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE writes a visible byte as itself, and numbers the others from U+0100."""
    visible = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    hidden = sorted(set(range(256)) - set(visible))
    return {chr(byte): byte for byte in visible} | {chr(256 + index): byte for index, byte in enumerate(hidden)}


def _piece_reader(decoder: str) -> Callable[[str], bytes]:
    """From a vocabulary entry to the bytes that it stands for, given the tokenizer's decoder as JSON."""
    alphabet = _byte_level_alphabet()

    def byte_level(piece: str) -> bytes:
        try:
            return bytes(map(alphabet.__getitem__, piece))
        except KeyError:
            return piece.encode()

    def sentence_piece(piece: str) -> bytes:
        if re.fullmatch("<0x[0-9A-F]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        return piece.replace(SPACE_MARK, " ").encode()

    return byte_level if '"ByteLevel"' in decoder else sentence_piece


def _load(folder: Path) -> Any:
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # It would warn that torch is missing.
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception:
        # It also reads config.json, and fails on a model type or a tokenizer class that only a checkpoint's code has.
        if not (folder / "tokenizer.json").exists():
            raise
        return PreTrainedTokenizerFast.from_pretrained(folder)


class Vocabulary:
    def __init__(self, folder: Path, size: int) -> None:
        """`size` is the model's, which is often padded past its tokenizer's. Those ids have no text."""
        try:
            self._full = _load(folder)
            self._backend = self._full.backend_tokenizer
        except Exception as error:
            raise SetupError(f"Cannot load the tokenizer in {folder}: {' '.join(str(error).split())}") from None
        self._backend.no_truncation()
        self._backend.no_padding()
        self.size = size
        self.end_token: int | None = self._full.eos_token_id

        decoder = self._backend.decoder.__getstate__().decode() if self._backend.decoder else ""
        read, added = _piece_reader(decoder), self._backend.get_added_tokens_decoder()
        self.token_bytes = [read(self._backend.id_to_token(token) or "") for token in range(size)]
        self.added_tokens = {entry.content: token for token, entry in added.items() if token < size}
        self.special_tokens = frozenset(token for token, entry in added.items() if entry.special)
        self.longest_token = max(map(len, self.token_bytes))
        # SentencePiece marks the first word with a space that is no part of the text.
        self.pads_first_word = bool(decoder) and self._backend.decoder.decode([SPACE_MARK + "a"]) == "a"

    def check(self, tokens: Collection[int], field: str) -> None:
        """For every id that a request gives, since JAX clamps one that is out of range without a word."""
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < self.size:
                raise RequestError(f"Token id {token} is not from 0 to {self.size - 1}.", field)

    def named(self, name: str, default: str) -> str:
        """The special token that has this name in the tokenizer's config."""
        return str(getattr(self._full, name, None) or default)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        # Only the batch form releases the GIL.
        (encoding,) = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        tokens = encoding.ids
        twice = add_special_tokens and tokens[:2] == [self._full.bos_token_id] * 2
        return tokens[1:] if twice else tokens

    def spell(self, token: int) -> str | None:
        """Its entry in the vocabulary."""
        return self._backend.id_to_token(token)

    def as_json(self) -> str:
        return self._backend.to_str()

    def decode(self, tokens: list[int]) -> str:
        return self._backend.decode(tokens, skip_special_tokens=False)
