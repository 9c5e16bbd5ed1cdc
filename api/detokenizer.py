"""Tokens to text as they arrive. Text is released only once nothing later can change it."""

import codecs
from collections.abc import Collection, Sequence

from .vocabulary import Vocabulary


class Detokenizer:
    """Holds back the bytes of an unfinished character."""

    def __init__(
        self, vocabulary: Vocabulary, skip_special_tokens: bool, begins_text: bool, kept: Collection[int] = ()
    ) -> None:
        self._kept = kept
        self._bytes = vocabulary.token_bytes
        self._skipped = vocabulary.special_tokens if skip_special_tokens else frozenset()
        self._drop_space = begins_text and vocabulary.pads_first_word
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def push(self, token: int) -> str:
        text = "" if token in self._skipped and token not in self._kept else self._utf8.decode(self._bytes[token])
        if text and self._drop_space:
            self._drop_space = False
            return text.removeprefix(" ")
        return text

    def flush(self) -> str:
        return self._utf8.decode(b"", final=True)


class StopScanner:
    """Holds back text that may turn out to begin a stop string."""

    def __init__(self, stops: Sequence[str], keep_stop: bool) -> None:
        self.matched: str | None = None
        self._stops, self._keep_stop = stops, keep_stop
        self._held = ""

    @property
    def stopped(self) -> bool:
        return self.matched is not None

    def push(self, new: str, may_stop: bool = True) -> str:
        if not self._stops:
            return new
        text = self._held + new
        found = [(text.find(stop, max(len(self._held) - len(stop) + 1, 0)), len(stop)) for stop in self._stops]
        if may_stop and (matches := [match for match in found if match[0] >= 0]):
            start, length = min(matches)
            self.matched, self._held = text[start : start + length], ""
            return text[: start + length * self._keep_stop]
        cut = min(_first_possible_start(text, stop) for stop in self._stops)
        self._held = text[cut:]
        return text[:cut]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def _first_possible_start(text: str, stop: str) -> int:
    start = text.find(stop[0], max(len(text) - len(stop) + 1, 0))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
