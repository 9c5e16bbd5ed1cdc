"""Text to token ids, and each token id to its bytes."""

import re
from collections.abc import Callable, Collection
from pathlib import Path

import tokenizers

from podserve.api.errors import RequestError
from podserve.api.tokenizer.loading import load_tokenizer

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


class Vocabulary:
    def __init__(self, folder: Path, size: int) -> None:
        """`size` is the model's, which is often padded past its tokenizer's. Those ids have no text."""
        self._hf_tokenizer, self.backend = load_tokenizer(folder)
        if isinstance(self._hf_tokenizer.chat_template, str):  # A byte order mark would begin every prompt.
            self._hf_tokenizer.chat_template = self._hf_tokenizer.chat_template.removeprefix("\ufeff")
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
