"""Text to token ids, and each token id to its bytes."""

import os
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import tokenizers

from podserve.api.errors import RequestError
from podserve.config.errors import SetupError
from podserve.config.files import read_json

SPACE_MARK = "▁"


def _piece_reader(decoder: str) -> Callable[[str], bytes]:
    """A function from a vocabulary entry to the bytes that it stands for, given the tokenizer's decoder as JSON."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    alphabet = {character: byte for byte, character in bytes_to_unicode().items()}

    def byte_level(piece: str) -> bytes:
        try:
            return bytes([alphabet[character] for character in piece])
        except KeyError:  # An added token is plain text.
            return piece.encode()

    def sentence_piece(piece: str) -> bytes:
        if re.fullmatch("<0x[0-9A-F]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        return piece.replace(SPACE_MARK, " ").encode()

    return byte_level if '"ByteLevel"' in decoder else sentence_piece


def _load_with_transformers(folder: Path) -> Any:
    # It would warn that torch is missing, and about tokenizer classes that are not used here.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception:
        # It also reads config.json, and fails on a model type or a tokenizer class that only a checkpoint's code has.
        if not (folder / "tokenizer.json").exists():
            raise
        return PreTrainedTokenizerFast.from_pretrained(folder)


def _load_backend(folder: Path, rebuilt: tokenizers.Tokenizer) -> tokenizers.Tokenizer:
    """transformers rebuilds a tokenizer from the class that its config names, which may be another kind altogether."""
    if not (folder / "tokenizer.json").exists():
        return rebuilt
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    # Some checkpoints list their last tokens only in tokenizer_config.json.
    config_path = folder / "tokenizer_config.json"
    config = read_json(config_path) if config_path.exists() else {}
    listed = config.get("added_tokens_decoder") or {}
    known = backend.get_added_tokens_decoder()
    for token_id, token in sorted(rebuilt.get_added_tokens_decoder().items()):
        is_id_free = backend.id_to_token(token_id) in (None, token.content)
        if str(token_id) in listed and token_id not in known and is_id_free:
            backend.add_tokens([token])
    return backend


class Vocabulary:
    def __init__(self, folder: Path, size: int) -> None:
        """`size` is the model's, which is often padded past its tokenizer's. Those ids have no text."""
        try:
            # This one has the chat template, and the names of special tokens.
            self._hf_tokenizer = _load_with_transformers(folder)
            self.backend = _load_backend(folder, self._hf_tokenizer.backend_tokenizer)
        except Exception as error:
            raise SetupError(f"Cannot load the tokenizer in {folder}: {' '.join(str(error).split())}") from None
        self.backend.no_truncation()
        self.backend.no_padding()
        self.size = size
        self.end_token: int | None = self.backend.token_to_id(self.named("eos_token", ""))
        self._bos_token = self.backend.token_to_id(self.named("bos_token", ""))

        decoder = self.backend.decoder.__getstate__().decode() if self.backend.decoder else ""
        piece_bytes, added = _piece_reader(decoder), self.backend.get_added_tokens_decoder()
        self.token_bytes = [piece_bytes(self.backend.id_to_token(token) or "") for token in range(size)]
        self.added_tokens = {entry.content: token for token, entry in added.items() if token < size}
        self.special_tokens = frozenset(token for token, entry in added.items() if entry.special)
        self.longest_token = max(map(len, self.token_bytes))
        self.is_byte_level = isinstance(self.backend.decoder, tokenizers.decoders.ByteLevel)
        self.any_word = self.backend.encode("a", add_special_tokens=False).ids  # to decode other tokens after

    def is_special(self, text: str) -> bool:
        return self.added_tokens.get(text) in self.special_tokens

    def check(self, tokens: Collection[int], field: str) -> None:
        """Check every id that a request gives, since JAX clamps one that is out of range without a word."""
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < self.size:
                raise RequestError(f"Token id {token} is not from 0 to {self.size - 1}.", field)

    def named(self, name: str, default: str) -> str:
        """The special token that has this name in the tokenizer's config."""
        return str(getattr(self._hf_tokenizer, name, None) or default)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        # Only the batch form releases the GIL.
        (encoding,) = self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return self._with_one_bos(encoding.ids) if add_special_tokens else encoding.ids

    def spell(self, token: int) -> str | None:
        """Its entry in the vocabulary."""
        return self.backend.id_to_token(token)

    def as_json(self) -> str:
        return self.backend.to_str()

    def decode(self, tokens: list[int]) -> str:
        return self.backend.decode(tokens, skip_special_tokens=False)

    def _with_one_bos(self, tokens: list[int]) -> list[int]:
        """A text may already begin with the BOS that the tokenizer adds."""
        return tokens[1:] if tokens[:2] == [self._bos_token] * 2 else tokens
