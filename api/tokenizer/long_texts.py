"""Tokenizes a long text in overlapping windows, since a tokenizer needs hundreds of bytes for each byte that it reads.

In BPE, a cut changes only the tokens near it. So two windows are joined in the middle of their overlap, and only after
both are seen to give the same tokens there. Unigram breaks ties by a sum over a whole word, so it gets the whole text.
"""

from array import array
from collections.abc import Callable

import tokenizers

from podserve.api.memory_budget import MemoryAccount

WINDOW, OVERLAP = 2**16, 2**11  # characters
SHIFTS = 256  # The tokens of a run such as 0000... depend on where it begins, so the overlap may have to move.
WORK_PER_BYTE = 400  # A text of digits, the worst that was measured, takes 350.
PACKED_TOKEN_BYTES = 6  # An array grows ahead of its length.

Encoder = Callable[[str], list[int]]


def tokenizing_bytes(text: str) -> int:
    """The peak while it is tokenized in one piece."""
    return len(text) * WORK_PER_BYTE * (1 if text.isascii() else 3)


async def encode_text(
    account: MemoryAccount, backend: tokenizers.Tokenizer, encode: Encoder, text: str
) -> "array[int]":
    """What `encode(text)` gives, which uses `backend`. The account goes on holding the result."""
    if not isinstance(backend.model, tokenizers.models.BPE):
        return await _encode_whole(account, encode, text)
    tokens, start = array("i"), 0
    window = await _encode(account, encode, text[:WINDOW])
    used = 0  # of the window's tokens
    while start + WINDOW < len(text):
        end = start + WINDOW
        overlap = await account.run(0, _find_overlap, encode, text[end - OVERLAP - SHIFTS : end], window)
        # Windows disagree if the tokenizer looks beyond the overlap, as one that groups digits from the right may.
        if not overlap:
            return await _encode_whole(account, encode, text)
        characters, shared = overlap
        start = end - characters
        next_window = await _encode(account, encode, text[start : start + WINDOW])
        agreed, half = _must_agree(shared), len(shared) // 2
        if next_window[:agreed] != shared[:agreed]:
            return await _encode_whole(account, encode, text)
        await _extend(account, tokens, window[used : len(window) - len(shared) + half])
        window, used = next_window, half
    await _extend(account, tokens, window[used:])
    return tokens


async def _encode_whole(account: MemoryAccount, encode: Encoder, text: str) -> "array[int]":
    tokens = await account.run(tokenizing_bytes(text), lambda: array("i", encode(text)))
    await account.reserve(len(tokens) * PACKED_TOKEN_BYTES)
    return tokens


async def _encode(account: MemoryAccount, encode: Encoder, text: str) -> list[int]:
    return await account.run(tokenizing_bytes(text), encode, text)


async def _extend(account: MemoryAccount, tokens: "array[int]", more: list[int]) -> None:
    await account.reserve(len(more) * PACKED_TOKEN_BYTES)
    tokens.fromlist(more)


def _must_agree(shared: list[int]) -> int:
    """How many of an overlap's tokens each window must have too. The rest lie near that window's edge."""
    return len(shared) * 2 // 3


def _find_overlap(encode: Encoder, tail: str, window: list[int]) -> tuple[int, list[int]] | None:
    """An end of the window's text whose own tokens mostly are the window's: its length, and those tokens."""
    for shift in range(SHIFTS):
        shared = encode(tail[shift:])
        agreed = _must_agree(shared)
        if agreed > 3 and shared[-agreed:] == window[-agreed:]:
            return len(tail) - shift, shared
    return None
